"""What a parsed script is made of. Each `at` is a place in its `Source`."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from cuecard.core.files import Diagnostic
from cuecard.script.source import Source

TOPIC_KEYWORDS = ("start_agent", "topic", "subagent")


class Constant(Struct, frozen=True):
    value: Any

    def __str__(self) -> str:
        return repr(self.value)


class Reference(Struct, frozen=True):
    """`@namespace.name`. A bare name is a variable."""

    namespace: str
    name: str
    at: int

    def __str__(self) -> str:
        return f"@{self.namespace}.{self.name}"


class Operation(Struct, frozen=True):
    operator: str  # as written, or one of "negate", "plus", "item", "list", "object" and "if"
    operands: tuple["Expression", ...]
    at: int
    depth: int

    def __str__(self) -> str:
        return f"{self.operator}({', '.join(map(str, self.operands))})"


Expression = Constant | Reference | Operation


class Text(Struct, frozen=True):
    """A `|` template or a quoted text, with its `{!...}` placeholders."""

    parts: tuple[str | Expression, ...]
    at: int

    def __str__(self) -> str:
        return "".join([part if isinstance(part, str) else f"{{!{part}}}" for part in self.parts])


class Set(Struct, frozen=True):
    variable: Reference
    value: Expression


class Transition(Struct, frozen=True):
    target: Reference


class Condition(Struct, frozen=True):
    test: Expression
    text: str
    at: int


class If(Struct, frozen=True):
    """The first arm whose condition holds is run. That of an `else` always holds."""

    arms: list[tuple[Condition, list["Statement"]]]


class Collect(Struct, frozen=True):
    variable: Reference
    message: Text


class Argument(Struct, frozen=True):
    value: Expression | None  # None for `...`, which the model fills in
    at: int


class Call(Struct):
    """A `run` statement, or what a tool does when the model calls it."""

    target: Reference
    arguments: dict[str, Argument] = {}
    then: list["Statement"] = []


Statement = Text | Set | Transition | If | Collect | Call


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Each statement, and all those under it."""
    for statement in statements:
        yield statement
        if isinstance(statement, Call):
            yield from walk(statement.then)
        elif isinstance(statement, If):
            for _, body in statement.arms:
                yield from walk(body)


class Binding(Struct):
    """An entry of `reasoning.actions`: a tool that the model is offered."""

    name: str
    at: int
    call: Call
    to: Reference | None = None  # of `@utils.transition`
    description: str = ""
    guards: list[Condition] = []


class Declaration(Struct):
    """A variable, or an input or an output of an action."""

    name: str
    at: int
    type: str = "object"
    modifier: Literal["mutable", "linked", ""] = ""
    default: Expression | None = None
    description: str = ""
    required: bool = False
    hidden: bool = False  # from the model


class Action(Struct):
    """An action, or a connected subagent: something that the host provides."""

    name: str
    at: int
    description: str = ""
    target: str = ""
    inputs: dict[str, Declaration] = {}
    outputs: dict[str, Declaration] = {}
    confirm: bool = False

    @property
    def names(self) -> list[str]:
        """What the host can call it, the most exact first."""
        return list(filter(None, [self.target, self.target.partition("://")[2], self.name]))


class Topic(Struct):
    name: str
    at: int
    keyword: str  # one of TOPIC_KEYWORDS
    description: str = ""
    system: Text | None = None
    actions: dict[str, Action] = {}
    before_reasoning: list[Statement] = []
    instructions: list[Statement] = []
    tools: dict[str, Binding] = {}
    after_reasoning: list[Statement] = []

    def statements(self) -> Iterator[Statement]:
        """All of them at any depth, with what each tool does."""
        calls = [binding.call for binding in self.tools.values()]
        return walk([*self.before_reasoning, *self.instructions, *self.after_reasoning, *calls])


class Language(Struct, frozen=True):
    at: int
    default: str
    others: tuple[str, ...]
    any_other: bool


class Script(Struct):
    """As much of a file as could be understood, and what is wrong with it."""

    source: Source
    name: str = ""
    description: str = ""
    system: Text | None = None
    welcome: Text | None = None
    error: Text | None = None
    language: Language | None = None
    resets: bool = True  # each turn begins at `start`
    settings: dict[str, Any] = {}  # for the model
    knowledge: dict[str, Any] = {}
    variables: dict[str, Declaration] = {}
    start: str = ""
    topics: dict[str, Topic] = {}  # in the order of the file, `start` among them
    connected: dict[str, Action] = {}

    @property
    def ok(self) -> bool:
        return not self.source.errors

    @property
    def diagnostics(self) -> list[Diagnostic]:
        found = self.source.errors + self.source.warnings
        return sorted(found, key=lambda diagnostic: (diagnostic.line, diagnostic.column))
