"""What the loop stores with each save, besides the history and the state.

A `SessionRecord` lasts as long as its session, and a `TurnRecord` until its turn is over. All that
a paused turn needs is in the two, so it can go on in another process. A new field needs a default.
"""

from typing import Any, Literal

from msgspec import Struct, field

from cuecard.core.events import ApprovalEvent
from cuecard.core.messages import AssistantMessage, ToolResult, ToolStatus, Usage
from cuecard.core.prompts import Section
from cuecard.core.state import Changes
from cuecard.prompt.placement import Layout
from cuecard.tools.base import Denial, EndSession, Escalate, Outcome

Stage = Literal["check", "enter", "reason", "tools", "review", "after", "done"]


class Window(Struct, omit_defaults=True):
    """The part of the history that a model is sent."""

    start: int = 0  # the first message that is sent as it is
    summary: str = ""  # of those before it
    pinned: tuple[int, ...] = ()  # of those before it, the requests that are being worked on
    size: int = 0  # characters
    layouts: dict[str, Layout] = {}  # of the prompts sent ahead of it, by agent and phase


class Batch(Struct, omit_defaults=True):
    """The tool calls of one reply."""

    position: int  # of that reply in the history
    open: list[str]  # the calls whose results are not in the history yet, in order
    hidden: tuple[str, ...] = ()  # the tools that were withheld when it was made
    running: list[str] = []  # calls that may have begun
    finished: dict[str, ToolResult] = {}  # results that wait for those of earlier calls
    outcomes: dict[str, Outcome] = {}  # what each call asked to happen once all are done


class Step(Struct, frozen=True, omit_defaults=True):
    """A call, a child turn or an update that a function has begun."""

    name: str
    digest: int = 0  # of its input, or 0 where that is not known
    status: ToolStatus | None = None  # None while it waits
    value: Any = None
    changes: Changes = {}  # to that function's view of the state
    outcome: Outcome | None = None


class Replay(Struct, omit_defaults=True):
    """What lets a function that a pause interrupted run again and repeat no effect."""

    steps: dict[str, Step] = {}  # by id
    in_order: bool = True  # one task took them all
    first: Changes = {}  # the state as it read it
    base: Changes = {}  # and as it left it
    stored: dict[str, bytes] = {}  # extensions' values as it read them


class Rejected(Struct, frozen=True):
    """An answer that was turned down. The model sees it until it gives the next."""

    position: int
    text: str
    note: str


class Frame(Struct, omit_defaults=True):
    """An agent at work. Its delegates and child turns are frames below it."""

    agent: str
    stage: Stage = "enter"
    branch: str = ""  # the call that started it; empty for the agent that talks to the user
    window: Window | None = None  # its own, if it has a branch
    sees: int = 0  # a delegate sees this many messages of its caller's history
    request: int | None = None  # where its own request stands, if it has a branch
    phase: str = "reason"
    checked: list[str] = []  # the agents whose `check_input` the request has passed
    batch: Batch | None = None  # in stage "tools"
    reply: AssistantMessage | None = None  # in stage "review", and from there on its answer
    rejected: Rejected | None = None
    feedback: Section | None = None
    rejections: int = 0
    hook: str = ""  # the id of the hook that is under way
    notes: dict[str, Any] = {}
    children: dict[str, "Frame"] = {}  # by the call that started each
    replays: dict[str, Replay] = {}  # by the call or hook that a pause interrupted

    def pass_to(self, agent: str) -> None:
        """Begin again as another agent, on the same history."""
        self.agent, self.stage, self.phase, self.notes = agent, "enter", "reason", {}
        self.batch = self.reply = self.rejected = self.feedback = None
        self.rejections = 0


class TurnRecord(Struct, omit_defaults=True):
    frame: Frame
    start: int = 0  # how many messages came before its own
    previous_agent: str | None = None
    replacement: str | None = None  # a system message that came with the request
    steps: int = 0  # model calls that count against `max_steps`
    spent: list[tuple[str, Usage]] = []  # by each model call
    route: list[tuple[str, int]] = []  # each agent transferred to, with a hash of the state
    notes: dict[str, Any] = {}
    stop: Escalate | EndSession | None = None  # asked for, but not yet carried out
    approval: ApprovalEvent | None = None  # what it waits for
    decisions: dict[str, bool | Denial] = {}  # given, but not used yet


class SessionRecord(Struct, omit_defaults=True):
    format: int  # 2. The first release stored none.
    turn: int = 0
    active: str | None = None
    status: Literal["open", "human", "ended"] = "open"
    usage: Usage = Usage()
    notes: dict[str, Any] = {}
    last_effect: int = 0  # the latest turn that ran a tool which is not `read_only`
    hooks: int = 0  # how many have begun
    found: dict[str, int] = {}  # a hash of each shared value, as the facts have it
    # Turns that did not run to their end
    current: TurnRecord | None = None
    unfinished: bool = False  # the last turn, also after a failure
    stopped_at: str | None = None  # the agent that was reasoning by then
    overtaken: list[int] = []  # turns that were still unfinished when the next began
    escalation: Escalate | None = None  # asked for by a turn that stopped before it was made
    # The history as a model sees it
    window: Window = field(default_factory=Window)
    refused: set[int] = set()  # where each turn that `check_input` refused begins
    branched: bool = False  # some messages belong to a delegate or a child
    has_files: bool = False
    accepted: int = 0  # how many messages there were at the last call that a provider took
    withheld: set[int] = set()  # messages that a provider refused: a marker stands for each
    omitted: set[int] = set()  # turns that `check_input` refused, or that were taken again
