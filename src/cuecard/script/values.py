"""The types of the language: converting to them, describing them, and printing their values."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from cuecard.core.state import to_text
from cuecard.script.source import quote
from cuecard.script.tree import Action, Constant, Expression, Reference, Script

# Each type's name in JSON Schema.
TYPES = {
    **dict.fromkeys(["string", "id", "date", "datetime", "time", "timestamp"], "string"),
    **dict.fromkeys(["number", "currency"], "number"),
    **dict.fromkeys(["integer", "long"], "integer"),
    "boolean": "boolean",
    "object": "object",
    "list": "array",
}
SYSTEM_VARIABLES = {
    **dict.fromkeys(["user_input", "current_modality", "current_connection"], "string"),
    "last_reply": "object",
    "uploaded_files": "list[object]",
}
_OF_VALUE = {str: "string", bool: "boolean", int: "number", float: "number"}
_OF_OPERATOR = {
    **dict.fromkeys(["not", "==", "!=", "<", "<=", ">", ">=", "is", "is not"], "boolean"),
    **dict.fromkeys(["-", "*", "/", "negate", "plus", "len"], "number"),
    "to_json": "string",
    "list": "list",
}


def type_of(node: Expression, script: Script, action: Action | None) -> str | None:
    """Its declared type, if that is plain to see. `@outputs` are those of `action`."""
    if isinstance(node, Constant):
        return _OF_VALUE.get(type(node.value))
    if isinstance(node, Reference):
        declared = {"variables": script.variables, "outputs": action.outputs if action else {}}
        if found := declared.get(node.namespace, {}).get(node.name):
            return found.type
        return SYSTEM_VARIABLES.get(node.name) if node.namespace == "system_variables" else None
    if node.operator == "+":
        sides = {type_of(side, script, action) for side in node.operands}
        return "string" if "string" in sides else "number" if sides == {"number"} else None
    return _OF_OPERATOR.get(node.operator)


def fits(given: str, wanted: str, exactly: bool) -> bool:
    """An object fits anything. Unless `exactly`, text and dates fit each other."""
    (kind, item), (wanted_kind, wanted_item) = split_type(given), split_type(wanted)
    if "object" in (kind, wanted_kind) or {kind, wanted_kind} <= {"number", "integer"}:
        return True
    if kind == wanted_kind == "array":
        return fits(item, wanted_item, exactly)
    alike = given == wanted or {given, wanted} in ({"id", "string"}, {"datetime", "timestamp"})
    return alike or (kind == wanted_kind and not exactly)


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
