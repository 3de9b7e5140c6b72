"""Restates any mix of types in pydantic's terms, so that it shows and enforces every limit.

Pydantic cannot read a Struct or a `msgspec.Meta`, and lets a record ignore keys that it does not
know, so that a bad value for one member of a union passes as another. So each record is mirrored
by a type that pydantic validates, and the real one is built from that.
"""

import datetime as dt
import inspect
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError
from typing_extensions import TypedDict

from cuecard.tools import hints
from cuecard.tools.hints import Field, annotated
from cuecard.tools.lenient import Schema
from cuecard.tools.results import with_default

_BOUNDS = {"gt": "After", "ge": "Not before", "lt": "Before", "le": "Not after"}
_DIGITS = {"max_digits": "digits", "decimal_places": "decimal places"}
_LIMITS = (*_BOUNDS, "multiple_of", "min_length", "max_length", "title", "examples")
_FROM_NUMBERS = bool, dt.date, dt.datetime, dt.time, dt.timedelta  # to a lax pydantic
_USE_INSTEAD = "Use plain types, a dataclass or a model, or fix the value with functools.partial."
MAX_PROBLEMS = 10  # that a model is told of at once

Codec = tuple[Schema, Callable[[bytes], Any]]


def by_pydantic(kind: Any) -> Codec:
    return _codec(_Translator(kind).translate(kind))


def fields_by_pydantic(fields: Sequence[Field], others: Any) -> Codec:
    translator = _Translator(tuple[others, *[field.kind for field in fields]])  # type: ignore[misc]
    members = translator.members(fields)
    if others is None:
        return _codec(TypedDict("Arguments", members, closed=True))  # type: ignore[operator]
    return _codec(TypedDict("Arguments", members, extra_items=translator.translate(others)))  # type: ignore[operator]


def _codec(kind: Any) -> Codec:
    try:
        adapter = pydantic.TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=_Generator)
    except SchemaError as error:
        hint = " Give a pattern with a lookahead as re.compile(...)." * ("regex" in str(error))
        raise TypeError(f"a limit cannot be used: {str(error).splitlines()[-1]}.{hint}") from None
    except pydantic.PydanticUserError as error:
        if error.code == "class-not-fully-defined":
            raise TypeError("a type names itself, or one that is not defined yet.") from None
        reason = re.sub(r".*schema for (.*?)\. Set .*", r"\1", str(error).partition("\n")[0])
        raise TypeError(f"JSON has no form for {reason}. {_USE_INSTEAD}") from None

    def decode(data: bytes) -> Any:
        try:
            return adapter.validate_json(data, by_alias=True, by_name=True)
        except pydantic.ValidationError as error:
            problems = [
                f"{each['msg']} - at `{'.'.join(map(str, ('$', *each['loc'])))}`"
                for each in error.errors()[:MAX_PROBLEMS]
            ]
            raise ValueError("; ".join(problems)) from None

    return schema, decode


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the name

    def generate_inner(self, schema: Any) -> Schema:
        """Limits that JSON Schema lacks are said in words."""
        result, said = super().generate_inner(schema), []
        if schema.get("type") in ("date", "datetime", "time", "timedelta"):
            said = [f"{words} {schema[key]}." for key, words in _BOUNDS.items() if key in schema]
            said += [f"In the {schema['now_op']}."] if "now_op" in schema else []
            said += [f"Time zone {schema['tz_constraint']}."] if "tz_constraint" in schema else []
        elif schema.get("type") == "decimal":
            for option in result.get("anyOf", ()):
                if option.get("type") == "string":
                    option["format"] = "decimal"
            said = [
                f"At most {schema[key]} {words}." for key, words in _DIGITS.items() if key in schema
            ]
        if said:
            result["description"] = " ".join([result.get("description", ""), *said]).strip()
        return result


