"""Answers questions about all of a script's conversations, with a path that shows each answer."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from heapq import heappop, heappush
from itertools import count, islice
from operator import or_
from typing import Any, Literal, NamedTuple

from cuecard.core.files import Location
from cuecard.script.conditions import Conditions, State, evaluate
from cuecard.script.evaluator import ScriptError
from cuecard.script.flow import Flow, Node, Step, TooLargeError
from cuecard.script.tree import Constant, Expression, Reference, references
from cuecard.script.values import convert, split_type
from cuecard.script.writing import written

MAX_WORK = 1_000_000  # steps taken for one question. Past it, the answer is "unknown".
_BITS_A_STEP = 1000  # a step with a longer state counts as several, which bounds the memory
_MOST_FRAMES = 4  # delegations within one another
_MOST_PATHS = 30  # tried with real values, before more variables are followed
_MOST_TRIES = 400  # sets of values, for one path
_SAMPLES: dict[str, list[Any]] = {
    "boolean": [False, True],
    "string": ["other", "", "1"],
    "number": [0, 1, 10**6, -1],
    "integer": [0, 1, 10**6, -1],
    "array": [[], [None], [None] * 20],
    "object": [{}],
}
_Point = tuple[Node, State, tuple[Node, ...]]  # with the delegations that are open


class Event(NamedTuple):
    """One step of a conversation."""

    where: Location
    what: str

    def __str__(self) -> str:
        return f"{self.where}: {self.what}"


class Outcome(NamedTuple):
    """Whether something can happen. It is "possible" only with a path that real values take."""

    answer: Literal["possible", "impossible", "unknown"]
    path: Sequence[Event] = ()


class Analysis:
    """`extra` are the conditions that will be asked about, besides the script's own."""

    def __init__(self, flow: Flow, extra: Iterable[Expression] = ()) -> None:
        self.flow = flow
        steps = list(flow.all_steps())
        self._assignments = [(step.writes[0], step.value) for step in steps if step.value]
        tests = [step.test for step in steps if step.test]
        self.conditions = Conditions([*tests, *extra], flow.types, self._assignments)
        if len(steps) * self.conditions.anything.bit_length() > MAX_WORK * _BITS_A_STEP:
            raise TooLargeError
        self._effects = {step: self._effect(step) for step in steps if step.writes}
        self._reached_from: dict[Node, Node] = {}
        self.work = MAX_WORK

    def take(self, step: Step, state: State) -> list[State]:
        self.work -= 1 + state.bit_length() // _BITS_A_STEP
        if self.work < 0:
            raise TooLargeError
        if step.test:
            return self.conditions.assume(state, step.test, step.holds)
        return self._effects[step](state) if step.writes else [state]

    def _effect(self, step: Step) -> Callable[[State], list[State]]:
        if step.value:
            return self.conditions.assignment(step.writes[0], step.value)
        changed = self.conditions.mask_of(step.writes)
        return lambda state: [state | changed]

    @cached_property
    def states(self) -> dict[Node, State]:
        """For each node that can be reached, all that each term can be there."""
        states = {self.flow.start: self.conditions.anything}
        changed = {self.flow.start}
        while changed:
            waiting, changed = deque(sorted(changed)), set()
            seen = set(waiting)
            while waiting:  # a round visits a node once, so that changes travel together
                node = waiting.popleft()
                for step in self.flow.steps[node]:
                    if not (cases := self.take(step, states[node])):
                        continue
                    old = states.get(step.to)
                    if (new := reduce(or_, cases, old or 0)) == old:
                        continue
                    states[step.to] = new
                    self._reached_from.setdefault(step.to, node)
                    if step.to in seen:
                        changed.add(step.to)
                    else:
                        seen.add(step.to)
                        waiting.append(step.to)
        return states

    def topics_to(self, node: Node) -> list[str]:
        """The topics on one way to a node that can be reached."""
        names, route = self.flow.topic_at, []
        while node != self.flow.start:
            route += [names[node]] if node in names else []
            node = self._reached_from[node]
        return route[::-1]

    def can_give(self, nodes: Iterable[Node], condition: Expression, holds: bool) -> bool:
        """If not, it certainly cannot at any of these nodes."""
        states = [self.states[node] for node in nodes if node in self.states]
        return any(self.conditions.assume(state, condition, holds) for state in states)

    def find(self, nodes: Iterable[Node], then: Sequence[Step]) -> Outcome:
        """Whether a conversation can reach one of the nodes, and go on with those steps.

        It follows only the variables that the steps test. When that gives a path which no values
        take, it follows the variables that stopped the path too, and looks again.
        """
        try:
            goals = {n for n in nodes if n in self.states and self._allows(then, self.states[n])}
            followed = self._with_origins(_tested(then))
            while goals:
                more, found = set(followed), False
                for path in islice(self._paths(goals, then, followed), _MOST_PATHS):
                    events, obstacles = self._replay(path) if path else (None, set())
                    if events is not None:
                        return Outcome("possible", events)
                    found = True
                    if not obstacles <= followed:
                        more |= obstacles
                        break
                    more |= _tested(path)
                if not found:
                    break
                if more == followed:
                    return Outcome("unknown")
                followed = self._with_origins(more)
        except TooLargeError:
            return Outcome("unknown")
        return Outcome("impossible")

    def _allows(self, steps: Sequence[Step], state: State) -> bool:
        cases = {state}
        for step in steps:
            cases = {case for each in cases for case in self.take(step, each)}
        return bool(cases)

    def _with_origins(self, names: set[str]) -> set[str]:
        """With the variables and outputs that they are set from."""
        origins = [value for name, value in self._assignments if name in names]
        return names | {str(part) for value in origins for part in references(value)}

    def _paths(
        self, goals: set[Node], then: Sequence[Step], followed: set[str]
    ) -> Iterator[list[Step]]:
        """Short ones first. An empty one stands for those that were too deep to look at."""
        forgotten = self.conditions.anything & ~self.conditions.mask_of(followed)
        distance, order = self._distances(goals), count()
        start: _Point = self.flow.start, self.conditions.anything, ()
        came: dict[_Point, tuple[_Point, Step] | None] = {}
        # Leaning towards the goal finds a path long before all combinations of values are seen.
        waiting: list[tuple[int, int, int, _Point, tuple[_Point, Step] | None]]
        waiting = [(0, next(order), 0, start, None)]
        while waiting:
            _, _, length, here, last = heappop(waiting)
            if here in came:
                continue
            came[here] = last
            node, state, frames = here
            if node in goals and self._allows(then, state):
                path = list(reversed(then))
                while last:
                    path.append(last[1])
                    last = came[last[0]]
                yield path[::-1]
            for step in self.flow.steps[node]:
                if (inside := _frames_after(step, frames)) is None or step.to not in distance:
                    continue
                if len(inside) > _MOST_FRAMES:
                    yield []
                    continue
                # A path through a doubtful step shows nothing, so all others come before it.
                longer = length + (MAX_WORK if step.doubtful else 1)
                for case in self.take(step, state):
                    if (there := (step.to, case | forgotten, inside)) not in came:
                        rank = longer + 2 * distance[step.to]
                        heappush(waiting, (rank, next(order), longer, there, (here, step)))

    def _distances(self, goals: set[Node]) -> dict[Node, int]:
        """The fewest steps to a goal, from each node that can be reached and leads to one."""
        before = defaultdict(list)
        for node, state in self.states.items():
            for step in self.flow.steps[node]:
                if not step.test or self.take(step, state):
                    before[step.to].append(node)
        distance, waiting = dict.fromkeys(goals, 0), list(goals)
        for node in waiting:
            for earlier in before[node]:
                if earlier not in distance:
                    distance[earlier] = distance[node] + 1
                    waiting.append(earlier)
        return distance

    def _replay(self, path: list[Step]) -> tuple[list[Event] | None, set[str]]:
        """The path with real values, or else the variables of the furthest step that stopped it."""
        if any(step.doubtful for step in path):
            return None, set()
        furthest = 0
        tries: list[dict[_Choice, Any]] = [{}]
        for _ in range(_MOST_TRIES):
            if not tries:
                break
            replay = _Replay(self.flow, choices := tries.pop())
            try:
                stopped = replay.run(path)
            except _UndecidedError as undecided:
                choice, name = undecided.args
                values = self.conditions.values(self.conditions.anything, name)
                values += _SAMPLES[split_type(self.flow.types[choice.name])[0]]
                distinct = {repr(value): value for value in values}.values()
                tries += [choices | {choice: value} for value in reversed(distinct)]
                continue
            if stopped is None:
                return replay.events(path), set()
            furthest = max(furthest, stopped)
        return None, _tested(path[furthest : furthest + 1])


