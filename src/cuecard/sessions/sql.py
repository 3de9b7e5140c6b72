"""The session store on a SQL database: leases, saves, and a cache of recent histories."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from cuecard.core.errors import SessionError
from cuecard.core.facts import Fact
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes
from cuecard.sessions import store, tables
from cuecard.sessions.base import Session, SessionInfo, SessionKey, key_of
from cuecard.sessions.database import Database, random_id
from cuecard.sessions.queues import busy
from cuecard.sessions.store import Filter, Store
from cuecard.sessions.tables import Claim, Head
from cuecard.sessions.worker import Uncancellable, Worker, finish

T = TypeVar("T")
PATIENCE_SECONDS = 30.0
CACHE_BYTES = 32 * 2**20
MESSAGE_BYTES, HISTORY_BYTES = 400, 2000  # about what their objects take, beyond the text
DELETE_AT_ONCE = 100  # sessions; then other turns get to write


class _History(Struct, frozen=True):
    """A session's messages, as of `head`."""

    head: Head | None = None
    messages: list[Message] = []  # never changed, as turns and threads share it
    size: int = HISTORY_BYTES
    parts: Collection[bytes] = ()  # of its last prompt

    def extended(self, head: Head, messages: Sequence[Message], bodies: list[bytes]) -> "_History":
        size = self.size + sum(map(len, bodies)) + MESSAGE_BYTES * len(bodies)
        return _History(head, [*self.messages, *messages], size)

    def caught_up(self, db: Database, head: Head) -> "_History":
        """The history as of `head`, reading only what others have added."""
        if self.head == head:
            return self
        if self.head and self.head.id == head.id and 0 < len(self.messages) <= head.messages:
            # One message twice, to notice a database that was restored and then went on.
            last, *bodies = tables.read_messages(db, head, len(self.messages) - 1)
            if last == encode(self.messages[-1]):
                return self.extended(head, list(map(tables.decode_message, bodies)), bodies)
        bodies = tables.read_messages(db, head, 0)
        return _History().extended(head, list(map(tables.decode_message, bodies)), bodies)


class _Cache:
    """The histories that were used last."""

    def __init__(self) -> None:
        self._histories: OrderedDict[bytes, _History] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def get(self, key: bytes) -> _History:
        return self._histories.get(key) or _History()

    def drop(self, key: bytes) -> None:
        with self._lock:
            if history := self._histories.pop(key, None):
                self._size -= history.size

    def keep(self, key: bytes, history: _History) -> None:
        with self._lock:
            self.drop(key)
            self._histories[key] = history
            self._size += history.size
            while self._size > CACHE_BYTES and len(self._histories) > 1:
                self.drop(next(iter(self._histories)))


