"""What a scenario file can say. The JSON Schema and its descriptions come from these classes."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from cuecard.core.listings import Listing
from cuecard.core.prompts import Placement
from cuecard.runtime.runner import MAX_STEPS

Text = Annotated[str, Meta(min_length=1)]
Texts = Text | list[Text]
Values = dict[str, Any]


def listed(value: Any) -> list[Any]:
    """Wherever a list can stand, so can its only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


class _Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Mock(_Strict, frozen=True):
    """What a tool or an action does instead of running."""

    returns: Any = None
    error: Text | None = None
    state: Values = {}
    transfer: Text | None = None
    then: Literal["escalate", "end_session"] | None = None


class ScriptedCall(_Strict, frozen=True):
    """What a scripted model does: call a tool, call whichever transfers to a topic, or fail."""

    call: str = ""
    arguments: Values = field(name="with", default={})
    transfer: str = ""
    error: str = ""

    def __post_init__(self) -> None:
        if [self.call, self.transfer, self.error].count("") != 2:
            raise ValueError("Give either 'call' with a tool, 'transfer' with a topic, or 'error'.")


class ExpectedCall(_Strict, frozen=True):
    """A call with at least these arguments."""

    name: Text
    arguments: Values = field(name="with", default={})


class PlanItem(_Strict, frozen=True):
    """An item whose title contains `title`."""

    title: Text | None = None
    status: Literal["not-started", "in-progress", "completed", "blocked"] | None = None


class TextCheck(_Strict, frozen=True):
    contains: Texts = []
    excludes: Texts = []
    matches: Texts = []


class ReplyCheck(TextCheck, frozen=True):
    """What the user is told. `contains` and `excludes` ignore letter case and line breaks."""

    equals: str | None = None
    schema: Values | None = None
    rubric: Texts = []


class PromptCheck(TextCheck, frozen=True):
    """The prompt of the turn's last model call, or of its last in `topic` and `phase`."""

    topic: Text | None = None
    phase: Literal["reason", "task_execution", "review", "response"] | None = None
    offers: Texts = []
    withholds: Texts = []


class FunctionCheck(_Strict, frozen=True):
    """A Python function, as `file.py:name`, that scores the turn from 0 to 1."""

    function: Text
    arguments: Values = field(name="with", default={})
    min_score: Annotated[float, Meta(ge=0, le=1)] = 1.0


class Expect(_Strict, frozen=True):
    """What must be true once the turn is over."""

    topic: Text | None = None
    calls: Text | ExpectedCall | list[Text | ExpectedCall] | None = None
    not_called: Text | ExpectedCall | list[Text | ExpectedCall] = []
    refused: Texts = []
    state: Values = {}
    plan: list[Text | PlanItem] | None = None
    reply: ReplyCheck | None = None
    prompt: PromptCheck | list[PromptCheck] = []
    handover: bool | None = None
    ended: bool | None = None
    error: Text | None = None
    checks: Text | FunctionCheck | list[Text | FunctionCheck] = []
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_cost: Annotated[float, Meta(gt=0, description="US dollars")] | None = None
    max_seconds: Annotated[float, Meta(gt=0)] | None = None


class SimulatedUser(_Strict, frozen=True):
    """A model writes the user's messages, until the goal is met or it gives up."""

    goal: Text
    max_turns: Annotated[int, Meta(ge=1, le=100)] = 8


class RecordedRequest(_Strict, frozen=True):
    """What the author's files gave one model call."""

    topic: Text
    prompt: list[str] = []
    tools: list[Text] | dict[str, str] = []
    schema: str | None = None
    setup: Annotated[Values, Meta(description="The agent's model, placement and settings")] = {}


class Recorded(_Strict, frozen=True):
    """The rest of a real turn. Like `model`, it counts only while the replies are scripted."""

    requests: list[RecordedRequest] = []
    calls: list[Text | ExpectedCall] | None = None  # those that code made, if they are known
    results: list[str] | None = None
    reply: str | None = None


Mocks = dict[str, Mock | Annotated[list[Mock], Meta(min_length=1)]]
Step = str | ScriptedCall | list[str | ScriptedCall]


class Turn(_Strict, frozen=True):
    """A message from the user. `model` scripts one reply for each model call that it causes."""

    user: str | SimulatedUser
    state: Values = {}
    mocks: Mocks = {}
    confirm: bool | Literal["wait", "always"] | list[bool | Literal["wait"]] = []
    model: str | ScriptedCall | list[Step] = []
    expect: Expect = Expect()
    recorded: Recorded | None = None


class Said(_Strict, frozen=True):
    """A message from before the first turn."""

    user: Text | None = None
    agent: Text | None = None

    def __post_init__(self) -> None:
        if (self.user is None) == (self.agent is None):
            raise ValueError("Give either 'user' or 'agent', with what they said.")


class Scenario(_Strict, frozen=True):
    """One conversation, in a new session."""

    name: Text | None = None
    user_id: Text | None = None
    state: Values = {}
    mocks: Mocks = {}
    real: Annotated[Texts, Meta(description="Tools that a live model may really run")] = []
    dataset: Annotated[Text, Meta(description="CSV or JSON Lines: one run a row")] | None = None
    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    deps: Annotated[Values | Text | None, Meta(description="Values, or file.py:name")] = None
    history: list[Said] = []
    turns: list[Turn] = []


class Requirement(_Strict, frozen=True):
    """In no conversation is a script's action, tool or topic reached unless the condition holds."""

    never: Text
    unless: Text


class ScenarioFile(Scenario, frozen=True, kw_only=True):
    """One scenario, as `turns`, or several, as `scenarios`, which share the other keys."""

    agent: Text | None = None
    actions: Text | None = None
    mock_actions: bool = False
    planning: Annotated[bool, Meta(description="As --planning")] = False
    staged: Annotated[bool, Meta(description="As --staged")] = False
    skills: Annotated[Texts, Meta(description="As --skills")] = []
    rules: Annotated[Texts, Meta(description="As --rules")] = []
    mcp_config: Annotated[Text, Meta(description="As --mcp-config")] | None = None
    mcp_listings: Annotated[dict[str, Listing], Meta(description="Written by an export")] = {}
    prompt_server: Annotated[Text, Meta(description="As --prompt-server")] | None = None
    placement: Annotated[Placement, Meta(description="As --placement")] | None = None
    max_steps: Annotated[int, Meta(ge=1, description="Model calls in one turn")] = MAX_STEPS
    other_tools: Annotated[Texts, Meta(description="Tools that only code calls")] = []
    snapshots: bool | UnsetType = UNSET
    require: list[Requirement] = []
    scenarios: list[Scenario] = []
