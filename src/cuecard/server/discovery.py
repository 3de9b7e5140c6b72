"""The owner-only note through which `--attach` finds a running server."""

import hmac
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from cuecard.core.errors import ConfigError
from cuecard.sessions import home

TOKEN_VARIABLE = "CUECARD_TOKEN"


class Note(msgspec.Struct, frozen=True):
    url: str
    token: str
    secret: str  # of one process: a note can outlive it, and another program get its port


def checked_token(token: str) -> str:
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"The token ({TOKEN_VARIABLE}) must be one line of ASCII.")
    return token


def proof(secret: str, challenge: str) -> str:
    return hmac.new(secret.encode(), challenge.encode(), "sha256").hexdigest()


@contextmanager
def announced(note: Note) -> Iterator[None]:
    folder = home() / "servers"
    path = folder / f"{proof('', note.url)[:16]}.json"
    try:
        for directory in (folder.parent, folder):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder)  # readable by its owner only
        with open(descriptor, "wb") as file:
            file.write(msgspec.json.encode(note))
        os.replace(draft, path)
    except OSError as error:
        raise ConfigError(
            f"{folder}: cannot be written: {error.strerror}. Set CUECARD_HOME to another folder."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError, msgspec.DecodeError):  # a successor may have the port already
            if msgspec.json.decode(path.read_bytes(), type=Note) == note:
                path.unlink()


def notes() -> Iterator[Note]:
    for path in sorted((home() / "servers").glob("*.json")):
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode(path.read_bytes(), type=Note)
