"""What Salesforce's compiler makes of a script, with a warning wherever that is not as written.

The rules are those of the open compiler, 2.9.27.
"""

import re
from collections.abc import Sequence
from itertools import combinations

from msgspec.structs import replace

from cuecard.core.files import Diagnostic
from cuecard.script.conditions import can_hold_together
from cuecard.script.expressions import COMPARISONS, Tokens
from cuecard.script.source import Mistake, Source, quote
from cuecard.script.tree import (
    TOPIC_KEYWORDS,
    Action,
    Argument,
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
    Text,
    Topic,
    Transition,
    expressions,
    parts_of,
    references,
    start_of,
    walk,
)
from cuecard.script.writing import written

_RESERVED_TOOLS = ("transition", "setVariables", "escalate", "supervise")
_UNSUPPORTED = {
    "*": "Salesforce rejects '*'. Multiply in an action.",
    "/": "Salesforce rejects '/'. Divide in an action.",
    "list": "Salesforce takes a list only as a variable's default. Use such a variable here.",
    "object": "Salesforce takes an object only as a variable's default. Use such a variable here.",
}
_DOUBLE_BRACES = re.compile(r"\{\{[^{}!\n]+\}\}")
_MOST_COMPARED = 30  # branches under one tool that are tested in pairs


def as_deployed(script: Script) -> Script:
    """The script without what the compiler drops, and in its order."""
    compiler = _Compiler(script)
    compiler.globals()
    topics = {name: compiler.topic(topic) for name, topic in script.topics.items()}
    return replace(script, topics=topics, deployed=True)


def differences(script: Script) -> tuple[Script, list[Diagnostic]]:
    """The script as deployed, and each place where the org would run it differently."""
    source = Source(script.source.text, script.source.file)
    source.skipped, source.ignored = script.source.skipped, script.source.ignored
    deployed = as_deployed(replace(script, source=source))
    return deployed, [found for found in source.warnings if found.code.startswith("org-")]


