"""One run of a tool or a hook, and the record that lets it run again after a pause.

A function cannot be stored half way. So it starts again from its top, reads what it first read, and
is given the recorded outcome of each step with effects, until it is back where it stopped.
"""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any, TypeVar
from zlib import crc32

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, SessionError, StateConflictError, ToolError
from cuecard.core.facts import StateChange
from cuecard.core.messages import ToolStatus
from cuecard.core.state import to_json, to_text, valid_unicode
from cuecard.runtime.invoking import Paused, status_of, told_of
from cuecard.runtime.merging import assign
from cuecard.runtime.records import Replay, Step
from cuecard.runtime.run import Actor, as_type
from cuecard.runtime.state import Transaction
from cuecard.tools.base import Lasts, Outcome, ToolDeniedError, ToolInterruptedError

T = TypeVar("T")
_CUT_SHORT = "Interrupted: it was cancelled part way. It may have had effects."


class _Interrupted(ToolInterruptedError, TimeoutError):
    """Also what a function saw if it was its own `asyncio.timeout` that cut the step short."""


_ERRORS = {"denied": ToolDeniedError, "interrupted": _Interrupted}


class Invocation:
    def __init__(self, actor: Actor, call_id: str, outer: "Invocation | None" = None) -> None:
        self.actor, self.id, self.outer = actor, call_id, outer
        self.replay = replay = actor.frame.replays.pop(call_id, Replay())
        self.state = state = Transaction(actor.session.state)
        state.first, state.base, state.replaying = replay.first, replay.base, bool(replay.steps)
        self._temp_reads: int = outer._temp_reads if outer else actor.session.state.temp_reads
        self._recorded = dict(replay.steps)  # those that this run has not come to yet
        self._running: dict[asyncio.Future[None], asyncio.Task[Any] | None] = {}
        self._task: asyncio.Task[Any] | None = None  # that of its first step
        self._paused: Paused | None = None
        self._wound_back: dict[str, tuple[Any, Any]] = {}  # each value, and its latest content
        self.alone = asyncio.Lock()  # as an actor's, for the child turns that it starts

    @property
    def author(self) -> StateChange:
        """Writes are put down to the model's call or the hook that it all began with."""
        if self.outer:
            return self.outer.author
        frame = self.actor.frame
        return StateChange("written", call_id=self.id, agent=frame.agent, branch=frame.branch)

    @property
    def is_one_off(self) -> bool:
        """Whether what it handles may hold a `temp:` value."""
        return self.actor.session.state.temp_reads > self._temp_reads

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work, and leave no step of it running. If it pauses, keep all for next time."""
        try:
            value = await work()
        except BaseException as error:
            if isinstance(error, StateConflictError):
                self.state.fail(error)
            # The function may have wrapped the pause, as a task group does, or failed of it.
            if not self._paused or isinstance(error, asyncio.CancelledError):
                raise
        finally:
            if tasks := [task for task in self._running.values() if task and task.cancel()]:
                await asyncio.gather(*tasks, return_exceptions=True)
        if not self._paused:
            return value
        replays = self.actor.frame.replays
        await self.commit(lambda: replays.update({self.id: self.replay}))
        raise self._paused

    async def commit(self, record: Callable[[], object] = bool) -> None:
        """Let its writes stand, together with what `record` records. Else a `StateError`."""
        self._stop_replaying()
        try:
            await self.actor.session.commit(self.state, self.author, record)
        finally:
            if self.state.failure:
                self.actor.frame.replays.pop(self.id, None)

    def close(self) -> None:
        """For one that was stopped before its commit."""
        if not self.state.finished:
            self.actor.session.finish(self.state, self.author)

    async def step(
        self,
        name: str,
        given: object,
        work: Callable[[str], Awaitable[tuple[T, Outcome | None]]],
        revive: Callable[[Any], T],
    ) -> tuple[T, Outcome | None]:
        """Do something with effects once, however often a pause makes the function run again."""
        if self._paused:  # as from a `finally` block: that is for when it has gone on
            raise self._paused
        call_id, step = self._find(name, given)
        if step.status:
            for key, raw in step.changes.items():
                self.state.adopt(key, raw)
            value = self.actor.session.state.unmasked(step.value)
            if step.status != "done":
                raise _ERRORS.get(step.status, ToolError)(value)
            return revive(value), step.outcome

        self._stop_replaying()
        self._running[over := self.actor.run.outbox.loop.create_future()] = asyncio.current_task()
        try:
            try:
                return await self._take(call_id, step, work)
            finally:
                del self._running[over]
                over.set_result(None)
        except Paused as paused:
            self._paused = self._paused or paused
            self.state.freeze()
            if self._running:  # a task group would cancel them half way
                await asyncio.wait(list(self._running))
            raise

    def _find(self, name: str, given: object) -> tuple[str, Step]:
        """Tasks side by side take their steps in any order, so those are known by their input."""
        replay, task = self.replay, asyncio.current_task()
        self._task = self._task or task
        replay.in_order &= task is self._task
        digest = 0 if self.is_one_off else crc32(to_text(given).encode(errors="replace"))
        alike = [key for key, step in self._recorded.items() if step.name in (name, "")]
        same = [key for key in alike if self._recorded[key].digest in (digest, 0)]
        for call_id in (alike if replay.in_order else same)[:1]:
            return call_id, self._recorded.pop(call_id)
        call_id = f"{self.id}.{len(replay.steps) + 1}"
        return call_id, replay.steps.setdefault(call_id, Step(name, digest))

    async def _take(
        self, call_id: str, step: Step, work: Callable[[str], Awaitable[tuple[T, Outcome | None]]]
    ) -> tuple[T, Outcome | None]:
        state = self.actor.session.state
        written = len(state.written)

        def keep(status: ToolStatus, value: Any, outcome: Outcome | None = None) -> None:
            changes = self.state.catch_up(state.written[written:])
            value = state.masked(storable(value))
            done = replace(step, status=status, value=value, changes=changes, outcome=outcome)
            self.replay.steps[call_id] = done

        try:
            value, outcome = await work(call_id)
        except (ConfigError, SessionError):
            raise
        except Exception as error:
            keep(status_of(error), str(error) if isinstance(error, ToolError) else told_of(error))
            raise
        except asyncio.CancelledError:
            keep("interrupted", _CUT_SHORT)
            raise
        keep("done", value, outcome)
        return value, outcome

    def stored(self, key: str, kind: type[T], lasts: Lasts) -> T:
        """An extension's value. While replaying, it is wound back to how it was first read."""
        name, value = f"{lasts} {key}", self.actor.stored(key, kind, lasts)
        if name not in self.replay.stored:
            self.replay.stored[name] = to_json(value)
        elif self.state.replaying and name not in self._wound_back:
            self._wound_back[name] = value, copy(value)
            assign(value, as_type(msgspec.json.decode(self.replay.stored[name]), kind))
        return value

    def _stop_replaying(self) -> None:
        """From where it stopped last time, its writes are new."""
        self.state.replaying = False
        while self._wound_back:
            assign(*self._wound_back.popitem()[1])


def storable(value: Any) -> Any:
    try:
        return msgspec.json.decode(to_json(value))
    except (TypeError, ValueError):
        return valid_unicode(to_text(value))
