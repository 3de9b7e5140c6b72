"""Parts a Markdown file into its front matter and its body."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from frontmatter.default_handlers import YAMLHandler

from cuecard.core.errors import ConfigError
from cuecard.core.files import FileError
from cuecard.core.yaml_reader import Document, Node

_KEY = re.compile(r"""["']?(\w[\w.-]*)["']?[ \t]*:(.*)""")
_WORDS = re.compile(r"\w[\w ,./()-]*")


class Field(NamedTuple):
    """One key's value. Other products take front matter that is not YAML, so each stands alone."""

    raw: str
    line: int

    def node(self, file: str) -> Node | None:
        """What YAML makes of it, if anything."""
        with suppress(FileError):
            document = Document(f"value: {self.raw}", file, self.line)
            if not document.errors and list(document.root.keys) == ["value"]:
                return document.root["value"]
        return None

    @property
    def text(self) -> str:
        """The value on one line: what YAML makes of it if that is text, or else as written."""
        if _WORDS.fullmatch(self.raw):  # as most are, and parsing is slow for hundreds of files
            return " ".join(self.raw.split())
        value = node.value if (node := self.node("")) else None
        return " ".join((value if isinstance(value, str) else self.raw).split())


def split_front_matter(text: str, file: str) -> tuple[str, str, int]:
    """The front matter, the body, and the line on which the body begins.

    Blank lines lead the front matter, so that its line numbers are those of the file.
    """
    head, body, handler = "", text, YAMLHandler()
    if handler.detect(trimmed := text.lstrip()):
        try:
            keys, body = handler.split(trimmed)
        except ValueError:
            problem = "the front matter is never closed. End it with a line of ---."
            raise ConfigError(f"{file}:1: {problem}") from None
        head = "\n" * text.count("\n", 0, len(text) - len(trimmed) + trimmed.index(keys)) + keys
    body = body.lstrip("\n")
    return head, body, text.count("\n", 0, len(text) - len(body)) + 1


def loose_fields(
    head: str, file: str, runs_on: Callable[[str, str], bool] = lambda last, key: False
) -> dict[str, Field]:
    """`runs_on` says if a line that starts with a key, or with none, belongs to the last key."""
    found: dict[str, tuple[int, list[str]]] = {}
    last = ""
    for number, line in enumerate(head.split("\n"), 1):
        match = _KEY.match(line)
        if last and (line[:1] in " \t-]" or runs_on(last, match[1] if match else "")):
            found[last][1].append(line)
        elif match:
            found[last := match[1]] = number, [match[2].strip()]
        elif line.strip() and not line.startswith("#"):
            raise ConfigError(f"{file}:{number}: front matter lines read 'key: value'.")
    return {key: Field("\n".join(rows).rstrip(), line) for key, (line, rows) in found.items()}
