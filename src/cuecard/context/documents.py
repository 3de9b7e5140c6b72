"""Markdown files with front matter, as people write it for agents."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml
from frontmatter.default_handlers import YAMLHandler

from cuecard.core.errors import ConfigError
from cuecard.core.files import place, read_text

MAX_DOCUMENT = 2**20  # characters
MAX_FRONT_MATTER = 16_000
_KEY = re.compile(r"""["']?(\w[\w.-]*)["']?[ \t]*:(.*)""")
_STRINGS_ONLY = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Field(NamedTuple):
    """One key's value. Much front matter is not valid YAML, so each is read on its own."""

    raw: str
    line: int

    @property
    def text(self) -> str:
        """The value on one line: what YAML makes of it if that is text, or else as written."""
        try:
            value = yaml.load(f"value: {self.raw}", _STRINGS_ONLY)["value"]
        except (yaml.YAMLError, RecursionError):
            value = None
        return " ".join((value if isinstance(value, str) else self.raw).split())


class Document(NamedTuple):
    path: Path
    fields: dict[str, Field]  # by key, in lower case and without `-` or `_`
    body: str
    line: int  # where the body begins

    def text(self, key: str) -> str:
        return self.fields[key].text if key in self.fields else ""

    def at(self, key: str = "") -> str:
        """The place of a key (the top of the file if it is missing), or of the body."""
        line = self.fields.get(key, Field("", 1)).line if key else self.line
        return place(self.path, line)


def read_document(path: Path) -> Document:
    text = read_text(path)
    if len(text) > MAX_DOCUMENT:
        raise ConfigError(f"{place(path, 1)}: is over {MAX_DOCUMENT:,} characters. Split it.")
    handler, body, fields = YAMLHandler(), text, {}
    if handler.detect(text.lstrip()):
        try:
            head, body = handler.split(text.lstrip())
        except ValueError:
            raise ConfigError(f"{place(path, 1)}: end the front matter with a --- line.") from None
        if len(head) > MAX_FRONT_MATTER:
            raise ConfigError(
                f"{place(path, 1)}: the front matter is over {MAX_FRONT_MATTER:,} characters."
            )
        fields = _fields(path, head, text.count("\n", 0, text.index(head)) + 1)
    start = len(text) - len(body.lstrip())
    return Document(path, fields, body.strip(), text.count("\n", 0, start) + 1)


def _fields(path: Path, head: str, first: int) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    key = ""
    for number, line in enumerate(head.split("\n"), first):
        if not line.strip() or line.startswith("#"):
            continue
        if match := _KEY.match(line):
            key = re.sub("[-_]", "", match[1].lower())
            fields[key] = Field(match[2].strip(), number)
        elif key and (line[0].isspace() or line[0] in "-]"):
            fields[key] = fields[key]._replace(raw=f"{fields[key].raw}\n{line}")
        else:
            raise ConfigError(f"{place(path, number)}: front matter lines read 'key: value'.")
    return fields