class _Compiler:
    def __init__(self, script: Script) -> None:
        self.script, self.source = script, script.source
        self.current = Topic("", 0, "")

    def globals(self) -> None:
        script = self.script
        for text in script.texts():
            self.text(text)
        for message in filter(None, [script.welcome, script.error]):
            for used in [r for value in expressions(message) for r in references(value)]:
                variable = script.variables.get(used.name)
                if variable and not (variable.from_host or message.quoted):
                    problem = "Salesforce fills only linked and External variables into a message."
                    self.source.rejected(used.at, "unsupported", problem)
        for block in script.connected.values():
            for declared in block.inputs.values():
                if not isinstance(declared.default, Reference):
                    problem = "Salesforce needs this tied to a variable, as in '= @variables.name'."
                    self.source.missing(declared.at, problem)

    def topic(self, topic: Topic) -> Topic:
        self.current = topic
        if topic.system:
            self.text(topic.system)
        for action in () if topic.custom else topic.actions.values():
            self.defaults(action)
        return replace(
            topic,
            before_reasoning=self.procedure(topic.before_reasoning),
            instructions=self.procedure(topic.instructions),
            after_reasoning=self.procedure(topic.after_reasoning),
            tools={name: self.tool(tool) for name, tool in topic.tools.items()},
        )

    def defaults(self, action: Action) -> None:
        for declared in action.inputs.values():
            match declared.default:
                case None | Constant(str() | bool() | None) | Reference("knowledge"):
                    pass
                case default:
                    message = (
                        "The org keeps only text, True or False as an input's default, so it "
                        f"leaves this input out. Give it as 'with {declared.name} =' at each call."
                    )
                    self.source.warning(start_of(default), "org-drops", message)

    def procedure(self, statements: list[Statement], in_branch: bool = False) -> list[Statement]:
        return [self.statement(step, in_branch) for step in statements if not self.is_lost(step)]

    def is_lost(self, step: Statement) -> bool:
        """The org sets a name in the state, but reads a linked variable from elsewhere."""
        variable = self.script.variables.get(step.variable.name) if isinstance(step, Set) else None
        if not variable or variable.modifier != "linked":
            return False
        message = (
            f"'{variable.name}' is linked, so the org goes on reading the host's value. "
            "Set a mutable variable in its place."
        )
        self.source.warning(step.at, "org-drops", message)
        return True

    def statement(self, statement: Statement, in_branch: bool) -> Statement:
        match statement:
            case If(arms):
                if in_branch:
                    message = "Salesforce rejects an 'if' inside another. Join them with 'and'."
                    self.source.rejected(statement.at, "unsupported", message)
                kept = [(self.condition(test), self.procedure(body, True)) for test, body in arms]
                return replace(statement, arms=kept)
            case Call():
                advice = "Move it below the 'run', and test a variable that the 'run' sets."
                then = self.only(statement.then, (Set,), "under a 'run'", advice)
                return self.call(statement, self.procedure(then))
            case Set():
                return replace(statement, value=self.expression(statement.value))
            case Text():
                self.text(statement)
            case Collect():
                self.question(statement)
        return statement

    def call(self, call: Call, then: list[Statement]) -> Call:
        arguments = {
            name: Argument(given.value and self.expression(given.value), given.at)
            for name, given in call.arguments.items()
        }
        return replace(call, arguments=arguments, then=then)

    def only(
        self, statements: Sequence[Statement], kinds: tuple[type, ...], where: str, advice: str
    ) -> list[Statement]:
        for statement in statements:
            if not isinstance(statement, kinds):
                what = _WORDS[type(statement)]
                message = f"The org drops {what} {where}, so there this never happens. {advice}"
                self.source.warning(statement.at, "org-drops", message)
        return [statement for statement in statements if isinstance(statement, kinds)]

    def tool(self, tool: Binding) -> Binding:
        source, call, target = self.source, tool.call, tool.call.target
        for guard in tool.guards[:-1]:
            message = (
                f"The org keeps only the last 'available when', so it offers '{tool.name}' even "
                "when this does not hold. Join them with 'and'."
            )
            source.warning(guard.at, "org-last-guard", message)
        if tool.label and tool.label != tool.name:
            message = f"In the org the model knows this tool by its label, {quote(tool.label)}."
            source.warning(tool.at, "org-name", f"{message} Leave the label out to keep the name.")
        if target.namespace == "actions" and tool.name in _RESERVED_TOOLS:
            message = f"The org takes a tool named '{tool.name}' for that utility. Rename it."
            source.warning(tool.at, "org-name", message)
        if target.namespace == "connected_subagent":
            for name, given in call.arguments.items():
                message = f"The org passes no 'with' on. Tie '{name}' to a variable in the block."
                source.warning(given.at, "org-drops", message)
        if target.namespace in ("actions", "connected_subagent"):
            then = self.callback(call.then)
        elif str(target) == "@utils.setVariables":
            for step in [step for step in call.then if isinstance(step, Call | Transition)]:
                message = "Salesforce rejects this under setVariables. Put it in the instructions."
                source.rejected(step.at, "unsupported", message)
            rest = [step for step in call.then if not isinstance(step, Call | Transition)]
            advice = "Put it in the instructions, which run again after the tool."
            then = self.procedure(self.only(rest, (Set,), "under setVariables", advice))
        else:
            advice = "Do it before the tool is called, or in the target's 'before_reasoning'."
            then = self.only(call.then, (), f"under {target}", advice)
        guards = [self.condition(guard) for guard in tool.guards][-1:]
        return replace(tool, guards=guards, call=self.call(call, then))

    def callback(self, statements: list[Statement]) -> list[Statement]:
        """The org runs every `set` first, and takes the last transition once all else has run."""
        for bare in [step for step in statements if isinstance(step, Transition)]:
            message = (
                "The org drops a bare 'transition to' under a tool, and stays in this topic. "
                "Put it under an 'if' that tests one of the action's outputs."
            )
            self.source.warning(bare.at, "org-drops", message)
        for text in [step for step in walk(statements) if isinstance(step, Text | Collect)]:
            message = "No model reads text under a tool. Move it to 'reasoning.instructions'."
            self.source.warning(text.at, "no-effect", message)
        sets: list[Statement] = []
        others: list[Statement] = []
        read, changed, leaves = set[str](), set[str](), False  # by `others`
        for step in statements:
            if isinstance(step, Set):
                sets.append(step)
                if leaves or _writes(step) & (read | changed) or _reads(step) & changed:
                    message = (
                        f"The org runs this 'set' before line {self.source.line(others[0].at)}, "
                        "which changes the result. Move it up, and keep an old value that is "
                        "still needed in a variable of its own."
                    )
                    self.source.warning(step.at, "org-reorders", message)
            elif isinstance(step, Call | If):
                others.append(step)
                read |= _reads(step)
                changed |= _writes(step)
                leaves |= isinstance(step, If) and _leaves([step])
        self.late_transitions(others[:_MOST_COMPARED])
        return self.procedure([*sets, *others])

    def late_transitions(self, statements: list[Statement]) -> None:
        for first, later in combinations(statements, 2):
            if isinstance(first, If) and self.overtakes(first, later):
                message = (
                    f"The org runs this even after the transition of line "
                    f"{self.source.line(first.at)}, and takes the last one. Join them as 'else if'."
                )
                self.source.warning(later.at, "org-reorders", message)

    def overtakes(self, first: If, later: Statement) -> bool:
        leaving = [tests for tests, body in _arms(first) if _leaves(body)]
        running = [tests for tests, _ in _arms(later)] if isinstance(later, If) else [[]]
        if leaving and _writes(first) & _reads(later):
            return True
        pairs = [[*one, *other] for one in leaving for other in running]
        return any(can_hold_together(tests, self.script) for tests in pairs[:_MOST_COMPARED])

    def question(self, question: Collect) -> None:
        keyword, variable = question.keyword, self.script.variables[question.variable.name]
        if self.current.name == self.script.start:
            message = f"Salesforce rejects '{keyword}' in 'start_agent'. Move it to a subagent."
            self.source.rejected(question.at, "unsupported", message)
        if variable.default and getattr(variable.default, "value", True) is not None:
            message = (
                f"The org asks only while {question.variable} is None, and it has a default, "
                "so there the user is never asked. Declare it with no default."
            )
            self.source.warning(question.at, "org-ask", message)

    def text(self, text: Text) -> None:
        source, topic = self.source, self.current
        if text.quoted and text.placeholders:
            message = (
                "The org fills no placeholder in quoted text, so there it stays as it is written. "
                "Write the text after a '|'."
            )
            source.warning(text.placeholders[0].at, "org-literal", message)
            return
        if braces := not text.quoted and _DOUBLE_BRACES.search(source.text, text.at, text.end):
            message = (
                f"The org takes {quote(braces[0])} for a placeholder of its own. Write "
                "{!@variables.name} for a value, or single braces for text."
            )
            source.warning(braces.start(), "org-literal", message)
        for placeholder in text.placeholders:
            match self.expression(placeholder.value, in_text=True):
                case Reference("actions", name, at) if topic.name and name not in topic.tools:
                    message = (
                        f"The org writes '{name}' here, but the model has no tool of that name. "
                        "Name an entry of 'reasoning.actions'."
                    )
                    source.warning(at, "org-name", message)

    def condition(self, condition: Condition) -> Condition:
        return replace(condition, test=self.expression(condition.test))

    def expression(self, node: Expression, in_text: bool = False) -> Expression:
        """As the org reads it back, after the compiler has written it out with fewer brackets."""
        source, regrouped = self.source, False
        for part in parts_of(node):
            regrouped |= part.bracketed and part is not node
            if isinstance(part, Operation) and part.operator in _UNSUPPORTED:
                source.rejected(part.at, "unsupported", _UNSUPPORTED[part.operator])
            elif isinstance(part, Constant) and _is_bare_date(part, source.text):
                source.rejected(part.at, "unsupported", "Salesforce needs a date in double quotes.")
            elif isinstance(part, Reference) and (
                part.namespace in TOPIC_KEYWORDS or (part.namespace == "actions" and not in_text)
            ):
                message = f"Salesforce rejects {part} as a value. Write its name as text."
                source.rejected(part.at, "unsupported", message)
        if not regrouped:
            return node
        text = written(node, _compiled_brackets)
        advice = "Work the bracketed part out first, with 'set', or write it without brackets."
        try:
            tokens = Tokens(text, 0, len(text), lambda _: node.at)
            read = tokens.expression()
            tokens.finish()
        except Mistake:
            message = f"Salesforce's compiler breaks these brackets, and writes `{text}`."
            source.warning(start_of(node), "org-brackets", f"{message} {advice}")
            return node
        if _grouping(read) == _grouping(node):
            return node
        message = f"The org loses brackets here, and reads `{text}`."
        source.warning(start_of(node), "org-brackets", f"{message} {advice}")
        return read


