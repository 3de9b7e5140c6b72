"""The session store on a SQL database: leases, saves, and a cache of recent histories."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from cuecard.core.errors import SessionError
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes
from cuecard.sessions import rules, tables
from cuecard.sessions.base import Session, SessionInfo, SessionKey
from cuecard.sessions.database import Database, random_id
from cuecard.sessions.queues import busy
from cuecard.sessions.rules import Filter, Store
from cuecard.sessions.tables import Claim, Head
from cuecard.sessions.worker import Worker, finish

T = TypeVar("T")
PATIENCE_SECONDS = 30.0
CACHE_BYTES = 32 * 2**20
MESSAGE_BYTES, LOG_BYTES = 400, 2000  # about what their objects take, beyond the text
DELETE_AT_ONCE = 100  # sessions; then other turns get to write


class _Log(Struct):
    """A session's messages, as of `head`."""

    head: Head | None = None
    messages: list[Message] = []
    size: int = LOG_BYTES
    linked: Sequence[bytes] = ()

    def extend(self, head: Head, messages: Sequence[Message], bodies: list[bytes]) -> None:
        self.head = head
        self.messages += messages
        self.size += sum(map(len, bodies)) + MESSAGE_BYTES * len(bodies)


class _Cache:
    """The logs of recent turns. A turn takes its log out, so only one thing ever changes it."""

    def __init__(self) -> None:
        self._logs: OrderedDict[bytes, tuple[_Log, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def take(self, key: bytes) -> _Log:
        with self._lock:
            log, size = self._logs.pop(key, (_Log(), 0))
            self._size -= size
            return log

    def keep(self, key: bytes, log: _Log) -> None:
        with self._lock:
            self._logs[key] = log, log.size
            self._size += log.size
            while self._size > CACHE_BYTES and len(self._logs) > 1:
                self.take(next(iter(self._logs)))


class SqlStore(Store):
    """Two connections, however many turns: one writes and holds the leases, the other reads."""

    def __init__(self, database: Callable[[], Database], *, wait: float, patience: float) -> None:
        super().__init__(wait=wait)
        self._writer = Worker(database(), writes=True, patience=patience)
        self._reader = Worker(database(), writes=False, patience=patience)
        self._cache = _Cache()

    async def _acquire(self, key: SessionKey) -> "_Lease":
        claim = Claim(key, tables.key_of(key), random_id())
        deadline = time.monotonic() + self.wait
        self._writer.leases.add(claim.token)
        try:
            pause = 0.002
            while (won := await self._writer.submit(tables.claim, claim)) is None:
                if time.monotonic() >= deadline:
                    raise busy(key, self.wait)
                await asyncio.sleep(pause := min(2 * pause, 0.05))
            head, state = won
            log = await self._catch_up(self._cache.take(claim.key), head)
        except BaseException:
            _give_back(self._writer, claim)
            raise
        return _Lease(self._writer, self._cache, claim, log, state)

    async def _catch_up(self, log: _Log, head: Head | None) -> _Log:
        """The log as of `head`, reading only what others have added."""
        if head is None:
            return _Log()
        if log.head == head:
            return log

        def read(db: Database) -> _Log:
            known = len(log.messages)
            if log.head and log.head.id == head.id and 0 < known <= head.messages:
                # One message twice, to notice a database that was restored and then went on.
                last, *bodies = tables.read_messages(db, head, known - 1)
                if last == tables.encode(log.messages[-1]):
                    return extended(_Log(None, list(log.messages), log.size), bodies)
            return extended(_Log(), tables.read_messages(db, head, 0))

        def extended(log: _Log, bodies: list[bytes]) -> _Log:
            log.extend(head, [tables.decode_message(body) for body in bodies], bodies)
            return log

        if (read_log := await self._read(read)) is None:
            raise SessionError("The session store was removed while it was in use.")
        return read_log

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
        key = rules.checked(SessionKey(app_name, user_id, session_id))
        return await self._read(lambda db: tables.read_session(db, key))

    async def get_shared_state(
        self, *, app_name: str, user_id: str | None = None
    ) -> dict[str, Any]:
        Filter(app_name, user_id).checked()
        owners = [(app_name,), (app_name, user_id)]
        return await self._read(lambda db: tables.read_state(db, owners)) or {}

    async def save_shared_state(
        self, *, app_name: str, user_id: str | None = None, changes: Changes
    ) -> None:
        future = self._writer.submit(tables.save_shared, rules.shared(app_name, user_id, changes))
        cancelled = await finish(future)
        future.result()
        if cancelled:
            raise cancelled

    async def get_calls(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[CallRecord]:
        key = rules.checked(SessionKey(app_name, user_id, session_id))
        return await self._read(lambda db: tables.read_calls(db, key, turn)) or []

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
                self._cache.take(key)
            count += len(keys)
            more = len(keys) == DELETE_AT_ONCE
            if not more and (count or which.forgets_user):
                await self._writer.submit(tables.scrub)
        return count

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()


def _give_back(writer: Worker, claim: Claim) -> None:
    writer.post(tables.release, claim)
    writer.leases.discard(claim.token)


class _Lease:
    def __init__(
        self, writer: Worker, cache: _Cache, claim: Claim, log: _Log, state: dict[str, bytes]
    ) -> None:
        self._writer = writer
        self._cache = cache
        self._claim = claim
        self._log = log
        self._saves = 0
        self.ended = False
        self.exists = log.head is not None
        self.messages = list(log.messages)
        self.state = state
        self.progress = log.head.progress if log.head else b""

    def release(self) -> None:
        self.ended = True
        if self._log.head and not self._claim.failed:
            self._cache.keep(self._claim.key, self._log)
        _give_back(self._writer, self._claim)

    async def save(
        self,
        messages: Sequence[Message],
        state: Changes,
        calls: Sequence[CallRecord],
        progress: bytes,
    ) -> None:
        claim, log, messages = self._claim, self._log, list(messages)
        if self.ended:
            raise rules.lost(claim.session)
        changes = [(rules.owner_of(claim.session, k), k, value) for k, value in state.items()]
        try:
            bodies = [tables.encode(message) for message in messages]
            records = [tables.encode_call(call) for call in calls]
        except (TypeError, ValueError, RecursionError) as error:
            raise SessionError(
                f"A message or prompt of session {claim.session.session_id!r} cannot be stored: "
                f"{error}. It must be valid Unicode text and JSON values."
            ) from None
        self._saves = number = self._saves + 1
        title, turns = rules.advance("", 0, messages, calls)
        future = self._writer.submit(
            tables.save,
            tables.Save(
                claim, number, title, turns, bodies, changes, records, progress, log.linked
            ),
        )
        cancelled = await finish(future)
        if future.exception():
            claim.failed.add(number)
        saved: tables.Saved | None = future.result()
        # Otherwise the log falls behind, and the next turn reads the rest.
        if saved and not self.ended and saved.head.messages == len(log.messages) + len(messages):
            log.extend(saved.head, messages, bodies)
            log.linked = saved.linked
        if cancelled:
            raise cancelled
