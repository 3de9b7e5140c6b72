"""Every way that a conversation can go through a script, as a graph of small steps.

The model may make any call that it is offered, an action may give any outputs or fail, and before
each turn the host may set the linked and External variables.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.script.checker import default_of
from cuecard.script.conditions import evaluate
from cuecard.script.evaluator import ScriptError
from cuecard.script.tree import (
    Binding,
    Call,
    Collect,
    Condition,
    Constant,
    Expression,
    If,
    Operation,
    Reference,
    Script,
    Set,
    Statement,
    Topic,
    Transition,
    expressions,
    parts_of,
    walk,
)
from cuecard.script.values import SYSTEM_VARIABLES

Node = int
Ends = dict[str, Node]  # where a block can end, by the topic that it then goes to, or by STAY
STAY, HUMAN, END = "", "@human", "@end"
MAX_STEPS = 300_000
_CANNOT_FAIL = {"not", "and", "or", "==", "!=", "is", "is not", "if", "list", "object", "..."}


class TooLargeError(Exception):
    """The analysis would take more than its share of time."""


class Step(Struct, frozen=True, eq=False):
    to: Node
    note: str = ""  # how a path shows it
    at: int = 0
    test: Expression | None = None  # must give `holds`
    holds: bool = True
    writes: tuple[str, ...] = ()  # take `value`, or with none whatever is chosen for them
    value: Expression | None = None
    chosen: bool = False  # it is taken only if the model or an action happens to do so
    # A delegation opens a frame, which names the node to come back to. A turn ends with none open.
    frame: tuple[Literal["open", "close", "none", "clear"], Node] | None = None
    doubtful: bool = False  # it may not be possible, so a path through it proves nothing


class Flow:
    """References are rewritten, so that the text of each names one value in the whole script."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.steps: list[list[Step]] = []  # those that leave each node
        self.types = {f"@variables.{name}": each.type for name, each in script.variables.items()}
        self.types |= {f"@system_variables.{n}": kind for n, kind in SYSTEM_VARIABLES.items()}
        self.conditions: list[tuple[Node, Condition, str]] = []  # with the guarded tool, if any
        self.wording: set[int] = set()  # the places of those that only choose text
        self.calls: dict[tuple[str, str], list[Node]] = defaultdict(list)  # by topic and action
        self.tool_calls: dict[str, list[Node]] = defaultdict(list)
        self.start = self.node()
        self.entries = {name: self.node() for name in script.topics}
        self.topic_at = {node: name for name, node in self.entries.items()}
        self._count = 0
        self.answered = self.node()  # a delegate has given its answer
        self.broken = self.node()  # a turn has failed in a delegate
        self._hosted = tuple(self._set_from_outside())
        self.delegates = _delegates(script)
        at = self.start
        for name, variable in script.variables.items():
            default = Constant(default_of(script, variable))
            at = self.add(at, writes=(f"@variables.{name}",), value=default)
        self.new_turn = self.add(at)
        self.begin_turn(self.new_turn, script.start)
        for topic in script.topics.values():
            _TopicFlow(self, topic).build()

    def node(self) -> Node:
        self.steps.append([])
        return len(self.steps) - 1

    def add(self, origin: Node, to: Node | None = None, **details: object) -> Node:
        """A step to that node, or to a new one."""
        self._count += 1
        if self._count > MAX_STEPS:
            raise TooLargeError
        to = self.node() if to is None else to
        self.steps[origin].append(Step(to, **details))  # type: ignore[arg-type]
        return to

    def all_steps(self) -> Iterator[Step]:
        return (step for steps in self.steps for step in steps)

    def begin_turn(self, origin: Node, topic: str, doubtful: bool = False) -> None:
        note, at = f"a turn begins in '{topic}'", self.script.topics[topic].at
        details = {"note": note, "at": at, "chosen": True, "doubtful": doubtful}
        self.add(origin, self.entries[topic], writes=self._hosted, **details)

    def _set_from_outside(self) -> Iterator[str]:
        skipped = "\n".join(self.script.source.skipped.values())
        for name, variable in self.script.variables.items():
            if variable.from_host or f"@variables.{name}" in skipped:
                yield f"@variables.{name}"
        yield from [f"@system_variables.{name}" for name in SYSTEM_VARIABLES]


