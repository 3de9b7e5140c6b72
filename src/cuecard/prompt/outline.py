"""What a line of a prompt stands under: headings and tags, then lead-ins and indentation."""

import re
from typing import Literal, NamedTuple
from zlib import crc32

MARKUP = re.compile(
    r"(?P<heading>#{1,6}(?=\s)|\*\*[^*\n]+\*\*:?\s*$|.+\n\s*(?:={3,}|-{3,})\s*$)"
    r"|<(?P<tag>[\w-]+)(?:\s[^<>]*)?(?<!/)>\s*$|</(?P<close>[\w-]+)>\s*$"
    r"|(?P<item>[-*+•>]\s|\d+[.)]\s|[^\W\d][\w -]{0,30}: )"
)
_MAX_DEPTH = 12
_UNNUMBERED = 7  # the level of a bold or underlined heading


class _Scope(NamedTuple):
    kind: Literal["heading", "tag", "lead-in", "indent"]
    text: str
    level: int = 0  # of a heading, or the indentation of a lead-in
    tag: str = ""


class Outline:
    def __init__(self, heading: str) -> None:
        self._open: list[_Scope] = []
        self._placed: tuple[tuple[str, ...], int] = (), 0
        self._before = ""  # the block before, unless that was a heading or a tag
        self._shape: tuple[int, str | None] = 0, None  # its indentation and kind
        if heading:
            self.place(heading)

    def place(self, block: str) -> tuple[tuple[str, ...], int]:
        """What this block stands under, with a hash of that. Blocks are given in order."""
        text = block.lstrip()
        indent = len(block) - len(text)
        markup = MARKUP.match(text)
        kind = markup.lastgroup if markup else None
        before, self._before = self._before, text if kind in (None, "item") else ""
        leads_in = before.endswith(":") and self._shape[1] is None
        if before and (indent, kind) == self._shape and not leads_in:  # a sibling, as most are
            return self._placed
        depth = 0
        if markup and kind == "heading":
            depth = len(markup["heading"]) if text[0] == "#" else _UNNUMBERED
        while self._open and _ends(self._open[-1], depth, indent, kind == "item"):
            self._open.pop()
        if before and not depth and (leads_in or indent > self._shape[0]):
            self._push(_Scope("lead-in" if leads_in else "indent", before, self._shape[0]))
        under = tuple([scope.text for scope in self._open])
        self._placed = under, crc32("\n".join(under).encode())
        # A lead-in reaches over a whole list, but over only one block of prose.
        self._shape = indent, "led" if leads_in and kind is None else kind
        if depth:
            self._push(_Scope("heading", text, depth))
        elif markup and kind == "tag":
            self._push(_Scope("tag", text, tag=markup["tag"]))
        elif markup and markup["close"] in (tags := [scope.tag for scope in self._open]):
            del self._open[tags.index(markup["close"]) :]
        return self._placed

    def _push(self, scope: _Scope) -> None:
        if len(self._open) < _MAX_DEPTH:
            self._open.append(scope)


def _ends(scope: _Scope, depth: int, indent: int, listed: bool) -> bool:
    """Whether a block ends `scope`. `depth` is its level if it is a heading."""
    if scope.kind == "tag":
        return False
    if scope.kind == "heading":
        return 0 < depth <= scope.level
    if depth or indent < scope.level:
        return True
    return indent == scope.level and not (scope.kind == "lead-in" and listed)
