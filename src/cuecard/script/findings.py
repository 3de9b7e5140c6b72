"""What holds in all of a script's conversations: dead conditions, certain loops, and gates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import Location
from cuecard.script.analysis import Analysis, Event
from cuecard.script.conditions import State
from cuecard.script.expressions import Tokens
from cuecard.script.flow import Flow, Node, Step, TooLargeError, bind
from cuecard.script.org import differences
from cuecard.script.source import Mistake
from cuecard.script.tree import Condition, Constant, Expression, Operation, Script, references
from cuecard.script.values import SYSTEM_VARIABLES
from cuecard.script.writing import written

_LONGEST_PATH = 12  # steps in a warning


class Proof(NamedTuple):
    """The answer to "can this be reached while that does not hold?"."""

    verdict: Literal["holds", "fails", "unknown"]
    reason: str
    path: Sequence[Event] = ()  # if it fails: a conversation that shows it


class Gate(NamedTuple):
    """The conditions that hold whenever an action runs, here and in the org."""

    topic: str
    action: str
    where: Location
    conditions: list[str] | None  # None if it never runs


def report_findings(script: Script) -> None:
    try:
        analysis = Analysis(Flow(script))
        _report_dead_conditions(analysis)
        _report_loops(analysis)
    except TooLargeError:
        message = "This script is too large to search for dead conditions and loops: unknown."
        script.source.warning(0, "limit", message)


def prove(script: Script, name: str, condition: str) -> Proof:
    """Whether an action, a tool or a topic is reached only while a condition holds.

    That must be so both for the script as it is written and for what Salesforce compiles it to.
    """
    test = _read_condition(script, condition)
    unknown, reached = "", False
    try:
        for reading in _readings(script):
            analysis = Analysis(flow := Flow(reading), [test])
            nodes = _nodes_of(flow, name)
            outcome = analysis.find(nodes, [Step(0, test=test, holds=False)])
            if outcome.answer == "possible":
                where = "in the org, though not as it is written" if reading.deployed else "here"
                return Proof("fails", f"It can be reached {where}.", outcome.path)
            if outcome.answer == "unknown":
                unknown = (
                    "No conversation was found that breaks it, but one could not be ruled out."
                )
            else:
                reached |= any(node in analysis.states for node in nodes)
    except TooLargeError:
        unknown = "The script is too large to search."
    hooks = any(text.startswith("after_response") for text in script.source.skipped.values())
    if hooks or any(topic.custom for topic in script.topics.values()):
        unknown = "The script has blocks that only Salesforce can run."
    if unknown:
        return Proof("unknown", unknown)
    return Proof("holds", "" if reached else f"No conversation reaches '{name}' at all.")


def gates(script: Script) -> list[Gate]:
    """For each action, those of the script's own conditions that hold on every way to it."""
    asked = {str(part): part for part in _conjuncts(Flow(script))}
    analyses = [Analysis(Flow(reading), asked.values()) for reading in _readings(script)]
    # What holds everywhere, such as a comparison of two constants, is no gate.
    first = analyses[0]
    open_ones = [part for part in asked.values() if first.can_give(first.states, part, False)]
    found = []
    for topic in script.topics.values():
        for name, action in topic.actions.items():
            sites = [(each, each.flow.calls[topic.name, name]) for each in analyses]
            held = [
                written(part)
                for part in open_ones
                if not any(each.can_give(nodes, part, False) for each, nodes in sites)
            ]
            runs = any(node in each.states for each, nodes in sites for node in nodes)
            found.append(
                Gate(topic.name, name, script.source.where(action.at), held if runs else None)
            )
    return found


def _readings(script: Script) -> list[Script]:
    return [script, differences(script)[0]]


def _conjuncts(flow: Flow) -> Iterator[Expression]:
    """What each guard demands, and each way that an `if` can go, in parts."""
    deciding = [
        (each.test, tool) for _, each, tool in flow.conditions if each.at not in flow.wording
    ]
    waiting = [(test, True) for test, _ in deciding]
    waiting += [(test, False) for test, tool in deciding if not tool]
    for test, holds in waiting:
        operator = getattr(test, "operator", "")
        if isinstance(test, Operation) and operator in ("not", "and" if holds else "or"):
            waiting += [(part, holds != (operator == "not")) for part in test.operands]
        elif (used := list(references(test))) and all(r.namespace == "variables" for r in used):
            yield test if holds else Operation("not", (test,), test.at, 1)


def _read_condition(script: Script, condition: str) -> Expression:
    try:
        tokens = Tokens(condition, 0, len(condition))
        test = tokens.expression()
        tokens.finish()
    except Mistake as mistake:
        raise ConfigError(f"'{condition}' is not a condition. {mistake.message}") from None
    known = {"variables": script.variables.keys(), "system_variables": SYSTEM_VARIABLES.keys()}
    for used in references(test):
        if used.name not in known.get(used.namespace, ()):
            hint = did_you_mean(used.name, script.variables)
            raise ConfigError(f"The script has no variable {used}.{hint}")
    if not any(references(test)):
        raise ConfigError(f"'{condition}' tests no variable, so it checks nothing.")
    return bind(test, script)


