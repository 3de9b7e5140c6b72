"""What every store does alike: ids, titles, scopes, and creating and deleting sessions."""

import os
import re
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import msgspec

from cuecard.core.errors import SessionError, StateError
from cuecard.core.messages import Message, UserMessage
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes, encode_value, scope_of
from cuecard.sessions.base import Lease, Session, SessionInfo, SessionKey, SessionService
from cuecard.sessions.queues import TurnQueues

MAX_NAME_LENGTH = 512  # at four bytes a character, it still fits an entry of a PostgreSQL index
TITLE_LENGTH = 80
WAIT_SECONDS = 600.0
_NAME = re.compile(rf"[^\0\ud800-\udfff]{{1,{MAX_NAME_LENGTH}}}")

Owner = tuple[str | None, ...]  # of a state key: (app), (app, user) or (app, user, session)


def check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SessionError(
            f"{what} {name!r:.60} cannot be used. "
            f"Give 1 to {MAX_NAME_LENGTH} characters of Unicode text, without NUL."
        )


def checked(key: SessionKey) -> SessionKey:
    check_name("The app_name", key.app_name)
    check_name("The session_id", key.session_id)
    if key.user_id is not None:
        check_name("The user_id", key.user_id)
    return key


def owners(key: SessionKey) -> tuple[Owner, Owner, Owner]:
    return key[:1], key[:2], key[:3]


def owner_of(key: SessionKey, name: str) -> Owner:
    """Whose state holds `name`. An error if it cannot be stored."""
    check_name("State key", name)
    scope = scope_of(name)
    if scope == "temp":
        raise SessionError(f"State key {name!r} lasts one run. Pass it in that run's state=.")
    if scope == "user" and key.user_id is None:
        raise SessionError(f"State key {name!r} belongs to a user, but no user_id was given.")
    return key[: 1 if scope == "app" else 2 if scope == "user" else 3]


def shared(
    app_name: str, user_id: str | None, changes: Changes
) -> list[tuple[Owner, str, bytes | None]]:
    Filter(app_name, user_id).checked()
    for name in changes:
        if scope_of(name) == "session":
            raise SessionError(f"State key {name!r:.60} belongs to a session.")
    key = SessionKey(app_name, user_id, "")
    return [(owner_of(key, name), name, value) for name, value in changes.items()]


def decode_state(state: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: msgspec.json.decode(value) for name, value in state.items()}


def advance(
    title: str, turns: int, messages: Sequence[Message], calls: Sequence[CallRecord]
) -> tuple[str, int]:
    """A session's title and number of turns after a save."""
    for message in messages:
        if isinstance(message, UserMessage):
            turns = max(turns, message.turn)
            if not title and message.origin == "user":
                start = message.text.lstrip()[: 4 * TITLE_LENGTH]
                title = " ".join(start.split())[:TITLE_LENGTH]
    for call in calls:
        turns = max(turns, call.turn)
    return title, turns


def lost(key: SessionKey) -> SessionError:
    return SessionError(
        f"This turn can no longer write to session {key.session_id!r}: the turn has ended, or "
        "the session was deleted or taken over by another process. Start a new turn."
    )


class Filter(NamedTuple):
    """Which sessions. `None` matches anything, and a `user_id` of "" those without a user."""

    app_name: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    before: float | None = None

    def checked(self) -> "Filter":
        for what, name in zip(SessionKey._fields, self, strict=False):
            if name is not None:
                check_name(f"The {what}", name)
        return self

    @property
    def forgets_user(self) -> bool:
        return bool(self.user_id) and self.session_id is None and self.before is None


class StoreLease(Lease, Protocol):
    @property
    def exists(self) -> bool:
        """Whether the session has ever been saved."""

    def release(self) -> None: ...


class _Holding:
    """Not a generator: a loop that shuts down would close that before the turn which it serves."""

    def __init__(self, store: "Store", key: SessionKey) -> None:
        self._store, self._key = store, key

    async def __aenter__(self) -> StoreLease:
        await self._store.queues.enter(checked(self._key), self._store.wait)
        try:
            self._lease = await self._store._acquire(self._key)
        except BaseException:
            self._store.queues.leave(self._key)
            raise
        return self._lease

    async def __aexit__(self, *_: object) -> None:
        try:
            self._lease.release()
        finally:
            self._store.queues.leave(self._key)


class Store(SessionService):
    """The base of the built-in stores. A turn waits at most `wait` seconds for the one before."""

    def __init__(self, *, wait: float = WAIT_SECONDS) -> None:
        self.wait = wait
        self.queues = TurnQueues()

    def lease(self, key: SessionKey) -> AbstractAsyncContextManager[StoreLease]:
        return _Holding(self, key)

    @abstractmethod
    async def _acquire(self, key: SessionKey) -> StoreLease:
        """The session, once no other process has it. No other turn of this one does."""

    @abstractmethod
    async def _list(self, which: Filter, limit: int | None) -> list[SessionInfo]: ...

    @abstractmethod
    async def _delete(self, which: Filter) -> int: ...

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Session:
        session_id = os.urandom(16).hex() if session_id is None else session_id
        key = checked(SessionKey(app_name, user_id, session_id))
        changes: Changes = {}
        for name, value in (state or {}).items():
            owner_of(key, name)
            try:
                changes[name] = encode_value(name, value, has_user=True)
            except StateError as error:
                raise SessionError(str(error)) from None
        taken = SessionError(f"Session {session_id!r} exists already. Use it, or pick another id.")
        if await self._list(Filter(app_name, user_id or "", session_id), 1):
            raise taken  # at once, though a turn may be running on it
        async with self.lease(key) as lease:
            if lease.exists:
                raise taken
            await lease.save((), changes, (), b"")
            made = await self.get_session(app_name=app_name, user_id=user_id, session_id=session_id)
        if made is None:
            raise lost(key)
        return made

    async def list_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        if limit is not None and limit < 0:
            raise SessionError(f"The limit is {limit}. Give 0 or more.")
        return await self._list(Filter(app_name, user_id, session_id).checked(), limit)

    async def delete_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        if older_than is not None and older_than < timedelta(0):
            raise SessionError("The age is negative, which would match every session.")
        before = None if older_than is None else time.time() - older_than.total_seconds()
        which = Filter(app_name, user_id, session_id, before).checked()
        if which == Filter():
            raise SessionError("Say which sessions to delete: by app, user, id or age.")
        return await self._delete(which)

    async def delete_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> bool:
        checked(SessionKey(app_name, user_id, session_id))
        return await self._delete(Filter(app_name, user_id or "", session_id)) > 0
