"""The object that `state_as` gives, kept in step with one function's values of the state."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuecard.core.errors import StateError, did_you_mean
from cuecard.core.state import encode_value
from cuecard.core.typed_state import StateType
from cuecard.runtime.merging import ABSENT, merge_json, renewed


class TypedView:
    def __init__(
        self,
        typed: StateType[Any],
        record: Any,
        value_of: Callable[[str], Any],  # the function's own value of a key, or ABSENT
        set_value: Callable[[str, bytes | None], None],
    ) -> None:
        self.type, self.record, self._value, self._set = typed, record, value_of, set_value
        # For each key, the JSON of the field and of the transaction's value when they last agreed.
        self.agreed: dict[str, tuple[bytes, bytes | None]] = {}
        self.agreed = {key: self._both(key) for key in typed.keys}
        self.behind: set[str] = set()  # keys whose new value the object cannot take yet
        self._attributes = {*getattr(self.record, "__dict__", ())}

    def refuse_unknown_fields(self) -> None:
        for name in getattr(self.record, "__dict__", {}).keys() - self._attributes:
            if not (name.startswith("_") or hasattr(self.type.kind, name)):
                hint = did_you_mean(name, self.type.keys)
                raise StateError(f"{self.type.kind.__name__} has no field '{name}'.{hint}")

    def _both(self, key: str) -> tuple[bytes, bytes | None]:
        value = self._value(key)
        raw = None if value is ABSENT else encode_value(key, value, has_user=False)
        order = self.agreed[key][0] if key in self.agreed else raw
        return self.type.encode(self.record, key, order), raw

    def _validated(self) -> Any:
        values = {key: self._value(key) for key in self.type.keys}
        return self.type.load({key: v for key, v in values.items() if v is not ABSENT})

    def take(self, key: str) -> None:
        """Carry over what was changed on either side."""
        if key not in self.agreed:
            return
        (old_field, old_value), (field, value) = self.agreed[key], self._both(key)
        if field != old_field:
            self.behind.discard(key)
            merged = merge_json(key, old_value, field, value)
            self._set(key, merged)
            self.agreed[key] = field, field
            if merged != field:
                self.show(key)
        elif value != old_value:
            self.show(key)

    def show(self, key: str) -> None:
        """Give the field the transaction's value, once the values together make a valid object."""
        if key not in self.agreed:
            return
        if (both := self._both(key)) == self.agreed[key] and both[0] == both[1]:
            return
        self.agreed[key] = both
        self.behind.add(key)
        with suppress(StateError):
            valid = self._validated()
            for name in self.behind:
                value = renewed(getattr(self.record, name), getattr(valid, name))
                self.type.put(self.record, name, value)
                self.agreed[name] = self._both(name)
            self.behind.clear()
