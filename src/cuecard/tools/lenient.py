"""What a model plainly meant: the JSON among its words, with the slips that have one reading."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

Schema = dict[str, Any]

_TYPES: dict[type, str] = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    Decimal: "number",
    float: "number",
    type(None): "null",
}
_FENCE = re.compile(r"```(?:json[c5]?|[\w-]+(?=[ \t]*\r?\n))?\s*", re.IGNORECASE)
_START = re.compile(r'\{\s*["}]|^[ \t]*\[\s*(?:[]["{\d-]|true|false|null)', re.MULTILINE)
_NO_SECONDS = re.compile(r"((?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d)(Z|[+-]\d\d:\d\d)?")
_NOT_FINITE = re.compile(r"\s*[+-]?(s?nan\d*|inf|infinity)\s*", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None}


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


# Fractions stay decimal on the way through, so that an amount of money keeps its digits.
_decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=_refuse, strict=False)
encode = msgspec.json.Encoder(decimal_format="number").encode


def find_json(text: str) -> Any:
    """The one JSON value in a reply. A part of a broken or cut-off value is never taken for it."""
    text = text.strip().removeprefix("\ufeff")
    with suppress(json.JSONDecodeError):
        return _decoder.decode(text)
    fenced, bare, at = [], [], 0
    fence, start = _FENCE.search(text), _START.search(text)
    try:
        while fence or start:
            if fence and not (start and start.start() < fence.start()):
                at = fence.end()
                if re.match(r'[{["\d-]|true|false|null', text[at : at + 5]):
                    value, at = _decoder.raw_decode(text, at)
                    closing = re.compile(r"\s*(?:```|\Z)").match(text, at)
                    if not closing:
                        raise json.JSONDecodeError("Extra data", text, at)
                    fenced.append(value)
                    at = closing.end()
            elif start:
                value, at = _decoder.raw_decode(text, start.end() - len(start[0].lstrip()))
                if not re.compile(r"\s*[]},]").match(text, at) and (
                    isinstance(value, dict) or re.compile(r"[ \t\r]*(?:\n|```|\Z)").match(text, at)
                ):
                    bare.append(value)
            if fence and fence.start() < at:
                fence = _FENCE.search(text, at)
            if start and start.start() < at:
                start = _START.search(text, at)
        found = fenced or ([] if re.match(r"[{[]\s*[\w']+['\s]*:", text) else bare)
        if not found:
            return _decoder.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"This is not valid JSON: {error}.") from None
    if any(value != found[0] for value in found):
        raise ValueError("There are several JSON values. Give one.")
    return found[0]


def mend(value: Any, schema: Any, root: Schema | None = None, at: str = "$") -> Any:
    """The value as the schema wants it, where there is no doubt. All else is left to be refused.

    It raises `ValueError` itself for what pydantic would turn into a wrong value.
    """
    root = root or schema
    options = list(_options(schema, root))
    allowed = {name for option in options for name in _types(option)}
    if "any" in allowed:  # only a default can tell that "false" is not meant as text
        default = options[0].get("default")
        if not (isinstance(value, str) and type(default) in (bool, int, float)):
            return value
        meant = mend(value, {"type": "object"})
        kinds = (bool,) if isinstance(default, bool) else (int, Decimal)
        return meant if type(meant) in kinds else value
    if isinstance(value, str) and "string" not in allowed:
        with suppress(ValueError):
            word = value.strip().lower()
            inner = _WORDS[word] if word in _WORDS else _decoder.decode(value)
            value = value if isinstance(inner, str) else inner
    kind = _TYPES[type(value)]
    takes_numbers = not allowed.isdisjoint(("integer", "number"))
    is_decimal = {o.get("format") for o in options if o.get("type") == "string"} == {"decimal"}
    if is_decimal or (takes_numbers and "string" not in allowed):
        _refuse_a_false_number(value, allowed, at)
    if is_decimal and kind == "number":  # or pydantic reads it as a float first
        return str(value)
    if kind in ("integer", "number") and not takes_numbers:
        if "string" in allowed:
            value, kind = str(value), "string"
        elif "boolean" in allowed and value in (0, 1):
            return bool(value)
    elif kind == "number" and "number" not in allowed and value.adjusted() < 30:
        return int(value) if value == int(value) else value
    fitting = [option for option in options if kind in _types(option)]
    if kind == "string":
        return _mend_text(value, fitting)
    if kind == "object" and len(fitting) > 1:
        fitting = [option for option in fitting if _has_these_keys(option, value)]
    if kind == "object" and len(fitting) == 1:
        return _mend_object(value, fitting[0], root, at)
    if kind == "array" and len(fitting) == 1:
        first, rest = fitting[0].get("prefixItems", ()), fitting[0].get("items")
        return [
            mend(v, first[i] if i < len(first) else rest, root, f"{at}[{i}]")
            for i, v in enumerate(value)
        ]
    return value


def _refuse_a_false_number(value: Any, allowed: set[str], at: str) -> None:
    if isinstance(value, bool) and "boolean" not in allowed:
        raise ValueError(f"Expected a number, got {json.dumps(value)} - at `{at}`")
    if (isinstance(value, str) and _NOT_FINITE.fullmatch(value)) or (
        isinstance(value, Decimal) and math.isinf(value)
    ):
        raise ValueError(f"Expected a finite number, got {value} - at `{at}`")


def _options(schema: Any, root: Schema) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        yield {}
    elif "$ref" in schema:
        target: Any = root if schema["$ref"].startswith("#") else {}
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from _options(target, root)
    elif "type" not in schema and (members := schema.get("anyOf") or schema.get("oneOf")):
        for member in members:
            yield from _options(member, root)
    else:
        yield schema


def _choices(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def _types(option: Schema) -> list[str]:
    named = option.get("type") or [_TYPES.get(type(each), "any") for each in _choices(option)]
    types = [named] if isinstance(named, str) else named or ["any"]
    return [*types, "null"] if option.get("nullable") else types


def _has_these_keys(option: Schema, value: dict[str, Any]) -> bool:
    properties = option.get("properties", {})
    tags = {
        k: c for k, each in properties.items() if isinstance(each, dict) and (c := _choices(each))
    }
    return set(option.get("required", ())) <= value.keys() <= properties.keys() and all(
        value[key] in choices for key, choices in tags.items() if value.get(key) is not None
    )


def _mend_object(value: dict[str, Any], schema: Schema, root: Schema, at: str) -> dict[str, Any]:
    properties, mended = schema.get("properties", {}), {}
    others = None if "patternProperties" in schema else schema.get("additionalProperties")
    if len(value) == 1 and not others and value.keys().isdisjoint(properties):
        (wrapped,) = value.values()  # under its type's name or the like, where it would be lost
        if isinstance(wrapped, dict) and wrapped and wrapped.keys() <= properties.keys():
            value = wrapped
    unknown = () if others else value.keys() - properties.keys()
    absent = {_spelling(key): key for key in properties if key not in value} if unknown else {}
    for written, given in value.items():
        key = absent.pop(_spelling(written), written) if written in unknown else written
        inner = properties.get(key, others)
        item = mend(given, inner, root, f"{at}.{key}")
        if item is None and key in properties and key not in schema.get("required", ()):
            allowed = {name for option in _options(inner, root) for name in _types(option)}
            has_default = isinstance(inner, dict) and inner.get("default") is not None
            if "null" not in allowed and (has_default or "any" not in allowed):
                continue  # null for "the default"
        mended[key] = item
    return mended


def _spelling(key: str) -> str:
    """The same for `maxPrice` and `max_price`. A record would drop the wrong one unsaid."""
    return key.replace("_", "").replace("-", "").casefold()


def _mend_text(text: str, options: list[Schema]) -> str:
    choices = [each for option in options for each in _choices(option) if isinstance(each, str)]
    if choices and text not in choices and all(map(_choices, options)):
        close = [each for each in choices if each.casefold() == text.strip().casefold()]
        return close[0] if len(close) == 1 else text
    formats = {option.get("format") for option in options}
    if formats and formats <= {"date", "date-time", "time"}:
        if re.fullmatch(r"-?[\d.]+", text):  # pydantic would take 2025 for a moment in 1970
            raise ValueError(f"{text} is no {' or '.join(map(str, formats))} in ISO 8601 form.")
        if short := _NO_SECONDS.fullmatch(text):
            return f"{short[1]}:00{short[2] or ''}"
    return text
