"""The types of the language: converting to them, describing them, and printing their values."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from cuecard.core.state import to_text
from cuecard.script.source import quote

# Each type's name in JSON Schema.
TYPES = {
    **dict.fromkeys(["string", "id", "date", "datetime", "time", "timestamp"], "string"),
    **dict.fromkeys(["number", "currency"], "number"),
    **dict.fromkeys(["integer", "long"], "integer"),
    "boolean": "boolean",
    "object": "object",
    "list": "array",
}


def split_type(declared: str) -> tuple[str, str]:
    """The JSON type, and for a list the declared type of its items."""
    name, _, item = declared.partition("[")
    return TYPES[name], item.removesuffix("]") or "object"


def schema_of(declared: str) -> dict[str, Any]:
    kind, item = split_type(declared)
    return {"type": kind, "items": schema_of(item)} if kind == "array" else {"type": kind}


def convert(declared: str, value: Any) -> Any:
    """The value as that type, or a `ValueError`. `None` is of every type."""
    kind, item = split_type(declared)
    if value is None:
        return None
    if kind == "string":
        return show(value)
    meant = decoded(value.lower() if kind == "boolean" and isinstance(value, str) else value)
    if kind == "object":  # any structure
        return meant if isinstance(meant, dict | list) else value
    if kind == "array" and (isinstance(meant, list | tuple) or meant == {}):
        return [convert(item, each) for each in meant]
    if kind == "boolean" and meant in (True, False):
        return bool(meant)
    number = as_number(value) if kind in ("number", "integer") else None
    if number is not None and (kind == "number" or isinstance(number, int)):
        return number
    raise ValueError(f"{quote(show(value))} is not of type {declared}")


def as_number(value: Any) -> int | float | None:
    """A number, from itself or from its text. A whole one is an `int`."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return as_number(kind(value))
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    return value if type(value) is int else None


def show(value: Any) -> str:
    """A value in a prompt. A float has 15 digits, so that 0.1 + 0.2 reads as 0.3."""
    if isinstance(value, bool):
        return str(value)
    return f"{value:.15g}" if isinstance(value, float) else to_text(value)


def decoded(value: Any) -> Any:
    """What a text stands for if it is JSON, and otherwise the value itself."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value
