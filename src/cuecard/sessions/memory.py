"""Sessions that last as long as the process."""

import threading
import time
from collections.abc import Sequence
from math import isqrt
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes
from cuecard.sessions import rules
from cuecard.sessions.base import Session, SessionInfo, SessionKey
from cuecard.sessions.rules import WAIT_SECONDS, Filter, Owner, Store

Pieces = tuple[str, ...]
Texts = dict[tuple[str, str, str | None], Pieces]  # by agent, phase and section; None is `late`


def share(text: str, earlier: Pieces) -> Pieces:
    """`text` in pieces, as many as possible being the very strings of an earlier version."""
    size = max(256, 4 * isqrt(len(text)))  # weighs a changed piece against the list of all
    pieces: list[str] = []
    done = 0
    for piece in earlier:
        if not text.startswith(piece, done):
            found = text.find(piece, done, done + 64 * size) if 2 * len(piece) > size else -1
            if found < 0:
                continue
            pieces += _cut(text[done:found], size)
            done = found
        elif 2 * len(piece) <= size and done + len(piece) < len(text):
            continue  # scraps join their neighbours, or a growing text would pile them up
        pieces.append(piece)
        done += len(piece)
    if done < len(text):
        pieces += _cut(text[done:], size)
    shared = tuple(pieces)
    return earlier if shared == earlier else shared


def _cut(text: str, size: int) -> list[str]:
    size = -(-len(text) // max(1, len(text) // size))  # evenly, so that no scrap is left over
    return [text[start : start + size] for start in range(0, len(text), size)]


class _Call(Struct):
    """A record with its texts taken out."""

    blank: CallRecord
    texts: list[Pieces]  # each section's, then the late message's

    def record(self) -> CallRecord:
        *texts, late = map("".join, self.texts)
        pairs = zip(self.blank.prompt.sections, texts, strict=True)
        sections = tuple([replace(section, text=text) for section, text in pairs])
        return replace(self.blank, prompt=replace(self.blank.prompt, sections=sections), late=late)


class _Stored(Struct):
    created_at: float = 0.0
    updated_at: float = 0.0
    title: str = ""
    turns: int = 0
    progress: bytes = b""
    messages: list[Message] = []
    calls: list[_Call] = []
    texts: Texts = {}  # the latest version of each

    def info(self, key: SessionKey) -> SessionInfo:
        return SessionInfo(*key, self.title, self.turns, self.created_at, self.updated_at)


class InMemorySessionService(Store):
    """Keeps sessions in this process only."""

    def __init__(self, *, wait: float = WAIT_SECONDS) -> None:
        super().__init__(wait=wait)
        self._sessions: dict[SessionKey, _Stored] = {}  # the most recently used last
        self._state: dict[Owner, dict[str, bytes]] = {}
        self._texts: Texts = {}  # the latest of any session, for a new one to share
        self._lock = threading.Lock()

    async def _acquire(self, key: SessionKey) -> "_Lease":
        with self._lock:
            return _Lease(self, key)

    async def get_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> Session | None:
        key = rules.checked(SessionKey(app_name, user_id, session_id))
        with self._lock:
            if (stored := self._sessions.get(key)) is None:
                return None
            state = rules.decode_state(self._state_of(rules.owners(key)))
            rest = state, list(stored.messages), stored.progress
            return Session(*astuple(stored.info(key)) + rest)

    async def get_shared_state(
        self, *, app_name: str, user_id: str | None = None
    ) -> dict[str, Any]:
        Filter(app_name, user_id).checked()
        with self._lock:
            return rules.decode_state(self._state_of([(app_name,), (app_name, user_id)]))

    async def save_shared_state(
        self, *, app_name: str, user_id: str | None = None, changes: Changes
    ) -> None:
        with self._lock:
            self._apply(rules.shared(app_name, user_id, changes))

    def _apply(self, changes: list[tuple[Owner, str, bytes | None]]) -> None:
        for owner, name, value in changes:
            if value is None:
                self._state.get(owner, {}).pop(name, None)
            else:
                self._state.setdefault(owner, {})[name] = value

    async def get_calls(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[CallRecord]:
        stored = self._sessions.get(rules.checked(SessionKey(app_name, user_id, session_id)))
        calls = list(stored.calls) if stored else []
        return [call.record() for call in calls if turn in (None, call.blank.turn)]

    async def _list(self, which: Filter, limit: int | None) -> list[SessionInfo]:
        with self._lock:
            return [self._sessions[key].info(key) for key in self._matching(which)[:limit]]

    async def _delete(self, which: Filter) -> int:
        with self._lock:
            keys = self._matching(which)
            for key in keys:
                del self._sessions[key]
                self._state.pop(key, None)
            if which.forgets_user:
                for owner in list(self._state):
                    if owner[1:] == (which.user_id,) and which.app_name in (None, owner[0]):
                        del self._state[owner]
            self._texts.clear()
            return len(keys)

    def _matching(self, which: Filter) -> list[SessionKey]:
        app, user, name, before = which
        if app is not None and user is not None and name is not None:
            keys = list({SessionKey(app, user or None, name)} & self._sessions.keys())
        else:
            keys = list(reversed(self._sessions))
        return [
            key
            for key in keys
            if app in (None, key.app_name)
            and user in (None, key.user_id or "")
            and name in (None, key.session_id)
            and (before is None or self._sessions[key].updated_at < before)
        ]

    def _state_of(self, owners: Sequence[Owner]) -> dict[str, bytes]:
        state: dict[str, bytes] = {}
        for owner in owners:
            if owner in self._state:
                state |= self._state[owner]
        return state


class _Lease:
    def __init__(self, store: InMemorySessionService, key: SessionKey) -> None:
        self._store = store
        self._key = key
        self.exists = key in store._sessions
        self.ended = False
        self._stored = store._sessions[key] if self.exists else _Stored()
        self.messages = list(self._stored.messages)
        self.state = store._state_of(rules.owners(key))
        self.progress = self._stored.progress

    def release(self) -> None:
        self.ended = True

    async def save(
        self,
        messages: Sequence[Message],
        state: Changes,
        calls: Sequence[CallRecord],
        progress: bytes,
    ) -> None:
        store, key, stored = self._store, self._key, self._stored
        changes = [(rules.owner_of(key, name), name, value) for name, value in state.items()]
        with store._lock:
            if self.ended or (self.exists and store._sessions.pop(key, None) is None):
                raise rules.lost(key)
            store._sessions[key] = stored
            stored.updated_at = time.time()
            if not self.exists:
                stored.created_at, self.exists = stored.updated_at, True
            stored.title, stored.turns = rules.advance(stored.title, stored.turns, messages, calls)
            stored.progress = progress
            stored.messages += messages
            stored.calls += map(self._shrink, calls)
            store._apply(changes)

    def _shrink(self, call: CallRecord) -> _Call:
        prompt, own, anyone = call.prompt, self._stored.texts, self._store._texts
        texts = []
        for name, text in [*[(s.name, s.text) for s in prompt.sections], (None, call.late)]:
            pieces: Pieces = ()
            if text:
                slot = prompt.agent, prompt.phase, name
                pieces = own[slot] = anyone[slot] = share(
                    text, own.get(slot) or anyone.get(slot, ())
                )
            texts.append(pieces)
        sections = [replace(section, text="") for section in prompt.sections]
        blank = replace(prompt, sections=tuple(sections))
        if self._stored.calls and blank == (last := self._stored.calls[-1].blank.prompt):
            blank = last
        return _Call(replace(call, prompt=blank, late=""), texts)
