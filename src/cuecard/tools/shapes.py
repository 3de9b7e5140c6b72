"""Types as JSON Schema for the model, and the model's JSON back as values of those types."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, get_args

import msgspec

from cuecard.core.errors import ConfigError, needs_extra

Schema = dict[str, Any]
REQUIRED = inspect.Parameter.empty


class Shape(NamedTuple):
    schema: Schema
    parse: Callable[[str], Any]  # raises a ValueError that says what is wrong


def shape_of(kind: Any) -> Shape:
    """The shape of a dataclass, a msgspec or pydantic type, any annotation, or a JSON Schema."""
    if isinstance(kind, Mapping):
        return _schema_shape(dict(kind))
    if _needs_pydantic(kind):
        from pydantic import TypeAdapter

        adapter = TypeAdapter(kind)
        return Shape(_inline_root(adapter.json_schema()), adapter.validate_json)
    decoder = msgspec.json.Decoder(kind, strict=False, dec_hook=_parse_path)
    return Shape(_inline_root(msgspec.json.schema(kind, schema_hook=_path_schema)), decoder.decode)


def _path_schema(kind: type) -> Schema:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"JSON has no form for {kind.__name__}. Use a dataclass, or plain types.")


def _parse_path(kind: type, value: Any) -> Any:
    return kind(value)


def shape_of_fields(fields: list[tuple[str, Any, Any]]) -> Shape:
    """The shape of an object with these names, types and defaults. It parses to a dict."""
    names = [name for name, _, _ in fields]
    record: Any
    if any(_needs_pydantic(kind) or _needs_pydantic(default) for _, kind, default in fields):
        from pydantic import create_model

        members: Any = {n: (k, ... if d is REQUIRED else d) for n, k, d in fields}
        record = create_model("Arguments", __config__={"extra": "forbid"}, **members)
    else:
        members = [field[:2] if field[2] is REQUIRED else _with_default(*field) for field in fields]
        record = msgspec.defstruct("Arguments", members, kw_only=True, forbid_unknown_fields=True)
    schema, parse = shape_of(record)
    schema.pop("title", None)

    def parse_fields(text: str) -> dict[str, Any]:
        value = parse(text)
        return {name: getattr(value, name) for name in names}

    return Shape(schema, parse_fields)


def as_object(shape: Shape) -> Shape:
    """Providers want an object at the root, so anything else goes under one key."""
    if shape.schema.get("type") == "object":
        return shape
    inner = dict(shape.schema)
    shared = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    schema = {
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
    }
    decode = msgspec.json.Decoder(_Wrapped).decode
    return Shape(schema | shared, lambda text: shape.parse(bytes(decode(text).value).decode()))


class _Wrapped(msgspec.Struct):
    value: msgspec.Raw


def _with_default(name: str, kind: Any, default: Any) -> tuple[str, Any, Any]:
    if default and isinstance(default, list | dict | set):
        default = msgspec.field(default_factory=default.copy)
    return name, kind, default


def _needs_pydantic(kind: Any) -> bool:
    modules = (getattr(kind, "__module__", None) or "", type(kind).__module__)
    return (
        any(module.startswith(("pydantic", "annotated_types")) for module in modules)
        or hasattr(kind, "__pydantic_validator__")
        or any(map(_needs_pydantic, get_args(kind)))
    )


def _inline_root(schema: Schema) -> Schema:
    if not (reference := schema.pop("$ref", None)):
        return schema
    name = reference.rpartition("/")[2]
    shared = schema.pop("$defs")
    root: Schema = dict(shared[name])
    if f'"{reference}"'.encode() not in msgspec.json.encode(shared):  # unless it is recursive
        del shared[name]
    return root | {"$defs": shared} if shared else root


def _schema_shape(schema: Schema) -> Shape:
    with needs_extra("schema", "Checking against a JSON Schema"):
        import jsonschema
        from referencing import Registry
    checker = jsonschema.validators.validator_for(schema)
    try:
        checker.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"Not a JSON Schema, at {error.json_path}: {error.message}") from None
    validator = checker(schema, registry=Registry())  # an empty registry fetches no `$ref`

    def parse(text: str) -> Any:
        value = msgspec.json.decode(text)
        if problem := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            raise ValueError(f"{problem.message} - at `{problem.json_path}`")
        return value

    return Shape(schema, parse)
