"""The ways to say what an agent is told, and what a function that computes it can see."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, Self

from msgspec import Struct
from typing_extensions import TypeVar

from cuecard.core.errors import ConfigError
from cuecard.core.files import Source
from cuecard.core.functions import MaybeAwaitable
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.prompts import Section
from cuecard.core.typed_state import state_type
from cuecard.prompt.template import Template

T = TypeVar("T")
Deps = TypeVar("Deps", default=Any)
NO_DEPS = "ctx.deps is None. Pass deps= to the run, or give --deps to the command."


class SessionView(Struct, frozen=True):
    """The running session."""

    id: str = ""
    app_name: str = ""
    user_id: str | None = None
    state: Mapping[str, Any] = {}
    messages: Sequence[Message] = ()
    omitted: Container[int] = ()  # the positions of those that no model sees, such as a refused one

    @property
    def conversation(self) -> list[dict[str, str]]:
        """What the user and the agents have said, up to the user's last words, for `ctx.run`."""
        said = [
            {"role": "user" if isinstance(message, UserMessage) else "assistant", "content": text}
            for position, message in enumerate(self.messages)
            if (text := message.text) and _was_said(message) and position not in self.omitted
        ]
        while said and said[-1]["role"] != "user":
            said.pop()
        return said


def _was_said(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return message.origin == "user" and not message.branch
    return isinstance(message, AssistantMessage) and message.shown and not message.branch


@dataclass(kw_only=True, slots=True)
class ReadonlyContext(Generic[Deps]):
    """What an instruction function or a guard is given."""

    state: Mapping[str, Any] = field(default_factory=dict)
    user_id: str | None = None
    user_content: str = ""  # the latest user message
    session: SessionView = field(default_factory=SessionView)
    agent_name: str = ""
    previous_agent: str | None = None  # who was active when this turn began
    turn: int = 0  # from 1
    deps: Deps = None  # type: ignore[assignment]
    _missed_deps: bool = field(default=False, init=False, repr=False, compare=False)

    def state_as(self, kind: type[T]) -> T:
        """A copy of the state, as an object of the agent's `state_type`."""
        return state_type(kind).load(self.state)


def _read_deps(context: ReadonlyContext) -> Any:
    if (deps := _DEPS_SLOT.__get__(context)) is None:
        context._missed_deps = True
    return deps


# Set here, since a dataclass cannot have a field and a property of one name.
_DEPS_SLOT = vars(ReadonlyContext)["deps"]
ReadonlyContext.deps = property(_read_deps, _DEPS_SLOT.__set__)  # type: ignore[misc]


@contextmanager
def noting_missed_deps(context: ReadonlyContext) -> Iterator[None]:
    """If a function finds no `deps` and then fails as on a `None`, its error says so."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if context._missed_deps and NO_DEPS not in getattr(error, "__notes__", ()):
            error.add_note(NO_DEPS)
        raise


# Sections let a function name the sources of its text.
PromptText = str | Section | Sequence[Section] | None
InstructionProvider = Callable[[ReadonlyContext[Deps]], MaybeAwaitable[PromptText]]


class BasePromptManager(ABC):
    """Keeps instructions outside the code. It overrides an agent's `instruction`."""

    @abstractmethod
    def get_prompt(self, context: ReadonlyContext) -> MaybeAwaitable[PromptText]:
        """The instruction for the next model call. May be `async`."""


class SystemPromptPreset(StrEnum):
    REASON = "reason"
    RESPONSE = "response"
    RAG_REASON = "rag_reason"
    REVIEW = "review"
    MINIMAL = "minimal"
    TASK_EXECUTION = "task_execution"


MCP_PROMPT_NAMES = {
    "reason": "default_reason_prompt",
    "response": "default_response_prompt",
    "rag_reason": "rag_reason_prompt",
    "review": "default_review_prompt",
    "minimal": "minimal_prompt",
    "task_execution": "task_execution_prompt",
}


@dataclass(frozen=True)
class SystemPromptConfig:
    """A preset with `append` in its instruction slot, or exactly the text of `replace`."""

    preset: SystemPromptPreset | str | None = None  # a string may also name an MCP prompt
    append: str | Template | Section | InstructionProvider | None = None
    replace: str | None = None
    source: Source = field(default="", compare=False, kw_only=True)  # where the text was written
    lines: tuple[int, ...] = field(default=(), compare=False, kw_only=True)  # and each of its lines

    def __post_init__(self) -> None:
        if not (isinstance(self.append, str | Template | Section | None) or callable(self.append)):
            raise ConfigError(f"append takes text or a function, not {self.append!r:.80}.")
        if not isinstance(self.replace, str | None):
            raise ConfigError(f"replace takes text, not {self.replace!r:.80}.")

    @classmethod
    def from_string(cls, prompt: str) -> Self:
        return cls(append=prompt)

    @property
    def is_replacement(self) -> bool:
        return self.replace is not None

    def get_mcp_prompt_name(self, node_type: str = "reason") -> str:
        """The MCP prompt for the chosen preset, or else for the phase `node_type`."""
        if self.preset:
            return MCP_PROMPT_NAMES.get(self.preset, self.preset)
        return MCP_PROMPT_NAMES.get(node_type, MCP_PROMPT_NAMES["reason"])
