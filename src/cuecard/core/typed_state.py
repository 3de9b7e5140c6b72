"""State as an object of the user's class, with one key for each of its fields."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from cuecard.core.errors import ConfigError, StateError
from cuecard.core.state import encode_value, to_json

T = TypeVar("T")


class StateType(Generic[T]):
    """Takes a dataclass, a Struct or a pydantic model to state keys and back."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self._is_model = hasattr(kind, "model_validate_json")
        self._json_names: dict[str, str] = {}
        if isinstance(kind, type) and self._is_model:
            self.keys: tuple[str, ...] = tuple(self.kind.model_fields)
        elif isinstance(kind, type) and issubclass(kind, msgspec.Struct):
            self.keys = kind.__struct_fields__
            self._json_names = dict(zip(self.keys, kind.__struct_encode_fields__, strict=True))
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            self.keys = tuple([field.name for field in dataclasses.fields(kind)])
        else:
            raise ConfigError(f"{kind!r:.80} is not a dataclass, a Struct or a pydantic model.")

    def load(self, state: Mapping[str, Any]) -> T:
        """A new object, validated. A field whose key is not set has its default."""
        given = {self._json_names.get(key, key): state[key] for key in self.keys if key in state}
        try:
            return _from_json(self.kind, to_json(given))  # type: ignore[no-any-return]
        except (TypeError, ValueError) as error:
            raise StateError(f"The state makes no {self.kind.__name__}: {_why(error)}.") from None

    def encode(self, record: Any, key: str) -> bytes:
        """The JSON of one field."""
        value = getattr(record, key)
        if self._is_model:  # it knows types, such as a URL, that have no JSON form elsewhere
            try:
                dumped = record.model_dump(
                    mode="json", include={key}, by_alias=False, round_trip=True, warnings=False
                )
            except ValueError as error:
                raise StateError(f"State key '{key}' cannot be stored: {error}.") from None
            value = dumped.get(key, value)
        return encode_value(key, value, has_user=False)


_made = lru_cache(maxsize=128)(StateType[Any])


def state_type(kind: type[T]) -> StateType[T]:
    return _made(kind)  # type: ignore[arg-type]


def _from_json(kind: Any, data: bytes) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(data, by_name=True, by_alias=False)
    return msgspec.json.decode(data, type=kind, dec_hook=_inner_model)


def _inner_model(kind: Any, value: Any) -> Any:
    if not hasattr(kind, "model_validate_json"):
        raise TypeError(f"a {kind.__name__} has no JSON form")
    return _from_json(kind, to_json(value))


def _why(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error).rstrip(".")
    problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    return "; ".join([f"{where}: {what}" if where else what for where, what in problems])
