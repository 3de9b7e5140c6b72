"""The runner: takes turns for an agent, and says what its model is told."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from msgspec import Struct

from cuecard.core.errors import ConfigError, ConflictError, CuecardError, SessionError, did_you_mean
from cuecard.core.events import AnyEvent, ApprovalEvent, Branch
from cuecard.core.messages import AssistantMessage, Message, Todo, Usage
from cuecard.core.offline import PREVIEW, offline
from cuecard.core.prompts import Prompt
from cuecard.core.state import to_json
from cuecard.extensions.base import Extension, ModelCall
from cuecard.models.base import Model, Reply
from cuecard.prompt.config import Deps
from cuecard.runtime import lifecycle, rehearsal
from cuecard.runtime.agent import Agent, AnyAgent
from cuecard.runtime.cache_advice import WasteWatcher
from cuecard.runtime.completion import send_once
from cuecard.runtime.compose import tools_of
from cuecard.runtime.emitting import events_of
from cuecard.runtime.loop import work_for_caller
from cuecard.runtime.migration import load_record
from cuecard.runtime.options import (
    Approver,
    EscalationHandler,
    Messages,
    Options,
    Policy,
    RunOptions,
    deps_from,
    literal_suffix,
    parse_messages,
    resolve_suffix,
)
from cuecard.runtime.recall import recall
from cuecard.runtime.records import Frame
from cuecard.runtime.results import HUMAN as HUMAN
from cuecard.runtime.results import TurnResult
from cuecard.runtime.run import Actor, Run
from cuecard.runtime.team import Team
from cuecard.sessions.base import Lease, SessionKey, SessionService
from cuecard.sessions.memory import InMemorySessionService
from cuecard.tools.base import Output, Tool

T = TypeVar("T")
MAX_STEPS = 50
PHASES = ("reason", "task_execution", "review", "response")
Events = AsyncGenerator[AnyEvent, None]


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
    turn: int = 0


class Runner(Generic[Deps, Output]):
    """Runs turns of one agent, for any number of sessions at once. It needs no closing."""

    def __init__(
        self,
        agent: Agent[Deps, Output],
        app_name: str | None = None,
        user_id: str | None = None,
        session_service: SessionService | None = None,
        model: str | Model | None = None,  # in place of every agent's own
        append_system_prompt: str | None = None,  # text or @file
        *,
        approve: Approver | None = None,  # without one, a call that needs approval pauses the turn
        on_escalate: EscalationHandler | None = None,  # returns False if nobody can take over
        extensions: Sequence[Extension] = (),  # for every agent, delegate and child turn
        max_steps: int = MAX_STEPS,  # model calls in one turn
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
        self._own_store = None if session_service else self.session_service
        self._team = Team(agent, model)
        self._policy = Policy(
            *(max_steps, tool_timeout, token_budget, cache_layout, approve, on_escalate),
            tuple(extensions),
            WasteWatcher(),
        )

    # Each pair of overloads lets `deps` be left out only if the agent has no `deps_type`.

    @overload
    def stream(
        self: "Runner[None, Any]", messages: Messages = None, **options: Unpack[RunOptions]
    ) -> Events: ...
    @overload
    def stream(
        self, messages: Messages = None, *, deps: Deps, **options: Unpack[Options]
    ) -> Events: ...
    def stream(self, messages: Messages = None, **options: Any) -> Events:
        """Take one turn, yielding its events. Closing the stream cancels the turn."""
        return events_of(self._take_turn, messages, options, True)

    @overload
    async def run(
        self: "Runner[None, T]", messages: Messages = None, **options: Unpack[RunOptions]
    ) -> T: ...
    @overload
    async def run(
        self, messages: Messages = None, *, deps: Deps, **options: Unpack[Options]
    ) -> Output: ...
    async def run(self, messages: Messages = None, **options: Any) -> Any:
        """Take one turn. Gives the last answer: its text, or its value of the `output_type`."""
        return (await self._finish_turn(messages, options)).output

    @overload
    def run_sync(
        self: "Runner[None, T]", messages: Messages = None, **options: Unpack[RunOptions]
    ) -> T: ...
    @overload
    def run_sync(
        self, messages: Messages = None, *, deps: Deps, **options: Unpack[Options]
    ) -> Output: ...
    def run_sync(self, messages: Messages = None, **options: Any) -> Any:
        """`run` for code that is not async. It also works in a notebook."""
        from cuecard.runtime.blocking import run_blocking

        return run_blocking(self._finish_turn(messages, options)).output

    @overload
    async def run_turn(
        self: "Runner[None, T]", messages: Messages = None, **options: Unpack[RunOptions]
    ) -> TurnResult[T]: ...
    @overload
    async def run_turn(
        self, messages: Messages = None, *, deps: Deps, **options: Unpack[Options]
    ) -> TurnResult[Output]: ...
    async def run_turn(self, messages: Messages = None, **options: Any) -> TurnResult[Any]:
        """Take one turn. Gives its answer, text, messages, usage and cost, and its session's id."""
        options["session_id"] = options.get("session_id") or _new_id()
        return await self._finish_turn(messages, options)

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
        replacement, incoming = parse_messages(messages)

        async def next_prompt(actor: Actor) -> Prompt:
            actor.run.replacement = replacement
            return await rehearsal.next_prompt(actor, phase, stay=bool(agent))

        return await self._rehearse(options, incoming, agent, next_prompt)

    async def recall(self, session_id: str, index: int, *, user_id: str | None = None) -> ModelCall:
        """A session's past model call, counted from 0, to change and then `ask` again."""
        options: RunOptions = {"session_id": session_id, "user_id": user_id, "suffix": ""}
        store, ids = self.session_service, self._key(options)._asdict()
        calls = await store.get_calls(**ids, offset=index, limit=1) if index >= 0 else []
        if not calls:
            raise SessionError(f"Session '{session_id}' has no model call {index}.")
        if not calls[0].position:
            raise SessionError("This call is from release 0.1, which did not store all of it.")
        return recall(await self._snapshot(options), calls[0], await store.get_facts(**ids))

    async def ask(self, call: ModelCall) -> tuple[str, Reply]:
        """Send one call as it is. No tool runs, and nothing is stored."""
        run = await self._snapshot({"suffix": ""})
        agent = call.prompt.agent if call.prompt.agent in self._team.members else None
        return await send_once(await rehearsal.stand_by(run, [], agent), call)

    async def tools(self, agent: str | None = None, **options: Unpack[RunOptions]) -> list[Tool]:
        """All the tools of an agent, those of its extensions and those behind a guard included."""
        return list(
            (await self._rehearse(options, [], agent or self.agent.name, tools_of)).values()
        )

    async def welcome(self, **options: Unpack[RunOptions]) -> str:
        """What to greet the user with, if anything. It is not part of the history."""

        def text(actor: Actor) -> Awaitable[str]:
            return lifecycle.host_text(self.agent.welcome, actor.readonly_context())

        return await self._rehearse(options, [], self.agent.name, text)

    async def status(self, session_id: str, *, user_id: str | None = None) -> SessionStatus:
        from cuecard.extensions.planning import plan_in

        key = self._key({"session_id": session_id, "user_id": user_id})
        session = await self.session_service.get_session(**key._asdict())
        stored, messages = (session.progress, session.messages) if session else (b"", ())
        record = load_record(stored, session_id, messages, {})
        turn = record.current
        plan = plan_in(record.notes, turn.frame.agent if turn else record.active or self.agent.name)
        approval = turn.approval if turn else None
        return SessionStatus(
            record.active, record.status, approval, plan, record.usage, record.turn
        )

    async def reply_as_human(
        self, text: str, *, session_id: str, user_id: str | None = None
    ) -> None:
        """Add the words of the person who took a session over."""
        await self._as_human([AssistantMessage(text, agent=HUMAN)], "human", session_id, user_id)

    async def hand_back(self, *, session_id: str, user_id: str | None = None) -> None:
        """Let the root agent answer again. It sees what the person and the user said."""
        await self._as_human([], "open", session_id, user_id)

    def deps_from(self, values: Mapping[str, Any]) -> Any:
        """`deps` from JSON: the agent's `deps_type`, or else an object with these attributes."""
        return deps_from(values, self.agent.deps_type)

    @property
    def agents(self) -> Mapping[str, AnyAgent]:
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

    @property
    def version(self) -> str:
        """A hash of those agents' unrendered prompts, tools and settings. Each call stores it."""
        return self._team.version(self._policy.extensions, None)

    def _key(self, options: RunOptions) -> SessionKey:
        for name in options.keys() - RunOptions.__optional_keys__:
            raise TypeError(
                f"A run takes no '{name}'.{did_you_mean(name, RunOptions.__optional_keys__)}"
            )
        user_id = options.get("user_id") or self.user_id
        return SessionKey(self.app_name, user_id, options.get("session_id") or _new_id())

    def _open(self, key: SessionKey, lease: Lease, options: RunOptions, listens: bool) -> Run:
        run = Run(self._team, self._policy, key, lease, options, work_for_caller, listens=listens)
        if (suffix := options.get("suffix")) is None:
            run.suffix = resolve_suffix(self.append_system_prompt)
        else:
            run.suffix = literal_suffix(suffix, "this run")
        return run

    async def _take_turn(
        self, messages: Messages, options: RunOptions, listens: bool
    ) -> TurnResult[Any] | ApprovalRequiredError:
        replacement, incoming = parse_messages(messages)
        key, store, run = self._key(options), self.session_service, None
        if (kind := self.agent.deps_type) not in (None, type(None)) and options.get("deps") is None:
            name = getattr(kind, "__name__", kind)
            raise ConfigError(f"Agent '{self.agent.name}' needs deps of type {name}. Pass deps=.")
        held = store.lease(key) if options.get("keep", True) else store.lease(key, keep=False)
        try:
            async with held as lease:
                run = self._open(key, lease, options, listens)
                run.replacement = replacement
                result = await lifecycle.take_turn(run, incoming)
        finally:
            if run and store is self._own_store and not options.get("session_id"):
                record = run.session.record
                if not (record.current or record.status == "human"):  # nobody can go on with it
                    await store.delete_session(**key._asdict())
        if isinstance(result, ApprovalEvent):
            return ApprovalRequiredError(result, key.session_id)
        return result

    async def _finish_turn(self, messages: Messages, options: Any) -> TurnResult[Any]:
        if isinstance(result := await self._take_turn(messages, options, False), Exception):
            raise result
        return result

    async def _rehearse(
        self,
        options: RunOptions,
        incoming: list[Message],
        agent: str | None,
        look: Callable[[Actor], Awaitable[T]],
    ) -> T:
        """Look at an agent as the next turn would find it."""
        run = await self._snapshot(options)
        with offline(PREVIEW):
            return await look(await rehearsal.stand_by(run, incoming, agent))

    async def _snapshot(self, options: RunOptions) -> Run:
        """A run on a copy of a session, which need not wait for a turn that is under way."""
        key, store = self._key(options), self.session_service
        if session := await store.get_session(**key._asdict()):
            state, messages, progress = session.state, session.messages, session.progress
        else:
            state = await store.get_shared_state(app_name=key.app_name, user_id=key.user_id)
            messages, progress = (), b""
        encoded = {name: to_json(value) for name, value in state.items()}
        return self._open(key, rehearsal.Snapshot(messages, encoded, progress), options, False)

    async def _as_human(
        self,
        said: list[Message],
        status: Literal["human", "open"],
        session_id: str,
        user_id: str | None,
    ) -> None:
        key = self._key({"session_id": session_id, "user_id": user_id})
        async with self.session_service.lease(key) as lease:
            run = self._open(key, lease, {"suffix": ""}, False)
            record = run.session.record
            if record.status != "human":
                raise ConflictError(f"Session '{session_id}' has not been handed to a human.")
            for message in said:
                Actor(run, Frame(HUMAN)).add(message)
            if status == "open":  # not the agent that asked for help, or it would ask again
                record.status, record.active = status, None
            await run.session.save()


def _new_id() -> str:
    return os.urandom(8).hex()
