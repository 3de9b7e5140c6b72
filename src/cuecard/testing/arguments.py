"""Finds an argument under `not_called` that the tool cannot be given, and so can never match."""

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from cuecard.core.state import to_text
from cuecard.core.yaml_reader import Node
from cuecard.testing.checks import show

Schema = Mapping[str, Any]
_KINDS: dict[str, tuple[Any, str]] = {  # by a schema's format or type
    "integer": (int, "a whole number"),
    "number": (float, "a number"),
    "decimal": (Decimal, "a number"),
    "date": (date, "a date"),
    "date-time": (datetime, "a date with a time"),
    "time": (time, "a time"),
    "duration": (timedelta, "a duration"),
    "uuid": (UUID, "a UUID"),
}
_DECIMAL = [{"type": "number"}, {"type": "string"}]  # as a model is told of one


def misfit(node: Node, schema: Any, root: Schema) -> str | None:
    """Why no value of `schema`, a part of the tool's `root`, is what `node` says. Else `None`."""
    if not isinstance(schema, Mapping) or (value := node.read()) is None:
        return None
    if "$ref" in schema:
        return misfit(node, root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        options = [{"type": "number"}] if options == _DECIMAL else options
        reasons = [misfit(node, one, root) for one in options if one != {"type": "null"}]
        return reasons[0] if reasons and all(reasons) else None
    if "enum" in schema and to_text(value) not in map(to_text, schema["enum"]):
        return None if value in schema["enum"] else f"it is one of {show(schema['enum'])}"
    match schema.get("type"), node.value:
        case "array", list(items):
            return next(filter(None, [misfit(x, schema.get("items"), root) for x in items]), None)
        case "object", dict(fields):
            return next(filter(None, [_field(k, v, schema, root) for k, v in fields.items()]), None)
        case "array", _:
            return "it is a list"
        case "object", _:
            return "it is a mapping"
        case "boolean", _:
            return None if isinstance(value, bool) else "it is true or false"
        case "string", str(text) if "format" not in schema:
            return None if to_text(value) == text else f"it is text, so put {text} in quotes"
        case str(kind), _:
            return _scalar(value, schema.get("format", kind))
    return None


def _field(name: str, node: Node, schema: Schema, root: Schema) -> str | None:
    known, others = schema.get("properties", {}), schema.get("additionalProperties")
    if known and name not in known and not others:
        return f"its fields are {', '.join(known)}"
    return misfit(node, known.get(name, others), root)


def _scalar(value: Any, kind: str) -> str | None:
    if isinstance(value, list | dict):
        return "it is a single value"
    wanted, words = _KINDS.get(kind, (Any, ""))
    try:
        msgspec.convert(value, wanted, strict=False)
    except msgspec.ValidationError:
        return f"it is {words}"
    return None
