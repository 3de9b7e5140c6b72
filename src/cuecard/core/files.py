"""Reading the files that people write, and saying what is wrong in them."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct

from cuecard.core.errors import ConfigError

MAX_FILE_BYTES = 16 * 2**20


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a UTF-8 file, without a byte order mark and with `\\n` line ends."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    return text


def place(path: str | os.PathLike[str], line: int | None = None) -> str:
    """`file:line` as a source, short if the file is under the working folder."""
    short = os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))
    return f"{short}:{line}" if line else short


class Location(Struct, frozen=True, omit_defaults=True):
    """A line of a file, or with line 0 all of it. It prints as `file:line`."""

    file: str
    line: int = 0

    @classmethod
    def of(cls, path: str | os.PathLike[str], line: int = 0) -> "Location":
        """With a short path, if the file is under the working folder."""
        return cls(place(path), line)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


# Where something came from. Text describes a source that is no file, and is never parsed.
Source = Location | str


class Diagnostic(Struct, frozen=True):
    """A problem at a place in a file. The message ends with a suggestion where there is one."""

    file: str
    line: int  # from 1
    column: int  # from 1
    severity: Literal["error", "warning"]
    message: str
    code: str = ""  # names the kind of problem, so that it can be silenced

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.severity}: {self.message}"


class FileError(ConfigError):
    """A file cannot be used, for all of these reasons."""

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics
