"""Reads text that is piped in: all of it for `run`, and a line at a time for `chat`."""

import sys
import threading

from cuecard.cli.terminal import warn
from cuecard.core.errors import ConfigError
from cuecard.core.files import MAX_FILE_BYTES

PATIENCE = 3  # seconds to wait for the first byte of a pipe that nobody asked us to read


def read_line() -> str | None:
    line = sys.stdin.buffer.readline(MAX_FILE_BYTES + 1) if sys.stdin else b""
    return _text(line).removesuffix("\n") if line else None


def read_all(*, patient: bool) -> str:
    # A thread, since only POSIX can poll a pipe; unbuffered, so that it holds no lock at exit.
    first: list[bytes] = []
    stream = sys.stdin.buffer

    def read_first() -> None:
        try:
            first.append(getattr(stream, "raw", stream).read(1) or b"")
        except OSError:  # as under nohup, which makes it unreadable on purpose
            first.append(b"")

    reader = threading.Thread(target=read_first, daemon=True)
    reader.start()
    reader.join(None if patient else PATIENCE)
    if not first:
        warn(f"Nothing came on standard input in {PATIENCE} s, so it is ignored. Add - to wait.")
        return ""
    return _text(first[0] and first[0] + stream.read(MAX_FILE_BYTES))


def _text(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"Standard input is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError("Standard input is not UTF-8 text. Convert it first.") from None
