"""The context of a tool or a hook in a run, and how its steps outlast a pause."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, get_type_hints

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import (
    ConfigError,
    SessionError,
    StateError,
    ToolError,
)
from cuecard.core.events import (
    ProgressEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from cuecard.core.facts import InnerCall, StateChange
from cuecard.core.messages import ToolStatus
from cuecard.core.prompts import NOT_STORED
from cuecard.core.state import Changes, to_json, to_text
from cuecard.extensions.base import Parts
from cuecard.runtime.agent import Agent
from cuecard.runtime.children import answer_of, work_below
from cuecard.runtime.invoking import (
    Paused,
    confirm,
    describe_failure,
    invoke,
    note_outcome,
    status_of,
    told_of,
)
from cuecard.runtime.options import parse_messages
from cuecard.runtime.records import Replay, Step
from cuecard.runtime.run import Actor
from cuecard.runtime.session import decoded
from cuecard.runtime.state import Transaction
from cuecard.tools.base import (
    Answers,
    Arguments,
    Lasts,
    Tool,
    ToolContext,
    ToolDeniedError,
)

T = TypeVar("T")


class Invocation:
    """One run of a model's tool call or of a hook, with all the calls that it makes itself."""

    def __init__(self, actor: Actor, call_id: str) -> None:
        self.actor, self.id = actor, call_id
        self.state = state = Transaction(actor.session.state)
        self.replay = actor.frame.replays.pop(call_id, Replay())
        state.first, state.base = self.replay.first, self.replay.base
        self.waiting, self.replay.waiting = self.replay.waiting, []
        state.replaying = bool(self.waiting)
        self.temp_reads = actor.session.state.temp_reads
        self.paused: Paused | None = None
        self.tasks: list[asyncio.Task[Any] | None] = []  # its own, then others that took a step

    def context(self, tool_name: str = "", call_id: str = "", parent: str = "") -> "RunContext":
        actor = self.actor
        return RunContext(
            state=self.state,
            call_id=call_id or self.id,
            parent_call_id=parent,
            branch=actor.frame.branch,
            phase=actor.frame.phase,
            explaining=actor.run.explaining,
            notes=actor.session.record.notes,
            events=actor.run.outbox.events,
            _invocation=self,
            _counts={},
            _notes={"turn": actor.run.turn.notes, "task": actor.frame.notes},
            _tool_name=tool_name,
            **actor.context_fields(),
        )

    @property
    def author(self) -> StateChange:
        frame = self.actor.frame
        return StateChange("written", call_id=self.id, agent=frame.agent, branch=frame.branch)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work, and leave no step of it running."""
        self.tasks.append(asyncio.current_task())
        try:
            value = await work()
        except BaseException as error:
            # The function may have wrapped the pause, as a task group does, or failed of it.
            if not self.paused or isinstance(error, asyncio.CancelledError):
                await self._end_steps(cancel=True)
                raise
        if not self.paused:
            await self._end_steps(cancel=True)
            return value
        await self._end_steps(cancel=False)
        raise self.paused

    async def _end_steps(self, *, cancel: bool) -> None:
        if others := [task for task in self.tasks[1:] if task and not task.done()]:
            for task in others if cancel else ():
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    def reach(self, call_id: str) -> None:
        """From where it stopped last time, its writes are new."""
        if call_id in self.waiting:
            self.state.replaying = False

    def pause(self, call_id: str, paused: Paused) -> None:
        self.paused = self.paused or paused
        self.replay.waiting.append(call_id)

    def keep_for_replay(self) -> None:
        steps = self.replay.steps
        self.replay.steps = {key: replace(s, value=storable(s.value)) for key, s in steps.items()}
        self.actor.frame.replays[self.id] = self.replay


@dataclass(kw_only=True, slots=True)
class RunContext(ToolContext):
    """A `ToolContext` inside a run."""

    _invocation: Invocation
    _counts: dict[object, int]  # the steps that each task has taken through this context
    _notes: dict[Lasts, dict[str, Any]]  # those that last less than the session
    _tool_name: str

    def progress(self, text: str) -> None:
        outbox = self._invocation.actor.run.outbox
        if outbox.listens and not self._invocation.state.replaying:
            outbox.events.append(ProgressEvent(self.agent_name, self.call_id, text))
            outbox.loop.call_soon_threadsafe(outbox.wake)

    def one_off_values(self) -> dict[str, Any]:
        return {
            k: v
            for k, v in self._invocation.actor.session.state.temp.items()
            if k.startswith("temp:")
        }

    def enter_phase(self, phase: str) -> None:
        self._invocation.actor.frame.phase = phase
        ToolContext.enter_phase(self, phase)

    def stored(self, key: str, kind: type[T], lasts: Lasts = "session") -> T:
        notes, typed = self._notes.get(lasts, self.notes), self._invocation.actor.run.typed
        if key not in notes or id(notes[key]) not in typed:  # it is as the store gave it
            value = notes[key] = msgspec.convert(notes[key], kind) if key in notes else kind()
            typed[id(value)] = value
        return notes[key]  # type: ignore[no-any-return]

    def detach(self) -> None:
        """From here on, as under `explain`: nothing that it does is kept or reported."""
        self.notes, self._notes = storable(self.notes), storable(self._notes)
        self._invocation.state.discard()
        self.explaining, self.events = True, []

    async def call_tool(self, tool: Tool, arguments: Arguments | None = None) -> Any:
        if not isinstance(tool, Tool):
            name = getattr(tool, "__name__", "...")
            raise ConfigError(f"call_tool takes a Tool: write tool({name}).")
        if self.explaining:
            self._invocation.actor.run.skipped.append(tool.name)
            return None
        work = partial(self._call, tool, arguments or {})
        return await self._step(tool.name, work, partial(_as_returned_by, tool))

    async def _call(self, tool: Tool, arguments: Arguments, call_id: str) -> Any:
        invocation = self._invocation
        actor, inner = invocation.actor, invocation.context(tool.name, call_id, self.call_id)
        invocation.reach(call_id)
        report = partial(self._report, call_id, tool, arguments, invocation.state.snapshot())
        try:
            try:
                await confirm(actor, tool, arguments, call_id, self.call_id)
            except Paused as paused:
                invocation.pause(call_id, paused)
                raise
            await actor.session.save()  # that a yes is used, and that the turn may have had effects
            value = await invoke(actor, tool, arguments, inner)
        except (ConfigError, SessionError):
            raise
        except Exception as error:
            report(*describe_failure(error, tool))
            raise
        report("done", value)
        if inner.outcome:
            self.outcome = inner.outcome
            note_outcome(actor, call_id, inner.outcome)
        return value

    def _report(
        self,
        call_id: str,
        tool: Tool,
        arguments: Arguments,
        before: Changes,
        status: ToolStatus,
        result: Any,
    ) -> None:
        """Both events come once the call is over, so a call that pauses is reported once."""
        invocation, given, got = self._invocation, _shown(arguments), _shown(result)
        one_off = invocation.actor.session.state.temp_reads > invocation.temp_reads
        kept = (NOT_STORED, NOT_STORED) if one_off else (given, got)
        written = decoded(invocation.state.written_since(before))
        invocation.actor.note(
            InnerCall(call_id, self.call_id, tool.name, kept[0], status, kept[1], *written)
        )
        # A tool that begins by calling one of its own name only wraps it, as a script's tool does.
        wraps = tool.name == self._tool_name and sum(self._counts.values()) == 1
        if not (wraps or self.parent_call_id):
            agent, post = self.agent_name, invocation.actor.run.outbox.post
            post(ToolCallEvent(agent, call_id, tool.name, given, self.call_id))
            post(ToolResultEvent(agent, call_id, tool.name, got, status, self.call_id))

    async def run(self, agent: Answers[T], input: Any, *, deps: Any = None) -> T:
        if not isinstance(agent, Agent):
            raise ConfigError(f"ctx.run takes an Agent, not {agent!r:.80}.")
        if self.explaining:
            self._invocation.actor.run.skipped.append(agent.name)
            return None  # type: ignore[return-value]
        caller = self._invocation.actor
        team = caller.team.below(agent, caller.member)
        system, messages = parse_messages(
            input if isinstance(input, str | list) else to_text(input)
        )
        if system is not None:
            raise ConfigError("ctx.run takes no system message. Give the agent an instruction.")

        async def work(call_id: str) -> T:
            self._invocation.reach(call_id)
            try:
                child = await work_below(caller, call_id, agent.name, messages, team, deps)
            except Paused as paused:
                self._invocation.pause(call_id, paused)
                raise
            assert child.frame.reply
            text = child.frame.reply.text
            self._invocation.actor.note(
                InnerCall(call_id, self.call_id, agent.name, "{}", "done", text)
            )
            return answer_of(child)  # type: ignore[no-any-return]

        shape = team.root.output
        return await self._step(
            f"run {agent.name}", work, lambda value: _reread(shape, value), catch_up=True
        )

    async def update(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        session = self._invocation.actor.session

        def apply(state: Transaction) -> T:
            state[key] = value = change(state.get(key, default))
            return value

        async def work(_: str) -> T:
            if self.explaining:
                return apply(self._invocation.state)
            value = await session.atomically(apply, self._invocation.author)
            await session.save()
            return value

        return await self._step(f"update {key}", work, lambda value: value, catch_up=True)

    def update_sync(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        loop = self._invocation.actor.run.outbox.loop
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                raise ConfigError("update_sync is for sync tools. Here, use `await ctx.update`.")
        return asyncio.run_coroutine_threadsafe(self.update(key, change, default), loop).result()

    async def _step(
        self,
        name: str,
        work: Callable[[str], Awaitable[T]],
        revive: Callable[[Any], T],
        *,
        catch_up: bool = False,
    ) -> T:
        """Do something with effects once, however often a pause makes the function run again."""
        invocation, state = self._invocation, self._invocation.state
        call_id = self._next_id()
        if step := invocation.replay.steps.get(key := f"{call_id} {name}"):
            for changed, raw in step.changes.items():
                state.adopt(changed, raw)
            self.outcome = step.outcome or self.outcome
            if step.status != "done":
                raise (ToolDeniedError if step.status == "denied" else ToolError)(step.value)
            return revive(step.value)

        before, written, outcome = state.snapshot(), len(state.state.written), self.outcome

        def keep(status: ToolStatus, value: Any) -> None:
            if catch_up:
                state.catch_up(state.state.written[written:])
            changes = state.written_since(before)
            asked = None if self.outcome is outcome else self.outcome
            invocation.replay.steps[key] = Step(status, value, changes, asked)

        try:
            value = await work(call_id)
        except (ConfigError, SessionError):
            raise
        except Exception as error:
            keep(status_of(error), str(error) if isinstance(error, ToolError) else told_of(error))
            raise
        keep("done", value)
        return value

    def _next_id(self) -> str:
        """Steps are counted for each task, since tasks side by side take theirs in any order."""
        task, tasks = asyncio.current_task(), self._invocation.tasks
        if task not in tasks:
            tasks.append(task)
        number = self._counts[task] = self._counts.get(task, 0) + 1
        lane = list(self._counts).index(task)
        return f"{self.call_id}.{f'{lane}-' if lane else ''}{number}"

    async def find_tool(self, name: str) -> Tool | None:
        parts = Parts()
        for member in self._invocation.actor.member.lineage:
            if member.mcp:
                await member.mcp.contribute(self, parts)
        return next((tool for tool in parts.tools if tool.name == name), None)


@contextmanager
def passing_context(actor: Actor, call_id: str = "") -> Iterator[RunContext]:
    """For a method of an extension that watches, and makes no calls of its own."""
    invocation = Invocation(actor, call_id)
    try:
        yield invocation.context()
    finally:
        actor.session.finish(invocation.state, invocation.author)
    if isinstance(invocation.state.failure, StateError):
        raise invocation.state.failure


def _shown(value: Any) -> str:
    """A value that was meant for code, which need not be valid Unicode."""
    return to_text(value).encode(errors="replace").decode()


def storable(value: Any) -> Any:
    try:
        return msgspec.json.decode(to_json(value))
    except (TypeError, ValueError):
        return to_text(value)


def _as_returned_by(tool: Tool, value: Any) -> Any:
    """A stored result, as the type that its function says it returns."""
    from cuecard.tools.shapes import shape_of

    with suppress(TypeError, ValueError, NameError, KeyError):
        return shape_of(get_type_hints(tool.function)["return"]).parse(to_json(value).decode())
    return value


def _reread(shape: Any, value: Any) -> Any:
    """A child's stored answer, as its output type."""
    for form in (value, {"value": value}) if shape else ():
        with suppress(ValueError):
            return shape.parse(to_json(form).decode())
    return value
