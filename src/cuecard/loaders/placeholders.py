"""Braces that will not do what their author meant."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import islice

from cuecard.core.errors import did_you_mean
from cuecard.prompt.template import Template

PASTED = 4000  # characters; a file this long with no front matter was likely written elsewhere
MOST = 50  # warnings about one text
_CODE = re.compile(r"```.*?(?:```|\Z)|~~~.*?~~~|`[^`\n]*`", re.DOTALL)
# What stands before or after braces in JSX, an import, an f-string, a route or LaTeX.
_CODE_BEFORE = re.compile(r"(?:\w=|[/(]|\\[a-z]+|\b(?:import|const|let) |\bf[\"'][^\"'\n]*)\Z")
_CODE_AFTER = re.compile(r" ?(?:=|;|</[a-z]\w*>.*[;)]$)", re.MULTILINE)
# Braces around a name or two, which are sent as text only because of how they are spelled.
_NEAR_MISS = re.compile(
    r"(?<![${])\{(?P<double>\{)? ?(?:!@variables\.|[?$])?(?:(?P<scope>[A-Za-z]{2,7}): ?)?"
    r"(?P<key>[^\W\d]\w*+(?:[-. ]\w++){0,2}+) ?(?P<optional>\?)? ?\}(?(double)\})"
)


def in_code(template: Template, declared: Collection[str]) -> Iterator[tuple[int, str]]:
    """The offset and text of each placeholder that is more likely a part of a code sample."""
    text = template.text
    is_pasted = len(text) > PASTED and template.lines[:1] == (1,) and text.count("\n") > 1
    spans, span = _CODE.finditer(text), (0, 0)
    for key, optional, at in template.placeholders:
        written = f"{{{key}}}"
        while span[1] <= at:
            span = found.span() if (found := next(spans, None)) else (len(text), len(text) + 1)
        if optional or key in declared or ":" in key:
            continue
        fenced = span[0] <= at
        if fenced and re.fullmatch(rf"```\w*\s*{re.escape(written)}\s*```", text[slice(*span)]):
            continue  # the fence only sets the value apart
        if (
            fenced
            or is_pasted
            or _CODE_BEFORE.search(text, max(at - 80, 0), at)
            or _CODE_AFTER.match(text, at + len(written), at + 200)
        ):
            yield at, written


def mistyped(text: str, uses: Counter[str], declared: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each placeholder as written, with what is odd about it."""
    matches = {found[0]: found for found in _NEAR_MISS.finditer(_CODE.sub("", text))}
    for written, found in islice(matches.items(), 20 * MOST):
        if used := Template(written).placeholders:
            key = used[0].key
            likelier = [*declared, *[other for other in uses if uses[other] > uses[key]]]
            if key not in declared and (hint := did_you_mean(key, _alike(key, likelier))):
                yield written, f"is not declared, but is very like another key.{hint}"
        elif not (found["double"] and Template(written[1:-1]).placeholders):  # an escape
            scope = get_close_matches((found["scope"] or "").lower(), ("app", "user", "temp"), 1)
            if found["scope"] and not scope:
                continue  # more likely CSS, or an example of a format
            key = ":".join([*scope, re.sub("[- ]", "_", found["key"])])
            yield written, f"is sent as it is. Did you mean {{{key}{found['optional'] or ''}}}?"


def _alike(key: str, others: list[str]) -> list[str]:
    """Those that differ from `key` as a slip of the fingers would, and not by a number."""
    letters = Counter(key.casefold())
    return [
        other
        for other in others
        if len(key) > 3
        and abs(len(other) - len(key)) < 2
        and not key[-1].isdigit()
        and (letters - Counter(other.casefold())).total() < 2
    ]