class _TopicFlow:
    def __init__(self, flow: Flow, topic: Topic) -> None:
        self.flow, self.topic, self.script = flow, topic, flow.script
        self.add = flow.add
        self.over = flow.node()  # the turn has ended here
        self.failed = flow.node()
        self.instructions = flow.node()
        self.outputs: Call | None = None  # the call that `@outputs` stands for
        self.after_calls: Ends = {}  # more calls of one reply, by the transition that waits

    def build(self) -> None:
        flow, topic = self.flow, self.topic
        self.add(self.failed, self.over, frame=("clear", 0))
        if self.script.resets:
            self.add(self.over, flow.new_turn)
        elif topic.name in flow.delegates:
            self.add(self.failed, flow.broken, frame=("clear", 0))
        asks = any(isinstance(step, Collect) for step in walk(topic.instructions))
        if asks or not self.script.resets:
            flow.begin_turn(self.over, topic.name, doubtful=self.script.resets)
        self.follow(self.block(topic.before_reasoning, flow.entries[topic.name]), self.instructions)
        model, answered = flow.node(), flow.node()
        self.follow(self.block(topic.instructions, self.instructions), model)
        self.tools(model)
        note = f"the model answers in '{topic.name}'"
        said = self.add(model, note=note, at=topic.at, chosen=bool(topic.tools) or asks)
        self.follow(self.block(topic.after_reasoning, said), answered)
        self.add(answered, self.over, frame=("none", 0))
        if topic.name in flow.delegates:
            self.add(answered, flow.answered, chosen=True)
        self.add(model, self.failed, note="the model call fails", at=topic.at, chosen=True)

    def follow(self, ends: Ends, otherwise: Node) -> None:
        for target, node in ends.items():
            self.leave(node, target, otherwise)

    def leave(self, node: Node, target: str, otherwise: Node) -> None:
        if target == STAY:
            self.add(node, otherwise)
        elif target in self.flow.entries:
            self.add(node, self.flow.entries[target])
        elif target != END:  # a human or a connected agent, who may hand the conversation back
            self.add(node, self.failed, chosen=True)
            if not self.script.resets:
                self.add(node, self.flow.new_turn, chosen=True, doubtful=True, frame=("clear", 0))
            if self.topic.name in self.flow.delegates:
                self.add(node, self.flow.answered, chosen=True, doubtful=True)

    def tools(self, model: Node) -> None:
        """A transition waits for the reply's other calls, which may still change variables."""
        tools = list(self.topic.tools.values())
        asked = [s.variable for s in walk(self.topic.instructions) if isinstance(s, Collect)]
        effective = [tool for tool in tools if _has_effects(tool)]
        waiting: list[str] = []

        def offer(node: Node, pending: str, offered: Iterable[Binding], then: str) -> None:
            ends = [self.tool(node, tool, pending, then) for tool in offered]
            if asked:
                saved = self.add(node, note="the model saves answers", at=asked[0].at, chosen=True)
                ends.append({pending: self.fill(saved, [variable.name for variable in asked])})
            if asked and pending == STAY:
                note = "the model stops asking"
                ends.append({self.script.start: self.add(node, note=note, chosen=True)})
            for target, end in [pair for each in ends for pair in each.items()]:
                if target not in self.after_calls:
                    self.after_calls[target] = self.flow.node()
                    waiting.append(target)
                self.add(end, self.after_calls[target])

        offer(model, STAY, tools, "")
        while waiting:
            node = self.after_calls[pending := waiting.pop()]
            self.leave(node, pending, self.instructions)
            offer(node, pending, tools if pending == STAY else effective, "in the same reply, ")

    def tool(self, node: Node, tool: Binding, pending: str, then: str) -> Ends:
        flow, call, target = self.flow, tool.call, tool.call.target
        self.outputs = None
        node = self.add(node, chosen=True)
        for guard in tool.guards:
            bound = replace(guard, test=self.bind(guard.test))
            flow.conditions.append((node, bound, tool.name))
            node = self.add(node, test=bound.test)
        node = self.add(node, note=f"{then}the model calls '{tool.name}'", at=tool.at)
        flow.tool_calls[tool.name].append(node)
        if tool.to and call.then and self.topic.name == self.script.start:
            # A router that chooses nothing gives the turn to the active topic, with no callback.
            self.leave(self.add(node, doubtful=True), _name(tool.to), node)
        ends: Ends = {}
        outcome = STAY
        if tool.to or (target.namespace == "utils" and target.name != "setVariables"):
            outcome = _name(tool.to) if tool.to else _OUTCOMES[target.name]
        elif target.namespace == "connected_subagent":
            pass
        elif target.namespace not in ("actions", "utils"):
            back = flow.node()
            self.add(node, flow.entries[target.name], frame=("open", back))
            note = f"the delegate returns to '{self.topic.name}'"
            node = self.add(flow.answered, back, frame=("close", back), note=note, at=tool.at)
            if call.then and pending:  # it waits for this topic's next model call, and none comes
                ends[pending] = self.add(node, chosen=True, doubtful=True)
            if not self.script.resets:  # a turn that fails in the delegate leaves this topic active
                self.add(flow.broken, self.over, chosen=True, doubtful=True)
        else:
            node = self.perform(node, call)
        self.outputs = call
        for leaves_for, end in self.block(call.then, node, late=self.script.deployed).items():
            self.merge(ends, self.first(pending, leaves_for or outcome), end)
        self.outputs = None
        return ends

    def first(self, pending: str, later: str) -> str:
        """Of two transitions, Cuecard takes the first and the org the last."""
        return later or pending if self.script.deployed else pending or later

    def perform(self, node: Node, call: Call) -> Node:
        """An action, or `setVariables`."""
        name = call.target.name
        if call.target.namespace == "actions":
            self.flow.calls[self.topic.name, name].append(node)
            declared = self.topic.actions[name].outputs
            used = [part for s in walk(call.then) for e in expressions(s) for part in parts_of(e)]
            read = {p.name for p in used if isinstance(p, Reference) and p.namespace == "outputs"}
            types = {
                str(_output(call, n)): getattr(declared.get(n), "type", "object") for n in read
            }
            self.flow.types |= types
            return self.add(node, writes=tuple(sorted(types)), note=f"'{name}' runs", at=call.at)
        for variable, given in call.arguments.items():
            if given.value:
                node = self.assign(node, variable, given.value, given.at)
        return self.fill(node, [name for name, given in call.arguments.items() if not given.value])

    def fill(self, node: Node, variables: list[str]) -> Node:
        """The model gives each variable a value, or leaves it as it is."""
        for name in variables:
            variable = Reference("variables", name, 0)
            given = self.add(node, writes=(str(variable),), note="the model gives", chosen=True)
            node = self.add(node, chosen=True)
            self.add(given, node, test=Operation("is not", (variable, Constant(None)), 0, 1))
        return node

    def assign(self, node: Node, name: str, value: Expression, at: int) -> Node:
        if getattr(value, "operator", "") == "...":
            return node
        note = f"{name} is set"
        return self.add(
            node, writes=(f"@variables.{name}",), value=self.bind(value), note=note, at=at
        )

    def block(self, statements: list[Statement], node: Node, late: bool = False) -> Ends:
        """With `late`, a transition does not end the block, and a later one takes its place."""
        ends = {STAY: node}
        for statement in statements:
            running = list(ends) if late else [STAY] * (STAY in ends)
            for pending, at in [(pending, ends.pop(pending)) for pending in running]:
                for target, end in self.statement(statement, at, late).items():
                    self.merge(ends, target or pending, end)
        return ends

    def merge(self, ends: Ends, target: str, node: Node) -> None:
        if target in ends:
            node = self.add(node, self.add(ends[target]))
        ends[target] = node

    def statement(self, statement: Statement, node: Node, late: bool) -> Ends:
        if any(_can_fail(value) for value in expressions(statement)):
            self.add(node, self.failed, chosen=True, doubtful=True)
        match statement:
            case Set(variable, value):
                return {STAY: self.assign(node, variable.name, value, statement.at)}
            case Transition(target):
                note = f"transition to '{target.name}'"
                return {_name(target): self.add(node, note=note, at=statement.at)}
            case If(arms) if any(isinstance(s, Set | Call | Transition) for s in walk([statement])):
                return self.branch(arms, node, late)
            case If(arms):  # it only chooses words, so no path need go through it
                self.branch(arms, self.add(node, chosen=True), late)
                self.flow.wording.update(condition.at for condition, _ in arms)
            case Call():
                return self.run(statement, node, late)
        return {STAY: node}

    def branch(self, arms: list[tuple[Condition, list[Statement]]], node: Node, late: bool) -> Ends:
        ends: Ends = {}
        for condition, body in arms:
            bound = replace(condition, test=self.bind(condition.test))
            self.flow.conditions.append((node, bound, ""))
            holds, fails = [f"`{bound.text}` {result}" for result in ("holds", "does not hold")]
            taken = self.add(
                node, test=bound.test, note=holds * (bound.text != "else"), at=bound.at
            )
            node = self.add(node, test=bound.test, holds=False, note=fails, at=bound.at)
            for target, end in self.block(body, taken, late).items():
                self.merge(ends, target, end)
        self.merge(ends, STAY, node)
        return ends

    def run(self, call: Call, node: Node, late: bool) -> Ends:
        name, outer, outcome = call.target.name, self.outputs, STAY
        ends: Ends = {}
        if call.target.namespace == "actions":
            self.add(node, self.failed, note=f"'{name}' fails", at=call.at, chosen=True)
            if self.topic.actions[name].confirm:
                note = f"the user declines '{name}'"
                ends[STAY] = self.add(node, note=note, at=call.at, chosen=True)
        else:
            outcome = _OUTCOMES[name]
        node = node if outcome else self.perform(node, call)
        self.outputs = call
        for target, end in self.block(call.then, node, late).items():
            self.merge(ends, target or outcome, end)
        self.outputs = outer
        return ends

    def bind(self, node: Expression) -> Expression:
        return bind(node, self.script, self.outputs)


