"""Merges, takes back and renews the values of state keys. Pure functions on JSON values."""

from contextlib import suppress
from typing import Any

import msgspec

from cuecard.core.errors import StateConflictError
from cuecard.core.state import to_json

ABSENT: Any = object()  # the value of a key that is not set


def merge(key: str, base: Any, mine: Any, theirs: Any) -> Any:
    """Both changes to `base`, where each only added items or changed other keys.

    Equal changes conflict too: two calls that each spend the last credit both write 0, and two
    that each redeem a code both append it.
    """
    if same(mine, base):
        return theirs
    if same(theirs, base):
        return mine
    if isinstance(mine, dict) and isinstance(theirs, dict):
        if isinstance(old := {} if base in (ABSENT, None) else base, dict):
            merged = {
                name: merge(key, *[side.get(name, ABSENT) for side in (old, mine, theirs)])
                for name in theirs | mine | old
            }
            return {name: value for name, value in merged.items() if value is not ABSENT}
    elif isinstance(mine, list) and isinstance(theirs, list):
        old = [] if base in (ABSENT, None) else base
        if isinstance(old, list) and same(mine[: len(old)], old):
            added, others = mine[len(old) :], _added(old, theirs)
            if others is not None and not any(item in others for item in added):
                return theirs + added
    raise StateConflictError(key)


def _added(old: list[Any], new: list[Any]) -> list[Any] | None:
    """What `new` has besides all of `old` in its order. None if it lacks some of that."""
    added, kept = [], 0
    for item in new:
        if kept < len(old) and same(item, old[kept]):
            kept += 1
        else:
            added.append(item)
    return added if kept == len(old) else None


def without(before: Any, after: Any, now: Any) -> Any:
    """`now`, less a change from `before` to `after`, as far as that can still be told apart."""
    if same(now, after):
        return before
    if isinstance(after, dict) and isinstance(now, dict):
        old = before if isinstance(before, dict) else {}
        sides = {name: [side.get(name, ABSENT) for side in (old, after, now)] for name in now | old}
        left = {name: without(*values) for name, values in sides.items()}
        return {name: value for name, value in left.items() if value is not ABSENT}
    if isinstance(after, list) and isinstance(now, list):
        rest = now[::-1]
        for item in _added(before if isinstance(before, list) else [], after) or ():
            with suppress(ValueError):
                rest.remove(item)
        return rest[::-1]
    return now


def assign(target: Any, source: Any) -> None:
    """Give a list, a dict or a record another's content, for those who still hold it."""
    if isinstance(target, list):
        target[:] = source
    elif isinstance(target, dict | set):
        target.clear()
        target.update(source)
    else:
        for name in getattr(target, "__struct_fields__", None) or vars(source):
            setattr(target, name, getattr(source, name))


def renewed(old: Any, new: Any) -> Any:
    """`new`, in `old` itself if that is a collection, since a function may still hold it."""
    if type(old) is not type(new) or not isinstance(old, list | dict | set):
        return new
    if (content := _keeping(old, new)) is not old:
        assign(old, content)
    return old


def _keeping(old: Any, new: Any) -> Any:
    """`new`, made of the very parts of `old` where those have not changed."""
    if same(old, new):
        return old
    if type(old) is type(new) is dict:
        return {key: _keeping(old.get(key), value) for key, value in new.items()}
    if type(old) is type(new) is list:
        held: dict[str, list[Any]] = {}
        for item in reversed(old):
            held.setdefault(repr(item), []).append(item)
        return [
            alike.pop() if (alike := held.get(repr(item))) and alike[-1] == item else item
            for item in new
        ]
    return new


def parts_of(values: list[Any]) -> dict[int, tuple[Any, list[Any]]]:
    """By id, each collection and record among or within these values, with what it now holds."""
    parts, waiting = {}, list(values)
    while waiting:
        if (held := _held_by(value := waiting.pop())) is not None and id(value) not in parts:
            parts[id(value)] = value, held
            waiting += held
    return parts


def has_changed(part: Any, held: list[Any]) -> bool:
    return [*map(id, _held_by(part) or ())] != [*map(id, held)]


def _held_by(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return [*value]
    for listing in ("__pydantic_fields__", "__dataclass_fields__", "__struct_fields__"):
        if names := getattr(type(value), listing, None):
            return [getattr(value, name, None) for name in names]
    return None


def same(a: Any, b: Any) -> bool:
    return a is b or (bool(a == b) and repr(a) == repr(b))  # 0 is not False


def decode(raw: bytes | None) -> Any:
    return ABSENT if raw is None else msgspec.json.decode(raw)


def encode(value: Any) -> bytes | None:
    return None if value is ABSENT else to_json(value)


def merge_json(
    key: str, base: bytes | None, mine: bytes | None, theirs: bytes | None
) -> bytes | None:
    if base == theirs:
        return mine
    return encode(merge(key, decode(base), decode(mine), decode(theirs)))