class SqlStore(Store):
    """Two connections, however many turns: one writes and holds the leases, the other reads."""

    PAGE = 200

    def __init__(self, database: Callable[[], Database], *, wait: float, patience: float) -> None:
        super().__init__(wait=wait)
        self._writer = Worker(database(), writes=True, patience=patience)
        self._reader = Worker(database(), writes=False, patience=patience)
        self._cache = _Cache()

    async def _acquire(self, key: SessionKey, keep: bool) -> "_Lease":
        claim = Claim(key, key_of(key), random_id())
        deadline = time.monotonic() + self.wait
        self._writer.leases.add(claim.token)
        try:
            pause = 0.002
            while (won := await self._writer.submit(tables.claim, claim)) is None:
                if time.monotonic() >= deadline:
                    raise busy(key, self.wait)
                await asyncio.sleep(pause := min(2 * pause, 0.05))
            head, state = won
            history = known = self._cache.get(claim.key) if head else _History()
            if known.head != head:
                if (read := await self._read(lambda db: known.caught_up(db, head))) is None:
                    raise SessionError("The session store was removed while it was in use.")
                history = read
        except BaseException:
            self._writer.post(tables.release, claim)
            self._writer.leases.discard(claim.token)
            raise
        return _Lease(self._writer, self._cache, claim, history, state, keep)

    async def _read(self, read: Callable[[Database], T]) -> T | None:
        """What `read` finds in one snapshot, or None if there is no store yet."""

        def operation(db: Database, _: list[None]) -> list[T]:
            with db.transaction("read"):
                return [read(db)]

        found: T | None = await self._reader.submit(operation)
        return found

    async def get_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> Session | None:
        session = store.checked(SessionKey(app_name, user_id, session_id))
        key, owners = key_of(session), store.owners(session)

        def read(db: Database) -> Session | None:
            if (head := tables.read_heads(db, [key]).get(key)) is None:
                self._cache.drop(key)
                return None
            self._cache.keep(key, history := self._cache.get(key).caught_up(db, head))
            state = store.decode_state(store.state_of(owners, tables.ask_state(db, owners)()))
            rest = state, list(history.messages), head.progress
            return Session(*astuple(head.info()) + rest)

        return await self._read(read)

    async def get_shared_state(
        self, *, app_name: str, user_id: str | None = None
    ) -> dict[str, Any]:
        Filter(app_name, user_id).checked()
        owners = [(app_name,), (app_name, user_id)]
        held = await self._read(lambda db: tables.ask_state(db, owners)())
        return store.decode_state(store.state_of(owners, held or {}))

    async def _calls(
        self, key: SessionKey, turn: int | None, offset: int, limit: int | None
    ) -> list[CallRecord]:
        return await self._read(lambda db: tables.read_calls(db, key, turn, offset, limit)) or []

    async def get_facts(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[Fact]:
        key = store.checked(SessionKey(app_name, user_id, session_id))
        return await self._read(lambda db: tables.read_facts(db, key, turn)) or []

    async def _all(
        self, table: str, decode: Callable[[bytes], T], keys: list[SessionKey]
    ) -> dict[SessionKey, list[T]]:
        return await self._read(lambda db: tables.read_all(db, table, decode, keys)) or {}

    async def _messages_of(self, keys: list[SessionKey]) -> dict[SessionKey, list[Message]]:
        return await self._all("messages", tables.decode_message, keys)

    async def _records_of(
        self, keys: list[SessionKey]
    ) -> dict[SessionKey, list[CallRecord | Fact]]:
        calls = await self._all("calls", tables.decode_call, keys)
        facts = await self._all("facts", tables.decode_fact, keys)
        return {key: [*calls.get(key, ()), *facts.get(key, ())] for key in keys}

    async def _list(self, which: Filter, limit: int | None) -> list[SessionInfo]:
        return await self._read(lambda db: [h.info() for h in tables.find(db, which, limit)]) or []

    async def _delete(self, which: Filter) -> int:
        def operation(db: Database, _: list[None]) -> list[list[bytes]]:
            return [tables.delete(db, which, DELETE_AT_ONCE)]

        count = 0
        more = await self._read(lambda _: True)  # deleting from no store must not create one
        while more:
            keys = await self._writer.submit(operation)
            for key in keys:
                self._cache.drop(key)
            count += len(keys)
            more = len(keys) == DELETE_AT_ONCE
            if not more and (count or which.forgets_user):
                await self._writer.submit(tables.scrub)
        return count

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()


class _Lease:
    def __init__(
        self,
        writer: Worker,
        cache: _Cache,
        claim: Claim,
        history: _History,
        state: dict[str, bytes],
        keep: bool,
    ) -> None:
        self._writer, self._cache, self._claim, self._keep = writer, cache, claim, keep
        self._history = history
        self._made = self._stored = 0  # the numbers of its latest saves
        self._line: Uncancellable | None = None  # done once the latest has ended
        self._may_write = self._is_held = True
        self.exists = history.head is not None
        self.messages = history.messages
        self.state = state
        self.progress = history.head.progress if history.head else b""

    def release(self) -> None:
        self._may_write = False
        if self._history.head:
            self._cache.keep(self._claim.key, self._history)
        if self._is_held:
            self._writer.post(tables.release, self._claim)
        self._writer.leases.discard(self._claim.token)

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
        claim, messages = self._claim, list(messages)
        if not self._may_write:
            raise store.lost(claim.session)
        changes = store.by_owner(claim.session, state)
        expects = store.by_owner(claim.session, expected or {})
        if not self._keep:
            messages, calls, facts, changes = [], (), (), store.only_shared(changes)
        parts: tables.Parts = {}
        try:
            bodies = [encode(message) for message in messages]
            call_rows = [tables.encode_call(call, parts) for call in calls]
            fact_rows = [(fact.turn, encode(fact)) for fact in facts]
        except (TypeError, ValueError, RecursionError) as error:
            raise SessionError(
                f"A message or prompt of session {claim.session.session_id!r} cannot be stored: "
                f"{error}. It must be valid Unicode text and JSON values."
            ) from None
        before, ended = self._line, Uncancellable()
        self._line = ended
        try:
            cancelled = await finish(before) if before else None  # this one builds on its head
            self._made += 1
            save = tables.Save(
                *(claim, self._made, self._stored),
                last=last and self._keep,  # only a head can show that a last save was stored
                head=self._head_after(messages, calls, facts, progress) if self._keep else None,
                messages=bodies,
                calls=call_rows,
                parts={name: parts[name] for name in parts if name not in self._history.parts},
                facts=fact_rows,
                state=changes,
                expected=expects,
                refresh=refresh,
            )
            future = self._writer.submit(tables.save, save, Uncancellable)
            cancelled = await finish(future, cancelled)
            shared: Mapping[str, bytes] | None = future.result()
            self._stored, self._is_held = save.number, not save.last
            if save.head:
                extended = self._history.extended(save.head, messages, bodies)
                self._history = replace(extended, parts=set(parts) or self._history.parts)
        finally:
            ended.set_result(None)
        if cancelled:
            raise cancelled
        return shared

    def _head_after(
        self,
        messages: Sequence[Message],
        calls: Sequence[CallRecord],
        facts: Sequence[Fact],
        progress: bytes,
    ) -> Head:
        claim, now = self._claim, time.time()
        head = self._history.head or Head(claim.key, random_id(), *claim.names, created_at=now)
        title, turns = store.advance(head.title.decode(), head.turns, messages, calls)
        return replace(
            head,
            title=title.encode(),
            turns=turns,
            updated_at=now,
            progress=progress,
            messages=head.messages + len(messages),
            calls=head.calls + len(calls),
            facts=head.facts + len(facts),
        )
