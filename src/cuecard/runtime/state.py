"""The state of a session while a run works on it.

Each tool call or hook sees it through a `Transaction`: private copies of the keys that it touches.
A write is published to the run's other calls at once, and goes to the store with that call's
result. Wherever two writes to one key meet, `merge` keeps both or refuses the second.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from cuecard.core.errors import ConfigError, StateConflictError, StateError
from cuecard.core.prompts import not_stored
from cuecard.core.state import Changes, encode_value
from cuecard.core.typed_state import StateType, state_type
from cuecard.runtime.merging import (
    ABSENT,
    decode,
    encode,
    has_changed,
    merge,
    merge_json,
    parts_of,
    renewed,
    same,
    without,
)
from cuecard.runtime.typed_view import TypedView
from cuecard.runtime.variables import StateField, Variable

T = TypeVar("T")
SHARED = ("app:", "user:")


def _swapped(value: Any, pairs: list[tuple[Any, Any]]) -> Any:
    if pairs and isinstance(value, dict):
        return {key: _swapped(item, pairs) for key, item in value.items()}
    if pairs and isinstance(value, list):
        return [_swapped(item, pairs) for item in value]
    for old, new in pairs:
        if same(value, old):
            return new
        value = value.replace(str(old), str(new)) if isinstance(value, str) else value
    return value


def _put(values: dict[str, bytes], key: str, raw: bytes | None) -> None:
    if raw is None:
        values.pop(key, None)
    else:
        values[key] = raw


def _values(stored: Mapping[str, bytes | None]) -> dict[str, Any]:
    return {key: msgspec.Raw(raw) for key, raw in stored.items() if raw}


def _loaded(typed: StateType[T], values: Mapping[str, Any]) -> T | None:
    with suppress(StateError):
        return typed.load(values)
    return None


class Write(NamedTuple):
    key: str
    before: bytes | None
    after: bytes | None
    was_read: bool  # so it rests on the value before


class Unsaved(NamedTuple):
    changes: Changes
    expected: Changes  # what the store must still hold for them to be right
    writes: list[tuple["Transaction", str, Write]]


class State(Mapping[str, Any]):
    """Every write so far. Reading gives copies, so that not even `append` changes it."""

    def __init__(
        self, stored: Mapping[str, bytes], variables: Mapping[str, Variable], *, has_user: bool
    ) -> None:
        self.variables, self.has_user = variables, has_user
        self.stored, self.current = dict(stored), dict(stored)
        self.temp: dict[str, Any] = {}  # `temp:` keys and grants, which last one run
        self.temp_reads = 0  # if this rose while a function ran, its text must not be stored
        self.found: Changes = {}  # each shared key that was read, as the store had it
        self.written: list[str] = []  # each key, each time that it is published
        self.transactions: list[Transaction] = []  # those that are open or not yet saved
        self.lock = threading.RLock()  # sync tools run on threads

    def is_temp(self, key: str) -> bool:
        return key in self.temp or key.startswith("temp:")

    def one_off_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.temp.items() if key.startswith("temp:")}

    def masked(self, value: Any) -> Any:
        """A JSON value with a marker wherever it repeats a `temp:` value."""
        return _swapped(value, [(secret, not_stored(key)) for key, secret in self._secrets()])

    def unmasked(self, value: Any) -> Any:
        return _swapped(value, [(not_stored(key), secret) for key, secret in self._secrets()])

    def _secrets(self) -> list[tuple[str, Any]]:
        """A very short value would be found in any text."""
        pairs = self.one_off_values().items()
        return [(f"{{{k}}}", v) for k, v in pairs if type(v) in (str, int) and len(str(v)) > 3]

    def read(self, key: str, reader: "Transaction | None" = None) -> bytes | None:
        """A key's JSON, with what open transactions have changed in place."""
        with self.lock:
            for other in tuple(self.transactions):
                if other is not reader and key in other.copies:
                    other.publish_quietly(key)
            if key.startswith(SHARED):
                self.found[key] = self.stored.get(key)
            return self.current.get(key)

    def __getitem__(self, key: str) -> Any:
        if key in self.temp:
            self.temp_reads += key.startswith("temp:")
            return self.temp[key]
        if not isinstance(key, str) or (raw := self.read(key)) is None:
            raise KeyError(key)
        return msgspec.json.decode(raw)

    def __contains__(self, key: object) -> bool:
        return key in self.temp or (isinstance(key, str) and self.read(key) is not None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.current | self.temp)

    def __len__(self) -> int:
        return len(self.current.keys() | self.temp.keys())

    def __repr__(self) -> str:
        return repr(dict(self))

    def unsaved(self) -> Unsaved:
        """The keys that finished transactions have written."""
        with self.lock:
            keys = {key: None for t in self.transactions if t.finished for key in t.writes}
            writes = [
                (t, k, w) for t in self.transactions for k, w in t.writes.items() if k in keys
            ]
            checked = {key for _, key, write in writes if write.was_read and key.startswith(SHARED)}
            changes = {
                key: self.current.get(key)
                for key in keys
                if self.current.get(key) != self.stored.get(key) or key.startswith(SHARED)
            }
            return Unsaved(changes, {key: self.stored.get(key) for key in checked}, writes)

    def saved(self, unsaved: Unsaved, shared: Mapping[str, bytes] | None) -> None:
        """Note what the store took, and take in the `shared` values that it gave."""
        with self.lock:
            for key, raw in unsaved.changes.items():
                _put(self.stored, key, raw)
            for transaction, key, write in unsaved.writes:
                if transaction.writes.get(key) is write:
                    del transaction.writes[key]
                if transaction.finished:
                    transaction.log = []
            self.transactions = [t for t in self.transactions if t.writes or not t.finished]
            if shared is not None:
                busy = {key for transaction in self.transactions for key in transaction.writes}
                for key in {*shared, *[k for k in self.stored if k.startswith(SHARED)]} - busy:
                    _put(self.stored, key, shared.get(key))
                    _put(self.current, key, shared.get(key))

    def rebase(self, theirs: Mapping[str, bytes | None]) -> None:
        """Merge with what others have stored. The writers of a key that cannot be merged fail."""
        with self.lock:
            for key, raw in theirs.items():
                if raw == (base := self.stored.get(key)):
                    continue
                writers = [t for t in self.transactions if key in t.writes]
                try:
                    if not writers or not all(writer.merges for writer in writers):
                        raise StateConflictError(key)
                    merged = merge_json(key, base, self.current.get(key), raw)
                except StateConflictError as conflict:
                    merged = raw
                    for writer in reversed(writers):
                        writer.fail(conflict)
                _put(self.stored, key, raw)
                _put(self.current, key, merged)


