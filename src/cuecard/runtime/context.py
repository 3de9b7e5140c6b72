"""What a tool or a hook is given in a run."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, get_type_hints

from msgspec.structs import replace

from cuecard.core.errors import (
    ConfigError,
    SessionError,
    StateError,
)
from cuecard.core.events import (
    ProgressEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from cuecard.core.facts import InnerCall
from cuecard.core.messages import ToolStatus
from cuecard.core.prompts import NOT_STORED
from cuecard.core.state import ReadonlyState, to_json, to_text, valid_unicode
from cuecard.extensions.base import Parts
from cuecard.runtime.agent import Agent
from cuecard.runtime.children import answer_of, work_below
from cuecard.runtime.invoking import (
    INTERRUPTED,
    confirm,
    describe_failure,
    invoke,
    note_outcome,
)
from cuecard.runtime.options import parse_messages
from cuecard.runtime.replay import Invocation, storable
from cuecard.runtime.run import Actor
from cuecard.runtime.session import decoded
from cuecard.runtime.state import Transaction
from cuecard.tools.base import (
    Answers,
    Arguments,
    Lasts,
    Outcome,
    Tool,
    ToolContext,
)
from cuecard.tools.shapes import Shape, shape_of

T = TypeVar("T")


@dataclass(kw_only=True, slots=True)
class RunContext(ToolContext):
    _invocation: Invocation
    _tool_name: str
    _is_detached: bool = False

    @classmethod
    def of(cls, invocation: Invocation, tool_name: str = "") -> "RunContext":
        actor, outer = invocation.actor, invocation.outer
        fields = actor.context_fields()
        fields["session"] = replace(actor.run.view, state=ReadonlyState(invocation.state))
        return cls(
            state=invocation.state,
            call_id=invocation.id,
            parent_call_id=outer.id if outer else "",
            branch=actor.frame.branch,
            phase=actor.frame.phase,
            explaining=actor.run.explaining,
            notes=actor.session.record.notes,
            events=actor.run.outbox.events,
            _invocation=invocation,
            _tool_name=tool_name,
            **fields,
        )

    def detach(self) -> None:
        """From here on, as under `explain`: nothing that it does is kept or reported."""
        self._invocation.state.freeze()
        self.notes, self.events = storable(self.notes), []
        self.explaining = self._is_detached = True

    def stored(self, key: str, kind: type[T], lasts: Lasts = "session") -> T:
        if self._is_detached:
            return deepcopy(self._invocation.actor.stored(key, kind, lasts))
        return self._invocation.stored(key, kind, lasts)

    def state_as(self, kind: type[T]) -> T:
        return self._invocation.state.as_type(kind)

    def progress(self, text: str) -> None:
        outbox = self._invocation.actor.run.outbox
        if outbox.listens and not self._invocation.state.replaying:
            outbox.events.append(ProgressEvent(self.agent_name, self.call_id, text))
            outbox.loop.call_soon_threadsafe(outbox.wake)

    def one_off_values(self) -> dict[str, Any]:
        return self._invocation.actor.session.state.one_off_values()

    def enter_phase(self, phase: str) -> None:
        self._invocation.actor.frame.phase = phase
        ToolContext.enter_phase(self, phase)

    async def call_tool(self, tool: Tool, arguments: Arguments | None = None) -> Any:
        if not isinstance(tool, Tool):
            name = getattr(tool, "__name__", "...")
            raise ConfigError(f"call_tool takes a Tool: write tool({name}).")
        if self.explaining:
            self._invocation.actor.run.skipped.append(tool.name)
            return None
        work, revive = partial(self._call, tool, arguments or {}), partial(_as_returned_by, tool)
        value, outcome = await self._invocation.step(tool.name, arguments, work, revive)
        self.outcome = outcome or self.outcome
        return value

    async def _call(
        self, tool: Tool, arguments: Arguments, call_id: str
    ) -> tuple[Any, Outcome | None]:
        actor, inner = self._invocation.actor, None
        report = partial(self._report, call_id, tool, arguments, len(actor.session.state.written))
        try:
            if call_id not in actor.frame.replays:  # else it was confirmed before its own pause
                await confirm(actor, tool, arguments, call_id, self.call_id)
            # That a yes is used, and that the turn may have had effects.
            await actor.session.save(refresh=True)
            inner = Invocation(actor, call_id, self._invocation)
            context = RunContext.of(inner, tool.name)
            try:
                value = await inner.run(partial(invoke, actor, tool, arguments, context))
            except Exception:
                with suppress(StateError):
                    await inner.commit()
                raise
            await inner.commit()
        except (ConfigError, SessionError):
            raise
        except Exception as error:
            report(*describe_failure(error, tool))
            raise
        except asyncio.CancelledError:
            if inner:
                inner.close()
                report("interrupted", INTERRUPTED)
            raise
        report("done", value)
        if context.outcome:
            note_outcome(actor, call_id, context.outcome)
        return value, context.outcome

    def _report(
        self,
        call_id: str,
        tool: Tool,
        arguments: Arguments,
        writes_before: int,
        status: ToolStatus,
        result: Any,
    ) -> None:
        """Both events come once the call is over, so a call that pauses is reported once."""
        invocation, given, got = self._invocation, _shown(arguments), _shown(result)
        actor, state = invocation.actor, invocation.actor.session.state
        kept = (NOT_STORED, NOT_STORED) if invocation.is_one_off else (given, got)
        written = decoded({key: state.current.get(key) for key in state.written[writes_before:]})
        actor.note(InnerCall(call_id, self.call_id, tool.name, kept[0], status, kept[1], *written))
        # A tool that begins by calling one of its own name only wraps it, as a script's tool does.
        wraps = tool.name == self._tool_name and next(iter(invocation.replay.steps)) == call_id
        if not (wraps or self.parent_call_id):
            agent, post = self.agent_name, actor.run.outbox.post
            post(ToolCallEvent(agent, call_id, tool.name, given, self.call_id))
            post(ToolResultEvent(agent, call_id, tool.name, got, status, self.call_id))

    async def run(self, agent: Answers[T], input: Any, *, deps: Any = None) -> T:
        if not isinstance(agent, Agent):
            raise ConfigError(f"ctx.run takes an Agent, not {agent!r:.80}.")
        caller = self._invocation.actor
        if self.explaining:
            caller.run.skipped.append(agent.name)
            return None  # type: ignore[return-value]
        team = caller.team.below(agent, caller.member)
        is_history = isinstance(input, list) and all(
            isinstance(m, dict) and "role" in m for m in input
        )
        system, messages = parse_messages(input if input and is_history else to_text(input))
        if system is not None:
            raise ConfigError("ctx.run takes no system message. Give the agent an instruction.")

        async def work(call_id: str) -> tuple[T, None]:
            child = await work_below(
                caller, call_id, agent.name, messages, team, deps, self._invocation.alone
            )
            assert child.frame.reply
            text = child.frame.reply.text
            caller.note(InnerCall(call_id, self.call_id, agent.name, "{}", "done", text))
            return answer_of(child), None

        revive = partial(_as_answered, team.root.output)
        return (await self._invocation.step(f"run {agent.name}", input, work, revive))[0]

    async def update(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        if self.explaining:
            return ToolContext.update_sync(self, key, change, default)
        session = self._invocation.actor.session

        def apply(state: Transaction) -> T:
            state[key] = value = change(state.get(key, deepcopy(default)))
            return value

        async def work(_: str) -> tuple[T, None]:
            async with session.in_line_for(key):
                await session.save(refresh=True)  # `change` may refuse, and write nothing to check
                value = await session.atomically(apply, self._invocation.author)
            await session.save()
            return value, None

        return (await self._invocation.step(f"update {key}", None, work, lambda value: value))[0]

    def update_sync(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        loop = self._invocation.actor.run.outbox.loop
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                raise ConfigError("update_sync is for sync tools. Here, use `await ctx.update`.")
        return asyncio.run_coroutine_threadsafe(self.update(key, change, default), loop).result()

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
        yield RunContext.of(invocation)
    finally:
        invocation.close()
    if invocation.state.failure:
        raise invocation.state.failure


def _shown(value: Any) -> str:
    """A value that was meant for code, which need not be valid Unicode."""
    return valid_unicode(to_text(value))


def _as_returned_by(tool: Tool, value: Any) -> Any:
    """A recorded result, as the type that its function says it returns."""
    with suppress(TypeError, ValueError, NameError, KeyError):
        return shape_of(get_type_hints(tool.function)["return"]).parse(to_json(value).decode())
    return value


def _as_answered(shape: Shape | None, value: Any) -> Any:
    """A child's recorded answer, as its output type. Such a type may be under one key."""
    for form in (value, {"value": value}):
        with suppress(ValueError):
            return shape.parse(to_json(form).decode()) if shape else value
    return value
