"""Sessions that last as long as the process."""

import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from cuecard.core.facts import Fact
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord, Section
from cuecard.core.state import Changes
from cuecard.sessions import store
from cuecard.sessions.base import Session, SessionInfo, SessionKey
from cuecard.sessions.store import WAIT_SECONDS, Filter, Owner, Store


class _Stored(Struct):
    created_at: float = 0.0
    updated_at: float = 0.0
    title: str = ""
    turns: int = 0
    progress: bytes = b""
    messages: list[Message] = []
    calls: list[CallRecord] = []
    facts: list[Fact] = []
    sections: dict[str, Section] = {}  # by their text, so that calls share one that is unchanged

    def info(self, key: SessionKey) -> SessionInfo:
        times = self.created_at, self.updated_at
        return SessionInfo(*key, self.title, self.turns, *times, len(self.calls))

    def add_call(self, call: CallRecord) -> None:
        given = call.prompt.sections
        kept = [self.sections.setdefault(section.text, section) for section in given]
        shared = [old if old == new else new for old, new in zip(kept, given, strict=True)]
        call = replace(call, prompt=replace(call.prompt, sections=tuple(shared)))
        if self.calls and call.late == self.calls[-1].late:
            call = replace(call, late=self.calls[-1].late)
        self.calls.append(call)

    def matches(self, which: Filter) -> bool:
        return (
            (which.since is None or self.updated_at >= which.since)
            and (which.until is None or self.updated_at < which.until)
            and (which.after is None or self.updated_at < which.after[0])
            and (which.version is None or any(c.version == which.version for c in self.calls))
        )


def _named(which: Filter, table: Mapping[SessionKey, object]) -> Iterable[SessionKey]:
    """The keys that have the names in `which`, from the last to the first."""
    app, user, name = which[:3]
    if app is not None and user is not None and name is not None:
        return {SessionKey(app, user or None, name)} & table.keys()
    return (
        key
        for key in reversed(list(table))
        if app in (None, key.app_name)
        and user in (None, key.user_id or "")
        and name in (None, key.session_id)
    )


class InMemorySessionService(Store):
    """Keeps sessions in this process only."""

    def __init__(self, *, wait: float = WAIT_SECONDS) -> None:
        super().__init__(wait=wait)
        self._sessions: dict[SessionKey, _Stored] = {}  # the most recently used last
        self._state: dict[Owner, dict[str, bytes]] = {}
        self._leases: dict[SessionKey, _Lease] = {}  # those that may still write
        self._clock = 0.0  # never the same twice, so that a time is a place in a list
        self._lock = threading.RLock()  # the garbage collector may end a lease at any moment

    async def _acquire(self, key: SessionKey, keep: bool) -> "_Lease":
        with self._lock:
            self._leases[key] = lease = _Lease(self, key, keep)
            return lease

    async def get_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> Session | None:
        key = store.checked(SessionKey(app_name, user_id, session_id))
        with self._lock:
            if (stored := self._sessions.get(key)) is None:
                return None
            state = store.decode_state(store.state_of(store.owners(key), self._state))
            rest = state, list(stored.messages), stored.progress
            return Session(*astuple(stored.info(key)) + rest)

    async def get_shared_state(
        self, *, app_name: str, user_id: str | None = None
    ) -> dict[str, Any]:
        Filter(app_name, user_id).checked()
        with self._lock:
            state = store.state_of([(app_name,), (app_name, user_id)], self._state)
        return store.decode_state(state)

    def _get(self, key: SessionKey) -> _Stored:
        return self._sessions.get(key) or _Stored()

    def _touch(self, key: SessionKey, stored: _Stored) -> None:
        self._sessions.pop(key, None)
        self._sessions[key] = stored
        stored.updated_at = self._clock = max(time.time(), math.nextafter(self._clock, math.inf))
        stored.created_at = stored.created_at or stored.updated_at

    async def _calls(
        self, key: SessionKey, turn: int | None, offset: int, limit: int | None
    ) -> list[CallRecord]:
        return [call for call in self._get(key).calls if turn in (None, call.turn)][offset:][:limit]

    async def get_facts(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[Fact]:
        stored = self._get(store.checked(SessionKey(app_name, user_id, session_id)))
        return [fact for fact in stored.facts if turn in (None, fact.turn)]

    async def _messages_of(self, keys: list[SessionKey]) -> dict[SessionKey, list[Message]]:
        return {key: self._get(key).messages for key in keys}

    async def _records_of(
        self, keys: list[SessionKey]
    ) -> dict[SessionKey, list[CallRecord | Fact]]:
        return {key: [*self._get(key).calls, *self._get(key).facts] for key in keys}

    def _matching(self, which: Filter) -> Iterable[SessionKey]:
        return (key for key in _named(which, self._sessions) if self._sessions[key].matches(which))

    async def _list(self, which: Filter, limit: int | None) -> list[SessionInfo]:
        with self._lock:
            return [self._sessions[key].info(key) for key in islice(self._matching(which), limit)]

    async def _delete(self, which: Filter) -> int:
        with self._lock:
            keys = list(self._matching(which))
            for key in keys:
                del self._sessions[key]
                self._state.pop(key, None)
            for key in _named(which, self._leases) if which.until is None else keys:
                self._leases.pop(key, None)
            if which.forgets_user:
                for owner in list(self._state):
                    if owner[1:] == (which.user_id,) and which.app_name in (None, owner[0]):
                        del self._state[owner]
            return len(keys)


class _Lease:
    def __init__(self, service: InMemorySessionService, key: SessionKey, keep: bool) -> None:
        self._service = service
        self._keep = keep
        self._key = key
        self._stored = service._get(key)
        self.exists = key in service._sessions
        self.messages = list(self._stored.messages)
        self.state = store.state_of(store.owners(key), service._state)
        self.progress = self._stored.progress

    def release(self) -> None:
        with self._service._lock:
            self._service._leases.pop(self._key, None)

    async def save(
        self,
        messages: Sequence[Message],
        state: Changes,
        calls: Sequence[CallRecord],
        progress: bytes,
        *,
        facts: Sequence[Fact] = (),
        expected: Changes | None = None,
        refresh: bool = False,
        last: bool = False,
    ) -> Mapping[str, bytes] | None:
        service, key, stored = self._service, self._key, self._stored
        changes = store.by_owner(key, state)
        with service._lock:
            if service._leases.get(key) is not self:
                raise store.lost(key)
            if expected and (error := store.stale(store.by_owner(key, expected), service._state)):
                raise error
            if self._keep:
                service._touch(key, stored)
                stored.title, stored.turns = store.advance(
                    stored.title, stored.turns, messages, calls
                )
                stored.progress = progress
                stored.messages += messages
                stored.facts += facts
                for call in calls:
                    stored.add_call(call)
            store.apply(changes if self._keep else store.only_shared(changes), service._state)
            return store.state_of(store.owners(key)[:2], service._state) if refresh else None
