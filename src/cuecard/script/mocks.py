"""Sample outputs for an action that nothing implements."""

from collections import defaultdict
from typing import Any

from cuecard.script.expressions import COMPARISONS
from cuecard.script.tree import (
    Action,
    Constant,
    Expression,
    Operation,
    Reference,
    Script,
    Set,
    parts_of,
)
from cuecard.script.values import split_type

_SAMPLES = {
    "number": 1,
    "integer": 1,
    "boolean": True,
    "date": "2000-01-01",
    "time": "12:00:00",
    "datetime": "2000-01-01T12:00:00Z",
    "timestamp": "2000-01-01T12:00:00Z",
}
_ITEM, _NUMBER = "[]", "#"  # in a shape: any item of a list, and "this is used as a number"
_ARITHMETIC = ("-", "*", "/", "<", "<=", ">", ">=")
_MOST_COPIES = 3  # from one variable to the next, that a record is followed through

Shape = dict[str, "Shape"]  # the members that are read from a value, and those read from each


def samples(action: Action, shapes: Shape | None = None) -> dict[str, Any]:
    """A value of each output's type. With `shapes_in(script)`, records have the fields it reads."""
    return {
        name: _sample(output.type, name, (shapes or {}).get(f"@outputs.{name}", {}))
        for name, output in action.outputs.items()
    }


def shapes_in(script: Script) -> Shape:
    """What the script reads from each variable and output."""
    uses: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for part in [part for value in script.expressions() for part in parts_of(value)]:
        root, path = _path(part)
        uses[root].add(path)
        if isinstance(part, Operation) and _is_numeric(part):
            for root, path in map(_path, part.operands):
                uses[root].add((*path, _NUMBER))
    steps = [step for topic in script.topics.values() for step in topic.statements()]
    copies = {(str(step.variable), *_path(step.value)) for step in steps if isinstance(step, Set)}
    for _ in range(_MOST_COPIES):
        before = {root: set(paths) for root, paths in uses.items()}
        for variable, root, path in [copy for copy in copies if copy[1] not in ("", copy[0])]:
            uses[root] |= {path + rest for rest in before.get(variable, ())}
    shapes: Shape = {}
    for root, paths in uses.items():
        for path in sorted(paths):
            shape = shapes.setdefault(root, {})
            for key in path:
                shape = shape.setdefault(key, {})
    return shapes


def _path(node: Expression) -> tuple[str, tuple[str, ...]]:
    """The reference that members are taken from, if it is one, and those members."""
    if isinstance(node, Operation) and node.operator == "item":
        container, key = node.operands
        root, path = _path(container)
        name = key.value if isinstance(key, Constant) and isinstance(key.value, str) else _ITEM
        return root, (*path, name)
    return str(node) if isinstance(node, Reference) else "", ()


def _is_numeric(node: Operation) -> bool:
    numbers = [type(getattr(side, "value", None)) in (int, float) for side in node.operands]
    return node.operator in _ARITHMETIC or (node.operator in ("+", *COMPARISONS) and any(numbers))


def _sample(declared: str, name: str, shape: Shape) -> Any:
    kind, item = split_type(declared)
    if kind == "array" or (kind == "object" and _ITEM in shape):
        return [_sample(item, name, shape.get(_ITEM, {}))]
    if kind != "object":
        return _SAMPLES.get(declared) or _SAMPLES.get(kind) or f"[mock {name}]"
    return {"mock": True} | {
        key: _sample("number" if _NUMBER in inner else "object" if inner else "string", key, inner)
        for key, inner in shape.items()
        if key != _NUMBER
    }
