"""Pieces of a request that several APIs share."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from cuecard.core.errors import ConfigError
from cuecard.core.messages import AssistantMessage, Message

Json = dict[str, Any]
NOTHING = "(empty)"  # stands in where an API refuses blank text
OPENING = "(The conversation begins.)"  # for an API that wants the user to speak first
# Base64 of "skip_thought_signature_validator": Google's stand-in for a call that it did not make.
UNSIGNED = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
_INVALID = "invalid_arguments"
_decode_object = msgspec.json.Decoder(Json).decode


def raw(value: Any) -> Raw:
    try:
        return Raw(msgspec.json.encode(value))
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return Raw(text.encode(errors="replace"))


def json_text(value: Any) -> str:
    return bytes(raw(value)).decode()


def several(values: Iterable[Any]) -> Raw:
    """Values that go into a list side by side."""
    return Raw(b",".join(map(raw, values)))


def present(**fields: Any) -> Json:
    """The fields that have a value: to an API, a null is not the same as saying nothing."""
    return {name: value for name, value in fields.items() if value is not None}


def merged(body: Json, extra: Json) -> Json:
    """`extra` over `body`, object by object. A `None` takes a field away, and tools are added."""
    result = dict(body)
    for name, value in extra.items():
        old = result.get(name)
        if name == "tools" and isinstance(old, list) and isinstance(value, list):
            value = old + value
        both = isinstance(old, dict) and isinstance(value, dict)
        result[name] = merged(result[name], value) if both else value
    return present(**result)


def safe_id(given: str) -> str:
    """An id that every API takes, whichever one made it."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", given):
        return given
    from hashlib import sha256

    return "call_" + sha256(given.encode(errors="replace")).hexdigest()[:32]


def new_id() -> str:
    """For a call that came without one."""
    return f"call_{os.urandom(8).hex()}"


def tool_name(given: str) -> str:
    """A model can call a name that no API would take back."""
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", given)[:64]


def arguments(written: str) -> Json:
    """A call's arguments as an object, even if the model wrote something else."""
    try:
        return _decode_object(written)
    except (ValueError, RecursionError):
        return {_INVALID: written} if written.strip() else {}


def is_object(written: str) -> bool:
    return written.rstrip().endswith("}") and _INVALID not in arguments(written)


def arguments_text(written: str) -> str:
    """As written where that is valid, since a server's cache holds those very tokens."""
    parsed = arguments(written)
    return written if parsed and _INVALID not in parsed else json_text(parsed)


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Results are stored as they finish, but Gemini and chat templates pair them by position."""
    ordered = list(messages)
    for start, message in enumerate(messages, 1):
        if type(message) is AssistantMessage and len(message.calls) > 1:
            places = {call.id: place for place, call in enumerate(message.calls)}
            batch = slice(start, start + len(places))
            ordered[batch] = sorted(
                ordered[batch], key=lambda m: places.get(getattr(m, "call_id", ""), len(places))
            )
    return ordered


def thinking_budget(effort: str) -> int:
    """Tokens, for an older model that takes no effort by name."""
    budgets = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
    budgets |= {"xhigh": 24576, "max": 24576}
    if effort not in budgets:
        raise ConfigError(f"Unknown reasoning effort '{effort}'. Use one of {', '.join(budgets)}.")
    return budgets[effort]


class Turns:
    """A JSON list of turns, put together from encoded parts. Parts of one role share a turn."""

    def __init__(self, field: str, *roles: str) -> None:
        self._openings = {role: f',{{"role":"{role}","{field}":['.encode() for role in roles}
        self._role = ""  # of the last turn, if more parts can join it
        self._pieces: list[Any] = []

    def add(self, role: str, parts: Raw, new_turn: bool = False) -> None:
        if role == self._role and not new_turn:
            self._pieces[-1:] = b",", parts, b"]}"
        else:
            self._pieces += self._openings[role], parts, b"]}"
            self._role = role

    def add_whole(self, turn: Raw) -> None:
        self._pieces += b",", turn
        self._role = ""

    def encoded(self) -> Raw:
        first, *rest = self._pieces or [b","]
        return Raw(b"".join([b"[", first[1:], *rest, b"]"]))