_WORDS = {
    Set: "a 'set'",
    If: "an 'if'",
    Call: "a 'run'",
    Transition: "a 'transition to'",
    Text: "text",
    Collect: "a question",
}


def _compiled_brackets(node: Operation) -> list[str]:
    """How the compiler writes each side. Of two bracketed ones it keeps only the right."""
    kept = [operand.bracketed for operand in node.operands]
    if node.operator in COMPARISONS:  # it copies what stands between the sides, brackets too
        return ["{})" if kept[0] else "{}", "({}" if kept[1] else "{}"]
    if node.operator not in ("and", "or", "+", "-", "*", "/"):
        return ["{}"] * len(kept)
    kept[0] &= not kept[1]
    return ["({})" if keeps else "{}" for keeps in kept]


def _grouping(node: Expression) -> str:
    """The same for expressions that differ only in how they group one `and` or `or`."""
    if not isinstance(node, Operation):
        return str(node)
    parts = []
    for operand in node.operands:
        inner = _grouping(operand)
        merges = (
            node.operator in ("and", "or") and getattr(operand, "operator", "") == node.operator
        )
        parts.append(inner[len(node.operator) + 1 : -1] if merges else inner)
    return f"{node.operator}({', '.join(parts)})"


def _is_bare_date(constant: Constant, text: str) -> bool:
    return isinstance(constant.value, str) and constant.at > 0 and text[constant.at].isdigit()


def _arms(branch: If) -> list[tuple[list[tuple[Expression, bool]], list[Statement]]]:
    """Each body, with what the conditions must give for it to run."""
    tests = [condition.test for condition, _ in branch.arms]
    return [
        ([*[(test, False) for test in tests[:index]], (tests[index], True)], body)
        for index, (_, body) in enumerate(branch.arms[:_MOST_COMPARED])
    ]


def _leaves(statements: list[Statement]) -> bool:
    return any(isinstance(step, Transition) for step in walk(statements))


def _reads(statement: Statement) -> set[str]:
    used = [r for step in walk([statement]) for e in expressions(step) for r in references(e)]
    return {reference.name for reference in used if reference.namespace == "variables"}


def _writes(statement: Statement) -> set[str]:
    return {step.variable.name for step in walk([statement]) if isinstance(step, Set)}
