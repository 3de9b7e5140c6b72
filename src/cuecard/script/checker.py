"""Finds what cannot run, and what was probably not meant, in a parsed script."""

import re
from collections.abc import Collection
from typing import Any

from cuecard.script.evaluator import Evaluator, ScriptError
from cuecard.script.expressions import COMPARISONS
from cuecard.script.source import Mistake, quote
from cuecard.script.tree import (
    TOPIC_KEYWORDS,
    Action,
    Binding,
    Call,
    Collect,
    Constant,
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
    parts_of,
    references,
    start_of,
)
from cuecard.script.values import SYSTEM_VARIABLES, convert, fits, type_of

UTILS = ("transition", "setVariables", "escalate", "end_session")
# The platform reads or fills these, whether or not the script does.
PLATFORM_VARIABLES = str.split("""
    EndUserId RoutableId ContactId EndUserLanguage ChannelType VerifiedCustomerId VoiceCallId
""")

_VALUES = ("variables", "outputs", "system_variables", "knowledge", "actions")
_NO_OUTPUTS = Action("", 0)  # under a utility or a delegation
_LAST_REPLY = ("interrupted", "interrupted_heard_text")
_MISTYPED = re.compile(
    r"\{[{$!\s]{0,3}(@\w{1,40}\.)?(\w{1,80})\s{0,3}\}\}?|(@(?:system_)?variables\.)(\w++)"
)
_SWALLOWED = re.compile(
    r"^ *+((?:set|run|transition to) @\w++\.\w++(?: *+=.*+)?|if (?:not )?@variables\..*:|else:)$",
    re.MULTILINE,
)
_IN_CONNECTIONS = (*_VALUES, "inputs", "response_actions", "response_formats")
_PLACEHOLDER = re.compile(r"\{!\s*+@(\w++)\.(\w++)")
_MENTION = re.compile(r"@(\w++)\.(\w++)")


def check_script(script: Script) -> None:
    _Checker(script).check()


def default_of(script: Script, variable: Declaration) -> Any:
    """`None` if it has no default that fits its type."""
    try:
        return convert(variable.type, _written_default(script, variable))
    except (ValueError, ScriptError, Mistake):
        return None


