"""The store's disk is full or read-only, or its file is damaged, under the real command."""

import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.faults.helpers import continues, failed
from tests.loopback import Call
from tests.programs import program

FILL = """
    def fill(path: str):
        with open(path, "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
"""


def mount(*words):
    return subprocess.run([program("mount"), *map(str, words)], capture_output=True).returncode == 0


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A real file system of 1 MiB, as `CUECARD_HOME`."""
    (folder := tmp_path / "disk").mkdir()
    if not mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", folder):
        pytest.skip("needs the right to mount a tmpfs")
    monkeypatch.setenv("CUECARD_HOME", str(folder))
    yield folder
    subprocess.run(["umount", folder], check=True)


def test_a_disk_that_fills_up_during_a_turn(server, write, disk):
    write("tools.py", FILL)
    words = "-a", write("a.yaml", "tools: tools.py:fill"), "--session", "s"
    server.cuecard("run", "First", *words)
    server.replies.append(Call("fill", path=str(disk / "junk")))
    failed(server.cuecard("run", "Fill", *words), "sessions.db", "the disk is full")
    asked = len(server.requests)
    with suppress(OSError), (disk / "junk").open("ab") as junk:  # what the process freed at exit
        junk.write(bytes(2**20))
    failed(server.cuecard("run", "Refused", *words), "sessions.db", "space")
    assert len(server.requests) == asked
    (disk / "junk").unlink()
    assert continues(server) == ["First", "Fill", "Next"]
    assert "may have had effects" in server.said("tool")[0]


def test_a_read_only_disk(server, disk):
    server.cuecard("run", "First", "--session", "s")
    assert mount("-o", "remount,ro", disk)
    failed(server.cuecard("run", "Refused", "--session", "s"), "sessions.db", "writable")
    assert mount("-o", "remount,rw", disk)
    assert continues(server) == ["First", "Next"]


def test_damage_to_any_page_is_named_or_harmless(cli, server):
    server.cuecard("run", "First", "--session", "s")
    file = Path(os.environ["CUECARD_HOME"], "sessions.db")
    whole, chance, refused = file.read_bytes(), random.Random(1), 0
    for start in range(0, len(whole), 4096):
        copy = file.with_name(f"{start}.db")
        copy.write_bytes(whole[:start] + chance.randbytes(4096) + whole[start + 4096 :])
        done = cli("run", "Next", "--session", "s", "--store", copy)
        if done.exit_code:
            refused += 1
            assert f"{copy.name} cannot be used: it is damaged" in done.stderr
        else:
            assert server.said("user") == ["First", "Next"]
    assert refused
    file.write_bytes(whole[:10_000])
    failed(server.cuecard("run", "Next", "--session", "s"), "sessions.db", "damaged")
    assert file.read_bytes() == whole[:10_000]
