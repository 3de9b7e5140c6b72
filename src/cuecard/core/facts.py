"""What a session records beside its messages, at the moment that it happens. No model sees it."""

from typing import Any, Literal

from msgspec import Struct

from cuecard.core.messages import ToolStatus


class _Fact(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    turn: int = 0
    position: int = 0  # how many messages the session had by then
    agent: str = ""
    branch: str = ""  # as for a message


class StateChange(_Fact, frozen=True, tag="state"):
    """Keys that were set or removed. `temp:` keys are never among them.

    "given" came with the run. "found" was put there by something other than this session's turns,
    such as `create_session` or another session. "written" is the work of the call or hook named.
    """

    cause: Literal["given", "found", "written"]
    changed: dict[str, Any] = {}
    removed: tuple[str, ...] = ()
    call_id: str = ""


class InnerCall(_Fact, frozen=True, tag="call"):
    """A call that code made: a hook, a script's `run`, or another tool.

    If that code had read a `temp:` value, `arguments` and `result` are only a marker.
    """

    call_id: str
    parent_call_id: str
    name: str
    arguments: str  # JSON text
    status: ToolStatus
    result: str  # text as it is, any other value as JSON
    changed: dict[str, Any] = {}  # what it wrote to the state
    removed: tuple[str, ...] = ()


class Decision(_Fact, frozen=True, tag="decision"):
    """The answer to a request for approval. One that is still waiting has none."""

    call_id: str
    name: str
    approved: bool


class Routing(_Fact, frozen=True, tag="routing"):
    """What a call or a hook asked to happen next."""

    call_id: str
    kind: Literal["transfer", "delegate", "escalate", "end_session"]
    detail: str = ""  # the agent to go to, or the reason for the handover


class Draft(_Fact, frozen=True, tag="draft"):
    """A reply in words that was turned down, and so is no message."""

    text: str


class Summary(_Fact, frozen=True, tag="summary"):
    """From here on, this stands for the messages before `start`."""

    text: str
    start: int


class Ending(_Fact, frozen=True, tag="ending"):
    """A turn that did not run to its end."""

    status: Literal["failed", "cancelled", "refused"]
    error: str = ""
    request: str = ""  # the user's words, if the message was not kept
    version: str = ""
    time: float = 0.0


Fact = StateChange | InnerCall | Decision | Routing | Draft | Summary | Ending
