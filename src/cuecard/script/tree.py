"""What a parsed script is made of. Each `at` is a place in its `Source`."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from cuecard.core.files import Diagnostic
from cuecard.script.source import Source

TOPIC_KEYWORDS = ("start_agent", "topic", "subagent")


class Constant(Struct, frozen=True):
    value: Any
    at: int = 0
    bracketed: bool = False

    def __str__(self) -> str:
        return repr(self.value)


class Reference(Struct, frozen=True):
    """`@namespace.name`. A bare name is a variable."""

    namespace: str
    name: str
    at: int
    spelling: Literal["usual", "bare", "spaced", "short"] = "usual"
    bracketed: bool = False

    def __str__(self) -> str:
        return f"@{self.namespace}.{self.name}"


class Operation(Struct, frozen=True):
    # As written, or one of "negate", "plus", "item", "slice", "list", "object" and "if".
    operator: str
    operands: tuple["Expression", ...]
    at: int
    depth: int
    bracketed: bool = False

    def __str__(self) -> str:
        return f"{self.operator}({', '.join(map(str, self.operands))})"


Expression = Constant | Reference | Operation


def parts_of(node: Expression | None) -> Iterator[Expression]:
    """An expression, and all those in it."""
    waiting = [node] if node else []
    while waiting:
        yield (part := waiting.pop())
        if isinstance(part, Operation):
            waiting += reversed(part.operands)


def start_of(node: Expression) -> int:
    """Where its first value stands. The `at` of an operation is its operator."""
    return min([part.at for part in parts_of(node) if part.at], default=0)


def references(node: Expression | None) -> Iterator[Reference]:
    return (part for part in parts_of(node) if isinstance(part, Reference))


class Placeholder(Struct, frozen=True):
    value: Expression
    text: str  # as written, with its braces
    at: int

    def __str__(self) -> str:
        return f"{{!{self.value}}}"


class Text(Struct, frozen=True):
    """A `|` template or a quoted text, with its `{!...}` placeholders."""

    parts: tuple[str | Placeholder, ...]
    at: int
    end: int = 0
    rows: tuple[int, ...] = ()  # where each line of the text was written
    quoted: bool = False

    @property
    def placeholders(self) -> list[Placeholder]:
        return [part for part in self.parts if isinstance(part, Placeholder)]

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


class Set(Struct, frozen=True):
    variable: Reference
    value: Expression
    at: int


class Transition(Struct, frozen=True):
    target: Reference
    at: int


class Condition(Struct, frozen=True):
    test: Expression
    text: str
    at: int


class If(Struct, frozen=True):
    """The first arm whose condition holds is run. That of an `else` always holds."""

    arms: list[tuple[Condition, list["Statement"]]]
    at: int


class Collect(Struct, frozen=True):
    variable: Reference
    message: Text
    keyword: str  # "ask for", or the older "collect"
    at: int


class Argument(Struct, frozen=True):
    value: Expression | None  # None for `...`, which the model fills in
    at: int


class Call(Struct):
    """A `run` statement, or what a tool does when the model calls it."""

    target: Reference
    at: int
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


def expressions(statement: Statement) -> list[Expression]:
    """Those that the statement itself works out, and not those of the statements under it."""
    match statement:
        case Text():
            return [placeholder.value for placeholder in statement.placeholders]
        case Collect():
            return expressions(statement.message)
        case Set():
            return [statement.value]
        case If():
            return [condition.test for condition, _ in statement.arms]
        case Call():
            return [given.value for given in statement.arguments.values() if given.value]
    return []


class Binding(Struct):
    """An entry of `reasoning.actions`: a tool that the model is offered."""

    name: str
    at: int
    call: Call
    to: Reference | None = None  # of `@utils.transition`
    description: str = ""
    guards: list[Condition] = []
    label: str = ""


class Declaration(Struct):
    """A variable, or an input or an output of an action."""

    name: str
    at: int
    type: str = "object"
    modifier: Literal["mutable", "linked", ""] = ""
    default: Expression | None = None
    description: str = ""
    required: bool = False
    optional: bool = False  # it says so, and does not just leave `is_required` out
    hidden: bool = False  # from the model
    external: bool = False  # the host can set it, though it is not linked
    assigned: bool = False  # the script writes to it; known once the script is checked

    @property
    def is_constant(self) -> bool:
        return not (self.modifier or self.external or self.assigned)

    @property
    def from_host(self) -> bool:
        return self.external or self.modifier == "linked"


class Action(Struct):
    """An action, or a connected subagent: something that the host provides."""

    name: str
    at: int
    description: str = ""
    target: str = ""
    inputs: dict[str, Declaration] = {}
    outputs: dict[str, Declaration] = {}
    confirm: bool = False
    target_at: int = 0

    @property
    def names(self) -> list[str]:
        """What the host can call it, the most exact first."""
        return list(filter(None, [self.target, self.target.partition("://")[2], self.name]))


class Topic(Struct):
    name: str
    at: int
    keyword: str  # one of TOPIC_KEYWORDS
    description: str = ""
    custom: bool = False  # a node whose behaviour is Salesforce's own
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

    def expressions(self) -> Iterator[Expression]:
        for statement in [*filter(None, [self.system]), *self.statements()]:
            yield from expressions(statement)
        for binding in self.tools.values():
            yield from (guard.test for guard in binding.guards)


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
    deployed: bool = False  # it is what Salesforce's compiler made of a script

    def texts(self) -> list[Text]:
        """Those outside the topics."""
        return [text for text in (self.system, self.welcome, self.error) if text]

    def expressions(self) -> Iterator[Expression]:
        for text in self.texts():
            yield from expressions(text)
        for topic in self.topics.values():
            yield from topic.expressions()

    @property
    def ok(self) -> bool:
        return not self.source.errors

    @property
    def diagnostics(self) -> list[Diagnostic]:
        found = dict.fromkeys(self.source.errors + self.source.warnings)
        return sorted(found, key=lambda diagnostic: (diagnostic.line, diagnostic.column))
