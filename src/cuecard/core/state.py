"""Session state: JSON values in four scopes, told apart by the key's prefix."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from cuecard.core.errors import StateError

Scope = Literal["app", "user", "temp", "session"]
Changes = dict[str, bytes | None]  # a key's new JSON, or None if it was removed


def scope_of(key: str) -> Scope:
    if key.startswith("app:"):
        return "app"
    if key.startswith("user:"):
        return "user"
    return "temp" if key.startswith("temp:") else "session"


def valid_unicode(text: str) -> str:
    """With "?" for each lone surrogate, as in a file name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic, without importing it
        return value.model_dump(mode="json")
    raise TypeError(f"a {type(value).__name__} has no JSON form")


to_json = msgspec.json.Encoder(enc_hook=_dump_model).encode


def to_text(value: Any) -> str:
    """A value as a model reads it: text as it is, `None` as nothing, all else as JSON."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    try:
        encoded = to_json(value)
    except TypeError:
        return str(value)
    except (ValueError, RecursionError):  # a lone surrogate, or a list that holds itself
        return ascii(value)
    if encoded.startswith(b'"'):  # a date, an enum member, a decimal
        return msgspec.json.decode(encoded, type=str)
    return encoded.decode()


def without_loss(raw: bytes, value: Any, dump: Callable[[Any], Any]) -> bytes:
    """`raw`, the JSON of `value`. A `ValueError` if an infinity or a NaN became null in it."""
    if b"null" in raw:
        json.dumps(msgspec.to_builtins(value, str_keys=True, enc_hook=dump), allow_nan=False)
    return raw


def encode_value(key: str, value: Any, *, has_user: bool) -> bytes:
    """The stored form of a value, or an error that says why there is none."""
    if not has_user and key.startswith("user:"):
        raise StateError(f"State key '{key}' belongs to a user, but no user_id was given.")
    try:
        return without_loss(to_json(value), value, _dump_model)
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"State key '{key}' cannot be stored: {error}. Use JSON values, or pass it in deps."
        ) from None


class ReadonlyState(Mapping[str, Any]):
    """A view that hands out copies, so that not even `append` changes the state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def __getitem__(self, key: str) -> Any:
        value = self._state[key]
        if isinstance(value, list | dict) and not key.startswith("temp:"):
            return msgspec.to_builtins(value)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return repr(dict(self))
