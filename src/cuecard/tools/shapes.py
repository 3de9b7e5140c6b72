"""Types as JSON Schema for the model, and the model's JSON back as values of those types.

msgspec does the work where it can see and enforce everything. Pydantic does the rest.
"""

import dataclasses
import datetime
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import EnumType
from pathlib import PurePath
from typing import Any, NamedTuple, get_origin

import msgspec

from cuecard.core.errors import ConfigError, needs_extra
from cuecard.tools import hints
from cuecard.tools.hints import Field
from cuecard.tools.lenient import Schema, encode, find_json, mend
from cuecard.tools.results import json_of

Decode = Callable[[bytes], Any]


class Shape(NamedTuple):
    schema: Schema
    parse: Callable[[str], Any]  # takes a model's text, and raises only ValueError
    dump: Callable[[Any], str]  # JSON that `parse` reads back


def answer_shape(output_type: Any) -> Shape:
    """The shape of an agent's answer. Raises `TypeError` if JSON cannot express the type."""
    return as_object(shape_of(output_type))


def shape_of(kind: Any) -> Shape:
    """The shape of a dataclass, a msgspec or pydantic type, any annotation, or a JSON Schema."""
    if isinstance(kind, Mapping):
        return lenient_shape(dict(kind), _schema_decoder(dict(kind)))
    if not (found := _by_msgspec(kind, [kind])):
        from cuecard.tools.pydantic_shapes import by_pydantic

        found = by_pydantic(kind)
    return lenient_shape(_inline_root(_with_members(found[0], kind)), found[1])


def coercer(kind: Any) -> Callable[[Any], Any]:
    """Converts a value to `kind` by the rules for a model's JSON. It raises only `ValueError`."""
    parse = shape_of(kind).parse

    def coerce(value: Any) -> Any:
        try:
            return parse(json_of(value))
        except (TypeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    return coerce


def shape_of_fields(fields: Sequence[Field], others: Any = None) -> Shape:
    """An object with these fields, in this order, and further keys of the type `others`.

    It parses to a dict of the fields that were given.
    """
    members = [
        (
            f"field{index}",  # a parameter may have any name, but a Struct's field may not
            field.kind,
            msgspec.field(
                name=field.key, default=msgspec.NODEFAULT if field.required else msgspec.UNSET
            ),
        )
        for index, field in enumerate(fields)
    ]
    record = msgspec.defstruct("Arguments", members, kw_only=True, forbid_unknown_fields=True)
    if others is None and (found := _by_msgspec(record, [field.kind for field in fields])):
        schema, decode_record = found

        def decode(data: bytes) -> dict[str, Any]:
            pairs = zip(fields, msgspec.structs.astuple(decode_record(data)), strict=True)
            return {field.name: value for field, value in pairs if value is not msgspec.UNSET}
    else:
        from cuecard.tools.pydantic_shapes import fields_by_pydantic

        schema, decode = fields_by_pydantic(fields, others)  # type: ignore[assignment]
    schema = _inline_root(_with_members(schema, others, *[field.kind for field in fields]))
    schema.pop("title", None)
    return lenient_shape(schema, decode)


def lenient_shape(schema: Schema, decode: Decode) -> Shape:
    def parse(text: str) -> Any:
        try:
            return decode(encode(mend(find_json(text), schema)))
        except ValueError:
            raise
        except RecursionError:
            raise ValueError("The JSON is nested too deeply.") from None
        except Exception as error:  # from a validator
            raise ValueError(f"{type(error).__name__}: {error}") from error

    def dump(value: Any) -> str:
        text = json_of(value)
        if (by_name := json_of(value, aliases=False)) != text:
            with suppress(ValueError):  # an alias may be for writing only
                if parse(text) == value:
                    return text
        return by_name

    return Shape(schema, parse, dump)


def as_object(shape: Shape) -> Shape:
    """Providers want an object at the root, so anything else goes under one key."""
    if shape.schema.get("type") == "object":
        return shape
    inner = dict(shape.schema)
    shared = {key: inner.pop(key) for key in ("$defs", "definitions") if key in inner}
    schema = {
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
    }

    def parse(text: str) -> Any:
        try:
            value = find_json(text)
        except RecursionError:
            raise ValueError("The JSON is nested too deeply.") from None
        except ValueError:
            if "enum" not in inner and inner.get("type") != "boolean":
                raise
            value = text  # one of the choices, without quotes
        if isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]
        return shape.parse(encode(value).decode())

    return Shape(schema | shared, parse, lambda value: f'{{"value":{shape.dump(value)}}}')


