"""Writes an expression out again, for messages."""

from collections.abc import Callable

from cuecard.core.state import to_text
from cuecard.script.expressions import COMPARISONS
from cuecard.script.tree import Constant, Expression, Operation, Reference

_INFIX = ("and", "or", "+", "-", "*", "/", *COMPARISONS)
_PREFIX = {"not": "not ", "negate": "-", "plus": "+"}


def _clear_brackets(node: Operation) -> list[str]:
    """Those of the author, and any that a `not` needs to be read rightly."""
    inner = [getattr(operand, "operator", "") for operand in node.operands]
    needed = node.operator == "not" and inner[0] in ("if", *_INFIX)
    return ["({})" if needed or operand.bracketed else "{}" for operand in node.operands]


def written(node: Expression, brackets: Callable[[Operation], list[str]] = _clear_brackets) -> str:
    """`brackets` gives a format for each operand."""
    if isinstance(node, Constant):
        value = node.value
        return str(value) if value is None or isinstance(value, bool) else to_text([value])[1:-1]
    if isinstance(node, Reference):
        return str(node)
    operator, pairs = node.operator, zip(brackets(node), node.operands, strict=True)
    parts = [form.format(written(operand, brackets)) for form, operand in pairs]
    if operator in _INFIX:
        return f" {operator} ".join(parts)
    if operator in _PREFIX:
        return _PREFIX[operator] + parts[0]
    match operator:
        case "if":
            return f"{parts[1]} if {parts[0]} else {parts[2]}"
        case "item" | "slice":
            return f"{parts[0]}[{':'.join(parts[1:])}]"
        case "list":
            return f"[{', '.join(parts)}]"
        case "object":
            return "{" + ", ".join(map(": ".join, zip(parts[::2], parts[1::2], strict=True))) + "}"
    return f"{operator}({', '.join(parts)})" if parts else operator
