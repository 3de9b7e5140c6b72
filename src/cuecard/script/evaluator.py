"""Works out expressions. Values are JSON, and no Python attribute is ever looked up."""

import operator
from collections.abc import Callable
from typing import Any

from cuecard.core.errors import ConfigError
from cuecard.core.state import to_json
from cuecard.script.source import Source, quote
from cuecard.script.tree import Constant, Expression, Operation, Reference, Text
from cuecard.script.values import as_number, decoded, show

MAX_SIZE = 2**24  # characters that one evaluator may build, in all
MAX_NUMBER = 1e300
_ITEM_SIZE = 16

_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negate": operator.neg,
    "plus": operator.pos,
}


class ScriptError(ConfigError):
    """A running script failed. No model could mend that, so it ends the turn."""


class Evaluator:
    """For one run of one block: all that it builds comes out of one allowance."""

    def __init__(self, source: Source, look_up: Callable[[Reference], Any]) -> None:
        self.source = source
        self.look_up = look_up
        self._room = MAX_SIZE

    def failure(self, at: int, problem: object) -> ScriptError:
        return ScriptError(f"{self.source.where(at)}: {problem}.")

    def value(self, node: Expression) -> Any:
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Reference):
            return self.look_up(node)
        if node.operator == "if":
            test, then, otherwise = node.operands
            return self.value(then if self.value(test) else otherwise)
        if node.operator in ("and", "or"):
            for operand in node.operands:
                if bool(result := self.value(operand)) == (node.operator == "or"):
                    break
            return result
        values = [self.value(operand) for operand in node.operands]
        try:
            return self._apply(node, values)
        except (ValueError, ArithmeticError) as error:
            raise self.failure(node.at, error) from None

    def pieces(self, text: Text) -> list[str]:
        """One string for each part of the text."""
        return [
            part if isinstance(part, str) else show(self.spend(self.value(part.value), part.at))
            for part in text.parts
        ]

    def spend(self, value: Any, at: int) -> Any:
        """Counts a value that is about to be copied. A part counts each time that it appears."""
        waiting = [value]
        while waiting and self._room >= 0:
            item = waiting.pop()
            if isinstance(item, str):
                self._room -= len(item)
            elif isinstance(item, list | dict):
                self._room -= _ITEM_SIZE * len(item)
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
        if self._room < 0:
            raise self.failure(at, f"this block has built over {MAX_SIZE:,} characters of values")
        return value

    def _apply(self, node: Operation, values: list[Any]) -> Any:
        match node.operator, values:
            case "not", [value]:
                return not value
            case "list", _:
                return self.spend(values, node.at)
            case "object", _:
                return self.spend(dict(zip(values[::2], values[1::2], strict=True)), node.at)
            case "item", [container, key]:
                return _item(container, key)
            case "slice", [container, *bounds]:
                return _slice(container, bounds)
            case "...", _:
                return None
            case "to_json", [value]:
                return to_json(self.spend(value, node.at)).decode()
            case "json_path", [value, path]:
                return self.spend(json_path(value, path), node.at)
            case "len", [value]:
                if value is not None and not isinstance(value, str | list | dict):
                    raise ValueError(f"{_named(value)} has no length")
                return len(value or ())
            case "min" | "max", _:
                return _extreme(min if node.operator == "min" else max, values)
            case "==" | "!=" | "is" | "is not" | "<" | "<=" | ">" | ">=", [left, right]:
                return compare(node.operator, left, right)
            case "+", [list(), list()]:
                return operator.add(*self.spend(values, node.at))
            case "+", [str(), _] | [_, str()]:
                return "".join(map(show, self.spend(values, node.at)))
        result = _ARITHMETIC[node.operator](*map(_number, values))
        if not abs(result) <= MAX_NUMBER:
            raise ValueError(f"the result is beyond {MAX_NUMBER}")
        return as_number(result)


def compare(sign: str, left: Any, right: Any) -> bool:
    if sign in ("==", "!="):
        return bool(operator.eq(*_alike(left, right))) == (sign == "==")
    if sign in ("is", "is not"):
        same = left == right and isinstance(left, bool) == isinstance(right, bool)
        return bool(same) == (sign == "is")
    return _in_order(sign, left, right)


def json_path(value: Any, path: Any) -> list[Any]:
    """All that a JSONPath matches in a value, or in the JSON that a text holds."""
    import jsonpath

    try:
        query = jsonpath.compile(str(path))
        return query.findall(data) if isinstance(data := decoded(value), list | dict) else []
    except jsonpath.JSONPathError as error:
        raise ValueError(f"{_named(path)} is not a JSONPath: {error.args[0]}") from None


def _slice(container: Any, bounds: list[Any]) -> Any:
    numbers: list[Any] = [None if bound is None else _number(bound) for bound in bounds]
    if not isinstance(container, list | str) or any(isinstance(n, float) for n in numbers):
        raise ValueError(f"cannot take that slice of {_named(container)}")
    return container[slice(*numbers)]


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and isinstance(key, str):
        return container.get(key)
    if isinstance(container, list | str) and isinstance(index := as_number(key), int):
        if -len(container) <= index < len(container):
            return container[index]
        raise ValueError(f"there is no item {index} among {len(container)}. Test len() first")
    hint = ". Test it with 'is not None' first" if container is None else ""
    raise ValueError(f"cannot take {_named(key)} from {_named(container)}{hint}")


def _extreme(choose: Callable[..., Any], values: list[Any]) -> Any:
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not items:
        raise ValueError("an empty list has no min or max. Test len() first")
    return choose(items if all(isinstance(item, str) for item in items) else map(_number, items))


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    """Beside a number, the text of a number is that number."""
    if isinstance(left, str) != isinstance(right, str):
        numbers = as_number(left), as_number(right)
        if None not in numbers:
            return numbers
    return left, right


def _in_order(sign: str, left: Any, right: Any) -> bool:
    if left is None or right is None:
        return False
    if not (isinstance(left, str) and isinstance(right, str)):
        left, right = _number(left), _number(right)
    return bool(_ORDER[sign](left, right))


def _number(value: Any) -> int | float:
    number = int(value) if isinstance(value, bool) else as_number(value)
    if number is None:
        hint = ". Give the variable a default" if value is None else ""
        raise ValueError(f"{_named(value)} is not a number{hint}")
    return number


def _named(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return quote(value) if isinstance(value, str) else str(value)
