"""Finds what cannot run, and what was probably not meant, in a parsed script."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from cuecard.script.evaluator import Evaluator, ScriptError
from cuecard.script.parser import parse
from cuecard.script.source import Mistake, quote
from cuecard.script.tree import (
    TOPIC_KEYWORDS,
    Action,
    Binding,
    Call,
    Collect,
    Declaration,
    Expression,
    If,
    Operation,
    Reference,
    Script,
    Set,
    Statement,
    Text,
    Topic,
    Transition,
)
from cuecard.script.values import convert

SYSTEM_VARIABLES = ("user_input", "last_reply", "current_modality", "current_connection")
UTILS = ("transition", "setVariables", "escalate", "end_session")

_VALUES = ("variables", "outputs", "system_variables", "knowledge", "actions")
_NO_OUTPUTS = Action("", 0)  # under a utility or a delegation
_MISTYPED = re.compile(r"\{[{$!\s]{0,3}(@\w{1,40}\.)?(\w{1,80})\s{0,3}\}\}?")
_SWALLOWED = re.compile(
    r"^ *+((?:set|run|transition to) @\w++\.\w++(?: *+=.*+)?|if @variables\..*:)$",
    re.MULTILINE,
)


def check(text: str, file: str = "<script>") -> Script:
    """The script, with all of its errors and warnings among `diagnostics`."""
    script = parse(text, file)
    _Checker(script).check()
    return script


def default_of(script: Script, variable: Declaration) -> Any:
    def refuse(reference: Reference) -> None:
        hint = script.source.suggest(reference.name, ["True", "False", "None"])
        raise Mistake(reference.at, f'A default must be a plain value, such as 0 or "text".{hint}')

    if variable.default is None:
        return None
    return convert(variable.type, Evaluator(script.source, refuse).value(variable.default))


class _Checker:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.source = script.source
        self.topic = Topic("", 0, "")  # the one being checked
        self.used: set[str] = set()
        self.exits: dict[str, set[str]] = {name: set() for name in script.topics}

    def check(self) -> None:
        script = self.script
        for variable in script.variables.values():
            self.variable(variable)
        for text in (script.system, script.welcome, script.error):
            self.text(text)
        for connected in script.connected.values():
            self.action(connected)
        for topic in script.topics.values():
            self.topic = topic
            self.text(topic.system)
            for action in topic.actions.values():
                self.action(action)
            self.statements(topic.before_reasoning)
            self.statements(topic.instructions, prompt=True)
            self.statements(topic.after_reasoning)
            for binding in topic.tools.values():
                self.binding(binding)
        if script.ok:  # or a line that was not understood may be the missing use
            self.unused()

    def variable(self, variable: Declaration) -> None:
        if not variable.name.isidentifier():
            message = f"{quote(variable.name)} cannot be a variable. Use letters, digits and '_'."
            self.source.error(variable.at, message)
        with self.source:
            try:
                default_of(self.script, variable)
            except (ValueError, ScriptError) as error:
                problem = str(error).removeprefix(self.source.where(variable.at) + ": ").rstrip(".")
                self.source.error(variable.at, f"This default cannot be used: {problem}.")

    def action(self, action: Action) -> None:
        for declared in action.inputs.values():
            self.expression(declared.default, None)

    def binding(self, binding: Binding) -> None:
        call, target = binding.call, binding.call.target
        for guard in binding.guards:
            self.expression(guard.test, None)
        if str(target) == "@utils.transition":
            if binding.to:
                self.destination(binding.to)
            else:
                self.source.error(target.at, "A transition needs a target. Add 'to @topic.name'.")
        elif binding.to:
            self.source.error(binding.to.at, "Only @utils.transition takes 'to'.")
        self.call(call, None, by_model=True)

    def statements(
        self, statements: list[Statement], outputs: Action | None = None, prompt: bool = False
    ) -> None:
        for statement in statements:
            match statement:
                case Set(variable, value):
                    self.write(variable)
                    self.expression(value, outputs)
                case If(arms):
                    for condition, body in arms:
                        self.expression(condition.test, outputs)
                        self.statements(body, outputs, prompt)
                case Transition(target):
                    self.destination(target)
                case Call():
                    self.call(statement, outputs, prompt=prompt)
                case Text() | Collect():
                    if isinstance(statement, Collect):
                        self.write(statement.variable)
                    text = statement if isinstance(statement, Text) else statement.message
                    self.text(text, outputs)
                    if not prompt:
                        message = "No model reads text here. Move it to 'reasoning.instructions'."
                        self.source.error(text.at, message)

    def call(
        self, call: Call, outputs: Action | None, by_model: bool = False, prompt: bool = False
    ) -> None:
        target = call.target
        callee = self.callee(target, by_model)
        for name, argument in call.arguments.items():
            self.expression(argument.value, outputs)
            if str(target) == "@utils.setVariables":
                self.write(Reference("variables", name, argument.at))
            elif callee and name not in callee.inputs:
                hint = self.source.suggest(name, callee.inputs) or " Declare it under 'inputs'."
                self.source.error(argument.at, f"{target} has no input {quote(name)}.{hint}")
            if argument.value is None and not by_model:
                message = "No model fills '...' under 'run', so this is left out. Give it a value."
                self.source.warning(argument.at, message)
        for declared in callee.inputs.values() if callee and not by_model else ():
            if declared.required and not (declared.default or declared.name in call.arguments):
                message = f"{target} requires {quote(declared.name)}. Add it in a 'with'."
                self.source.warning(target.at, message)
        if callee and target.namespace != "actions":
            callee = _NO_OUTPUTS
        self.statements(call.then, callee or Action(target.name, target.at), prompt)

    def callee(self, target: Reference, by_model: bool) -> Action | None:
        """What a call's inputs and outputs are checked against."""
        if target.namespace == "actions":
            self.defined(target, self.topic.actions, f"under this {self.topic.keyword}'s 'actions'")
            return self.topic.actions.get(target.name)
        if target.namespace == "utils":
            known = self.defined(target, UTILS)
            return Action(target.name, target.at) if known else None
        if target.namespace not in (*TOPIC_KEYWORDS, "connected_subagent"):
            self.namespace(target, ("actions", "utils", *TOPIC_KEYWORDS, "connected_subagent"))
        elif not by_model:
            self.source.error(target.at, f"'run' takes an action. Write 'transition to {target}'.")
        elif self.destination(target):
            return self.script.connected.get(target.name) or Action(target.name, target.at)
        return None

    def destination(self, target: Reference) -> bool:
        if target.namespace == "connected_subagent":
            return self.defined(target, self.script.connected, "as a 'connected_subagent' block")
        if target.namespace not in TOPIC_KEYWORDS:
            self.namespace(target, (*TOPIC_KEYWORDS, "connected_subagent"))
            return False
        self.exits[self.topic.name].add(target.name)
        return self.defined(target, self.script.topics, f"as a '{target.namespace}' block")

    def write(self, target: Reference) -> None:
        if target.namespace != "variables":
            self.source.error(target.at, f"{target} cannot be set. Only @variables can.")
        elif (
            self.read(target) and (kind := self.script.variables[target.name].modifier) != "mutable"
        ):
            why = "linked, so only the host sets it" if kind else "a constant"
            self.source.error(target.at, f"{target} is {why}. Declare it 'mutable' to change it.")

    def read(self, variable: Reference) -> bool:
        self.used.add(variable.name)
        if variable.name in self.script.variables:
            return True
        if variable.name.lower() in ("true", "false", "none", "null"):
            self.source.error(variable.at, "Write True, False or None, with a capital letter.")
            return False
        return self.defined(variable, self.script.variables, "under 'variables'")

    def text(self, text: Text | None, outputs: Action | None = None) -> None:
        if text is None:
            return
        for part in text.parts:
            if not isinstance(part, str):
                self.expression(part, outputs)
                continue
            for found in _MISTYPED.finditer(part):
                if found[1] or found[2] in self.script.variables:
                    self.used.add(found[2])
                    meant = f"{{!{found[1] or '@variables.'}{found[2]}}}"
                    self.sent_as_text(text, found[0], f"Did you mean '{meant}'?")
            for found in _SWALLOWED.finditer(part):
                self.sent_as_text(text, found[1], "To run it, line it up with a '|' under '->'.")

    def sent_as_text(self, text: Text, written: str, hint: str) -> None:
        at = max(self.source.text.find(written, text.at, text.at + 10_000), text.at)
        self.source.warning(at, f"{quote(written)} is sent as it is written. {hint}")

    def expression(self, node: Expression | None, outputs: Action | None) -> None:
        for reference in _references(node):
            match reference.namespace:
                case "variables":
                    self.read(reference)
                case "outputs" if outputs is None:
                    message = "@outputs exists only under a 'run' or a tool. Indent this there."
                    self.source.error(reference.at, message)
                case "outputs" if outputs is _NO_OUTPUTS:
                    message = f"Only an action has outputs, so {reference} is always None."
                    self.source.warning(reference.at, message)
                case "outputs":
                    if outputs and outputs.outputs:
                        self.defined(reference, outputs.outputs, f"as an output of {outputs.name}")
                case "system_variables":
                    self.defined(reference, SYSTEM_VARIABLES)
                case "knowledge":
                    self.defined(reference, self.script.knowledge, "under 'knowledge'")
                case "actions":
                    self.tool_name(reference)
                case "topic" | "subagent" | "start_agent":
                    self.defined(reference, self.script.topics, "as a block")
                case _:
                    self.namespace(reference, _VALUES)

    def tool_name(self, reference: Reference) -> None:
        topic = self.topic
        if topic.name and reference.name not in topic.actions:
            self.defined(reference, topic.tools, "under 'reasoning.actions'")

    def defined(self, reference: Reference, known: Collection[str], where: str = "") -> bool:
        if reference.name in known:
            return True
        otherwise = f" Declare it {where}." if where else f" There are {', '.join(known)}."
        hint = self.source.suggest(reference.name, known) or otherwise
        self.source.error(reference.at, f"{reference} is not defined.{hint}")
        return False

    def namespace(self, reference: Reference, known: Collection[str]) -> None:
        hint = self.source.suggest(reference.namespace, known) or f" Use @{', @'.join(known)}."
        self.source.error(reference.at, f"@{reference.namespace} cannot be used here.{hint}")

    def unused(self) -> None:
        script = self.script
        reached, waiting = {script.start}, [script.start]
        while waiting:
            found = self.exits[waiting.pop()] - reached
            reached |= found
            waiting += found
        for topic in script.topics.values():
            if topic.name not in reached:
                message = f"Nothing leads to '{topic.name}'. Add a transition to it, or remove it."
                self.source.warning(topic.at, message)
        for variable in script.variables.values():
            if variable.name not in self.used:
                self.source.warning(variable.at, f"'{variable.name}' is never used. Remove it.")


def _references(node: Expression | None) -> Iterator[Reference]:
    if isinstance(node, Reference):
        yield node
    elif isinstance(node, Operation):
        for operand in node.operands:
            yield from _references(operand)
