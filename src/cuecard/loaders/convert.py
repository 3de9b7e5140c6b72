"""Reads a YAML node as a msgspec type, and reports every mismatch at its own place."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from cuecard.core.errors import did_you_mean

if TYPE_CHECKING:
    from cuecard.loaders.document import Node

_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LISTS = (list, tuple, set, frozenset, Sequence)
_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_fields = cache(msgspec.structs.fields)


def convert(node: "Node", kind: Any) -> Any:
    options = _options(kind)
    if isinstance(node.value, str):
        return _scalar(node, node.value, options)
    for option in options:
        base, inner = _unwrap(option)
        if isinstance(node.value, list) and (base is Any or base in _LISTS):
            items = [convert(item, inner[0] if inner else Any) for item in node.value]
            return items if base in (Any, Sequence) else base(items)
        if isinstance(node.value, dict) and base in (Any, dict, Mapping):
            return {key: convert(v, inner[1] if inner else Any) for key, v in node.value.items()}
        if isinstance(node.value, dict) and _is_struct(base):
            return _struct(node, node.value, base)
    found = "a list" if isinstance(node.value, list) else "a mapping"
    hint = " If it is text, quote it." if any(_unwrap(o)[0] is str for o in options) else ""
    node.error(f"Expected {_wanted(options)}, not {found}.{hint}")
    return None


def _options(kind: Any) -> list[Any]:
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    if get_origin(bare) in (Union, UnionType):
        return [option for member in get_args(bare) for option in _options(member)]
    return [kind]


def _unwrap(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return get_origin(bare) or bare, get_args(bare)


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _readings(text: str) -> list[Any]:
    """What a bare word can mean, the likeliest first."""
    if text in _NULLS:
        return [None, text] if text else [None]
    if (switch := _SWITCHES.get(text.lower())) is not None:
        return [switch, text] if text.lower() in ("true", "false") else [text, switch]
    if text[0] in "-+.0123456789":
        with suppress(ValueError):
            return [msgspec.json.decode(text, type=int | float), text]
        with suppress(ValueError):
            return [text, float(text)]  # such as .5, where only a number will do
    return [text]


def _scalar(node: "Node", text: str, options: list[Any]) -> Any:
    limit = ""
    for reading in [text] if node.style else _readings(text):
        for option in options:
            try:
                return msgspec.convert(reading, option)
            except msgspec.ValidationError as error:
                if type(reading) is _unwrap(option)[0] or " >" in str(error) or " <" in str(error):
                    limit = f" {error}."
    choices = [str(c) for o in options if _unwrap(o)[0] is Literal for c in _unwrap(o)[1]]
    found = repr(text if len(text) <= 60 else text[:60] + "...") if text else "nothing"
    hint = did_you_mean(text[:100], choices)
    if node.style and text and type(_readings(text)[0]) in (bool, int, float):
        hint = " Remove the quotes." * bool({bool, int, float} & {_unwrap(o)[0] for o in options})
    node.error(
        f"{found} does not fit.{limit}"
        if limit
        else f"Expected {_wanted(options)}, not {found}.{hint}"
    )
    return None


def _struct(node: "Node", given: "dict[str, Node]", kind: type[msgspec.Struct]) -> Any:
    fields = {field.encode_name: field for field in _fields(kind)}
    values: dict[str, Any] = {}
    for key, child in given.items():
        if not (field := fields.get(key)):
            hint = did_you_mean(key[:100], fields) or f" The keys are: {', '.join(fields)}."
            node.keys[key].error(f"Unknown key '{key[:100]}'.{hint}")
        elif child.value in _NULLS and not (child.style or field.required):
            if field.type is Any:
                values[field.name] = None
        else:
            reported = len(node.document.diagnostics)
            value = convert(child, field.type)
            if value is not None or len(node.document.diagnostics) == reported:
                values[field.name] = value
    missing = [key for key, field in fields.items() if field.required and field.name not in values]
    for key in missing:
        if key not in given:
            node.error(f"The key '{key}' is missing.")
    try:
        return None if missing else kind(**values)
    except (TypeError, ValueError) as error:  # from its __post_init__
        node.error(str(error))
        return None


def _wanted(options: list[Any]) -> str:
    names: list[str] = []
    for base, inner in map(_unwrap, options):
        if base is Literal:
            names += map(repr, inner)
        elif base in _LISTS:
            names.append("a list")
        elif base in (dict, Mapping) or _is_struct(base):
            names.append("a mapping")
        elif base not in (NoneType, msgspec.UnsetType):
            names.append(_NAMES.get(base) or f"a {base.__name__}")
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last
