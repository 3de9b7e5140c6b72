"""Reasons about conditions over all the values that variables could have.

A term is a variable, or an expression that is compared with constants, such as `len(items)`. Its
values fall into a few classes that no condition tells apart. A state has one bit for each class of
each term, set while the term can still be in that class. So `a | b` covers two states, and a
condition is applied with `&`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from math import floor
from operator import or_
from typing import Any

from cuecard.script.evaluator import Evaluator, ScriptError, compare
from cuecard.script.expressions import COMPARISONS
from cuecard.script.source import Source
from cuecard.script.tree import (
    Constant,
    Expression,
    Operation,
    Reference,
    Script,
    references,
)
from cuecard.script.values import as_number, convert, split_type

State = int
Test = tuple[str, type, Any]  # a comparison with a constant of that type, or "" for truth itself

_TRUTH: Test = ("", bool, True)
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MOST_TESTS = 200  # of one term. Further ones are taken to go either way.
_MOST_CASES = 16  # of one condition. More are merged, which loses detail but no possibility.
_SOURCE = Source("", "")


@dataclass(slots=True)
class _Term:
    expression: Expression
    kind: str  # a JSON type, "length", or "any"
    variables: frozenset[str]
    tests: dict[Test, None] = field(default_factory=lambda: {_TRUTH: None})
    bits: dict[tuple[bool | None, ...], int] = field(default_factory=dict)  # by its tests' results
    values: dict[int, Any] = field(default_factory=dict)  # one of each class, by bit
    mask: int = 0

    def results(self, value: Any) -> tuple[bool | None, ...]:
        return tuple([_passes(test, value) for test in self.tests])

    def bit_of(self, value: Any) -> int:
        return self.bits.get(self.results(value), self.mask)


class Conditions:
    """The terms of some conditions. `types` has the type of each reference, by its text."""

    def __init__(
        self,
        conditions: Iterable[Expression],
        types: Mapping[str, str],
        assignments: Sequence[tuple[str, Expression]] = (),
    ) -> None:
        self._types = types
        self._terms: dict[str, _Term] = {}
        self._atoms: dict[int, tuple[Expression, _Term, Test]] = {}  # by the expression's id
        self._masks: dict[tuple[int, bool], int] = {}
        for condition in conditions:
            self._add(condition)
        for name, value in assignments:
            if name in self._terms and _is_boolean(value):
                self._add(value)
        for name, value in assignments:  # what is asked of a copy is asked of its original
            if name in self._terms and isinstance(value, Reference):
                self._add_tests(self._term(value), list(self._terms[name].tests))
        self._dependent: dict[str, list[_Term]] = {}
        bit = 1
        for term in self._terms.values():
            for value in _candidates(term):
                if (results := term.results(value)) not in term.bits:
                    term.bits[results], term.values[bit] = bit, value
                    term.mask |= bit
                    bit <<= 1
            for name in term.variables:
                self._dependent.setdefault(name, []).append(term)
        self.anything: State = bit - 1

    def assume(self, state: State, condition: Expression, holds: bool) -> list[State]:
        """The cases of `state` in which the condition gives that. None, if it cannot."""
        if isinstance(condition, Constant):
            return [state] if bool(condition.value) == holds else []
        if isinstance(condition, Reference) or condition.operator not in ("not", "and", "or"):
            term = self._atoms[id(condition)][1]
            kept = state & self._mask(condition, holds)
            return [state & ~term.mask | kept] if kept else []
        if condition.operator == "not":
            return self.assume(state, condition.operands[0], not holds)
        if (condition.operator == "and") != holds:  # any one of them decides it
            return _few([c for part in condition.operands for c in self.assume(state, part, holds)])
        cases = [state]
        for part in condition.operands:
            if len(cases) > 1 and getattr(part, "depth", 0) > 3:  # or the work would multiply
                cases = [reduce(or_, cases)]
            cases = _few([case for each in cases for case in self.assume(each, part, holds)])
        return cases

    def assignment(self, name: str, value: Expression) -> Callable[[State], list[State]]:
        """What gives the cases after a variable takes this value."""
        changed, own = self.mask_of([name]), self._terms.get(name)
        if isinstance(value, Constant):
            terms = self._dependent.get(name, ())
            known = [
                self._class_of(t, name, value.value) if len(t.variables) == 1 else t.mask
                for t in terms
            ]
            kept, taken = ~changed, sum(known)
            return lambda state: [state & kept | taken]
        if own and name not in map(str, references(value)):
            others = ~own.mask
            if _is_boolean(value) and own.kind == "boolean" and self._knows(value):
                ways = [(way, own.bit_of(way)) for way in (True, False)]
                return lambda state: [
                    case & others | bit
                    for way, bit in ways
                    for case in self.assume(state | changed, value, way)
                ]
            original = self._terms.get(str(value)) if isinstance(value, Reference) else None
            if original and original.kind == own.kind and own.tests.keys() <= original.tests.keys():
                rest = others & ~original.mask
                pairs = [(bit, bit | own.bit_of(each)) for bit, each in original.values.items()]
                return lambda state: _few(
                    [(state | changed) & rest | both for bit, both in pairs if bit & state]
                )
        return lambda state: [state | changed]

    def mask_of(self, names: Iterable[str]) -> int:
        """The bits of the terms that read any of these variables."""
        return reduce(or_, [t.mask for name in names for t in self._dependent.get(name, ())], 0)

    def values(self, state: State, name: str) -> list[Any]:
        """A value for each class that the variable can still be in."""
        term = self._terms.get(name)
        return [value for bit, value in term.values.items() if bit & state] if term else []

    def _add(self, condition: Expression) -> None:
        for atom in _atoms(condition):
            subject, test = self._as_test(atom)
            self._add_tests(term := self._term(subject), [test])
            self._atoms[id(atom)] = atom, term, test

    def _knows(self, condition: Expression) -> bool:
        return all(id(atom) in self._atoms for atom in _atoms(condition))

    def _add_tests(self, term: _Term, tests: list[Test]) -> None:
        exact = [test for test in tests if _is_exact(term.kind, test)]
        term.tests.update(dict.fromkeys(exact[: _MOST_TESTS - len(term.tests)]))

    def _as_test(self, atom: Expression) -> tuple[Expression, Test]:
        if isinstance(atom, Operation) and atom.operator in COMPARISONS:
            operator, (left, right) = atom.operator, atom.operands
            if isinstance(left, Constant):
                operator, left, right = _MIRRORED.get(operator, operator), right, left
            if isinstance(right, Constant):
                test = operator, type(right.value), right.value
                if _is_exact(self._kind(left), test):
                    return left, test
        return atom, _TRUTH

    def _term(self, expression: Expression) -> _Term:
        if (key := str(expression)) not in self._terms:
            variables = frozenset(map(str, references(expression)))
            self._terms[key] = _Term(expression, self._kind(expression), variables)
        return self._terms[key]

    def _kind(self, expression: Expression) -> str:
        if isinstance(expression, Reference):
            kind = split_type(self._types.get(str(expression), "object"))[0]
            return {"object": "any", "integer": "number"}.get(kind, kind)
        return "length" if getattr(expression, "operator", "") == "len" else "any"

    def _mask(self, atom: Expression, holds: bool) -> int:
        if (id(atom), holds) not in self._masks:
            _, term, test = self._atoms[id(atom)]
            mask = term.mask
            if test in term.tests:
                index = list(term.tests).index(test)
                mask = sum(
                    [bit for results, bit in term.bits.items() if results[index] != (not holds)]
                )
            self._masks[id(atom), holds] = mask
        return self._masks[id(atom), holds]

    def _class_of(self, term: _Term, name: str, given: Any) -> int:
        try:
            value = convert(self._types.get(name, "object"), given)
            return term.bit_of(evaluate(term.expression, lambda _: value))
        except (ScriptError, ValueError):
            return term.mask


def can_hold_together(tests: Sequence[tuple[Expression, bool]], script: Script) -> bool:
    """Whether each condition could give its result at one time, whatever the script does."""
    types = {f"@variables.{name}": each.type for name, each in script.variables.items()}
    conditions = Conditions([test for test, _ in tests], types)
    cases = [conditions.anything]
    for test, holds in tests:
        cases = _few([case for each in cases for case in conditions.assume(each, test, holds)])
    return bool(cases)


def evaluate(expression: Expression, look_up: Callable[[Reference], Any]) -> Any:
    return Evaluator(_SOURCE, look_up).value(expression)


def _atoms(condition: Expression) -> Iterator[Expression]:
    if isinstance(condition, Operation) and condition.operator in ("not", "and", "or"):
        for operand in condition.operands:
            yield from _atoms(operand)
    elif not isinstance(condition, Constant):
        yield condition


def _is_boolean(value: Expression) -> bool:
    if isinstance(value, Operation) and value.operator in ("and", "or"):
        return all(map(_is_boolean, value.operands))
    return isinstance(value, Operation) and value.operator in ("not", *COMPARISONS)


def _is_exact(kind: str, test: Test) -> bool:
    """Whether `_candidates` has a value for each result. Text has no end of orders and numbers."""
    operator, constant_type, constant = test
    if constant_type is list or constant_type is dict:
        return False
    if kind in ("string", "any") and operator in _MIRRORED:
        return kind == "any" and constant_type in (int, float)
    return not (kind == "string" and constant_type in (int, float)) or constant is None


def _passes(test: Test, value: Any) -> bool | None:
    """`None` if it would fail the turn."""
    operator, _, constant = test
    if not operator:
        return bool(value)
    try:
        return compare(operator, value, constant)
    except ValueError:
        return None


def _candidates(term: _Term) -> list[Any]:
    """Values that between them give every combination of results that the term's tests can."""
    constants = [constant for _, _, constant in term.tests]
    marks = sorted({0, 1, *[n for n in map(as_number, constants) if n is not None]})
    whole = sorted({floor(mark) + step for mark in marks for step in (-1, 0, 1)}, key=abs)
    numbers = [*whole, *marks, *[low / 2 + high / 2 for low, high in pairwise(marks)]]
    texts = [constant for constant in constants if isinstance(constant, str)]
    texts += ["", "other" if "other" not in texts else max(texts, key=len) + "_"]
    match term.kind:
        case "boolean":
            return [False, True, None]
        case "length":
            return [number for number in whole if number >= 0]
        case "number":
            return [*numbers, None]
        case "string":
            return [*texts, None]
        case "array":
            return [[], ["other"], None]
    return [False, True, *texts, *numbers, *map(str, numbers), [], ["other"], None]


def _few(cases: list[State]) -> list[State]:
    return cases if len(cases) <= _MOST_CASES else [reduce(or_, cases)]
