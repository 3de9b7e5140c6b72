"""The protocol between the loop and a model. Subclass `Model` to plug in your own."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from cuecard.core.caching import Reuse
from cuecard.core.events import Event
from cuecard.core.messages import Message, Native, ToolCall, ToolSpec, Usage


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to call a model. `None` leaves a choice to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    reasoning: str | None = None  # an effort, such as "none", "low" or "high"
    tool_choice: str | None = None  # "required", "none" or a tool's name
    web_search: bool = False
    # How long to have a prompt cached, where that costs extra. "auto" follows the session's pace.
    cache: Literal["auto", "short", "long", "off"] = "auto"
    timeout: Annotated[float, Meta(gt=0)] = (
        300.0  # seconds of silence before a call counts as stalled
    )
    retries: Annotated[int, Meta(ge=0)] = 3
    extra: dict[str, Any] = {}  # merged into the request body as it is


class Request(Struct, kw_only=True):
    """One model call. A retry sends the same request."""

    system: str  # the leading system message; empty for none
    system_is_one_off: bool = False  # it holds a suffix or a `temp:` value: store no hash of it
    late: str = ""  # a system message after the history, only if `takes_late_system` said so
    late_is_one_off: bool = False  # `late` holds a suffix or a `temp:` value: never store it
    messages: Sequence[Message]  # ends with a user message or with tool results
    block: str = ""  # the tagged end of the last message's text, which the next call will lack
    tools: Sequence[ToolSpec] = ()  # all of this agent's, in a stable order
    hidden: frozenset[str] = frozenset()  # those of `tools` that a guard withholds for now
    output_schema: dict[str, Any] | None = None
    settings: ModelSettings = ModelSettings()
    agent: str = ""  # reasoning is sent back only to the agent that did it
    cache_key: str = ""  # the same for calls that share a prefix, in any session
    reuse: Reuse = Reuse()  # what decides where cache marks go
    scratch: dict[str, Any] = field(default_factory=dict)  # the model's own, for one run

    @property
    def offered(self) -> list[ToolSpec]:
        return [tool for tool in self.tools if tool.name not in self.hidden]


class Reply(Struct, frozen=True, kw_only=True):
    """The end of a stream: everything but the text, which came before it."""

    calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    native: Native | None = None
    truncated: bool = False  # it stopped at the limit on output tokens


class Model(ABC):
    """Making one is cheap and offline: `explain` does it. It serves many runs at once."""

    name: str = "custom"
    context_window: int | None = None  # tokens, where known
    is_local_script: bool = False  # it only plays back replies, so it may be called `offline`

    @abstractmethod
    def stream(self, request: Request) -> AsyncGenerator[str | Event | Reply, None]:
        """Yield pieces of text, then one `Reply`. Raise a `ModelError` on failure.

        The loop does the retrying. A stream that ends without a `Reply` counts as cut short.
        """

    async def prepare(self) -> None:  # noqa: B027
        """Get ready, as by loading weights. Awaited before each call, never by `explain`."""

    async def takes_late_system(self) -> bool:
        """Whether a system message after the history is honoured. Asked only when it matters."""
        return False

    def describe_tools(self, tools: Sequence[ToolSpec], schema: dict[str, Any] | None) -> str:
        """Prompt text for a model that can learn of tools or an answer's schema no other way."""
        return ""
