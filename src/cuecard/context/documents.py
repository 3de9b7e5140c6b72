"""Markdown files with front matter, as people write it for agents."""

import re
from pathlib import Path
from typing import NamedTuple

from cuecard.core.errors import ConfigError
from cuecard.core.files import Location, place, read_text
from cuecard.core.front_matter import Field, loose_fields, split_front_matter

MAX_DOCUMENT = 2**20  # characters
MAX_FRONT_MATTER = 16_000
_FLAGS = {"": None, "true": True, "yes": True, "false": False, "no": False}


class Document(NamedTuple):
    path: Path
    fields: dict[str, Field]  # by key, in lower case and without `-` or `_`
    body: str
    line: int  # where the body begins

    def text(self, key: str) -> str:
        return field.text if (field := self.fields.get(_plain(key))) else ""

    def flag(self, key: str) -> bool | None:
        """`None` if the key is missing or empty."""
        if (written := self.text(key).lower()) not in _FLAGS:
            raise ConfigError(f"{self.at(key)}: {key} must be true or false.")
        return _FLAGS[written]

    def at(self, key: str = "") -> Location:
        """The place of a key (the top of the file if it is missing), or of the body."""
        line = self.fields.get(_plain(key), Field("", 1)).line if key else self.line
        return Location.of(self.path, line)

    @property
    def lines(self) -> tuple[int, ...]:
        """The file's line for each line of the body."""
        return tuple(range(self.line, self.line + self.body.count("\n") + 1))


def _plain(key: str) -> str:
    return re.sub("[-_]", "", key.lower())


def read_document(path: Path) -> Document:
    text = read_text(path)
    if len(text) > MAX_DOCUMENT:
        raise ConfigError(f"{place(path, 1)}: is over {MAX_DOCUMENT:,} characters. Split it.")
    head, body, line = split_front_matter(text, place(path))
    if len(head) > MAX_FRONT_MATTER:
        raise ConfigError(
            f"{place(path, 1)}: the front matter is over {MAX_FRONT_MATTER:,} characters."
        )
    fields = {_plain(key): field for key, field in loose_fields(head, place(path)).items()}
    return Document(path, fields, body.rstrip(), line)