def _nodes_of(flow: Flow, name: str) -> list[Node]:
    topics = flow.script.topics.values()
    actions = [(t.name, a.name) for t in topics for a in t.actions.values() if name in a.names]
    tools = {tool for topic in topics for tool in topic.tools}
    if actions:
        return [node for key in actions for node in flow.calls[key]]
    if name in tools:
        return flow.tool_calls[name]
    if name in flow.entries:
        return [flow.entries[name]]
    known = [*[action for topic in topics for action in topic.actions], *tools, *flow.entries]
    raise ConfigError(
        f"The script has no action, tool or topic '{name}'.{did_you_mean(name, known)}"
    )


def _report_dead_conditions(analysis: Analysis) -> None:
    places: dict[int, list[tuple[Node, Condition, str]]] = defaultdict(list)
    for node, condition, tool in analysis.flow.conditions:
        if node in analysis.states and condition.text != "else":
            places[condition.at].append((node, condition, tool))
    written_to = {name for step in analysis.flow.all_steps() if step.note for name in step.writes}
    for at, copies in places.items():
        if any(analysis.can_give([node], each.test, True) for node, each, _ in copies):
            continue
        node, condition, tool = copies[0]
        result = f"'{tool}' is never offered" if tool else "its branch never runs"
        why = _why_not(analysis, node, condition.test, written_to)
        message = f"This can never hold, so {result}. {why}"
        analysis.flow.script.source.warning(at, "never-holds", message)


def _why_not(analysis: Analysis, node: Node, test: Expression, written_to: set[str]) -> str:
    conditions = analysis.conditions
    if not conditions.assume(conditions.anything, test, True):
        return "No values make it true."
    names = list(dict.fromkeys(map(str, references(test))))
    # The culprits are the variables that would let it hold, if they could be anything.
    state = analysis.states[node]
    alone = [n for n in names if conditions.assume(state | conditions.mask_of([n]), test, True)]
    names = alone or [name for name in names if ~state & conditions.mask_of([name])]
    if unset := [name for name in names if name not in written_to]:
        return (
            f"Nothing sets {' or '.join(unset)}. If the host does, declare it with "
            'visibility: "External".'
        )
    values = conditions.values(state, names[0])
    is_plain = len(values) == 1 and (values[0] in (None, "", 0) or values[0] is True)
    what = (
        f"is {written(Constant(values[0]))}" if is_plain else "has no value that would make it true"
    )
    way = " -> ".join(analysis.topics_to(node)[-_LONGEST_PATH:])
    return f"On every way here, such as {way}, {names[0]} {what}."


def _report_loops(analysis: Analysis) -> None:
    flow = analysis.flow
    looping = _on_loops(flow)
    reported: set[Node] = set()
    for name, entry in flow.entries.items():
        if entry not in looping or entry in reported or entry not in analysis.states:
            continue
        for loop in _certain_loops(analysis, entry, looping):
            outcome = analysis.find([entry], [*loop, *loop])
            if outcome.answer == "impossible":
                continue
            reported.update(step.to for step in loop)
            names = flow.topic_at
            circle = " -> ".join([name, *[names[step.to] for step in loop if step.to in names]])
            way = _shown(outcome.path) or "unknown"
            message = f"A turn can go round for ever: {circle}. The way there: {way}."
            at = next(step.at for step in reversed(loop) if step.at)
            flow.script.source.warning(at, "certain-loop", message)
            break


def _on_loops(flow: Flow) -> set[Node]:
    """The nodes from which steps that nobody chooses lead to a circle."""
    before: dict[Node, list[Node]] = defaultdict(list)
    exits = [0] * len(flow.steps)
    for node, steps in enumerate(flow.steps):
        for step in steps:
            if not step.chosen:
                before[step.to].append(node)
                exits[node] += 1
    dead_ends = [node for node, count in enumerate(exits) if not count]
    for node in dead_ends:
        for earlier in before[node]:
            exits[earlier] -= 1
            dead_ends += [earlier] * (not exits[earlier])
    return {node for node, count in enumerate(exits) if count}


def _certain_loops(analysis: Analysis, entry: Node, looping: set[Node]) -> Iterator[list[Step]]:
    """Circles that, once they have been gone round, leave no other way to go."""
    waiting: list[tuple[Node, State, list[Step]]] = [(entry, analysis.states[entry], [])]
    seen = set()
    while waiting:
        node, state, path = waiting.pop()
        analysis.work -= len(path) // 100  # for the copy
        for step in analysis.flow.steps[node]:
            for case in (
                analysis.take(step, state) if step.to in looping and not step.chosen else ()
            ):
                if step.to == entry and _repeats(analysis, [*path, step], case):
                    yield [*path, step]
                elif step.to != entry and (step.to, case) not in seen:
                    seen.add((step.to, case))
                    waiting.append((step.to, case, [*path, step]))


def _repeats(analysis: Analysis, loop: list[Step], start: State) -> bool:
    state = start
    for step in loop:
        if step.test and analysis.conditions.assume(state, step.test, not step.holds):
            return False
        cases, state = analysis.take(step, state), 0
        for case in cases:
            state |= case
    return state | start == start


def _shown(path: Sequence[Event]) -> str:
    events = list(dict.fromkeys(path))
    steps = [f"{event.what} (line {event.where.line})" for event in events[:_LONGEST_PATH]]
    return "; ".join(steps + ["..."] * (len(events) > _LONGEST_PATH))