class _Choice(NamedTuple):
    """A value that the model, an action or the host gives at one step of a path."""

    step: int
    name: str


class _UndecidedError(Exception):
    """A choice was read, through the variable with this name, before it had a value."""


class _Replay:
    """Runs a path with the evaluator that runs scripts."""

    def __init__(self, flow: Flow, choices: dict[_Choice, Any]) -> None:
        self.flow, self.choices = flow, choices
        self.values: dict[str, Any] = {}
        self.assigned: dict[int, Any] = {}  # by step

    def run(self, path: list[Step]) -> int | None:
        """The index of the step that cannot be taken, if there is one."""
        for index, step in enumerate(path):
            try:
                if step.test and bool(evaluate(step.test, self._read)) != step.holds:
                    return index
                for name in step.writes:
                    self.values[name] = self.assigned[index] = self._value(step, index, name)
            except (ScriptError, ValueError):
                return index
        return None

    def _value(self, step: Step, index: int, name: str) -> Any:
        if step.value is None:
            return _Choice(index, name)
        if isinstance(step.value, Reference):  # a copy decides nothing yet
            return self.values[str(step.value)]
        return convert(self.flow.types[name], evaluate(step.value, self._read))

    def _read(self, reference: Reference) -> Any:
        value = self.values[name := str(reference)]
        if isinstance(value, _Choice):
            if value not in self.choices:
                raise _UndecidedError(value, name)
            value = convert(self.flow.types[value.name], self.choices[value])
        return convert(self.flow.types[name], value)

    def events(self, path: list[Step]) -> list[Event]:
        events, at = [], 0
        for index, step in enumerate(path):
            what, at = step.note, step.at or at
            if step.value and what:
                value = self.assigned[index]
                known = self.choices.get(value, value) if isinstance(value, _Choice) else value
                what = "" if isinstance(known, _Choice) else f"{what} to {written(Constant(known))}"
            elif step.writes and what:
                chosen = [_Choice(index, name) for name in step.writes]
                given = [
                    f"{choice.name.partition('.')[2]} = {written(Constant(self.choices[choice]))}"
                    for choice in chosen
                    if choice in self.choices
                ]
                what += f", with {', '.join(given)}" if given else ""
            if what:
                events.append(Event(self.flow.script.source.where(at), what))
        return events


def _tested(steps: Iterable[Step]) -> set[str]:
    return {str(part) for step in steps for part in references(step.test or step.value)}


def _frames_after(step: Step, frames: tuple[Node, ...]) -> tuple[Node, ...] | None:
    """`None` if the step cannot be taken inside these delegations."""
    match step.frame:
        case "open", back:
            return (*frames, back)
        case "close", back:
            return frames[:-1] if frames[-1:] == (back,) else None
        case "none", _:
            return None if frames else frames
        case "clear", _:
            return ()
    return frames
