"""The items of a conversation. Instructions are not among them: a prompt is never history."""

from typing import Any, Literal

from msgspec import Struct

from cuecard.core.files import Source


class Image(Struct, frozen=True, omit_defaults=True):
    """A picture: an `https:` address, or a base64 `data:` one."""

    url: str
    name: str = ""  # of the file that it was attached from


class Pdf(Struct, frozen=True, omit_defaults=True):
    """A PDF document, addressed like an `Image`."""

    url: str
    name: str = ""


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A text file that came with a user's message."""

    name: str
    text: str
    inline: bool = False  # small enough to be shown with the message; others are searched


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # as the model wrote them, which need not be valid JSON


class Native(Struct, frozen=True):
    """What one API wants back with an assistant message, such as signed reasoning."""

    api: str
    model: str
    data: Any


class _Message(Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True, tag_field="role"):
    """Messages never change, so an adapter may keep their wire form in `__dict__`."""

    branch: str = ""  # the id of the delegating call, for what only a delegate sees


class UserMessage(_Message, frozen=True, tag="user"):
    text: str
    images: tuple[Image, ...] = ()
    files: tuple[Attachment, ...] = ()  # a model is given these as part of `text`
    origin: Literal["user", "runtime"] = "user"  # "runtime": a summary or a marker, so labelled
    turn: int = 0
    key: str = ""  # the idempotency key of the request that brought it
    pdfs: tuple[Pdf, ...] = ()


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    agent: str = ""
    native: Native | None = None
    shown: bool = True  # False for working text, which the user never saw


ToolStatus = Literal["done", "failed", "denied", "not_started", "interrupted"]


class ToolResult(_Message, frozen=True, tag="tool"):
    call_id: str
    name: str
    text: str
    status: ToolStatus = "done"
    images: tuple[Image, ...] = ()
    pdfs: tuple[Pdf, ...] = ()


Message = UserMessage | AssistantMessage | ToolResult


class Usage(Struct, frozen=True):
    """Tokens of model calls. `input` includes those read from and written to the cache."""

    input: int = 0
    output: int = 0  # includes reasoning
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0  # the part of that with the longer lifetime, which costs more

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.cache_write_long + other.cache_write_long,
        )

    @property
    def cached_share(self) -> float:
        return self.cache_read / self.input if self.input else 0.0


class ToolSpec(Struct, frozen=True, dict=True):
    """A tool as the model sees it. Like a message, it can keep its wire form."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema of an object
    routes: bool = False  # it only hands the conversation to another agent
    source: Source = ""


class Todo(Struct, frozen=True):
    """One item of a plan."""

    id: int
    title: str
    status: Literal["not-started", "in-progress", "completed", "blocked"] = "not-started"
    evidence: str = ""
