"""Compares a request with one that the first release recorded, on what the two have in common.

That release ordered sections differently, wrote schemas and failures in other words, and did not
record the model. None of that is the author's doing, so none of it fails a replay.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec

from cuecard.testing.checks import show

_BLOCK = re.compile(r"^\[([a-z_]+|result of [^\]\n]+)\](?=\s|$)", re.MULTILINE)
_CUECARDS_OWN = {"tools", "sub_agents", "planning", "plan", "correction", "model", "extra"}
_MESSAGES = ("user", "assistant", "call", "result of ")
_FAILED = re.compile(r"(Error|Not run|Denied|Interrupted):")


def comparable(lines: list[str]) -> list[str]:
    _, *pieces = _BLOCK.split("\n".join(lines))
    told, said = list[str](), list[str]()
    for name, text in zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True):
        if name == "tool":
            description, _, schema = text.rpartition(f"\n{text.partition(':')[0]} takes ")
            first_paragraph = (description or text).partition("\n\n")[0]
            text = f"{first_paragraph}\n{_fields(schema) if description else ''}"
        elif name == "output_schema":
            text = _fields(text)
        elif name.startswith("result of ") and (failed := _FAILED.match(text)):
            text = failed[1]
        if name not in _CUECARDS_OWN:
            (said if name.startswith(_MESSAGES) else told).append(f"[{name}] {text}".strip())
    return "\n".join([*sorted(told), *said]).split("\n")


def _fields(schema: str) -> str:
    """The name, plain type and description of each."""
    with suppress(msgspec.DecodeError):
        fields = msgspec.json.decode(schema, type=dict[str, Any]).get("properties", {})
        return show({name: _summary(field) for name, field in fields.items()})
    return schema


def _summary(field: Any) -> list[Any]:
    kind, description = [isinstance(field, dict) and field.get(k) for k in ("type", "description")]
    is_plain = kind in ("string", "integer", "number", "boolean") and "enum" not in field
    return [kind if is_plain else None, description or None]