_OUTCOMES = {"escalate": HUMAN, "end_session": END, "setVariables": STAY}


def bind(node: Expression, script: Script, call: Call | None = None) -> Expression:
    """With each output named after its call, and with what is constant worked out."""
    if isinstance(node, Operation):
        node = replace(node, operands=tuple([bind(part, script, call) for part in node.operands]))
        if all(isinstance(part, Constant) for part in node.operands):
            try:
                return Constant(evaluate(node, repr), node.at)
            except ScriptError:
                return node
    if isinstance(node, Reference) and node.namespace == "variables":
        variable = script.variables[node.name]
        if variable.is_constant:
            return Constant(default_of(script, variable), node.at)
    if not isinstance(node, Reference) or node.namespace in ("variables", "system_variables"):
        return node
    if node.namespace == "outputs" and call and call.target.namespace == "actions":
        return _output(call, node.name)
    if node.namespace in ("outputs", "inputs"):
        return Constant(None)
    return Constant(script.knowledge.get(node.name, node.name))


def _output(call: Call, name: str) -> Reference:
    return Reference(f"outputs{call.at}", name, call.at)


def _name(target: Reference) -> str:
    return str(target) if target.namespace == "connected_subagent" else target.name


def _can_fail(value: Expression) -> bool:
    return any(isinstance(p, Operation) and p.operator not in _CANNOT_FAIL for p in parts_of(value))


def _has_effects(tool: Binding) -> bool:
    return bool(tool.call.then or not tool.to)


def _delegates(script: Script) -> set[str]:
    """The topics that can be running on behalf of another."""
    exits: dict[str, list[str]] = {}
    waiting = []
    for name, topic in script.topics.items():
        tools = topic.tools.values()
        exits[name] = [
            step.target.name for step in topic.statements() if isinstance(step, Transition)
        ]
        exits[name] += [tool.to.name for tool in tools if tool.to]
        exits[name] += [script.start] * any(isinstance(s, Collect) for s in topic.statements())
        targets = [tool.call.target for tool in tools]
        waiting += [
            target.name for target in targets if target.namespace not in ("actions", "utils")
        ]
    found = set()
    while waiting:
        if (name := waiting.pop()) in exits and name not in found:
            found.add(name)
            waiting += exits[name]
    return found
