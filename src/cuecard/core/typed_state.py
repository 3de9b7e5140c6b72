"""State as an object of the user's class, with one key for each of its fields."""

import dataclasses
import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import msgspec

from cuecard.core.errors import ConfigError, StateError
from cuecard.core.state import to_json, without_loss

T = TypeVar("T")


class StateType(Generic[T]):
    """Takes a dataclass, a Struct or a pydantic model to state keys and back."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.is_pydantic = kind, hasattr(kind, "__pydantic_validator__")
        self._json_names: dict[str, str] = {}
        if isinstance(kind, type) and hasattr(kind, "model_validate_json"):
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

    def encode(self, record: Any, key: str, earlier: bytes | None = None) -> bytes:
        """The JSON of one field. A set keeps its `earlier` order, so that additions merge."""
        value = getattr(record, key)
        try:
            if isinstance(value, float) and not math.isfinite(value):  # it would become null
                raise ValueError(f"JSON has no {value}")
            plain = _dumped(record, {key}).get(key, value) if self.is_pydantic else value
            raw = without_loss(_encode(plain), plain, _dumped)
        except (TypeError, ValueError, RecursionError) as error:
            raise StateError(f"State key '{key}' cannot be stored: {error}.") from None
        if not (isinstance(value, set | frozenset) and raw.startswith(b"[")):
            return raw
        places = {item: place for place, item in enumerate(_items(earlier))}
        ordered = sorted(_items(raw), key=lambda item: (places.get(item, len(places)), item))
        return b"[%b]" % b",".join(ordered)

    def put(self, record: Any, key: str, value: Any) -> None:
        """Set a field to a value that has been validated together with the others."""
        if self.is_pydantic:  # `validate_assignment` would judge it with the old ones
            object.__setattr__(record, key, value)
        else:
            setattr(record, key, value)


_made = lru_cache(maxsize=128)(StateType[Any])


def state_type(kind: type[T]) -> StateType[T]:
    return _made(kind)  # type: ignore[arg-type]


def _dumped(value: Any, include: set[str] | None = None) -> Any:
    """JSON values for what msgspec lacks, in the form that `_from_json` reads back."""
    if isinstance(value, PurePath):
        return str(value)
    if not hasattr(value, "__pydantic_serializer__"):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    return value.__pydantic_serializer__.to_python(
        value, mode="json", include=include, by_alias=False, round_trip=True, warnings=False
    )


_encode = msgspec.json.Encoder(enc_hook=_dumped).encode


def _items(raw: bytes | None) -> list[bytes]:
    if not (raw and raw.startswith(b"[")):
        return []
    return [*map(bytes, msgspec.json.decode(raw, type=list[msgspec.Raw]))]


def _from_json(kind: Any, data: bytes) -> Any:
    if hasattr(kind, "__pydantic_validator__"):
        return kind.__pydantic_validator__.validate_json(data, by_name=True, by_alias=False)
    return msgspec.json.decode(data, type=kind, dec_hook=_inner_value)


def _inner_value(kind: Any, value: Any) -> Any:
    if issubclass(kind, PurePath):
        return kind(value)
    if not hasattr(kind, "__pydantic_validator__"):
        raise TypeError(f"a {kind.__name__} has no JSON form")
    return _from_json(kind, to_json(value))


def _why(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error).rstrip(".")
    problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    return "; ".join([f"{where}: {what}" if where else what for where, what in problems])
