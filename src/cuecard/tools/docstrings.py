"""Parts a docstring into what it says of each parameter and all the rest, losing no word."""

import inspect
import re
from collections.abc import Collection

_HEADING = re.compile(
    r"(?:#+ *|\*\*)?(?:(?:keyword|other) )?(?:args|arguments|param(?:eter)?s|kwargs)\W*", re.I
)
_RULE = re.compile(r"[-=]{3,}")
_NAME = r"[`*\\]*(?P<name>\w+)[`*]*"
_GOOGLE = re.compile(rf"(?:[-*] +)?{_NAME} *(?:\((?P<kind>.*?)\))? *(?::| --? )(?P<text>.*)")
_NUMPY = re.compile(rf"{_NAME}(?: *: *(?P<kind>.*))?(?P<text>)")
_SPHINX = re.compile(
    rf"[:@](?:param(?:eter)?|arg(?:ument)?|keyword) +(?:(?P<kind>[^:]+) )?{_NAME} *:(?P<text>.*)"
)


def split_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text without its entries for `names`, and those entries. Any of the usual styles."""
    lines = text.split("\n")
    kept: list[str] = []
    entries: dict[str, str] = {}
    style, heading, at = _SPHINX, [], 0  # a heading is kept only if something stays under it
    margin = 0
    while at < len(lines):
        line, words = lines[at], lines[at].strip()
        at += 1
        underlined = at < len(lines) and bool(_RULE.fullmatch(lines[at].strip()))
        if _HEADING.fullmatch(words):
            style, heading = _NUMPY if underlined else _GOOGLE, lines[at - 1 : at + underlined]
            at += underlined
            margin = next((_indent(each) for each in lines[at:] if each.strip()), 0)
            continue
        if words and (underlined or _indent(line) < margin):
            style, heading, margin = _SPHINX, [], 0
        entry = (_indent(line) == margin and style.fullmatch(words)) or _SPHINX.fullmatch(words)
        if entry and entry["name"] in names:
            start = at
            while at < len(lines) and (not lines[at].strip() or _indent(lines[at]) > _indent(line)):
                at += 1
            while at > start and not lines[at - 1].strip():
                at -= 1
            said = inspect.cleandoc("\n".join([entry["text"], *lines[start:at]])).strip()
            if entry["kind"] and not _is_bare_type(entry["kind"]):
                said = f"({entry['kind']}) {said}".strip()
            heading = heading if margin else []  # nothing is indented under it
            entries[entry["name"]] = f"{entries.get(entry['name'], '')} {said}".strip()
        elif words:
            kept += [*heading, line]
            heading = []
        elif kept and kept[-1]:
            kept.append("")
    return "\n".join(kept).strip(), entries


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_bare_type(text: str) -> bool:
    """The schema says as much, unlike for `{'asc', 'desc'}` or `int, in cents`."""
    return bool(re.fullmatch(r"(?:str|int|float|bool|list|dict)(?:, optional)?", text.strip()))
