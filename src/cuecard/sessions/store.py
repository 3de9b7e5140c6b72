"""What every built-in store does alike: checking, creating, finding and deleting sessions."""

import os
import re
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from cuecard.core.errors import SessionError, StaleStateError, StateError
from cuecard.core.facts import Fact
from cuecard.core.messages import Message, UserMessage
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes, encode_value, scope_of
from cuecard.sessions.base import (
    Lease,
    Session,
    SessionInfo,
    SessionKey,
    SessionService,
    VersionSummary,
)
from cuecard.sessions.queues import TurnQueues

MAX_NAME_LENGTH = 512  # at four bytes a character, it still fits an entry of a PostgreSQL index
TITLE_LENGTH = 80
WAIT_SECONDS = 600.0
_NAME = re.compile(rf"[^\0\ud800-\udfff]{{1,{MAX_NAME_LENGTH}}}")

Owner = tuple[str | None, ...]  # of a state key: (app), (app, user) or (app, user, session)
Values = dict[tuple[Owner, str], bytes | None]  # by owner and key; None for a key that is absent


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


def by_owner(key: SessionKey, values: Changes) -> Values:
    """Each value with the owner that its prefix names. An error if one cannot be stored."""
    owned: Values = {}
    for name, value in values.items():
        check_name("State key", name)
        scope = scope_of(name)
        if scope == "temp":
            raise SessionError(f"State key {name!r} lasts one run. Pass it in that run's state=.")
        if scope == "user" and key.user_id is None:
            raise SessionError(f"State key {name!r} belongs to a user, but no user_id was given.")
        owned[key[: 1 if scope == "app" else 2 if scope == "user" else 3], name] = value
    return owned


def only_shared(values: Values) -> Values:
    return {(owner, name): value for (owner, name), value in values.items() if len(owner) < 3}


def stale(expected: Values, held: Mapping[Owner, Mapping[str, bytes]]) -> StaleStateError | None:
    current = {(owner, name): held.get(owner, {}).get(name) for owner, name in expected}
    if current == expected:
        return None
    return StaleStateError({name: value for (_, name), value in current.items()})


def apply(changes: Values, held: dict[Owner, dict[str, bytes]]) -> None:
    for (owner, name), value in changes.items():
        if value is None:
            held.get(owner, {}).pop(name, None)
        else:
            held.setdefault(owner, {})[name] = value


def state_of(whose: Sequence[Owner], held: Mapping[Owner, Mapping[str, bytes]]) -> dict[str, bytes]:
    return {name: value for owner in whose for name, value in held.get(owner, {}).items()}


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
    until: float | None = None  # of the last use
    since: float | None = None
    version: str | None = None
    after: tuple[float, bytes] | None = None  # a cursor

    def checked(self) -> "Filter":
        for what, name in zip(SessionKey._fields, self, strict=False):
            if name is not None:
                check_name(f"The {what}", name)
        if self.version:
            check_name("The version", self.version)
        return self

    @property
    def forgets_user(self) -> bool:
        return bool(self.user_id) and self.session_id is None and self.until is None


def read_cursor(cursor: str | None) -> tuple[float, bytes] | None:
    if not cursor:
        return None
    if not (found := re.fullmatch(r"(\d+\.\d+)-([0-9a-f]{32})", cursor)):
        raise SessionError(f"{cursor!r:.60} is not the cursor of a session.")
    return float(found[1]), bytes.fromhex(found[2])


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise SessionError(f"The {name} is {count}. Give 0 or more.")


class StoreLease(Lease, Protocol):
    @property
    def exists(self) -> bool:
        """Whether the session has ever been saved."""

    def release(self) -> None: ...


