"""The blocks that a report is made of, as Markdown and as HTML. Their text always stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Literal, NamedTuple

Tone = Literal["plain", "good", "bad", "unsure", "faint"]
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$]")
_LONGEST_MARKDOWN = 60_000  # characters; GitHub refuses a comment of over 65,536


class Heading(NamedTuple):
    text: str
    level: int
    tone: Tone = "plain"


class Text(NamedTuple):
    text: str
    tone: Tone = "plain"


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int  # columns, after which come figures


class Code(NamedTuple):
    diff: str


class SideBySide(NamedTuple):
    title: str
    source: str
    sides: Sequence[tuple[str, Tone, str]]  # each with its title and its text


class Chart(NamedTuple):
    """Only HTML draws it."""

    title: str
    rows: Sequence[tuple[str, float, float, float]]  # a label, a share, and its interval
    signed: bool


class Passage(NamedTuple):
    text: str
    label: str
    source: str
    tokens: int
    remark: str
    tone: Tone
    strength: float  # of its colour, up to 1

    def excerpt(self, width: int) -> str:
        text = " ".join(self.text.split())
        return text if len(text) <= width else f"{text[: width - 1]}…"


class Marked(NamedTuple):
    passages: Sequence[Passage]


Block = Heading | Text | Table | Code | SideBySide | Chart | Marked


def to_markdown(blocks: Iterable[Block]) -> str:
    pieces, room = list[str](), _LONGEST_MARKDOWN
    for piece in filter(None, map(_markdown, blocks)):
        if len(piece) > room:
            piece = "Too long for a comment: see the HTML report."
        if piece not in pieces[-1:]:
            pieces.append(piece)
            room -= len(piece) + 2
    return "\n\n".join(pieces) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * (level + 1)} {_inline(text)}"
        case Text(text, tone):
            return f"> {_inline(text)}" if tone == "unsure" else _inline(text)
        case Table(head, rows, words):
            rule = ["---"] * words + ["---:"] * (len(head) - words)
            cells = [map(_inline, head), rule, *[map(_inline, row) for row in rows]]
            return "\n".join([f"| {' | '.join(row)} |" for row in cells])
        case Code(diff):
            return _fenced(diff, "diff")
        case SideBySide(title, source, sides):
            summary = _no_mention(escape(" ".join(f"{title} ({source})".split())))
            body = "\n\n".join([f"{_inline(name)}\n\n{_fenced(text)}" for name, _, text in sides])
            return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
        case Marked(passages):
            table = [
                (p.source, p.label, p.excerpt(70), p.remark, f"{p.tokens:,}") for p in passages
            ]
            return _markdown(Table(["Source", "Verdict", "Text", "Why", "Tokens"], table, 4))
    return ""


def _inline(text: str) -> str:
    return _no_mention(_MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def _no_mention(text: str) -> str:
    return text.replace("@", "@\u2060")


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"


def to_html(blocks: Iterable[Block]) -> str:
    first, *others = blocks
    assert isinstance(first, Heading)
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    body = "\n".join(map(_html, [first, *others]))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(first.text)}</title>
<style>
{style}</style>
<main>
{body}
</main>
</html>
"""


def _html(block: Block) -> str:
    match block:
        case Heading(text, level, tone):
            return f'<h{level} class="{tone}">{escape(text)}</h{level}>'
        case Text(text, tone):
            return f'<p class="{tone}">{escape(text)}</p>'
        case Table(head, rows, words):
            body = "".join([_row("th", head, words), *[_row("td", row, words) for row in rows]])
            return f'<div class="wide"><table>{body}</table></div>'
        case Code(diff):
            tones = {"+": "good", "-": "bad", "@": "faint"}
            lines = [
                f'<span class="{tones.get(line[:1], "plain")}">{escape(line)}</span>'
                for line in diff.replace("\r", "").split("\n")
            ]
            return f'<pre class="diff">{"".join(lines)}</pre>'
        case SideBySide(title, source, sides):
            halves = [
                f'<div><b class="{tone}">{escape(name)}</b>'
                f'<pre dir="auto">{escape(text)}</pre></div>'
                for name, tone, text in sides
            ]
            return (
                f'<details open><summary>{escape(title)} <span class="faint">{escape(source)}'
                f'</span></summary><div class="sides">{"".join(halves)}</div></details>'
            )
        case Marked(passages):
            return "\n".join(
                [
                    f'<div class="passage {p.tone}" style="--strength:{max(p.strength, 0.2):.2f}">'
                    f'<pre dir="auto">{escape(p.text)}</pre><small><b>{p.label}</b> · '
                    f"{escape(p.source)} · {p.tokens:,} tokens<br>{escape(p.remark)}</small></div>"
                    for p in passages
                ]
            )
        case Chart(title):
            return f"<figure><figcaption>{title}</figcaption>{''.join(_chart(block))}</figure>"


def _row(tag: str, cells: Sequence[str], words: int) -> str:
    kinds = ["words"] * words + ["figure"] * (len(cells) - words)
    pairs = zip(kinds, cells, strict=True)
    return "<tr>" + "".join([f'<{tag} class="{k}">{escape(c)}</{tag}>' for k, c in pairs]) + "</tr>"


def _chart(chart: Chart) -> Iterator[str]:
    """Positions are percentages, so that it fits any width and its text keeps its size."""
    reach = max([abs(end) for _, _, *ends in chart.rows for end in ends])
    top = next(t for t in (0.04, 0.1, 0.2, 0.4, 0.6, 1.0) if t >= reach) if chart.signed else 1.0
    bottom, height = -top if chart.signed else 0.0, 44 * len(chart.rows) + 4

    def x(share: float) -> str:
        return f"{4 + 92 * (share - bottom) / (top - bottom):.2f}%"

    def shown(share: float) -> str:
        return f"{share * 100:+.0f}".replace("+0", "0") if chart.signed else f"{share:.0%}"

    yield f'<svg role="img" aria-label="{chart.title}" width="100%" height="{height + 20}">'
    for tick in [bottom + (top - bottom) * step / 4 for step in range(5)]:
        kind = "zero" if chart.signed and abs(tick) < 1e-9 else "grid"
        yield f'<line class="{kind}" x1="{x(tick)}" x2="{x(tick)}" y1="0" y2="{height}"/>'
        yield f'<text class="tick" x="{x(tick)}" y="{height + 16}">{shown(tick)}</text>'
    for number, (label, share, low, high) in enumerate(chart.rows):
        y = 44 * number + 32
        tone = (
            "plain" if not chart.signed else "good" if low > 0 else "bad" if high < 0 else "unsure"
        )
        anchor = "start" if share < (top + bottom) / 2 else "end"
        yield f'<text x="{x(share)}" y="{y - 13}" text-anchor="{anchor}">'
        yield f"{escape(label)}: {shown(share)}</text>"
        yield f'<g class="mark {tone}"><line x1="{x(low)}" x2="{x(high)}" y1="{y}" y2="{y}"/>'
        yield f'<circle cx="{x(share)}" cy="{y}" r="6"/></g>'
    yield "</svg>"