def msgspec_would_miss_some(kind: Any) -> bool:
    """Whether any part of a type has a limit, a validator or words that only pydantic can see."""
    return any(
        _is_beyond_msgspec(get_origin(bare) or bare) or any(map(hints.msgspec_would_miss, metadata))
        for bare, metadata in hints.walk(kind)
    )


def _by_msgspec(kind: Any, roots: list[Any]) -> tuple[Schema, Decode] | None:
    if msgspec_would_miss_some(parts := tuple[*roots]):  # type: ignore[valid-type]
        return None
    try:
        decoder = msgspec.json.Decoder(kind, dec_hook=lambda path_type, text: path_type(text))
        schema = msgspec.json.schema(kind, schema_hook=_path_schema)
    except (TypeError, NameError):  # a union that it cannot tell apart, or a type that it lacks
        return None
    if any(bare in (datetime.datetime, datetime.time) for bare, _ in hints.walk(parts)):
        _add_time_formats(msgspec.inspect.type_info(kind), schema, dict(schema.get("$defs", {})))
    return schema, decoder.decode


def _is_beyond_msgspec(kind: Any) -> bool:
    if kind in (bytes, bytearray) or hints.is_pydantic(kind):  # it wants bytes in base64
        return True
    if dataclasses.is_dataclass(kind):  # it sets the fields, and does not call `__init__`
        given = {field.name for field in hints.fields_of(kind) or ()}
        return given != {field.name for field in dataclasses.fields(kind)}
    return hasattr(kind, "__attrs_attrs__")


def _path_schema(kind: type) -> Schema:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(kind)


def _add_time_formats(info: Any, schema: Schema, unseen: dict[str, Schema]) -> None:
    """msgspec gives the format of a time only if it must have a zone."""
    kinds = msgspec.inspect
    if isinstance(info, kinds.Metadata | kinds.UnionType) or "anyOf" in schema:
        for member in getattr(info, "types", None) or [getattr(info, "type", info)]:
            for option in schema.get("anyOf", [schema]):
                _add_time_formats(member, option, unseen)
    elif isinstance(info, kinds.DateTimeType | kinds.TimeType):
        if schema.get("type") == "string":
            schema["format"] = "time" if isinstance(info, kinds.TimeType) else "date-time"
    elif hasattr(info, "fields"):
        name = schema.get("$ref", "").rpartition("/")[2]
        if unseen.get(name, {}).get("title", "").partition("[")[0] == info.cls.__name__:
            record = unseen.pop(name)
            keys = [field.encode_name for field in info.fields]
            last = reversed(record.get("prefixItems", ()))  # a tag may come first
            inner = record.get("properties") or dict(zip(reversed(keys), last, strict=False))
            for field in info.fields:
                _add_time_formats(field.type, inner[field.encode_name], unseen)
    else:
        pairs = zip(getattr(info, "item_types", ()), schema.get("prefixItems", ()), strict=False)
        items = [("item_type", "items"), ("value_type", "additionalProperties")]
        for member, option in [*pairs, *[(getattr(info, a, 0), schema.get(k)) for a, k in items]]:
            if member and isinstance(option, dict):
                _add_time_formats(member, option, unseen)


def _with_members(schema: Schema, *kinds: Any) -> Schema:
    """Each enum with the names and docstrings of its members."""
    shown = [each for each in (schema, *schema.get("$defs", {}).values()) if "enum" in each]
    for kind, _ in hints.walk(tuple[*kinds]) if shown else ():  # type: ignore[valid-type]
        for each in shown if isinstance(kind, EnumType) else ():
            if each.get("title") == kind.__name__ and all(m.value in each["enum"] for m in kind):
                said = f"{each.get('description', '')}\n{hints.members_in_words(kind)}".strip()
                each |= {"description": said} if said else {}
    return schema


def _inline_root(schema: Schema) -> Schema:
    if not (reference := schema.pop("$ref", None)):
        return schema
    name = reference.rpartition("/")[2]
    shared = schema.pop("$defs")
    root: Schema = shared[name] | schema
    if f'"{reference}"'.encode() not in msgspec.json.encode(shared):  # unless it is recursive
        del shared[name]
    return root | {"$defs": shared} if shared else root


def _schema_decoder(schema: Schema) -> Decode:
    with needs_extra("schema", "Checking against a JSON Schema"):
        import jsonschema
        from referencing import Registry
    checker = jsonschema.validators.validator_for(schema)
    try:
        checker.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"Not a JSON Schema, at {error.json_path}: {error.message}") from None
    # An empty registry fetches no `$ref`.
    validator = checker(schema, registry=Registry(), format_checker=checker.FORMAT_CHECKER)

    def decode(data: bytes) -> Any:
        value = msgspec.json.decode(data)
        if problem := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            raise ValueError(f"{problem.message} - at `{problem.json_path}`")
        return value

    return decode
