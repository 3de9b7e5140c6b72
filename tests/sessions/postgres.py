"""A private PostgreSQL cluster on loopback.

Import the `postgres` fixture into a conftest or a test module, and call `postgres.database()` for
the address of an empty database. Each pytest process has its own cluster, so a test may stop it.
"""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

PASSWORD = "s3cret-of-the-tests"


def find_programs():
    """The folder with `initdb` and `pg_ctl`, if PostgreSQL is installed."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Cluster:
    def __init__(self, programs, fsync=True):
        self._programs = programs
        self._names = itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="cuecard-postgres-"))
        self._data = self._folder / "data"
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        password = self._folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        login = "--username=cuecard", "--auth=password", f"--pwfile={password}"
        self._run("initdb", *login, "--encoding=UTF8", "--locale=C", "--no-sync")
        with (self._data / "postgresql.conf").open("a") as file:
            file.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            file.write(f"unix_socket_directories = ''\nfsync = {fsync}\n")
        self.running = False

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._data, *arguments]
        done = subprocess.run(
            command, user=self._user, cwd=self._folder, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")
            self.running = True

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the log."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)
            self.running = False

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, name):
        return f"postgresql://cuecard:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def database(self):
        """The address of a new, empty database. Starts the cluster if need be."""
        name = f"test_{next(self._names)}"
        self._execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop(self, url):
        """Optional, but files that go before they reach the disk cost far less to remove."""
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _execute(self, statement):
        import psycopg

        self.start()
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    @contextmanager
    def pooled(self, url, mode):
        """The address of the same database through a PgBouncer."""
        if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
            missing = pytest.fail if os.environ.get("CI") else pytest.skip
            missing("PgBouncer is not installed (on Debian: apt-get install pgbouncer)")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (settings := self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=cuecard password={PASSWORD}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\n"
        )
        settings.chmod(0o644)
        with subprocess.Popen([program, "-q", settings], user=self._user) as pooler:
            try:
                while pooler.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.02)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def remove(self):
        self.stop("immediate")
        shutil.rmtree(self._folder)


@pytest.fixture(scope="session")
def postgres():
    if not (programs := find_programs()):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    cluster = Cluster(programs, fsync=False)  # tests kill processes, never the machine
    yield cluster
    cluster.remove()
