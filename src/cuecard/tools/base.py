"""A tool, and the context that tools and hooks act through."""

import re
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal

import msgspec
from typing_extensions import TypeVar

from cuecard.core.errors import ConfigError, ToolError
from cuecard.core.events import Branch, BranchEvent, Event, NoticeEvent, PhaseEvent, ProgressEvent
from cuecard.core.files import Source
from cuecard.core.functions import MaybeAwaitable
from cuecard.core.messages import Image, Pdf, ToolSpec
from cuecard.prompt.config import Deps, ReadonlyContext

T = TypeVar("T")
Output = TypeVar("Output", default=str)
Lasts = Literal["session", "turn", "task"]
Confirm = bool | Literal["user", "operator"]  # who must say yes; True is the operator
Arguments = dict[str, Any]
Guard = Callable[[ReadonlyContext], MaybeAwaitable[object]]
_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolDeniedError(ToolError):
    """The call was refused by whoever had to confirm it."""


class ToolInterruptedError(ToolError):
    """The call began but did not finish, so it may have had effects."""


class Answers(Generic[Output]):
    """An agent, as far as the type of its answer goes."""


class Denial(msgspec.Struct, frozen=True):
    """A no to a call that needs a yes, with a reason for the model."""

    reason: str

    def __bool__(self) -> bool:
        return False


class ToolOutput(msgspec.Struct, frozen=True):
    """A tool's result as a model is given it."""

    text: str = ""
    images: tuple[Image, ...] = ()
    pdfs: tuple[Pdf, ...] = ()


class Transfer(msgspec.Struct, frozen=True, tag=True):
    to: str


class Delegate(msgspec.Struct, frozen=True, tag=True):
    to: str
    request: str = ""


class Escalate(msgspec.Struct, frozen=True, tag=True):
    reason: str = ""


class EndSession(msgspec.Struct, frozen=True, tag=True):
    pass


Outcome = Transfer | Delegate | Escalate | EndSession


