"""An answer's JSON Schema, in the narrow dialect that providers can enforce."""

from typing import Any

from cuecard.models.wire import Json

_KEPT = {"type", "title", "description", "enum", "const", "$ref", "required"}
_NESTED = {"properties", "$defs", "anyOf", "items"}
_IGNORED = {"additionalProperties", "$schema", "discriminator"}
_SHAPELESS = {"prefixItems", "patternProperties", "allOf", "oneOf", "definitions"}


def closed(schema: Json, require_all: bool = False) -> Json | None:
    """With closed objects, and limits moved to descriptions; the loop checks those afterwards.

    `None` if that would rule out right answers, as for a mapping with free keys.
    """
    try:
        return _closed(schema, require_all) if schema.get("type") == "object" else None
    except ValueError:
        return None


def _closed(schema: Any, require_all: bool) -> Json:
    if not isinstance(schema, dict) or schema.keys() & _SHAPELESS:
        raise ValueError
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    result = {key: value for key, value in schema.items() if key in _KEPT}
    if limits := [f"{k}: {v}" for k, v in schema.items() if k not in _KEPT | _NESTED | _IGNORED]:
        result["description"] = f"{schema.get('description', '')} ({', '.join(limits)})".strip()
    kinds = str(schema.get("type", ""))
    if not kinds and all(isinstance(v, str) for v in schema.get("enum") or [schema.get("const")]):
        result["type"] = "string"
    elif not kinds and not schema.keys() & {"anyOf", "enum", "const"}:
        raise ValueError
    if "object" in kinds:
        if "properties" not in schema or schema.get("additionalProperties"):
            raise ValueError
        result["additionalProperties"] = False
        if require_all:
            result["required"] = list(schema["properties"])
    if "array" in kinds:
        result["items"] = _closed(schema.get("items"), require_all)
    if "anyOf" in schema:
        result["anyOf"] = [_closed(option, require_all) for option in schema["anyOf"]]
    for key in ("properties", "$defs"):
        if key in schema:
            result[key] = {name: _closed(s, require_all) for name, s in schema[key].items()}
    return result


def is_recursive(schema: Json) -> bool:
    left = {name: str(inner) for name, inner in schema.get("$defs", {}).items()}
    while leaves := [n for n, text in left.items() if not any(f"/{o}'" in text for o in left)]:
        left = {name: text for name, text in left.items() if name not in leaves}
    return bool(left) or "'$ref': '#'" in str(schema)


def openai_format(schema: Json, try_strict: bool) -> Json:
    strict = try_strict and closed(schema, require_all=True)
    return {"name": "answer", "schema": strict or schema, "strict": bool(strict)}
