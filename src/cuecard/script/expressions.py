"""Reads tokens and expressions."""

import re
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from cuecard.core.errors import did_you_mean
from cuecard.script.indentation import STRING
from cuecard.script.source import Mistake, quote
from cuecard.script.tree import Constant, Expression, Operation, Reference

MAX_DEPTH = 100
MAX_DIGITS = 100
# The least and the most values that each takes.
FUNCTIONS = {
    "len": (1, 1),
    "min": (1, inf),
    "max": (1, inf),
    "to_json": (1, 1),
    "json_path": (2, 2),
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "is", "is not")

_TOKEN = re.compile(
    rf"""(?:[\s\ufeff\u200b\u2060]++|\\\n|\#.*+)*+(?:
      (?P<reference>@[ ]*+\w++[ ]*+\.[ ]*+\w++|@(?:system_variables|outputs)\["\w++"])
    | (?P<string>{STRING})
    | (?P<name>[^\W\d]\w*+)
    | (?P<date>[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}(?:T[0-9:.]++Z?)?)
    | (?P<number>[0-9]++\.?[0-9]*+|\.[0-9]++)
    | (?P<symbol>\.\.\.|->|[=!<>]=|&&|\|\||\S)
    | (?P<end>\Z))""",
    re.VERBOSE,
)
_WORD = re.compile(r"\w+")
ESCAPE = re.compile(r"""\\(["'\\nrt0])""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "0": "\0"}
_CONSTANTS = {"True": True, "False": False, "None": None}
_KEYWORDS = {"and", "or", "not", "is", "if", "else"}

_NOT, _COMPARISON, _SIGN = 4, 5, 8
_PRECEDENCE = {
    "if": 1,
    "or": 2,
    "and": 3,
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
    ".": 9,
    "[": 9,
    **dict.fromkeys(COMPARISONS, _COMPARISON),
}
_HINTS = {
    "=": "To compare, write '=='.",
    "&&": "Write 'and'.",
    "||": "Write 'or'.",
    "!": "Write 'not'.",
    '"': "The closing quote is missing.",
    "@": "A reference looks like @variables.name.",
    **dict.fromkeys("'“”‘’", 'Put text in straight double quotes: "text".'),
}


def unquote(literal: str) -> str:
    return ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), literal[1:-1])


class Tokens:
    """Stands on one token of a stretch of text. `place` gives where that is in the file."""

    __slots__ = ("_depth", "_end", "_place", "_text", "at", "kind", "next", "token")

    def __init__(self, text: str, start: int, end: int, place: Callable[[int], int] = int) -> None:
        self._text, self._end, self._place, self._depth = text, end, place, 0
        self.next = start
        self.token = ""
        self.advance()

    def advance(self) -> str:
        """Moves on, and gives the token that it stood on."""
        previous = self.token
        found = _TOKEN.match(self._text, self.next, self._end)
        assert found and found.lastgroup  # any character is at least a symbol
        self.kind = kind = found.lastgroup
        self.token = found[kind]
        self.at = self._place(self.next if kind == "end" else found.start(kind))
        self.next = found.end()
        return previous

    def take(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.expected(f"'{token}'")

    def finish(self) -> None:
        if self.kind != "end":
            raise self.expected("the end of the line")

    def expected(self, what: str) -> Mistake:
        found = "the line ends" if self.kind == "end" else f"found {quote(self.token)}"
        message = f"Expected {what}, but {found}. {_HINTS.get(self.token, '')}"
        return Mistake(self.at, message.rstrip())

    def name(self, what: str = "a name") -> str:
        if self.kind == "string":
            return unquote(self.advance())
        if self.kind != "name":
            raise self.expected(what)
        return self.advance()

    def reference(self, example: str) -> Reference:
        if self.token == "@" and (name := _WORD.match(self._text, self.next, self._end)):
            at, _, _ = self.at, self.advance(), self.advance()  # Salesforce takes it for its kind
            return Reference(example[1:].partition(".")[0], name[0], at, "short")
        if self.kind != "reference":
            raise self.expected(f"a reference such as {example}")
        at, written = self.at, self.advance()
        namespace, name = _WORD.findall(written)
        return Reference(namespace, name, at, "spaced" if " " in written else "usual")

    def variable(self) -> Reference:
        if self.kind == "name":
            at = self.at
            return Reference("variables", self.advance(), at, "bare")
        return self.reference("@variables.name")

    def expression(self, above: int = 0) -> Expression:
        """Reads for as long as the operators bind more tightly than `above`."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(self.at)
        left = self._operand()
        compared: Expression | None = None  # the right side of a comparison just read
        while (precedence := _PRECEDENCE.get(self.token, 0)) > above:
            if compared and precedence == _COMPARISON:  # a < b < c is a < b and b < c
                last = self._infix(compared, precedence)
                left = _operation("and", [left, last], last.at)
            else:
                last = left = self._infix(left, precedence)
            compared = last.operands[1] if precedence == _COMPARISON else None
        self._depth -= 1
        return left

    def _infix(self, left: Expression, precedence: int) -> Operation:
        at, operator = self.at, self.advance()
        if operator == ".":
            if self.take("length"):
                return _operation("len", [left], at)
            return _operation("item", [left, Constant(self.name(), at)], at)
        if operator == "[":
            return self._subscript(left, at)
        if operator == "if":
            test = self.expression(precedence)
            self.expect("else")
            return _operation("if", [test, left, self.expression()], at)
        if operator == "is" and self.take("not"):
            operator = "is not"
        operands = [left, self.expression(precedence)]
        while operator in ("and", "or") and self.take(operator):
            operands.append(self.expression(precedence))
        return _operation(operator, operands, at)

    def _subscript(self, left: Expression, at: int) -> Operation:
        bounds = [Constant(None, at) if self.token == ":" else self.expression()]
        while len(bounds) < 3 and self.take(":"):
            bounds.append(Constant(None, at) if self.token in (":", "]") else self.expression())
        self.expect("]")
        return _operation("slice" if len(bounds) > 1 else "item", [left, *bounds], at)

    def _operand(self) -> Expression:
        kind, token, at = self.kind, self.token, self.at
        if kind == "reference":
            return self.reference("")
        if kind == "string":
            return Constant(unquote(self.advance()), at)
        if kind == "number":
            if len(token) > MAX_DIGITS:
                raise Mistake(at, f"A number has at most {MAX_DIGITS} digits.")
            return Constant((float if "." in token else int)(self.advance()), at)
        if kind == "date":
            return Constant(self.advance(), at)
        if token in _CONSTANTS:
            return Constant(_CONSTANTS[self.advance()], at)
        if kind == "name" and token not in _KEYWORDS:
            self.advance()
            if self.take("("):
                return self._function(token, at)
            return Reference("variables", token, at, "bare")
        if self.take("..."):
            return _operation("...", [], at)
        if self.take("not"):
            return _operation("not", [self.expression(_NOT)], at)
        if self.take("-") or self.take("+"):
            return _operation("negate" if token == "-" else "plus", [self.expression(_SIGN)], at)
        if self.take("("):
            inner = self.expression()
            self.expect(")")
            return replace(inner, bracketed=True)
        if self.take("["):
            return _operation("list", self._items(self._value, "]"), at)
        if self.take("{"):
            return _operation("object", self._items(self._pair, "}"), at)
        raise self.expected("a value")

    def _function(self, name: str, at: int) -> Expression:
        if name not in FUNCTIONS:
            hint = did_you_mean(name[:60], FUNCTIONS) or f" There are {', '.join(FUNCTIONS)}."
            raise Mistake(at, f"There is no function {quote(name)}.{hint}")
        arguments = self._items(self._value, ")")
        least, most = FUNCTIONS[name]
        if not least <= len(arguments) <= most:
            takes = "two values" if least == 2 else "one value" + " or more" * (most > 1)
            raise Mistake(at, f"{name}() takes {takes}.")
        return _operation(name, arguments, at)

    def _value(self) -> list[Expression]:
        return [self.expression()]

    def _pair(self) -> list[Expression]:
        key = self.name("a key")
        self.expect(":")
        return [Constant(key), self.expression()]

    def _items(self, read: Callable[[], list[Expression]], closing: str) -> list[Expression]:
        items: list[Expression] = []
        while not self.take(closing):
            items += read()
            if self.token != closing and not self.take(","):
                raise self.expected(f"',' or '{closing}'")
        return items


def _operation(operator: str, operands: list[Expression], at: int) -> Operation:
    depth = 1 + max([x.depth for x in operands if isinstance(x, Operation)], default=0)
    if depth > MAX_DEPTH:
        raise _too_deep(at)
    return Operation(operator, tuple(operands), at, depth)


def _too_deep(at: int) -> Mistake:
    return Mistake(at, f"This expression nests more than {MAX_DEPTH} deep. Split it with 'set'.")
