"""The runner: takes turns for an agent, and says what its model is told."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, TypeVar, Unpack

from msgspec import Struct

from cuecard.core.errors import ConfigError, CuecardError, SessionError, did_you_mean
from cuecard.core.events import AnyEvent, ApprovalEvent, Branch, OutputEvent
from cuecard.core.messages import AssistantMessage, Message, Todo, Usage
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.core.state import Changes, to_json
from cuecard.models.base import Model
from cuecard.runtime import lifecycle
from cuecard.runtime.agent import Agent
from cuecard.runtime.compose import gather
from cuecard.runtime.emitting import events_of
from cuecard.runtime.options import (
    Approver,
    EscalationHandler,
    Messages,
    Policy,
    RunOptions,
    literal_suffix,
    parse_messages,
    resolve_suffix,
)
from cuecard.runtime.progress import Frame, load_progress
from cuecard.runtime.team import Team
from cuecard.runtime.turn import Turn
from cuecard.sessions.base import Lease, SessionKey, SessionService
from cuecard.sessions.memory import InMemorySessionService
from cuecard.tools.base import Tool

T = TypeVar("T")
PHASES = ("reason", "task_execution", "review", "response")
HUMAN = "human"  # the `agent` of a message that a person wrote in the agent's place


class ApprovalRequiredError(CuecardError):
    """`run` met a call that needs a yes or a no. The turn is stored, and waits for one."""

    def __init__(self, approval: ApprovalEvent, session_id: str) -> None:
        super().__init__(
            f"'{approval.name}' needs approval. Give the runner approve=..., or go on with "
            f"run(session_id={session_id!r}, approvals={{{approval.call_id!r}: True}})."
        )
        self.approval, self.session_id = approval, session_id


class SessionStatus(Struct, frozen=True):
    """Where a session stands between turns."""

    active_agent: str | None
    status: Literal["open", "human", "ended"]
    approval: ApprovalEvent | None
    plan: tuple[Todo, ...]
    usage: Usage


class Runner:
    """Runs turns of one agent, for any number of sessions at once. It needs no closing."""

    def __init__(
        self,
        agent: Agent,
        app_name: str | None = None,
        user_id: str | None = None,
        session_service: SessionService | None = None,
        model: str | Model | None = None,  # in place of every agent's own
        append_system_prompt: str | None = None,  # text or @file
        *,
        approve: Approver | None = None,  # without one, a call that needs approval pauses the turn
        on_escalate: EscalationHandler | None = None,  # returns False if nobody can take over
        max_steps: int = 50,  # model calls in one turn
        tool_timeout: float = 600.0,
        token_budget: int | None = None,  # for a whole session
        cache_layout: bool = True,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ConfigError(
                f"A runner takes an Agent, not {agent!r:.80}. For a file, use load_agent."
            )
        if not isinstance(session_service, SessionService | None):
            raise ConfigError("session_service takes a store, as from cuecard.sessions.open_store.")
        if not isinstance(append_system_prompt, str | None):
            raise ConfigError("append_system_prompt takes text. For a file, write '@PATH'.")
        self.agent, self.app_name, self.user_id = agent, app_name or agent.name, user_id
        self.session_service = session_service or InMemorySessionService()
        self.append_system_prompt = append_system_prompt
        self._team = Team(agent, model)
        self._policy = Policy(
            max_steps, tool_timeout, token_budget, cache_layout, approve, on_escalate
        )

    def stream(
        self, messages: Messages = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[AnyEvent, None]:
        """Take one turn, yielding its events. Closing the stream cancels the turn."""
        return events_of(self._take_turn, messages, options)

    async def run(self, messages: Messages = None, **options: Unpack[RunOptions]) -> Any:
        """Take one turn. Gives the answer's text, or its value if there is an `output_type`."""
        options["session_id"] = session_id = options.get("session_id") or _new_id()
        pieces: list[str] = []
        last: OutputEvent | ApprovalEvent | None = None
        async with aclosing(self.stream(messages, **options)) as events:
            async for event in events:
                pieces.append(event.content)
                if isinstance(event, OutputEvent | ApprovalEvent):
                    last = event
        if isinstance(last, ApprovalEvent):
            raise ApprovalRequiredError(last, session_id)
        return last.value if last else "".join(pieces)

    def run_sync(self, messages: Messages = None, **options: Unpack[RunOptions]) -> Any:
        """`run` for code that is not async. It also works in a notebook."""
        from cuecard.runtime.blocking import run_blocking

        return run_blocking(self.run(messages, **options))

    async def explain(
        self,
        messages: Messages = None,
        *,
        agent: str | None = None,
        phase: str = "reason",
        turn: int | None = None,
        **options: Unpack[RunOptions],
    ) -> Prompt:
        """The prompt of the next model call, or of the last call of a past `turn`.

        No model is called, no tool is run and nothing is stored.
        """
        if turn is not None:
            key = self._key(options)
            if calls := await self.session_service.get_calls(**key._asdict(), turn=turn):
                return calls[-1].prompt
            raise SessionError(f"Session '{key.session_id}' made no model call in turn {turn}.")
        if phase not in PHASES:
            raise ConfigError(f"There is no phase '{phase}'. There are: {', '.join(PHASES)}.")
        rehearsal = await self._snapshot(options)
        rehearsal.replacement, incoming = parse_messages(messages)
        return await _unwatched(lifecycle.rehearse, rehearsal, incoming, agent, phase)

    async def tools(self, agent: str | None = None, **options: Unpack[RunOptions]) -> list[Tool]:
        """All the tools of an agent, those from its sources and those behind a guard included."""
        turn = await self._snapshot(options)
        turn.explaining = True
        lifecycle.merge_state(turn)
        turn.progress.frames = [Frame(self._team[agent or self.agent.name].name)]
        return list((await gather(turn))[1].values())

    async def welcome(self, **options: Unpack[RunOptions]) -> str:
        """What to greet the user with, if anything. It is not part of the history."""
        turn = await self._snapshot(options)
        lifecycle.merge_state(turn)
        return await lifecycle.host_text(turn, self.agent.welcome)

    async def status(self, session_id: str, *, user_id: str | None = None) -> SessionStatus:
        key = self._key({"session_id": session_id, "user_id": user_id})
        session = await self.session_service.get_session(**key._asdict())
        progress = load_progress(session.progress if session else b"", session_id)
        speaker = progress.frames[-1].agent if progress.frames else progress.active
        plan = progress.plans.get(speaker or self.agent.name)
        return SessionStatus(
            progress.active,
            progress.status,
            progress.approval,
            plan.items if plan else (),
            progress.usage,
        )

    async def reply_as_human(
        self, text: str, *, session_id: str, user_id: str | None = None
    ) -> None:
        """Add the words of the person who took a session over."""
        await self._as_human([AssistantMessage(text, agent=HUMAN)], "human", session_id, user_id)

    async def hand_back(self, *, session_id: str, user_id: str | None = None) -> None:
        """Let the agent answer again. It sees what the person and the user said."""
        await self._as_human([], "open", session_id, user_id)

    @property
    def agents(self) -> Mapping[str, Agent]:
        """Every agent that a run can reach, by name, the root first."""
        return {name: member.agent for name, member in self._team.members.items()}

    @property
    def routing_tools(self) -> set[str]:
        """The names of the tools that only hand the conversation to another agent."""
        tools = [tool for member in self._team.members.values() for tool in member.tools.values()]
        return {tool.name for tool in tools if tool.spec.routes}

    @property
    def branches(self) -> list[Branch]:
        """Every transition, delegation, guard and condition of those agents."""
        return self._team.branches()

    def _key(self, options: RunOptions) -> SessionKey:
        user_id = options.get("user_id") or self.user_id
        return SessionKey(self.app_name, user_id, options.get("session_id") or _new_id())

    def _turn(self, key: SessionKey, lease: Lease, options: RunOptions) -> Turn:
        for name in options.keys() - RunOptions.__optional_keys__:
            raise TypeError(
                f"A run takes no '{name}'.{did_you_mean(name, RunOptions.__optional_keys__)}"
            )
        turn = Turn(self._team, self._policy, key, lease, options)
        if (suffix := options.get("suffix")) is None:
            turn.suffix = resolve_suffix(self.append_system_prompt)
        else:
            turn.suffix = literal_suffix(suffix, "this run")
        return turn

    async def _take_turn(self, messages: Messages, options: RunOptions) -> None:
        replacement, incoming = parse_messages(messages)
        key = self._key(options)
        async with self.session_service.lease(key) as lease:
            turn = self._turn(key, lease, options)
            turn.replacement = replacement
            with turn.tracer.turn(self.agent.name, key.session_id):
                await lifecycle.take_turn(turn, incoming)

    async def _snapshot(self, options: RunOptions) -> Turn:
        key, store = self._key(options), self.session_service
        if session := await store.get_session(**key._asdict()):
            state, messages, progress = session.state, session.messages, session.progress
        else:
            state = await store.get_shared_state(app_name=key.app_name, user_id=key.user_id)
            messages, progress = (), b""
        encoded = {name: to_json(value) for name, value in state.items()}
        return self._turn(key, _Snapshot(messages, encoded, progress), options)

    async def _as_human(
        self,
        said: list[Message],
        status: Literal["human", "open"],
        session_id: str,
        user_id: str | None,
    ) -> None:
        key = self._key({"session_id": session_id, "user_id": user_id})
        async with self.session_service.lease(key) as lease:
            turn = Turn(self._team, self._policy, key, lease, {})
            if turn.progress.status != "human":
                raise SessionError(f"Session '{session_id}' has not been handed to a human.")
            for message in said:
                turn.add(message)
            turn.progress.status = status
            await turn.store()


class _Snapshot(Struct, frozen=True):
    """A session to look at, without waiting for a turn that is under way."""

    messages: Sequence[Message]
    state: Mapping[str, bytes]
    progress: bytes

    async def save(
        self,
        messages: Sequence[Message],
        state: Changes,
        calls: Sequence[CallRecord],
        progress: bytes,
    ) -> None:
        raise SessionError("A snapshot of a session cannot be saved.")


async def _unwatched(work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """The result of a piece of the loop, without its events."""
    results: list[T] = []

    async def keep() -> None:
        results.append(await work(*arguments))

    async for _ in events_of(keep):
        pass
    return results[0]


def _new_id() -> str:
    return os.urandom(8).hex()