class _Translator:
    def __init__(self, root: Any) -> None:
        for kind, _ in hints.walk(root):
            if (get_origin(kind) or kind) in (Callable, type):
                raise TypeError(f"JSON has no form for {kind}. {_USE_INSTEAD}")
        self._mirrors: dict[Any, Any] = {}
        self._closed = [record for kind, _ in hints.walk(root) for record in _rivals(kind)]

    def translate(self, kind: Any) -> Any:
        if not self._differs(kind):
            return kind
        bare, metadata = hints.unwrap(kind)
        return annotated(self._bare(bare), *_notes(metadata))

    def _differs(self, kind: Any) -> bool:
        return any(
            any(hints.prose(note) or hints.meta_of(note) for note in metadata)
            or bare in self._closed
            or (hints.fields_of(bare) is not None and not _validates_itself(bare))
            or _mixes_numbers(bare)
            or (get_origin(bare) or bare) in (Iterable, Iterator, Generator, Collection)
            or _plain_base(bare)
            or bare is msgspec.UnsetType
            for bare, metadata in hints.walk(kind)
        )

    def _bare(self, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if not self._differs(kind):
            return kind
        if (fields := hints.fields_of(kind)) is not None:
            return self._record(kind, fields)
        if hints.is_union(kind):
            members = [self._member(each) for each in arguments if each is not msgspec.UnsetType]
            return Union[tuple(members)]  # noqa: UP007
        if (origin or kind) in (Iterable, Iterator, Generator, Collection):  # checked now, not late
            return list[self.translate(arguments[0]) if arguments else Any]  # type: ignore[misc]
        if base := _plain_base(kind):
            return Annotated[base, pydantic.AfterValidator(lambda value: kind(value))]
        return origin[tuple(map(self.translate, arguments))] if origin else kind

    def _member(self, kind: Any) -> Any:
        if kind in _FROM_NUMBERS:  # or a 0 that another member refuses would pass as False
            return Annotated[kind, pydantic.Strict()]
        bare = hints.unwrap(kind)[0]
        label = [pydantic.Tag(bare.__name__)] if hints.fields_of(bare) is not None else []
        own = any(isinstance(note, pydantic.Tag) for note in hints.unwrap(kind)[1])
        return annotated(self.translate(kind), *([] if own else label))

    def members(self, fields: Sequence[Field]) -> dict[str, Any]:
        return {
            field.key: self.translate(field.kind)
            if field.required
            else NotRequired[self.translate(field.kind)]
            for field in fields
        }

    def _record(self, kind: Any, fields: list[Field]) -> Any:
        if kind not in self._mirrors:
            # What a record that holds itself finds while it is being mirrored.
            later = pydantic.GetPydanticSchema(
                lambda _, of: of.generate_schema(self._mirrors[kind])
            )
            self._mirrors[kind] = Annotated[Any, later]
            mirror = self._subclass if hints.is_model(kind) else self._typed_dict
            self._mirrors[kind] = mirror(kind, fields)
        return self._mirrors[kind]

    def _subclass(self, model: Any, fields: list[Field]) -> Any:
        """A subclass keeps the model's validators and settings."""
        members: Any = {}
        for field in fields:
            if self._differs(field.kind):
                settings = model.model_fields[field.name].asdict()["attributes"]
                own = pydantic.Field(**{k: v for k, v in settings.items() if v is not None})
                kind = self.translate(annotated(field.kind, own))
                members[field.name] = (kind, None) if settings["default"] is None else kind
        config: Any = {"defer_build": True}
        has_keys = not issubclass(model, pydantic.RootModel)
        if model in self._closed and has_keys and "extra" not in model.model_config:
            config["extra"] = "forbid"
        subclass = pydantic.create_model(
            model.__name__, __base__=model, __doc__=model.__doc__, __cls_kwargs__=config, **members
        )

        def restore(value: Any) -> Any:
            object.__setattr__(value, "__class__", model)
            return value

        return Annotated[subclass, pydantic.AfterValidator(restore)]

    def _typed_dict(self, kind: Any, fields: list[Field]) -> Any:
        cls = get_origin(kind) or kind
        struct = getattr(cls, "__struct_config__", None)
        members = self.members([_showing_default(field) for field in fields])
        tag = {struct.tag_field: Literal[struct.tag]} if struct and struct.tag is not None else {}
        if issubclass(cls, tuple) or (struct and struct.array_like):
            return _positional(cls, [*tag.values(), *members.values()], len(tag))
        closed = kind in self._closed or (struct and struct.forbid_unknown_fields)
        mirror = TypedDict(cls.__name__, tag | members)  # type: ignore[misc]
        own = getattr(cls, "__pydantic_config__", {})
        mirror.__pydantic_config__ = {"extra": "forbid" if closed else "ignore"} | own  # type: ignore[attr-defined]
        if cls.__doc__ and not cls.__doc__.startswith((f"{cls.__name__}(", "A base class for")):
            mirror.__doc__ = cls.__doc__

        def build(values: dict[str, Any]) -> Any:
            return cls(**{field.name: values[field.key] for field in fields if field.key in values})

        return Annotated[mirror, pydantic.AfterValidator(build)]


def _positional(cls: Any, members: list[Any], skipped: int) -> Any:
    """A record that is written as an array."""
    kinds = [get_args(each)[0] if get_origin(each) is NotRequired else each for each in members]
    least = sum(get_origin(each) is not NotRequired for each in members)
    arrays = Union[tuple(tuple[*kinds[:n]] for n in range(len(kinds), least - 1, -1))]  # type: ignore[valid-type,misc]  # noqa: UP007
    return Annotated[arrays, pydantic.AfterValidator(lambda values: cls(*values[skipped:]))]


def _showing_default(field: Field) -> Field:
    shown = with_default({}, field.default)
    return field._replace(kind=annotated(field.kind, pydantic.Field(json_schema_extra=shown)))


def _rivals(kind: Any) -> Iterator[Any]:
    """The records of a union in which more than one member holds some."""
    if hints.is_union(kind):
        held = [
            [bare for bare, _ in hints.walk(member) if hints.fields_of(bare) is not None]
            for member in get_args(kind)
        ]
        if sum(map(bool, held)) > 1:
            yield from (record for records in held for record in records)


def _mixes_numbers(kind: Any) -> bool:
    members = [hints.unwrap(each)[0] for each in get_args(kind) if hints.is_union(kind)]
    return any(m in _FROM_NUMBERS for m in members) and any(m in (int, float) for m in members)


def _validates_itself(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__get_pydantic_core_schema__")


def _plain_base(kind: Any) -> type | None:
    """For a class such as `class OrderId(str)`, what it is made from."""
    if not inspect.isclass(kind) or issubclass(kind, Enum | bool) or hints.is_pydantic(kind):
        return None
    return next((base for base in (str, int, float) if base in kind.__mro__[1:]), None)


def _notes(metadata: Sequence[Any]) -> Iterator[Any]:
    """The metadata of an `Annotated` as pydantic's own, with all its descriptions joined."""
    said = []
    for note in metadata:
        if meta := hints.meta_of(note):
            said.append(meta.description)
            yield from _limits(meta)
        elif text := hints.prose(note):
            said.append(text)
        else:
            said.append(note.description if isinstance(note, FieldInfo) else None)
            yield note
    if any(said):
        yield pydantic.Field(description=" ".join(dict.fromkeys(filter(None, said))))


def _limits(meta: msgspec.Meta) -> Iterator[Any]:
    given = {name: getattr(meta, name) for name in _LIMITS}
    given["pattern"] = meta.pattern and re.compile(meta.pattern)  # so Python's `re` is used
    given["json_schema_extra"] = meta.extra_json_schema
    yield pydantic.Field(**{name: value for name, value in given.items() if value is not None})
    if meta.tz is not None:
        yield pydantic.AfterValidator(partial(_check_zone, meta.tz))
        yield pydantic.Field(description=f"With{'' if meta.tz else 'out'} a time zone.")


def _check_zone(wanted: bool, moment: Any) -> Any:
    if moment is not None and (moment.tzinfo is not None) != wanted:
        raise ValueError(f"Expected a time with{'' if wanted else 'out'} a zone")
    return moment
