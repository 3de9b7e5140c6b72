"""What every framework is asked to do: one policy, a value that varies, and five conversations."""

import json
import random
from dataclasses import dataclass, field

MODELS = {  # by API
    "gpt-6.1-sol": "openai",
    "claude-sonnet-5-6": "anthropic",
    "claude-sonnet-4-6": "anthropic",
    "gemini-3.8-flash": "google",
}
SECONDS_A_CALL = 4
_WORDS = "order refund parcel account customer policy return card address invoice days may must"


def prose(seed: object, tokens: int) -> str:
    chooser, words = random.Random(str(seed)), []
    while sum(map(len, words)) + len(words) < 4 * tokens:
        words.append(chooser.choice(_WORDS.split()))
    return " ".join(words).capitalize() + "."


POLICY = "\n".join(f"Rule {number}: {prose(number, 56)}" for number in range(100))  # 6,000 tokens
CHOOSE = "Choose the topic that fits."
TOPICS = {name: f"Topic {name}: {prose(name, 300)}" for name in ("billing", "shipping", "returns")}


@dataclass
class Now:
    """Shared by the tools, the prompts and the stand-in provider."""

    value: str = ""  # the text that varies
    echo: bool = False  # a tool returns the new value, for a form that has no other way to show it
    time: float = 1_800_000_000.0


now = Now()


def lookup(key: str) -> str:
    """Look up a record."""
    return prose(key, 400)


def update_plan(plan: str) -> str:
    """Replace the plan."""
    return _set(plan)


def _set(value: str) -> str:
    changed, now.value = value != now.value, value
    return value if changed and now.echo else "Done."


def go_billing() -> str:
    """Change to the billing topic."""
    return _set(TOPICS["billing"])


def go_shipping() -> str:
    """Change to the shipping topic."""
    return _set(TOPICS["shipping"])


def go_returns() -> str:
    """Change to the returns topic."""
    return _set(TOPICS["returns"])


TOOLS = [lookup, update_plan, go_billing, go_shipping, go_returns]


@dataclass
class Turn:
    name: str
    value: str | None  # what the host sets ahead of the turn; None leaves it as it is
    wait: float = 30  # seconds since the last call
    calls: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # one for each reply

    @property
    def question(self) -> str:
        return f"Question {self.name}: {prose(('question', self.name), 60)}"

    @property
    def answer(self) -> str:
        return prose(("answer", self.name), 150)


def _lookups(name: str, count: int) -> list[tuple[str, dict[str, str]]]:
    return [("lookup", {"key": f"{name}-{number}"}) for number in range(count)]


def _customer(number: int) -> str:
    return f"The customer is number {number * 7919}. {prose(('customer', number), 40)}"


def _clock(minute: int) -> str:
    return f"It is {9 + minute // 60:02}:{minute % 60:02} on Monday."


def _short_sessions() -> list[list[Turn]]:
    """30 sessions of one to three turns, each with its customer."""
    return [
        [
            Turn(f"{s}.{t}", _customer(s), calls=_lookups(f"{s}", s % 2 * (t == 0)))
            for t in range(1 + s % 3)
        ]
        for s in range(30)
    ]


def _clock_chat() -> list[list[Turn]]:
    """40 turns a minute apart, with a lookup in every fourth."""
    return [[Turn(f"{t}", _clock(t), 60, _lookups(f"{t}", t % 4 == 3)) for t in range(40)]]


def _tool_turns() -> list[list[Turn]]:
    """Four turns of 13 tool calls. Every third call updates a plan of four steps."""
    turns = []
    for t in range(4):
        turn = Turn(f"{t}", None if t else "There is no plan yet.")
        for done in range(5):
            steps = [f"[{' x'[step < done]}] {prose((t, step), 20)}" for step in range(4)]
            turn.calls.append(("update_plan", {"plan": "\n".join(["Plan:", *steps])}))
            turn.calls += _lookups(f"{t}.{done}", 2 * (done < 4))
        turns.append(turn)
    return [turns]


def _topics() -> list[list[Turn]]:
    """18 turns that each begin by choosing a topic. Every third chooses another."""
    turns = []
    for t in range(18):
        calls = [(f"go_{list(TOPICS)[t // 3 % 3]}", {}), *_lookups(f"{t}", t % 2)]
        turns.append(Turn(f"{t}", None if t else CHOOSE, calls=calls))
    return [turns]


def _pauses() -> list[list[Turn]]:
    """20 turns with one customer, from one to 45 minutes apart."""
    minutes = [1, 8, 2, 20, 12, 1, 45, 7, 3, 35] * 2
    return [[Turn(f"{t}", _customer(0), 60 * wait) for t, wait in enumerate(minutes)]]


WORKLOADS = {
    "sessions": _short_sessions(),
    "clock": _clock_chat(),
    "plan": _tool_turns(),
    "topics": _topics(),
    "pauses": _pauses(),
}


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