class _Holding:
    """Not a generator: a loop that shuts down would close that before the turn which it serves."""

    def __init__(self, store: "Store", key: SessionKey, keep: bool) -> None:
        self._store, self._keep = store, keep
        self._key = key if keep else key._replace(session_id=os.urandom(16).hex())

    async def __aenter__(self) -> StoreLease:
        await self._store.queues.enter(checked(self._key), self._store.wait)
        try:
            self._lease = await self._store._acquire(self._key, self._keep)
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

    PAGE: ClassVar[int | None] = None  # sessions to look through at once

    def __init__(self, *, wait: float = WAIT_SECONDS) -> None:
        self.wait = wait
        self.queues = TurnQueues()

    def lease(
        self, key: SessionKey, *, keep: bool = True
    ) -> AbstractAsyncContextManager[StoreLease]:
        return _Holding(self, key, keep)

    @abstractmethod
    async def _acquire(self, key: SessionKey, keep: bool) -> StoreLease:
        """The session, once no other process has it. No other turn of this one does."""

    @abstractmethod
    async def _list(self, which: Filter, limit: int | None) -> list[SessionInfo]: ...

    @abstractmethod
    async def _delete(self, which: Filter) -> int: ...

    @abstractmethod
    async def _calls(
        self, key: SessionKey, turn: int | None, offset: int, limit: int | None
    ) -> list[CallRecord]: ...

    @abstractmethod
    async def _messages_of(self, keys: list[SessionKey]) -> Mapping[SessionKey, list[Message]]: ...

    @abstractmethod
    async def _records_of(
        self, keys: list[SessionKey]
    ) -> Mapping[SessionKey, list[CallRecord | Fact]]:
        """The calls and the facts. Prompts may be left out."""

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
        try:
            changes: Changes = {
                name: encode_value(name, value, has_user=True)
                for name, value in (state or {}).items()
            }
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

    async def get_calls(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str,
        turn: int | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> list[CallRecord]:
        _check_counts(offset=offset, limit=limit)
        key = checked(SessionKey(app_name, user_id, session_id))
        return await self._calls(key, turn, offset, limit)

    async def list_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        text: str | None = None,
        version: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        _check_counts(limit=limit)
        place = read_cursor(after)
        which = Filter(
            app_name, user_id, session_id, _seconds(until), _seconds(since), version, place
        ).checked()
        if not text:
            return await self._list(which, limit)
        found: list[SessionInfo] = []
        wanted = text.casefold()
        async for page in self._pages(which):
            said = await self._messages_of(list(page))
            for key, info in page.items():
                if any(wanted in message.text.casefold() for message in said.get(key, ())):
                    found.append(info)
            if limit is not None and len(found) >= limit:
                break
        return found[:limit]

    async def _pages(self, which: Filter) -> AsyncIterator[dict[SessionKey, SessionInfo]]:
        while page := await self._list(which, self.PAGE):
            yield {SessionKey(**info.ids): info for info in page}
            if len(page) != self.PAGE:
                return
            which = which._replace(after=read_cursor(page[-1].cursor))

    async def latest_session(
        self, *, app_name: str | None = None, user_id: str | None = None
    ) -> SessionInfo | None:
        Filter(app_name, user_id).checked()
        return next(iter(await self._list(Filter(app_name, user_id or ""), 1)), None)

    async def summarize_versions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[VersionSummary]:
        from cuecard.sessions.summary import Totals

        totals = Totals(_seconds(since), _seconds(until))
        async for page in self._pages(Filter(app_name, user_id, since=_seconds(since)).checked()):
            for key, records in (await self._records_of(list(page))).items():
                totals.add_session(key.app_name, records)
        return totals.versions()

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
        until = None if older_than is None else time.time() - older_than.total_seconds()
        which = Filter(app_name, user_id, session_id, until).checked()
        if which == Filter():
            raise SessionError("Say which sessions to delete: by app, user, id or age.")
        return await self._delete(which)

    async def delete_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> bool:
        checked(SessionKey(app_name, user_id, session_id))
        return await self._delete(Filter(app_name, user_id or "", session_id)) > 0
