"""Session state: JSON values in four scopes, told apart by the key's prefix."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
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


def encode_value(key: str, value: Any, *, has_user: bool) -> bytes:
    """The stored form of a value, or an error that says why there is none."""
    if not has_user and key.startswith("user:"):
        raise StateError(f"State key '{key}' belongs to a user, but no user_id was given.")
    try:
        return to_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"State key '{key}' cannot be stored: {error}. Use JSON values, or pass it in deps."
        ) from None


class State(MutableMapping[str, Any]):
    """One run's view of the state. It notices changes made in place, as by `append`.

    Values are decoded when first read, so a run pays only for the keys that it uses.
    """

    def __init__(
        self,
        stored: Mapping[str, bytes],
        *,
        has_user: bool = True,
        convert: Callable[[str, Any], Any] | None = None,
    ) -> None:
        self._stored = dict(stored)
        self._live: dict[str, Any] = {}
        self._removed: set[str] = set()
        self._has_user = has_user
        self._convert = convert
        self.temp_reads = 0  # if this rose while a function ran, its text must not be stored

    def __getitem__(self, key: str) -> Any:
        if key not in self._live:
            self._live[key] = msgspec.json.decode(self._stored[key])
        elif key.startswith("temp:"):
            self.temp_reads += 1
        return self._live[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise StateError(f"State keys are strings, not {key!r}.")
        if self._convert:
            value = self._convert(key, value)
        if not key.startswith("temp:"):
            # Through JSON now, so that this run reads what a later one will. A plain list or
            # dict stays itself, since its owner may go on changing it.
            plain = msgspec.json.decode(encode_value(key, value, has_user=self._has_user))
            value = value if type(value) in (list, dict) and value == plain else plain
        self._live[key] = value
        self._removed.discard(key)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._live.pop(key, None)
        self._stored.pop(key, None)
        if not key.startswith("temp:"):
            self._removed.add(key)

    def __contains__(self, key: object) -> bool:
        return key in self._live or key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored | self._live)

    def __len__(self) -> int:
        return len(self._stored.keys() | self._live.keys())

    def __repr__(self) -> str:
        return f"State({dict(self)!r})"

    def merge(self, values: Mapping[str, Any]) -> None:
        """Set keys from outside the run, whose own lists and dicts must not be changed by it."""
        for key, value in values.items():
            self[key] = value
            if not key.startswith("temp:"):
                self._live[key] = msgspec.to_builtins(self._live[key])

    def peek(self, key: str) -> bytes | None:
        """The JSON of a lasting value as it is now."""
        if key in self._live and not key.startswith("temp:"):
            return encode_value(key, self._live[key], has_user=self._has_user)
        return self._stored.get(key)

    def encoded(self) -> dict[str, bytes]:
        """Every lasting value as it is now."""
        return self._stored | {
            key: encode_value(key, value, has_user=self._has_user)
            for key, value in self._live.items()
            if not key.startswith("temp:")
        }

    def take_changes(self) -> Changes:
        """What must be stored since the last time that this was asked."""
        before, self._stored = self._stored, self.encoded()
        changes: Changes = dict.fromkeys(self._removed)
        self._removed.clear()
        for key in self._live:
            if self._stored.get(key) != before.get(key):
                changes[key] = self._stored[key]
        return changes


class WatchedState(MutableMapping[str, Any]):
    """One function's view of a `State`. It knows how to undo what that function changed."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._before: Changes = {}

    def _touch(self, key: str) -> State:
        if isinstance(key, str) and key not in self._before:
            self._before[key] = self._state.peek(key)
        return self._state

    def __getitem__(self, key: str) -> Any:
        return self._touch(key)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._touch(key)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._touch(key)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return repr(dict(self))

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def undo(self) -> Changes:
        return {key: old for key, old in self._before.items() if old != self._state.peek(key)}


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
