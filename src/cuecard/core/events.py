"""What a turn reports as it runs. Only answer text has `content`."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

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

    type = "text"
    content: str = ""


class OutputEvent(Event, frozen=True, tag="output"):
    """The validated answer of an agent with an `output_type`."""

    type = "output"
    value: Any


class ToolCallEvent(Event, frozen=True, tag="tool_call"):
    type = "tool_call"
    call_id: str
    name: str
    arguments: str  # JSON text


class ToolResultEvent(Event, frozen=True, tag="tool_result"):
    type = "tool_result"
    call_id: str
    name: str
    result: str
    status: ToolStatus


class ApprovalEvent(Event, frozen=True, tag="approval"):
    """A tool call waits for a yes or a no."""

    type = "approval"
    call_id: str
    name: str
    arguments: str  # JSON text
    approver: Literal["user", "operator"]
    preview: str = ""  # what the call would do, such as a diff


class TransferEvent(Event, frozen=True, tag="transfer"):
    """`agent` gave way to `to`: for good, for one task, or by returning from that task."""

    type = "transfer"
    to: str
    kind: Literal["transfer", "delegate", "return"] = "transfer"


class HandoverEvent(Event, frozen=True, tag="handover"):
    """A human was asked for. "waiting" answers each message that arrives while they hold it."""

    type = "handover"
    status: Literal["accepted", "unavailable", "waiting"]
    reason: str = ""


class EndEvent(Event, frozen=True, tag="end"):
    """The agent ended the session."""

    type = "end"


class PlanEvent(Event, frozen=True, tag="plan"):
    type = "plan"
    items: tuple[Todo, ...]


class PhaseEvent(Event, frozen=True, tag="phase"):
    """A staged run entered a phase."""

    type = "phase"
    phase: str


class StateEvent(Event, frozen=True, tag="state"):
    """State that was just stored. `temp:` keys are never among it."""

    type = "state"
    changed: dict[str, Any]
    removed: tuple[str, ...] = ()


class UsageEvent(Event, frozen=True, tag="usage"):
    """The tokens of one model call."""

    type = "usage"
    model: str
    usage: Usage

    @property
    def cost(self) -> float | None:
        """US dollars, where the `prices` extra is installed and knows the model."""
        from cuecard.core.prices import cost_of

        return cost_of(self.model, self.usage)


class NoticeEvent(Event, frozen=True, tag="notice"):
    """Something that the developer should know, though the turn goes on."""

    type = "notice"
    code: str  # such as "retry", "fallback", "compacted", "planning_gave_up", "agent_removed"
    message: str


class CallEvent(Event, frozen=True, tag="call"):
    """With `trace=True`: a finished model call, with its prompt as sent, one-off text included."""

    type = "call"
    record: CallRecord


class Branch(Struct, frozen=True):
    """A way that a conversation can go, for graphs and coverage."""

    kind: Literal["transition", "delegation", "guard", "condition"]
    agent: str
    label: str  # the target agent, the guarded tool, or the condition's text
    source: str = ""


class BranchEvent(Event, frozen=True, tag="branch"):
    """With `trace=True`: a branch was taken, or a guard held."""

    type = "branch"
    branch: Branch
