"""JSON Schemas of tools and answers, in the dialects that providers take."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from cuecard.models.wire import Json

_NAMED = ("properties", "$defs", "definitions")  # keywords that hold schemas, by name,
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")  # in a list,
_SINGLE = ("items", "additionalProperties")  # or alone
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}

_KEPT = {
    "type",
    "title",
    "description",
    "enum",
    "$ref",
    "required",
    "properties",
    "$defs",
    "anyOf",
    "items",
}
_IGNORED = {"additionalProperties", "$schema", "discriminator"}
_SHAPELESS = {"prefixItems", "patternProperties", "allOf", "oneOf", "definitions"}
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not")
MAX_OPTIONAL, MAX_UNIONS = 24, 16  # properties in a schema that Claude enforces


def for_tool(schema: Json) -> Json:
    """A plain object, since one tool with `anyOf` at its root fails every call of its agent.

    The condition goes into the description. The tool itself still checks it.
    """
    root = {"type": "object", "properties": {}} | schema
    if conditions := {key: root.pop(key) for key in _NOT_AT_ROOT if key in root}:
        for option in _inner(conditions):
            root["properties"] = option.get("properties", {}) | root["properties"]
        rule = f"The arguments must also fit: {json.dumps(conditions, ensure_ascii=False)}"
        root["description"] = f"{root.get('description', '')} {rule}".strip()
    whole: Json = _with_items(root)
    return whole


def plain_keys(schema: Json) -> dict[str, str]:
    """A stand-in for each parameter, such as `größe` or `$top`, whose name Claude would refuse."""
    properties, plain = schema.get("properties", {}), dict[str, str]()
    for key in properties:
        if not re.fullmatch(r"[\w.-]{1,64}", key, re.ASCII):
            bare = unicodedata.normalize("NFKD", key.casefold()).encode("ascii", "ignore").decode()
            stem = name = "_".join(re.findall(r"\w+", bare))[:56] or "value"
            number = 1
            while name in properties or name in plain.values():
                name = f"{stem}_{(number := number + 1)}"
            plain[key] = name
    return plain


def with_plain_keys(schema: Json) -> Json:
    """Each stand-in's description begins with the real name, which may say what it means."""
    if not (plain := plain_keys(schema)):
        return schema
    properties = {}
    for key, inner in schema["properties"].items():
        if key in plain and isinstance(inner, dict):
            inner = inner | {"description": f"({key}) {inner.get('description', '')}".strip()}
        properties[plain.get(key, key)] = inner
    required = [plain.get(key, key) for key in schema.get("required", ())]
    return schema | {"properties": properties, "required": required}


def _with_items(schema: Any) -> Any:
    """OpenAI refuses an array that does not say what its items are, even if they are anything."""
    if not isinstance(schema, dict):
        return schema
    schema = _mapped(schema, _with_items)
    kinds = schema.get("type")
    is_array = "array" in kinds if isinstance(kinds, list) else kinds == "array"
    if is_array and isinstance(items := schema.get("items", True), bool):
        if not items:
            schema.setdefault("maxItems", len(schema.get("prefixItems", ())))
        schema["items"] = {}
    return schema


def for_gemini(schema: Any) -> Any:
    """Without titles, which can make Gemini garble a call."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in ("title", "$schema")}
    return _plain(_mapped(kept, for_gemini))


def for_openai(schema: Json, try_strict: bool) -> Json:
    strict = try_strict and _enforceable(schema, require_all=True)
    return {"name": "answer", "schema": strict or _with_items(schema), "strict": bool(strict)}


def for_claude(schema: Json) -> Json | None:
    """`None` if the API could not enforce it."""
    if _is_recursive(schema) or not (closed := _enforceable(schema, require_all=False)):
        return None
    optional = unions = 0
    pending = [closed]
    while pending:
        pending += _inner(part := pending.pop())
        optional += len(part.get("properties", {}).keys() - part.get("required", ()))
        unions += "anyOf" in part or isinstance(part.get("type"), list)
    fits = optional <= MAX_OPTIONAL and unions <= MAX_UNIONS
    return {"type": "json_schema", "schema": closed} if fits else None


def _enforceable(schema: Json, require_all: bool) -> Json | None:
    """With closed objects, and limits moved to descriptions; the loop checks those afterwards.

    `None` if that would rule out right answers, as for a mapping with free keys.
    """

    def close(given: Any) -> Json:
        if not isinstance(given, dict) or given.keys() & _SHAPELESS:
            raise ValueError
        given = _plain(given)
        result = _mapped({key: value for key, value in given.items() if key in _KEPT}, close)
        if limits := [f"{k}: {v}" for k, v in given.items() if k not in _KEPT | _IGNORED]:
            result["description"] = f"{given.get('description', '')} ({', '.join(limits)})".strip()
        kinds = given.get("type", "")
        if not given.keys() & {"type", "anyOf", "$ref"} or (
            "array" in kinds and "items" not in given
        ):
            raise ValueError
        if "object" in kinds:
            if "properties" not in given or given.get("additionalProperties"):
                raise ValueError
            result["additionalProperties"] = False
            if require_all:
                result["required"] = list(given["properties"])
        return result

    try:
        return close(schema) if schema.get("type") == "object" and "anyOf" not in schema else None
    except ValueError:
        return None


def _plain(schema: Json) -> Json:
    """The same meaning, with no `const`, no `enum` without a type and nothing beside a `$ref`."""
    schema = dict(schema)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    kinds = list(dict.fromkeys(_TYPES.get(type(value)) for value in schema.get("enum", ())))
    if kinds and all(kinds):
        schema.setdefault("type", kinds if kinds[1:] else kinds[0])
    if "$ref" in schema and len(schema) > 1 and "anyOf" not in schema:
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    return schema


def _mapped(schema: Json, change: Callable[[Any], Any]) -> Json:
    """With `change` made to each schema that it directly holds."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            result[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _LISTED and isinstance(value, list):
            result[key] = [change(inner) for inner in value]
        elif key in _SINGLE:
            result[key] = change(value)
    return result


def _inner(schema: Json) -> Iterator[Json]:
    found: list[Any] = []
    _mapped(schema, found.append)
    return (inner for inner in found if isinstance(inner, dict))


def _is_recursive(schema: Json) -> bool:
    left = {name: str(inner) for name, inner in schema.get("$defs", {}).items()}
    while leaves := [n for n, text in left.items() if not any(f"/{o}'" in text for o in left)]:
        left = {name: text for name, text in left.items() if name not in leaves}
    return bool(left) or "'$ref': '#'" in str(schema)
