"""What a turn reports as it runs. Only answer text has `content`."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from cuecard.core.files import Source
from cuecard.core.messages import Todo, ToolStatus, Usage
from cuecard.core.prompts import CallRecord


class Event(Struct, frozen=True, tag_field="type"):
    """`msgspec.json.encode(event)` gives its JSON form, with `type`."""

    type: ClassVar[str]
    agent: str

    @property
    def content(self) -> str:
        return ""


class TextEvent(Event, frozen=True, tag="text"):
    """A piece of the answer."""

    type: ClassVar[Literal["text"]] = "text"
    content: str = ""


class OutputEvent(Event, frozen=True, tag="output"):
    """The validated answer of an agent with an `output_type`."""

    type: ClassVar[Literal["output"]] = "output"
    value: Any


class PartialEvent(Event, frozen=True, tag="partial"):
    """A typed answer so far, as plain JSON values. It is not validated, and may start again."""

    type: ClassVar[Literal["partial"]] = "partial"
    value: Any


class ReasoningEvent(Event, frozen=True, tag="reasoning"):
    """A piece of what the model shows of its thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


class CitationEvent(Event, frozen=True, tag="citation"):
    """A page from the provider's own web search that the answer rests on."""

    type: ClassVar[Literal["citation"]] = "citation"
    url: str
    title: str = ""
    quote: str = ""  # from the page
    domain: str = ""  # of the page, where `url` only redirects to it
    claim: str = ""  # the part of the answer that it supports
    confidence: float | None = None  # in that support, from 0 to 1


class ProgressEvent(Event, frozen=True, tag="progress"):
    """From `ctx.progress`, while a tool or a hook runs."""

    type: ClassVar[Literal["progress"]] = "progress"
    call_id: str
    text: str


class ToolCallEvent(Event, frozen=True, tag="tool_call"):
    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call_id: str
    name: str
    arguments: str  # JSON text
    parent_call_id: str = ""  # the tool call or hook that made it; empty if a model did


class ToolResultEvent(Event, frozen=True, tag="tool_result"):
    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    result: str
    status: ToolStatus
    parent_call_id: str = ""


class ApprovalEvent(Event, frozen=True, tag="approval"):
    """A tool call waits for a yes or a no."""

    type: ClassVar[Literal["approval"]] = "approval"
    call_id: str
    name: str
    arguments: str  # JSON text
    approver: Literal["user", "operator"]
    preview: str = ""  # what the call would do, such as a diff
    parent_call_id: str = ""


class TransferEvent(Event, frozen=True, tag="transfer"):
    """`agent` gave way to `to`: for good, for one task, or by returning from that task."""

    type: ClassVar[Literal["transfer"]] = "transfer"
    to: str
    kind: Literal["transfer", "delegate", "return"] = "transfer"


class HandoverEvent(Event, frozen=True, tag="handover"):
    """A human was asked for. "waiting" answers each message that arrives while they hold it."""

    type: ClassVar[Literal["handover"]] = "handover"
    status: Literal["accepted", "unavailable", "waiting"]
    reason: str = ""


class EndEvent(Event, frozen=True, tag="end"):
    """The agent ended the session."""

    type: ClassVar[Literal["end"]] = "end"


class PlanEvent(Event, frozen=True, tag="plan"):
    type: ClassVar[Literal["plan"]] = "plan"
    items: tuple[Todo, ...]


class PhaseEvent(Event, frozen=True, tag="phase"):
    """A staged run entered a phase."""

    type: ClassVar[Literal["phase"]] = "phase"
    phase: str


class StateEvent(Event, frozen=True, tag="state"):
    """State that was just stored. `temp:` keys are never among it."""

    type: ClassVar[Literal["state"]] = "state"
    changed: dict[str, Any]
    removed: tuple[str, ...] = ()


class UsageEvent(Event, frozen=True, tag="usage"):
    """The tokens of one model call."""

    type: ClassVar[Literal["usage"]] = "usage"
    model: str
    usage: Usage

    @property
    def cost(self) -> float | None:
        """US dollars, where the `prices` extra is installed and knows the model."""
        from cuecard.core.prices import cost_of

        return cost_of(self.model, self.usage)


class NoticeEvent(Event, frozen=True, tag="notice"):
    """Something that the developer should know, though the turn goes on."""

    type: ClassVar[Literal["notice"]] = "notice"
    code: str  # such as "retry", "fallback", "compacted", "planning_gave_up", "agent_removed"
    message: str


class CallStartEvent(Event, frozen=True, tag="call_start"):
    """With `trace=True`: a model call is about to be sent. A `call` event follows when it ends."""

    type: ClassVar[Literal["call_start"]] = "call_start"
    record: CallRecord


class CallEvent(Event, frozen=True, tag="call"):
    """With `trace=True`: a finished model call, with its prompt as sent, one-off text included."""

    type: ClassVar[Literal["call"]] = "call"
    record: CallRecord


class Branch(Struct, frozen=True):
    """A way that a conversation can go, for graphs and coverage."""

    kind: Literal["transition", "delegation", "guard", "condition", "action"]
    agent: str
    label: str  # the target agent, the guarded tool, or the condition's text
    source: Source = ""


class BranchEvent(Event, frozen=True, tag="branch"):
    """With `trace=True`: a branch was taken, or a guard held."""

    type: ClassVar[Literal["branch"]] = "branch"
    branch: Branch


# What a stream yields. A type checker narrows it by `event.type`.
AnyEvent = (
    TextEvent
    | OutputEvent
    | PartialEvent
    | ReasoningEvent
    | CitationEvent
    | ProgressEvent
    | ToolCallEvent
    | ToolResultEvent
    | ApprovalEvent
    | TransferEvent
    | HandoverEvent
    | EndEvent
    | PlanEvent
    | PhaseEvent
    | StateEvent
    | UsageEvent
    | NoticeEvent
    | CallStartEvent
    | CallEvent
    | BranchEvent
)
