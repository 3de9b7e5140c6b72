"""What belongs to one run alone, and the agents at work in it. None of this is stored."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec import ValidationError, convert
from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.events import Event, NoticeEvent, TextEvent
from cuecard.core.facts import Fact
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.prompts import Section
from cuecard.extensions.base import Extension
from cuecard.extensions.stand_ins import StandIns
from cuecard.models.base import Model, ModelSettings
from cuecard.prompt.config import ReadonlyContext, SessionView
from cuecard.runtime.emitting import Outbox, emit
from cuecard.runtime.options import Policy, RunOptions, outer_extensions
from cuecard.runtime.records import Frame, TurnRecord, Window
from cuecard.runtime.session import OpenSession
from cuecard.runtime.team import Member, Team, overridden
from cuecard.sessions.base import Lease, SessionKey
from cuecard.tools.base import Lasts, Tool

T = TypeVar("T")
MESSAGE_SIZE = 48  # what a message costs besides its text, in characters


def size_of(message: Message) -> int:
    size = MESSAGE_SIZE + len(message.text)
    if isinstance(message, AssistantMessage):
        return sum([MESSAGE_SIZE + len(call.arguments) for call in message.calls], size)
    files = message.files if isinstance(message, UserMessage) else ()
    return sum([len(file.text) for file in files if file.inline], size)


def as_type(value: Any, kind: type[T]) -> T:
    """The hook is for pydantic's models, which it does not import."""
    return convert(value, kind, dec_hook=lambda model, given: model.model_validate(given))


class Run:
    """One call of `run`, `stream` or `explain`. A turn that pauses takes more than one."""

    def __init__(
        self,
        team: Team,
        policy: Policy,
        key: SessionKey,
        lease: Lease,
        options: RunOptions,
        work: Callable[["Actor"], Awaitable[None]],  # the loop, for delegates and child turns
        *,
        listens: bool,
    ) -> None:
        self.team, self.policy, self.options, self.work = team, policy, options, work
        self.outbox = Outbox(traces=options.get("trace", False), listens=listens)
        self.session = session = OpenSession(key, lease, team, self.outbox)
        self.view = SessionView(
            key.session_id,
            key.app_name,
            key.user_id,
            session.state,
            session.messages,
            session.record.omitted,
            session.record.withheld,
        )
        self.extensions = [*policy.extensions, *options.get("extensions", ())]
        self.extensions += [one for one in outer_extensions.get() if one not in self.extensions]
        if not all(isinstance(extension, Extension) for extension in self.extensions):
            raise ConfigError("extensions takes a list of instances of Extension.")
        if "opentelemetry.trace" in sys.modules:  # else there is no exporter to pay for
            from cuecard.extensions.tracing import Tracing

            self.extensions.append(Tracing())
        if options.get("call_model") or options.get("call_tool"):
            self.extensions.append(StandIns(options.get("call_model"), options.get("call_tool")))
        self.version = team.version(self.extensions, options.get("settings"))
        self.replacement: str | None = None  # a system message ahead of the run's messages
        self.suffix: Section | None = None
        self.explaining = False
        self.skipped: list[str] = []  # the tools and agents that were not run for that reason
        self.approved = False  # it began with a yes, whose call a cancellation must not stop
        self.asking = asyncio.Lock()  # one question at a time for the `approve` callback
        self.scratch: dict[str, Any] = {}  # the models' own
        self.typed: dict[int, Any] = {}  # by id, extensions' values that have been given their type
        self.unkept: list[str] = []  # text that was shown, but is not in the history yet
        self.ending: Event | None = None  # announced last, once it is stored
        self._has_spoken = False

    @property
    def turn(self) -> TurnRecord:
        assert self.session.record.current
        return self.session.record.current

    async def show(self, text: str) -> None:
        """Begin a message to the user, a paragraph after the last."""
        spoke, self._has_spoken = self._has_spoken, True
        if self.outbox.listens:
            await emit(TextEvent(self.session.speaker, f"\n\n{text}" if spoke else text))

    def latest_request(self) -> int | None:
        messages = self.session.messages
        for index in range(len(messages) - 1, -1, -1):
            message = messages[index]
            if type(message) is UserMessage and message.origin == "user" and not message.branch:
                return index
        return None