def _written_default(script: Script, variable: Declaration) -> Any:
    def refuse(reference: Reference) -> None:
        hint = script.source.suggest(reference.name, ["True", "False", "None"])
        raise Mistake(reference.at, f'A default must be a plain value, such as 0 or "text".{hint}')

    return Evaluator(script.source, refuse).value(variable.default) if variable.default else None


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
        for text in script.texts():
            self.text(text)
        for connected in script.connected.values():
            self.action(connected)
        for topic in script.topics.values():
            self.topic = topic
            self.text(topic.system)
            for action in topic.actions.values():
                self.action(action)
            self.statements(topic.before_reasoning, in_hook=True)
            self.statements(topic.instructions)
            self.statements(topic.after_reasoning, in_hook=True)
            for binding in topic.tools.values():
                self.binding(binding)
        for at, block in self.source.skipped.items():
            self.skipped_block(at, block)
        if self.source.runs:  # or a line that was not understood may be the missing use
            self.unused()

    def skipped_block(self, at: int, text: str) -> None:
        """Its placeholders are not filled here, but Salesforce checks them."""
        for found in _PLACEHOLDER.finditer(text):
            namespace, name = found.groups()
            if namespace not in _IN_CONNECTIONS:
                hint = self.source.suggest(namespace, _IN_CONNECTIONS)
            elif namespace == "variables" and name not in self.script.variables:
                hint = self.source.suggest(name, self.script.variables)
            elif namespace.startswith("response_") and f"{name}:" not in text:
                hint = ""
            else:
                continue
            message = f"Salesforce finds no @{namespace}.{name}.{hint}"
            self.source.rejected(at + found.start(1) - 1, "undefined", message)

    def variable(self, variable: Declaration) -> None:
        source, default = self.source, variable.default
        if not variable.name.isidentifier():
            message = f"{quote(variable.name)} cannot be a variable. Use letters, digits and '_'."
            source.error(variable.at, "invalid-name", message)
        if default is None:
            return
        try:
            convert(variable.type, _written_default(self.script, variable))
        except Mistake as mistake:
            source.warning(
                mistake.at, "no-value", f"{variable.name} starts as None. {mistake.message}"
            )
        except (ValueError, ScriptError) as error:
            problem = str(error).removeprefix(f"{source.where(default.at)}: ").rstrip(".")
            message = f"This default cannot be used, so the variable starts as None: {problem}."
            source.warning(start_of(default), "type-mismatch", message)
        else:
            self.fit(default, variable, None)

    def action(self, action: Action) -> None:
        for declared in action.inputs.values():
            self.expression(declared.default, None)

    def binding(self, binding: Binding) -> None:
        call, target = binding.call, binding.call.target
        for guard in binding.guards:
            self.expression(guard.test, None)
            if (kind := type_of(guard.test, self.script, None)) not in (None, "boolean"):
                message = f"Salesforce expects True or False here, and this is {kind}. Compare it."
                self.source.warning(guard.at, "type-mismatch", message)
        if binding.to:
            self.destination(binding.to)
        elif str(target) == "@utils.transition":
            message = "A transition needs a target. Add 'to @subagent.name'."
            self.source.error(target.at, "missing-key", message)
        self.call(call, None, by_model=True)

    def statements(
        self, statements: list[Statement], outputs: Action | None = None, in_hook: bool = False
    ) -> None:
        for statement in statements:
            match statement:
                case Set(variable, value):
                    self.write(variable, value, outputs, by_model=False)
                    self.expression(value, outputs)
                case If(arms):
                    for condition, body in arms:
                        self.expression(condition.test, outputs)
                        self.statements(body, outputs, in_hook)
                case Transition(target):
                    self.destination(target)
                case Call():
                    self.call(statement, outputs, in_hook=in_hook)
                case Text() | Collect():
                    if isinstance(statement, Collect):
                        self.write(statement.variable, None, None)
                    self.text(
                        statement if isinstance(statement, Text) else statement.message, outputs
                    )
                    if in_hook:
                        message = "No model reads text here. Move it to 'reasoning.instructions'."
                        self.source.error(statement.at, "no-effect", message)
        for index, statement in enumerate(statements[:-1]):
            if _always_leaves(statement):
                left = self.source.line(statement.at)
                message = f"This never runs, since line {left} always transitions. Move it above."
                self.source.warning(statements[index + 1].at, "unreachable", message)
                break

    def call(
        self, call: Call, outputs: Action | None, by_model: bool = False, in_hook: bool = False
    ) -> None:
        source, target = self.source, call.target
        callee = self.callee(target, by_model)
        for name, argument in call.arguments.items():
            self.expression(argument.value, outputs)
            if str(target) == "@utils.setVariables":
                self.write(Reference("variables", name, argument.at), argument.value, outputs)
            elif callee and name in callee.inputs:
                self.fit(argument.value, callee.inputs[name], outputs)
            elif callee:
                # Salesforce checks the inputs of a tool's own action, and passes over all others.
                checked = by_model and target.namespace in ("actions", "connected_subagent")
                hint = source.suggest(name, callee.inputs) or " Declare it under 'inputs'."
                message = f"{target} has no input {quote(name)}.{hint}"
                (source.error if checked else source.warning)(argument.at, "undefined", message)
            if argument.value is None and not by_model:
                message = "No model fills '...' under 'run', so this is left out. Give it a value."
                source.warning(argument.at, "no-value", message)
        for declared in callee.inputs.values() if callee else ():
            if not (declared.default or declared.optional or declared.name in call.arguments):
                self.missing_input(target, declared, by_model)
        if callee and target.namespace != "actions":
            callee = _NO_OUTPUTS
        assigned: dict[str, int] = {}
        for step in call.then:
            if not isinstance(step, Set):  # which may use the value so far
                assigned.clear()
                continue
            name = str(step.variable)
            again = name in assigned and name not in map(str, references(step.value))
            if again:
                message = f"{name} is also set on line {source.line(assigned[name])}."
                source.warning(step.at, "duplicate", f"{message} Only this one counts.")
            assigned[name] = step.at
        self.statements(call.then, callee or Action(target.name, target.at), in_hook)

    def missing_input(self, target: Reference, declared: Declaration, by_model: bool) -> None:
        name = quote(declared.name)
        if not by_model:
            message = f"{target} requires {name}. Add it in a 'with'."
        elif declared.required:
            message = (
                f"{name} is required and has no 'with', so the model makes up its value. "
                f"Bind it, or write 'with {declared.name} = ...' if that is meant."
            )
        else:
            message = (
                f"{name} has no 'with', so it is never given. Add 'with {declared.name} = ...', "
                "or declare it with 'is_required: False'."
            )
        if by_model or declared.required:
            self.source.warning(target.at, "missing-input", message)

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
            message = f"'run' takes an action. Write 'transition to {target}'."
            self.source.error(target.at, "undefined", message)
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

    def write(
        self,
        target: Reference,
        value: Expression | None,
        outputs: Action | None,
        by_model: bool = True,
    ) -> None:
        if target.namespace != "variables":
            self.source.error(
                target.at, "read-only", f"{target} cannot be set. Only @variables can."
            )
        elif self.read(target):
            variable = self.script.variables[target.name]
            variable.assigned = True
            self.fit(value, variable, outputs)
            advice = "Declare it 'mutable' to change it."
            if not variable.modifier:
                self.source.warning(target.at, "read-only", f"{target} is a constant. {advice}")
            elif variable.modifier == "linked" and by_model:
                message = f"{target} is linked, so the model cannot set it. {advice}"
                self.source.error(target.at, "read-only", message)

    def fit(self, value: Expression | None, declared: Declaration, outputs: Action | None) -> None:
        given = value and type_of(value, self.script, outputs)
        if value and given and not fits(given, declared.type, isinstance(value, Reference)):
            message = f"This is {given}, but {quote(declared.name)} is declared as {declared.type}."
            self.source.warning(start_of(value), "type-mismatch", message)

    def read(self, variable: Reference) -> bool:
        self.used.add(variable.name)
        known = variable.name in self.script.variables
        if not known and variable.name.lower() in ("true", "false", "none", "null"):
            message = "Write True, False or None, with a capital letter."
            self.source.error(variable.at, "undefined", message)
            return False
        if known and variable.spelling == "bare":
            message = f"Salesforce rejects a bare name. Write {variable}."
            self.source.rejected(variable.at, "bare-name", message)
        return self.defined(variable, self.script.variables, "under 'variables'")

    def text(self, text: Text | None, outputs: Action | None = None) -> None:
        if text is None:
            return
        at = text.at
        for part in text.parts:
            if not isinstance(part, str):
                self.expression(part.value, outputs)
                at = part.at + len(part.text)
                continue
            start = at
            for found in _MISTYPED.finditer(part):
                namespace, name = found[1] or found[3], found[2] or found[4]
                if namespace or name in self.script.variables:
                    self.used.add(name)
                    hint = f"Did you mean '{{!{namespace or '@variables.'}{name}}}'?"
                    at = self.sent_as_text(found[0], at, text.end, hint)
            for found in _SWALLOWED.finditer(part):
                hint = "To run it, line it up with a '|' under '->'."
                start = self.sent_as_text(found[1], start, text.end, hint)

    def sent_as_text(self, written: str, start: int, end: int, hint: str) -> int:
        """Gives the place after it."""
        at = max(self.source.text.find(written, start, min(end, start + 100_000)), start)
        message = f"{quote(written)} is sent as it is written. {hint}"
        self.source.warning(at, "literal-text", message)
        return at + len(written)

    def expression(self, node: Expression | None, outputs: Action | None) -> None:
        for part in parts_of(node):
            if isinstance(part, Reference):
                self.reference(part, outputs)
            elif isinstance(part, Operation):
                self.operation(part, outputs)
            elif isinstance(part.value, str) and "{!" in part.value:
                self.used.update(found[2] for found in _MENTION.finditer(part.value))
                message = "No placeholder is filled into a value. Join its parts with '+'."
                self.source.warning(part.at, "literal-text", message)

    def operation(self, node: Operation, outputs: Action | None) -> None:
        match node.operator, node.operands:
            case "...", _:
                message = "Only a tool's 'with' lets the model fill '...', so this has no value."
                self.source.warning(node.at, "no-value", message)
            case "item", (Reference("system_variables", "last_reply"), Constant(str(name))):
                self.defined(Reference("system_variables.last_reply", name, node.at), _LAST_REPLY)
            case operator, (left, right) if operator in COMPARISONS:
                one, other = [type_of(side, self.script, outputs) for side in (left, right)]
                if one and other and not fits(one, other, exactly=False):
                    message = f"This compares {one} with {other}, which are never equal in the org."
                    self.source.warning(node.at, "type-mismatch", message)

    def reference(self, reference: Reference, outputs: Action | None) -> None:
        def no_value(why: str) -> None:
            self.source.warning(reference.at, "no-value", f"{reference} is always None here. {why}")

        match reference.namespace:
            case "variables":
                self.read(reference)
            case "outputs" if outputs is None:
                no_value("@outputs exists only under a 'run' or a tool. Indent this there.")
            case "outputs" if outputs is _NO_OUTPUTS:
                no_value("Only an action has outputs.")
            case "outputs" if outputs and outputs.outputs:
                self.defined(reference, outputs.outputs, f"as an output of {outputs.name}")
            case "outputs":
                message = f"Salesforce rejects {reference}. Declare it under 'outputs'."
                if outputs and outputs.name in self.topic.actions:
                    self.source.rejected(reference.at, "undefined", message)
            case "inputs":
                no_value("An input is gone once its action has run. Keep it in a variable.")
            case "system_variables":
                self.defined(reference, SYSTEM_VARIABLES)
            case "knowledge":
                self.defined(reference, self.script.knowledge, "under 'knowledge'")
            case "actions":
                if self.topic.name and reference.name not in self.topic.actions:
                    self.defined(reference, self.topic.tools, "under 'reasoning.actions'")
            case "topic" | "subagent" | "start_agent":
                self.defined(reference, self.script.topics, "as a block")
            case _:
                self.namespace(reference, _VALUES)

    def defined(self, reference: Reference, known: Collection[str], where: str = "") -> bool:
        if reference.spelling in ("spaced", "short"):
            flaw = "has a space in it" if reference.spelling == "spaced" else "lacks a part"
            message = f"This reference {flaw}. It is read as {reference}."
            self.source.warning(reference.at, "syntax", message)
        if reference.name in known:
            return True
        otherwise = f" Declare it {where}." if where else f" There are {', '.join(known)}."
        hint = self.source.suggest(reference.name, known) or otherwise
        self.source.error(reference.at, "undefined", f"{reference} is not defined.{hint}")
        return False

    def namespace(self, reference: Reference, known: Collection[str]) -> None:
        hint = self.source.suggest(reference.namespace, known) or f" Use @{', @'.join(known)}."
        message = f"@{reference.namespace} cannot be used here.{hint}"
        self.source.error(reference.at, "undefined", message)

    def unused(self) -> None:
        script, source = self.script, self.source
        mentioned = {
            found[2] for text in source.skipped.values() for found in _MENTION.finditer(text)
        }
        reached = {script.start, *(mentioned & script.topics.keys())}
        waiting = list(reached)
        while waiting:
            found = self.exits[waiting.pop()] - reached
            reached |= found
            waiting += found
        for topic in script.topics.values():
            if topic.name not in reached:
                message = f"Nothing leads to '{topic.name}'. Add a transition to it."
                source.warning(topic.at, "unreachable", message)
            called = {step.target.name for step in topic.statements() if isinstance(step, Call)}
            for action in topic.actions.values():
                if action.name not in called and action.name not in mentioned:
                    message = f"Nothing calls '{action.name}'. Add a tool or a 'run' for it."
                    source.warning(action.at, "unused", message)
        needed = self.used.union(mentioned, PLATFORM_VARIABLES)
        for variable in script.variables.values():
            if not (variable.name in needed or variable.external):
                message = f"'{variable.name}' is never used in this script."
                source.warning(variable.at, "unused", message)


def _always_leaves(statement: Statement) -> bool:
    if isinstance(statement, If) and statement.arms[-1][0].text == "else":
        return all(any(map(_always_leaves, body)) for _, body in statement.arms)
    return isinstance(statement, Transition)
