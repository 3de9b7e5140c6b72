"""The ways to say what an agent is told, and what a function that computes it can see."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from traceback import walk_tb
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
    withheld: Container[int] = ()  # and of those that a provider refuses

    @property
    def conversation(self) -> list[dict[str, str]]:
        """What the user and the agents have said, up to the user's last words, for `ctx.run`."""
        said = [
            {"role": "user" if isinstance(m, UserMessage) else "assistant", "content": text}
            for position, m in enumerate(self.messages)
            if position not in self.omitted and position not in self.withheld
            if (text := _words_of(m))
        ]
        while said and said[-1]["role"] != "user":
            said.pop()
        return said


def _words_of(message: Message) -> str:
    if message.branch:
        return ""
    if isinstance(message, UserMessage) and message.origin == "user":
        return message.text or "[no text]"  # or the message before would pass for the latest
    return message.text if isinstance(message, AssistantMessage) and message.shown else ""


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

    def state_as(self, kind: type[T]) -> T:
        """A copy of the state, as an object of the agent's `state_type`."""
        return state_type(kind).load(self.state)


@contextmanager
def noting_missed_deps(context: ReadonlyContext) -> Iterator[None]:
    """If a function that uses `deps` fails on a `None`, and none were given, its error says so."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        frames = [*walk_tb(error.__traceback__)][1:]
        uses_deps = any("deps" in frame.f_code.co_names for frame, _ in frames)
        is_noted = NO_DEPS in getattr(error, "__notes__", ())
        if context.deps is None and uses_deps and "NoneType" in str(error) and not is_noted:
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