class Transaction(MutableMapping[str, Any]):
    """One function's view of the state. A key stays as it first read it, but for its own writes.

    A function that a pause interrupted runs again with what it `first` read. It is `replaying`
    until it is back where it stopped, and publishes nothing that it has published before.
    """

    def __init__(self, state: State, *, merges: bool = True) -> None:
        self.state, self.merges = state, merges
        self.first: Changes = {}
        self.base: Changes = {}  # the JSON of each copy when it was read or last published
        self.copies: dict[str, Any] = {}
        self.writes: dict[str, Write] = {}  # the last to each key, until the store has it
        self.log: list[Write] = []  # all that could yet be taken back
        self.changed: Changes = {}  # all that it has published
        self.failure: StateError | None = None
        self.replaying = self.finished = self._frozen = False
        self._temp_seen: dict[str, Any] = {}
        self._views: dict[type, TypedView] = {}
        self._replaced: list[tuple[str, Any, list[Any]]] = []  # by its own steps, as they were
        with state.lock:
            state.transactions.append(self)

    def __getitem__(self, key: str) -> Any:
        if not isinstance(key, str):
            raise KeyError(key)
        with self.state.lock:
            if self.state.is_temp(key):
                value = self._temp_seen[key] = self.state.get(key, ABSENT)
            elif key in self.copies:
                self.first.setdefault(key, self.base.get(key))
                self._take_from_views(key)
                value = self.copies[key]
            else:
                if key not in self.first:
                    self.first[key] = self.state.read(key, self)
                self.base.setdefault(key, self.first[key])
                value = self.copies[key] = decode(self.first[key])
        if value is ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise StateError(f"State keys are strings, not {key!r}.")
        if key in self.state.variables:
            value = self.state.variables[key].convert(key, value)
        if not self.state.is_temp(key):
            # Through JSON now, so that this run reads what a later one will. A plain list or
            # dict stays itself, since its owner may go on changing it.
            plain = decode(encode_value(key, value, has_user=self.state.has_user))
            value = value if type(value) in (list, dict) and value == plain else plain
        self._write(key, value)

    def set_copy(self, key: str, value: Any) -> None:
        """Set a value from outside the run, whose own lists and dicts must not be changed by it."""
        self[key] = value
        if key in self.copies:
            self.copies[key] = msgspec.to_builtins(self.copies[key])

    def set_defaults(self, variables: Mapping[str, Variable]) -> dict[str, Any]:
        """Give each that is not set its default. Returns those that are this session's own."""
        state, own = self.state, dict[str, Any]()
        records: dict[StateType[Any], Any] = {}  # one of each, as a default can rest on another
        for key, variable in variables.items():
            if key in state.current or key in self:
                continue
            if isinstance(variable, StateField):
                if (typed := variable.owner) not in records:
                    loaded = _loaded(typed, _values(state.current))
                    records[typed] = typed.kind() if loaded is None else loaded
                self._write(key, value := decode(typed.encode(records[typed], key)))
                own |= {key: value} if value != variable.default else {}
            elif variable.constant:
                state.temp[key] = variable.convert(key, deepcopy(variable.default))
            else:
                self.set_copy(key, variable.default)
        return own

    def __delitem__(self, key: str) -> None:
        self[key]
        self._write(key, ABSENT)

    def _write(self, key: str, value: Any) -> None:
        state = self.state
        with state.lock:
            if self.finished:
                raise StateError(f"State key '{key}' was written after its call had ended.")
            if state.is_temp(key):
                now = state.temp.get(key, ABSENT)
                if (seen := self._temp_seen.pop(key, now)) is not now:
                    value = merge(key, seen, value, now)
                state.temp[key] = value
                if value is ABSENT:
                    del state.temp[key]
                self._show_in_views(key)
                return
            self.copies[key] = value
            self._show_in_views(key)
            try:
                self._publish(key, assigned=True)
            except StateConflictError:  # a function that catches this reads the key afresh
                del self.copies[key], self.first[key], self.base[key]
                self._show_in_views(key)
                raise

    def as_type(self, kind: type[T]) -> T:
        """One object for the whole call. Its fields are published as a list changed in place is."""
        with self.state.lock:
            if kind not in self._views:
                typed = state_type(kind)
                if not self.state.variables.keys() >= {*typed.keys}:
                    name = kind.__name__
                    raise ConfigError(f"state_as({name}) needs an Agent with state_type={name}.")
                self._views[kind] = TypedView(
                    typed, typed.load(self), self._value_of, self._set_from_view
                )
            view = self._views[kind]
            for key in view.type.keys:
                self._take_from_views(key)
            return view.record  # type: ignore[no-any-return]

    def _value_of(self, key: str) -> Any:
        return self.copies[key] if key in self.copies else self.get(key, ABSENT)

    def _set_from_view(self, key: str, raw: bytes | None) -> None:
        if self.state.is_temp(key):  # a grant
            self.state.temp[key] = decode(raw)
        else:
            self._set_in_place(key, raw)

    def _take_from_views(self, key: str) -> None:
        for view in self._views.values():
            view.take(key)

    def _show_in_views(self, key: str) -> None:
        for view in self._views.values():
            view.show(key)

    def __iter__(self) -> Iterator[str]:
        keys = dict.fromkeys([*self.state, *self.copies])
        return (key for key in keys if self.copies.get(key) is not ABSENT)

    def __len__(self) -> int:
        return len([*iter(self)])

    def __repr__(self) -> str:
        return repr(dict(self))

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        with self.state.lock:
            if key not in self:
                self[key] = default
            return self[key]

    def _encoded(self, key: str) -> bytes | None:
        value = self.copies[key]
        return None if value is ABSENT else encode_value(key, value, has_user=self.state.has_user)

    def _publish(self, key: str, *, assigned: bool = False) -> None:
        if self.replaying or self.finished or self.failure or self._frozen:
            return
        self._take_from_views(key)
        mine, was_read = self._encoded(key), key in self.first
        if key in self.base and mine == self.base[key] and (was_read or not assigned):
            return
        state = self.state
        if was_read or not assigned:
            theirs = state.current.get(key)
            if not self.merges and theirs != self.base[key]:
                raise StateConflictError(key)
            after = merge_json(key, self.base[key], mine, theirs)
        else:  # a value that rests on nothing replaces whatever is there
            theirs, after = state.current.get(key), mine
        self.base[key] = mine
        self._record(key, theirs, after, was_read=was_read)

    def _record(
        self, key: str, before: bytes | None, after: bytes | None, *, was_read: bool
    ) -> None:
        self.changed[key], self.writes[key] = after, Write(key, before, after, was_read)
        self.log.append(self.writes[key])
        _put(self.state.current, key, after)
        self.state.written.append(key)

    def publish_quietly(self, key: str) -> None:
        """Publish what was changed in place. If that cannot be, this transaction has failed."""
        try:
            self._publish(key)
        except StateError as error:
            self.fail(error)

    def fail(self, error: StateError) -> None:
        """Take its writes back, also those that went to the store with another call's."""
        state = self.state
        with state.lock:
            self.failure, repair = self.failure or error, Transaction(state)
            for key, before, after, _ in reversed(self.log):
                now = state.current.get(key)
                _put(state.current, key, encode(without(*map(decode, (before, after, now)))))
                if key not in self.writes:
                    repair.writes[key] = Write(key, now, state.current.get(key), True)
            self.writes, self.log, self.changed = {}, [], {}
            repair.finish()

    def freeze(self) -> None:
        """Publish what it has, and nothing from now on."""
        with self.state.lock:
            for key in list(self.copies):
                self.publish_quietly(key)
            self._frozen = True

    def finish(self) -> None:
        """Publish the rest. All that it wrote goes with the next save, unless it has failed."""
        with self.state.lock:
            self.replaying = False
            for key in list(self.copies):
                self.publish_quietly(key)
            try:
                if not (self.finished or self.failure):
                    self._refuse_lost_writes()
                    self._validate_types()
            except StateError as error:
                self.fail(error)
            self.finished = True
            if not self.writes:
                with suppress(ValueError):
                    self.state.transactions.remove(self)

    def _validate_types(self) -> None:
        for view in self._views.values():
            for key in self.state.temp.keys() & view.type.keys:
                view.take(key)  # a granted field has no copy to publish
            view.refuse_unknown_fields()
        # What each key held before this function wrote it, which may have been before a pause.
        replaced = {key: raw for key, raw in self.first.items() if raw != self.base.get(key, raw)}
        replaced |= {write.key: write.before for write in reversed(self.log)}
        variables = map(self.state.variables.get, replaced)
        declared = [each.owner for each in variables if isinstance(each, StateField)]
        viewed = [v.type for v in self._views.values() if replaced.keys() & v.type.keys]
        for typed in dict.fromkeys(declared + viewed):
            self._validate(typed, replaced)

    def _validate(self, typed: StateType[Any], replaced: Changes) -> None:
        """Keep nothing that the next `state_as` would refuse, with what others wrote meanwhile."""
        state = self.state
        earlier = cache(lambda: _loaded(typed, _values(state.current | replaced)))
        try:
            record = typed.load(_values(state.current) | state.temp)
        except StateError:
            if typed.kind in self._views or earlier() is not None:
                raise
            return  # an edit to the type did that, and this write may be one step of the repair
        if state.temp.keys() & typed.keys:  # nothing that follows from a grant may be stored
            record = _loaded(typed, _values(state.current))
        busy = {k for t in state.transactions if t is not self and not t.finished for k in t.writes}
        corrected = {}
        for key in typed.keys:
            if key in state.temp or (now := state.current.get(key)) is None:
                continue
            field = state.variables[key]
            if key in replaced and isinstance(field, StateField) and field.has_other_limits:
                field.convert(key, decode(now))
            if self._frozen or key in busy or record is None:
                continue
            if (raw := typed.encode(record, key, now)) == now:
                continue
            # Validators have the last word, also on a field that they work out from the others.
            if key in replaced or earlier() is None or typed.encode(earlier(), key, now) != raw:
                corrected[key] = raw
        for key, raw in corrected.items():
            self._record(key, state.current[key], raw, was_read=True)

    @property
    def must_be_checked(self) -> bool:
        """Whether only the store can say that its writes stand."""
        return any(w.was_read and key.startswith(SHARED) for key, w in self.writes.items())

    def catch_up(self, keys: Iterable[str]) -> Changes:
        """See what was written to these keys on this function's behalf."""
        with self.state.lock:
            seen = self.copies.keys() & keys
            for key in seen:
                self.publish_quietly(key)
                self.base[key] = raw = self.state.current.get(key)
                self.adopt(key, raw)
            return {key: self.base[key] for key in seen}

    def adopt(self, key: str, raw: bytes | None) -> None:
        before = self._parts_of(key)
        self._set_in_place(key, raw)
        self._show_in_views(key)
        gone = before.keys() - self._parts_of(key).keys()
        self._replaced += [(key, *before[part]) for part in gone]

    def _parts_of(self, key: str) -> dict[int, tuple[Any, list[Any]]]:
        fields = [getattr(v.record, key) for v in self._views.values() if key in v.type.keys]
        return parts_of([self.copies.get(key), *fields])

    def _refuse_lost_writes(self) -> None:
        """Which new part stands for one that a step replaced cannot be told, so none is guessed."""
        for key, part, held in self._replaced:
            if has_changed(part, held) and id(part) not in self._parts_of(key):
                raise StateError(
                    f"A part of state key '{key}' was written through a variable, after a step had "
                    "changed or removed that part. Take it from the state again after the step."
                )

    def _set_in_place(self, key: str, raw: bytes | None) -> None:
        self.copies[key] = renewed(self.copies.get(key), decode(raw))

    # A mapping compares by content, but a transaction is one of a kind.
    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Transaction) else super().__eq__(other)
