"""State keys that have a type and a default: those declared, and the fields of a `state_type`."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from cuecard.core.errors import ConfigError, StateError
from cuecard.core.state import to_text
from cuecard.core.typed_state import StateType, state_type
from cuecard.tools.hints import fields_of, unwrap, walk
from cuecard.tools.results import json_of
from cuecard.tools.shapes import coercer, msgspec_would_miss_some


@dataclass(frozen=True)
class Variable:
    """A state key with a type, to which every value written is converted, and a default."""

    type: Any = Any
    default: Any = None
    constant: bool = False  # its default is not stored, so open sessions see an edit to it

    @cached_property
    def _coerce(self) -> Callable[[Any], Any]:
        return coercer(self.type)

    def convert(self, key: str, value: Any) -> Any:
        if value is None or self.type is Any:
            return value
        return to_text(value) if self.type is str else self._converted(key, value)

    def _converted(self, key: str, value: Any) -> Any:
        try:
            return self._coerce(value)
        except ValueError as error:
            raise StateError(f"State key '{key}' cannot take {value!r:.80}: {error}.") from None


@dataclass(frozen=True)
class StateField(Variable):
    """A field of a `state_type`. Its `default` is a sample, since a factory runs each session."""

    _: KW_ONLY
    owner: StateType[Any]
    has_other_limits: bool  # than those that loading its owner enforces

    def convert(self, key: str, value: Any) -> Any:
        if self.type is Any:
            return value
        try:
            return json.loads(json_of(self._converted(key, value), aliases=False))
        except StateError:
            with suppress(StateError):  # a validator of the class may take another form
                if self.owner.is_pydantic:
                    return json.loads(self.owner.encode(self.owner.load({key: value}), key))
            raise


def variables_of(kind: type[Any]) -> dict[str, Variable]:
    """Raises `ConfigError`, `StateError`, `TypeError` or `ValueError` if it can hold no state."""
    typed, fields = state_type(kind), fields_of(kind) or []
    if required := [each.name for each in fields if each.required]:
        raise ConfigError(f"a session begins empty, so give a default to {', '.join(required)}.")
    for each in fields:
        for part, _ in walk(each.kind):
            _check_storable(each.name, part)
    sample, kinds = kind(), {each.name: each.kind for each in fields}
    defaults = {key: json.loads(typed.encode(sample, key)) for key in typed.keys}
    typed.load(defaults)
    variables: dict[str, Variable] = {}
    for key, default in defaults.items():
        try:
            setattr(sample, key, getattr(sample, key))
        except (AttributeError, ValueError):
            raise ConfigError(f"'{key}' is frozen, so no tool could set it.") from None
        hint = kinds.get(key, Any)
        limited = not typed.is_pydantic and msgspec_would_miss_some(hint)
        variables[key] = StateField(hint, default, owner=typed, has_other_limits=limited)
    return variables


def _check_storable(key: str, part: Any) -> None:
    if hasattr(part, "get_secret_value"):
        raise ConfigError(f"'{key}' is a secret, which is not stored. Pass it in deps.")
    if part in (bytes, bytearray):
        raise ConfigError(f"'{key}' holds bytes, but state is JSON. Use text.")
    for name, info in getattr(part, "__pydantic_fields__", {}).items():
        if info.exclude:
            raise ConfigError(f"'{key}' holds {part.__name__}.{name}, which is excluded from JSON.")


def joined_variables(
    known: Mapping[str, Variable], agent_variables: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Two `state_type`s can share a field that has one type. The first gives its default."""
    joined = {**known, **agent_variables}
    for key, second in agent_variables.items():
        if isinstance(first := known.get(key), StateField) and isinstance(second, StateField):
            if unwrap(first.type)[0] != unwrap(second.type)[0]:
                raise ConfigError(
                    f"The state key '{key}' has one type in {first.owner.kind.__name__} and "
                    f"another in {second.owner.kind.__name__}. Rename one of the two fields."
                )
            joined[key] = first
    return joined
