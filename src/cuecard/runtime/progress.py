"""Where a session stands, besides its history and state. It is stored as JSON with each save.

A field added here needs a default, so that sessions stored before it still open.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from cuecard.core.errors import SessionError
from cuecard.core.events import ApprovalEvent
from cuecard.core.messages import Todo, ToolStatus, Usage
from cuecard.prompt.layout import Layout
from cuecard.tools.base import Escalate, Outcome

Stage = Literal["enter", "reason", "tools", "after"]


class Frame(Struct, omit_defaults=True):
    """An agent at work. Delegation stacks another on top."""

    agent: str
    stage: Stage = "enter"
    branch: str = ""  # the call that delegated to it
    phase: str = "reason"
    reviews: int = 0
    asked_at: int = 0  # in stage "tools": where its calls stand in the history
    hidden: tuple[str, ...] = ()  # and the tools that were withheld when it made them
    planned: bool = False  # and whether it had a plan by then
    outcome: Outcome | None = None  # what happens once those calls are done
    answer: str = ""


class Replay(Struct, omit_defaults=True):
    """What lets a function that a confirmation paused run again and repeat no effect."""

    results: dict[str, tuple[ToolStatus, Any]] = {}
    decisions: dict[str, bool] = {}
    undo: dict[str, bytes | None] = {}  # puts the state back as it was when the function began


class Plan(Struct, omit_defaults=True):
    items: tuple[Todo, ...] = ()
    current: bool = False  # written or updated in this turn
    stale: bool = False  # other tools ran since
    revised: bool = False  # updated since it was written, so the model does keep it
    just_moved_on: bool = False  # the item in progress has only now become so
    corrections: int = 0
    given_up: bool = False


class Progress(Struct, omit_defaults=True):
    turn: int = 0
    active: str | None = None
    status: Literal["open", "human", "ended"] = "open"
    usage: Usage = Usage()
    plans: dict[str, Plan] = {}  # by agent
    notes: dict[str, Any] = {}
    # An unfinished turn
    unfinished: bool = False  # also after a failure, which leaves no frame
    overtaken: list[int] = []  # turns that were still unfinished when the next began
    frames: list[Frame] = []
    running: list[str] = []  # calls that may have begun
    hooks_run: int = 0
    approval: ApprovalEvent | None = None
    escalation: Escalate | None = None  # asked for by a turn that stopped before it was made
    replay: Replay | None = None
    # The history as a model sees it
    summary: str = ""
    summarised: int = 0  # how many messages the summary stands for
    size: int = 0  # characters
    branched: bool = False  # some messages belong to a delegate
    has_files: bool = False
    layouts: dict[str, Layout] = {}  # by agent and phase


_decode = msgspec.json.Decoder(Progress).decode


def load_progress(stored: bytes, session_id: str) -> Progress:
    try:
        return _decode(stored) if stored else Progress()
    except msgspec.DecodeError as error:
        raise SessionError(
            f"Session '{session_id}' is damaged ({error}). Restore the store, or start a new one."
        ) from None
