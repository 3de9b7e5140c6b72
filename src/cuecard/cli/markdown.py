"""Markdown that arrives in pieces. Each block is rendered once, so the cost stays linear."""

import re
from copy import copy

from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown
from rich.segment import Segment
from rich.syntax import Syntax
from rich.text import Text

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_TAIL = 3000  # characters of an unfinished block that are drawn again and again
_LARGEST = 50_000  # characters of a block; a larger one is printed as it is
# Rich would leave out HTML and link definitions, but `List<T>` is part of the answer.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_parser.disable(["reference", "entity"])


class _Code(CodeBlock):
    """Code that needs no wrapping goes from the lexer to the screen, in half the time."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip().expandtabs(4)
        lexer = Syntax("", self.lexer_name).lexer
        if any(cell_len(line) > options.max_width for line in code.split("\n")):
            yield Syntax(code, self.lexer_name, theme=_THEME, word_wrap=True)
        elif lexer is None:
            yield Segment(code + "\n")
        else:
            for kind, text in lexer.get_tokens(code):
                yield Segment(text, _THEME.get_style_for_token(kind))


_THEME = Syntax.get_theme("ansi_dark")
_BLANK = Markdown("", justify="default", hyperlinks=False)  # making one builds a whole parser
_BLANK.elements = {**Markdown.elements, "fence": _Code, "code_block": _Code}  # type: ignore[misc]


class Blocks:
    """Cuts the text where a blank line, outside a fence, is followed by an unindented one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._pieces: list[str] = []  # of the unfinished line
        self._fence = self._opener = ""

    def feed(self, text: str) -> list[str]:
        """The blocks that `text` finishes."""
        finished = []
        *ends, rest = text.split("\n")
        for end in ends:
            line, self._pieces = "".join([*self._pieces, end]), []
            after_gap = self._lines and not self._lines[-1].strip()
            if after_gap and line[:1].strip() and not self._fence:
                finished.append("\n".join(self._lines))
                self._lines = []
            self._lines.append(line)
            if not self._fence and (opened := _FENCE.match(line)):
                self._fence, self._opener = opened[1], line
            elif self._fence and re.fullmatch(rf"\s*{self._fence}+\s*", line):
                self._fence = ""
        self._pieces.append(rest)
        return finished

    def finish(self) -> str:
        rest = "\n".join([*self._lines, "".join(self._pieces)])
        self._lines, self._pieces, self._fence = [], [], ""
        return rest

    def tail(self) -> str:
        """The end of the unfinished block, of a bounded size."""
        lines = [*self._lines[-100:], "".join([piece[-_TAIL:] for piece in self._pieces[-_TAIL:]])]
        text = "\n".join([line[-_TAIL:] for line in lines])[-_TAIL:]
        return f"{self._opener}\n{text}" if self._fence and self._opener not in text else text


def render(console: Console, text: str) -> list[list[Segment]]:
    """The lines of a block, with no blank ones around them."""
    plain = len(text) > _LARGEST or text.startswith("{")  # JSON is no Markdown
    lines = (not plain and _formatted(console, text)) or console.render_lines(Text(text), pad=False)
    for line in lines:
        while line and not line[-1].text.strip():
            line.pop()
    filled = [index for index, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _formatted(console: Console, text: str) -> list[list[Segment]] | None:
    """None if words would be lost, as from a table that is too wide or has a cell too many."""
    drawn = copy(_BLANK)
    drawn.parsed = _parser.parse(text)
    for block in drawn.parsed:
        block.tag = "h2" if block.tag == "h1" else block.tag  # which is not centred
        for token in block.children or ():
            if token.type == "softbreak":  # as in a poem or an address
                token.type = "hardbreak"
    lines = console.render_lines(drawn, pad=False)
    languages = [block.info for block in drawn.parsed if block.type == "fence"]
    kept = "".join([segment.text for line in lines for segment in line] + languages)
    return lines if sum(map(str.isalnum, kept)) >= sum(map(str.isalnum, text)) else None