@dataclass(kw_only=True, slots=True)
class ToolContext(ReadonlyContext[Deps]):
    """What a tool or a hook is given. Make one yourself to test a tool on its own."""

    state: MutableMapping[str, Any] = field(default_factory=dict)
    call_id: str = ""  # unique in the session, and the same when a paused call goes on
    parent_call_id: str = ""  # the tool call or hook that made this call; empty if a model did
    branch: str = ""  # the call that started this delegate or child turn
    phase: str = "reason"
    explaining: bool = False  # under `explain`, where nothing is stored and no tool runs
    notes: dict[str, Any] = field(default_factory=dict)  # JSON kept with the session, not state
    outcome: Outcome | None = None
    events: list[Event] = field(default_factory=list)
    _records: dict[type, Any] = field(default_factory=dict, init=False, repr=False)

    def state_as(self, kind: type[T]) -> T:
        """The state as an object of the agent's `state_type`. What you change in it is stored."""
        if kind not in self._records:
            self._records[kind] = ReadonlyContext.state_as(self, kind)
        return self._records[kind]  # type: ignore[no-any-return]

    def transfer(self, to: str) -> None:
        """Hand the conversation to another agent, once this hook or batch of calls is done."""
        self.outcome = Transfer(to)

    def escalate(self, reason: str = "") -> None:
        """End the turn by handing the conversation to a human."""
        self.outcome = Escalate(reason)

    def end_session(self) -> None:
        self.outcome = EndSession()

    def notice(self, code: str, message: str) -> None:
        """Tell the developer something, as an event and in the log."""
        self.events.append(NoticeEvent(self.agent_name, code, message))

    def progress(self, text: str) -> None:
        """Tell the caller how the work is going, at once. The model is not told."""
        self.events.append(ProgressEvent(self.agent_name, self.call_id, text))

    def stored(self, key: str, kind: type[T], lasts: Lasts = "session") -> T:
        """An extension's own value, which is stored as it is changed in place.

        `kind()` gives the first, and is a dataclass, a Struct, or a list or dict of JSON values.
        It `lasts` for the session, for the turn, or until this agent's task ends or passes on.
        """
        return self.notes.setdefault(key, kind())  # type: ignore[no-any-return]

    def one_off_values(self) -> dict[str, Any]:
        """The `temp:` values, for masking them. Unlike a read, this marks no text as one-off."""
        return {key: self.state[key] for key in self.state if key.startswith("temp:")}

    def enter_phase(self, phase: str) -> None:
        """Move on to a phase, whose preset the next model call gets."""
        self.phase = phase
        self.events.append(PhaseEvent(self.agent_name, phase))

    def reach(self, branch: Branch) -> None:
        """Report that one of the agent's `branches` was taken, for coverage."""
        self.events.append(BranchEvent(self.agent_name, branch))

    async def call_tool(self, tool: "Tool", arguments: Arguments | None = None) -> Any:
        """Run a tool from code, with its confirmation and timeout. Gives `None` under `explain`.

        If a confirmation pauses the turn, the calling function later runs again from its top,
        with the state as it was then and with earlier calls answered from a record.
        """
        return await tool.run(arguments or {}, self)

    async def run(self, agent: Answers[T], input: Any, *, deps: Any = None) -> T:
        """Give another agent `input`, and get its answer. Gives `None` under `explain`.

        It sees only that input, and shares this turn's state, usage, limits and approvals.
        """
        raise ConfigError("ctx.run needs a turn to be part of. Run this through a Runner.")

    async def update(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        """Set a key to `change(its latest value)`, and store that before going on.

        If someone else gets there first, `change` is called again, so it must have no effects.
        """
        return self.update_sync(key, change, default)

    def update_sync(self, key: str, change: Callable[[Any], T], default: Any = None) -> T:
        """`update` for a tool that is not async."""
        self.state[key] = value = change(self.state.get(key, default))
        return value

    async def find_tool(self, name: str) -> "Tool | None":
        """A tool from the MCP servers of this agent or of one above it."""
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    """Something that a model can call. `tool(function)` makes one from a function."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(
        default_factory=lambda: {"type": "object", "properties": {}}
    )
    run: Callable[[Arguments, ToolContext], Awaitable[Any]]
    parse: Callable[[str], Arguments] = msgspec.json.Decoder(Arguments).decode
    when: Guard | None = None  # hidden, and refused, while this is false
    confirm: Confirm | Callable[[Arguments], MaybeAwaitable[Confirm]] = False
    preview: Callable[[Arguments], MaybeAwaitable[str]] | None = None  # shown when asking
    timeout: float | None = None  # seconds; the runner's by default
    sequential: bool = False  # never runs beside another call
    paths: tuple[str, ...] | None = None  # the parameters that name files, for path-scoped rules
    read_only: bool = False  # changes nothing, so it need not wait for such a rule to be read
    target: Any = None  # the agent, or its name, that this transfers or delegates to
    delegates: bool = False
    source: Source = ""
    function: Callable[..., Any] | None = None  # the one that it was made from

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Call the function itself, as a test of it would."""
        if self.function is None:
            raise TypeError(f"The tool '{self.name}' was not made from a function.")
        return self.function(*arguments, **named)

    def __post_init__(self) -> None:
        if not (self.when is None or callable(self.when)):
            raise ConfigError(f"{self.source or self.name}: when= takes a function of the context.")
        if not (callable(self.confirm) or self.confirm in (True, False, "user", "operator")):
            choices = "True, 'user', 'operator' or a function"
            raise ConfigError(f"{self.source or self.name}: confirm= takes {choices}.")
        if not _PORTABLE_NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.source or 'A tool'}: '{self.name}' cannot be a tool's name. Use up to 64 "
                "ASCII letters, digits, '_' and '-', or rename it with tool(function, name=...)."
            )

    @cached_property
    def spec(self) -> ToolSpec:
        routes = self.target is not None and not self.delegates
        return ToolSpec(self.name, self.description, dict(self.parameters), routes, self.source)
