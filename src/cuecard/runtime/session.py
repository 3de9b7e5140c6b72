"""A session while one run holds it: what it has, and storing what changes."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar
from zlib import crc32

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import (
    ConfigError,
    SessionError,
    StaleStateError,
    StateConflictError,
    StateError,
)
from cuecard.core.events import StateEvent
from cuecard.core.facts import Fact, StateChange
from cuecard.core.messages import ToolResult
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes, to_json
from cuecard.runtime.emitting import Outbox
from cuecard.runtime.migration import load_record
from cuecard.runtime.state import SHARED, State, Transaction
from cuecard.runtime.team import Team
from cuecard.sessions.base import Lease, SessionKey
from cuecard.sessions.queues import TurnQueues

T = TypeVar("T")
_updates = TurnQueues()


def decoded(changes: Changes) -> tuple[dict[str, object], tuple[str, ...]]:
    """The values that were set, and the keys that were removed."""
    changed = {key: msgspec.json.decode(raw) for key, raw in changes.items() if raw is not None}
    return changed, tuple([key for key, raw in changes.items() if raw is None])


class OpenSession:
    def __init__(self, key: SessionKey, lease: Lease, team: Team, outbox: Outbox) -> None:
        self.key = key
        self.messages = list(lease.messages)
        self.record = load_record(lease.progress, key.session_id, self.messages, lease.state)
        self.state = State(lease.state, team.variables, has_user=key.user_id is not None)
        self.calls: list[CallRecord] = []  # these two are not stored yet
        self.facts: list[Fact] = []
        self._lease, self._outbox, self._root = lease, outbox, team.root.name
        self._saved_messages, self._saved_record = len(self.messages), lease.progress
        self._saving = asyncio.Lock()
        self._failure: SessionError | None = None

    @property
    def speaker(self) -> str:
        """The agent that an event is from, also before and after the loop."""
        turn = self.record.current
        return turn.frame.agent if turn else self.record.active or self._root

    def note(self, fact: Fact) -> None:
        self.facts.append(replace(fact, turn=self.record.turn, position=len(self.messages)))

    def forget_unsaved(self) -> list[ToolResult]:
        """Put the history back as it was last stored. Gives the results that it then lacks."""
        lost = self.messages[self._saved_messages :]
        del self.messages[self._saved_messages :]
        stored = load_record(self._saved_record, self.key.session_id, self.messages, {})
        for name in ("window", "has_files", "withheld", "omitted", "refused"):
            setattr(self.record, name, getattr(stored, name))
        return [message for message in lost if isinstance(message, ToolResult)]

    async def save(
        self,
        *,
        refresh: bool = False,
        quietly: bool = False,
        first: Callable[[], object] = bool,
        last: bool = False,
    ) -> None:
        """Store all that is finished. With `refresh`, also see what others have since stored.

        Writes that cannot stand are an error, or are `quietly` left out. `first` is called once no
        commit is under way, which could yet take a result back. No save follows the `last`.
        """
        async with self._saving:
            first()
            while True:
                try:
                    return await self._save(refresh, last=last)
                except StateConflictError:
                    if not quietly:
                        raise

    async def commit(
        self, transaction: Transaction, by: StateChange | None, record: Callable[[], object] = bool
    ) -> None:
        """Finish a transaction, so that it is stored with what `record` records, or not at all.

        Raises a `StateError` if its writes cannot stand. The caller then records that instead,
        before it waits for anything.
        """
        for key in list(transaction.copies):
            transaction.publish_quietly(key)
        if not transaction.must_be_checked:
            self.finish(transaction, by)
            record()
        else:
            async with self._saving:
                fact = self.finish(transaction, by)
                record()
                await self._save(refresh=False, taken_back=(transaction, fact))
        if transaction.failure:
            raise transaction.failure

    def finish(self, transaction: Transaction, by: StateChange | None) -> Fact | None:
        transaction.finish()
        if not (by and transaction.changed):
            return None
        changed, removed = decoded(transaction.changed)
        self.note(replace(by, changed=changed, removed=removed))
        return self.facts[-1]

    @asynccontextmanager
    async def in_line_for(self, name: str) -> AsyncIterator[None]:
        """This process's updates of one key take turns. If N raced, they would cost N² saves."""
        app, user, session = self.key
        if not name.startswith(SHARED):
            name = f"{session} {name}"
        line = SessionKey(app, None if name.startswith("app:") else user, name)
        await _updates.enter(line, math.inf)
        try:
            yield
        finally:
            _updates.leave(line)

    async def atomically(self, change: Callable[[Transaction], T], by: StateChange | None) -> T:
        """Call `change` on the latest state until what it wrote is stored."""
        while True:
            transaction = Transaction(self.state, merges=False)
            try:
                result = change(transaction)
                await self.commit(transaction, by)
            except BaseException as error:
                transaction.fail(StateError("The change was not made."))
                transaction.finish()
                if not isinstance(error, StateConflictError):
                    raise
            else:
                return result

    async def _save(
        self,
        refresh: bool,
        taken_back: tuple[Transaction, Fact | None] | None = None,
        last: bool = False,
    ) -> None:
        if self._failure:  # a later save would leave a gap; the next turn mends the session
            raise self._failure
        while True:
            if taken_back and taken_back[0].failure:
                self.facts = [fact for fact in self.facts if fact is not taken_back[1]]
                return None
            unchecked = [t for t in self.state.transactions if t.finished and t.writes]
            try:
                return await self._write(refresh, last)
            except StaleStateError as stale:
                self.state.rebase(stale.current)
            except SessionError as error:
                self._failure = error
                raise
            for transaction in unchecked:  # one that nobody is waiting to hear about
                if transaction.failure and not (taken_back and transaction is taken_back[0]):
                    raise transaction.failure

    async def _write(self, refresh: bool, last: bool) -> None:
        self._note_found()
        try:
            unsaved, record = self.state.unsaved(), to_json(self.record)
        except TypeError as error:
            raise ConfigError(
                f"A value in ctx.stored or ctx.notes cannot be stored: {error}."
            ) from None
        messages, calls, facts = self.messages[self._saved_messages :], self.calls[:], self.facts[:]
        news = messages or calls or facts or unsaved.changes or record != self._saved_record
        shared, cancelled = None, None
        if news or refresh:
            try:
                shared = await self._lease.save(
                    *(messages, unsaved.changes, calls, record),
                    facts=facts,
                    expected=unsaved.expected,
                    refresh=refresh,
                    last=last,
                )
            except asyncio.CancelledError as error:  # a save that has begun is finished
                cancelled = error
        self._saved_messages, self._saved_record = self._saved_messages + len(messages), record
        del self.calls[: len(calls)], self.facts[: len(facts)]
        stored = self.state.stored
        changed = {key: raw for key, raw in unsaved.changes.items() if raw != stored.get(key)}
        self.state.saved(unsaved, shared)
        for key, raw in unsaved.changes.items():
            if key.startswith(SHARED):  # so that it does not pass for another's work
                self.record.found[key] = crc32(raw or b"")
                self.state.found.pop(key, None)
        if changed and self._outbox.listens:
            self._outbox.post(StateEvent(self.speaker, *decoded(changed)))
        if cancelled:
            raise cancelled

    def _note_found(self) -> None:
        """Record the shared values that this session read and did not write itself."""
        found, known = self.state.found, self.record.found
        self.state.found = {}
        if news := {k: raw for k, raw in found.items() if crc32(raw or b"") != known.get(k, 0)}:
            known |= {key: crc32(raw or b"") for key, raw in news.items()}
            fact = StateChange("found", *decoded(news), turn=self.record.turn)
            self.facts.insert(0, replace(fact, position=self._saved_messages))
