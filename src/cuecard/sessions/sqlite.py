"""Sessions in a SQLite file, shared by the processes of one machine.

A process that holds leases keeps an exclusive lock on an empty SQLite file of its own. The system
drops that lock when the process ends, however it ends, so its sessions are free at once.
"""

import os
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from cuecard.core.errors import SessionError
from cuecard.sessions import home, schema
from cuecard.sessions.database import DAMAGED, Database, MissingRow, Mode, Row, random_id
from cuecard.sessions.sql import PATIENCE_SECONDS, SqlStore
from cuecard.sessions.store import WAIT_SECONDS

MAX_REWRITE_BYTES = 256 * 2**20  # beyond this, rewriting would hold up turns for too long

# Closing any descriptor of a file drops the process's locks on it, so no connection may open
# while a file is being created.
_opening = threading.Lock()


class SqliteSessionService(SqlStore):
    """Keeps sessions in `path`, by default `sessions.db` in `home()`.

    A turn waits `wait` seconds for the one before it, and `patience` for a locked file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        wait: float = WAIT_SECONDS,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        if path == ":memory:":
            raise SessionError("For sessions in memory, use InMemorySessionService.")
        # The real path, so that processes which reach it by different links see the same holders.
        chosen = home() / "sessions.db" if path is None else os.path.expanduser(path)
        self.path = file = Path(os.path.realpath(chosen))
        super().__init__(lambda: _Sqlite(file), wait=wait, patience=patience)


def _open(file: Path, *, create: bool, timeout: float = 0.0) -> sqlite3.Connection:
    with _opening:
        if create:
            for folder in reversed(file.parents):
                if not folder.exists():
                    folder.mkdir(0o700, exist_ok=True)
            with suppress(FileExistsError):
                file.touch(0o600, exist_ok=False)
            if file.is_file() and not file.stat().st_size:
                file.chmod(0o600)  # SQLite gives its other files the same permissions
        address = f"{file.as_uri()}?mode=rw"
        return sqlite3.connect(address, timeout=timeout, isolation_level=None, uri=True)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class _Sqlite(Database):
    COMPACT = "WITHOUT ROWID"
    ROWS = "SELECT * FROM (VALUES {})"
    CONTAINS = "instr({}, ?) > 0"
    HAS_SCHEMA = "SELECT 1 FROM sqlite_master WHERE name = 'cuecard_migrations'"

    def __init__(self, file: Path) -> None:
        self.place = str(file)
        self._file = file
        self._holders = Path(f"{file}-holders")
        self._connection: sqlite3.Connection | None = None
        self._held: tuple[int, sqlite3.Connection] | None = None
        self._has_traces = False
        self._next_rewrite = 0.0

    def connect(self, *, create: bool) -> bool:
        if self._connection is None:
            if not create and not self._file.exists():
                return False
            # A short timeout, as the worker tries again, and SQLite's own pauses grow long.
            self._connection = _open(self._file, create=create, timeout=0.05)
            try:
                if create:
                    schema.version(self)  # before anything changes in a file that we may refuse
                    self.run("PRAGMA journal_mode = WAL")
                self.run("PRAGMA synchronous = FULL")
                self.run("PRAGMA secure_delete = ON")
                self.run(f"PRAGMA journal_size_limit = {8 * 2**20}")
            except Exception:
                self.close()
                raise
        return True

    def close(self) -> None:
        if self._connection:
            self._next_rewrite = 0.0
            self.tidy()
            self._connection.close()
        if self._held:
            self._held[1].close()
            self._remove(self._held[0])
        self._connection = self._held = None

    def begin(self, mode: Mode) -> None:
        self.send("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")

    def send(self, sql: str, *parameters: object) -> list[Row]:
        assert self._connection
        return self._connection.execute(sql, parameters).fetchall()

    def change(self, sql: str, *parameters: object, rows: int) -> None:
        assert self._connection
        if self._connection.execute(sql, parameters).rowcount != rows:
            raise MissingRow

    def holder(self) -> int:
        # Within a write, so nobody sees our file between its creation and its lock.
        if self._held is None:
            for file in self._holders.glob("*"):
                if file.name.isdecimal():
                    self.is_alive(int(file.name))  # clears away those of killed processes
            number = random_id()
            lock = _open(self._holders / str(number), create=True)
            try:
                lock.execute("PRAGMA journal_mode = OFF")
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.Error:
                lock.close()
                raise
            self._held = number, lock
        return self._held[0]

    def is_alive(self, holder: int) -> bool:
        file = self._holders / str(holder)
        try:
            with closing(_open(file, create=False)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                return True
            if file.exists():
                raise
        self._remove(holder)
        return False

    def _remove(self, holder: int) -> None:
        with suppress(OSError):
            (self._holders / str(holder)).unlink()

    def scrub(self) -> None:
        # `secure_delete` zeroes a row, but not the copies left where it once moved between pages.
        self._has_traces = True
        self.tidy()
        self._empty_log()

    def tidy(self) -> None:
        """Rewrite the file after a deletion, spending at most a tenth of the time on it."""
        start = time.monotonic()
        if not (self._connection and self._has_traces and start >= self._next_rewrite):
            return
        with suppress(OSError, sqlite3.Error):  # as on a full disk: try again later
            if self._file.stat().st_size <= MAX_REWRITE_BYTES:
                self._insist("VACUUM")
                self._empty_log()
            self._has_traces = False
        self._next_rewrite = start + 10 * (time.monotonic() - start)

    def _empty_log(self) -> None:
        """The write-ahead log holds old pages. A long read by another program can prevent this."""
        self._insist("PRAGMA wal_checkpoint(TRUNCATE)")

    def _insist(self, statement: str) -> None:
        for _ in range(40):
            try:
                if not any(busy for busy, *_ in self.run(statement)):
                    return
            except sqlite3.Error as error:
                if not self.is_passing(error):
                    raise

    def is_passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def advice(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return f"{error.strerror}. Check its folder and the free space, or use another store."
        match _code(error):
            case sqlite3.SQLITE_BUSY:
                return "another program keeps it locked. Close that program and try again."
            case sqlite3.SQLITE_FULL:
                return "the disk is full. Free some space and try again; what was stored is safe."
            case sqlite3.SQLITE_IOERR:
                return "reading or writing failed. Check the disk and its free space."
            case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
                return "it is read-only. Make its folder and files writable, or use another store."
            case sqlite3.SQLITE_CANTOPEN:
                return "it cannot be opened. It must be a file, and it and its folder writable."
            case sqlite3.SQLITE_NOTADB:
                return "it is damaged, or not a SQLite file. Check the path, or move it aside."
            case sqlite3.SQLITE_CORRUPT:
                return DAMAGED.format(error)
        return f"{error}."