class Actor:
    """An agent at work in a run: the one that talks to the user, a delegate, or a child."""

    def __init__(
        self,
        run: Run,
        frame: Frame,
        caller: "Actor | None" = None,
        *,
        team: Team | None = None,  # a child turn's own
        deps: Any = None,
    ) -> None:
        self.run, self.session, self.frame, self.caller = run, run.session, frame, caller
        self.team: Team = team or (caller.team if caller else run.team)
        self.deps: Any = (
            run.options.get("deps") if not caller else caller.deps if deps is None else deps
        )
        self.is_child: bool = team is not None or bool(caller and caller.is_child)
        self.request: int | None = run.latest_request()  # the message that it takes for the user's
        if caller:
            self.request = frame.request if team else caller.request
        self.answer: tuple[Any] | None = None  # its validated value, if this run saw it
        self.one_off_feedback: Section | None = None  # which its frame must not store
        # Held by a `sequential` tool, and shared with the delegates that work beside this agent.
        self.alone: asyncio.Lock = caller.alone if caller else asyncio.Lock()
        self.tools: dict[str, Tool] | None = None  # those that its open calls were made with

    @property
    def member(self) -> Member:
        return self.team[self.frame.agent]

    @property
    def lineage(self) -> list["Actor"]:
        """From the agent that talks to the user down to this one."""
        return [*self.caller.lineage, self] if self.caller else [self]

    @property
    def model(self) -> Model:
        chosen = self.run.options.get("model")
        return self.team.model(chosen) if chosen else self.member.model

    @property
    def settings(self) -> ModelSettings:
        given = self.run.options.get("settings")
        return overridden(self.member.settings, given) if given else self.member.settings

    @property
    def extensions(self) -> Sequence[Extension]:
        """Outermost first."""
        own = self.member.extensions
        if self.session.record.has_files and not self.is_child:
            from cuecard.context.files import Files

            own = [Files(summarised=self.window.start > 0), *own]
        return [*own, *self.run.extensions] if own else self.run.extensions

    @property
    def window(self) -> Window:
        return self.frame.window or self.session.record.window

    @property
    def replacement(self) -> str | None:
        return None if self.is_child else self.run.replacement

    def context_fields(self) -> dict[str, Any]:
        session, turn = self.session, self.session.record.current
        return {
            "user_id": session.key.user_id,
            "user_content": "" if self.request is None else session.messages[self.request].text,
            "session": self.run.view,
            "agent_name": self.frame.agent,
            "previous_agent": turn.previous_agent if turn else session.record.active,
            "turn": session.record.turn,
            "deps": self.deps,
        }

    def readonly_context(self) -> ReadonlyContext:
        return ReadonlyContext(state=self.session.state, **self.context_fields())

    def notes(self, lasts: Lasts) -> dict[str, Any]:
        if lasts == "session":
            return self.session.record.notes
        return self.run.turn.notes if lasts == "turn" else self.frame.notes

    def stored(self, key: str, kind: type[T], lasts: Lasts) -> T:
        notes, typed = self.notes(lasts), self.run.typed
        if key not in notes or id(notes[key]) not in typed:  # it is as the store gave it
            try:
                value = as_type(notes[key], kind) if key in notes else kind()
            except ValidationError as error:  # its type has been edited since
                value, problem = kind(), f"The stored value '{key}' begins afresh: {error}."
                self.run.outbox.post(NoticeEvent(self.frame.agent, "stored_value", problem))
            notes[key] = typed[id(value)] = value
        return notes[key]  # type: ignore[no-any-return]

    def add(self, message: Message) -> None:
        if message.branch != self.frame.branch:
            message = replace(message, branch=self.frame.branch)
        self.session.messages.append(message)
        self.window.size += size_of(message)

    def note(self, fact: Fact) -> None:
        self.session.note(replace(fact, agent=self.frame.agent, branch=self.frame.branch))

    async def notice(self, code: str, message: str) -> None:
        await self.tell(NoticeEvent(self.frame.agent, code, message))

    async def tell(self, event: Event) -> None:
        self.run.outbox.post(event)
        await self.flush()

    async def flush(self) -> None:
        """Let the caller see what was posted. A delegate or a child is in a watched task."""
        if self.caller:
            self.run.outbox.wake()
        elif self.run.outbox.events:
            await self.run.outbox.flush()

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Run users' code, whose events reach the caller meanwhile."""
        if self.caller:
            return await work
        finish, self.run.approved = self.run.approved, False
        if not (finish or self.run.outbox.listens):
            return await work
        return await self.run.outbox.watch(work, finish=finish)
