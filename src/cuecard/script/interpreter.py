"""Runs the statements of one block against a session."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from cuecard.core.errors import ConfigError, SessionError, StateError
from cuecard.core.events import Branch
from cuecard.core.messages import UserMessage
from cuecard.core.prompts import Section, Span
from cuecard.core.state import to_text
from cuecard.prompt.config import ReadonlyContext
from cuecard.script.actions import Outputs
from cuecard.script.compiled import ActionTool
from cuecard.script.evaluator import Evaluator, ScriptError
from cuecard.script.tree import (
    Call,
    Collect,
    Condition,
    Declaration,
    Expression,
    If,
    Reference,
    Script,
    Set,
    Statement,
    Text,
    Topic,
    Transition,
)
from cuecard.script.values import convert
from cuecard.tools.base import Arguments, ToolContext, ToolDeniedError

Piece = tuple[str, bool]  # text, and whether a placeholder gave it

# What Salesforce's voice and messaging channels would say of a plain text chat.
_CHANNEL = {
    "current_modality": "text",
    "current_connection": None,
    "last_reply": {"interrupted": False, "interrupted_heard_text": None},
}


class Scope(NamedTuple):
    """What the names in one topic stand for."""

    script: Script
    topic: Topic
    actions: Mapping[str, ActionTool]
    connected: Mapping[str, str]  # the name of each block's agent

    def agent_name(self, target: Reference) -> str:
        is_connected = target.namespace == "connected_subagent"
        return self.connected[target.name] if is_connected else target.name

    def branch(self, way: Transition | Condition) -> Branch:
        where = self.script.source.where
        if isinstance(way, Condition):
            return Branch("condition", self.topic.name, way.text, where(way.at))
        target = way.target
        return Branch("transition", self.topic.name, self.agent_name(target), where(target.at))


class TurnNotes(TypedDict):
    """What a script remembers until the next user message. It outlasts a pause."""

    turn: int
    routed: bool  # a topic other than the start was entered
    declined: dict[str, str]  # each call that the user refused, and its action's name
    returning: dict[str, str]  # by topic, the delegation whose callback has yet to run
    guessing: bool  # `explain` left an action out, so some values are unknown


def turn_notes(context: ToolContext) -> TurnNotes:
    asked = (m for m in reversed(context.session.messages) if type(m) is UserMessage and m.turn)
    turn = -1 if context.explaining else next((message.turn for message in asked), 0)
    notes: TurnNotes | None = context.notes.get("script")
    if notes is None or notes["turn"] != turn:
        notes = TurnNotes(turn=turn, routed=False, declined={}, returning={}, guessing=False)
        context.notes["script"] = notes
    return notes


class Reader(Evaluator):
    """Evaluates with what a session holds, and changes nothing."""

    def __init__(self, script: Script, context: ReadonlyContext) -> None:
        super().__init__(script.source, self._look_up)
        self.script, self.context = script, context
        self.outputs: Outputs = {}

    def _look_up(self, reference: Reference) -> Any:
        name, context = reference.name, self.context
        match reference.namespace:
            case "variables":  # a session may have been created with a value of another type
                return self.typed(
                    self.script.variables[name], context.state.get(name), reference.at
                )
            case "outputs":
                return self.outputs.get(name)
            case "knowledge":
                return self.script.knowledge[name]
            case "system_variables":
                return context.user_content if name == "user_input" else _CHANNEL[name]
            case "actions":
                topic = self.script.topics.get(context.agent_name)
                if topic and name not in topic.tools:
                    tools = topic.tools.values()
                    return next(
                        (t.name for t in tools if str(t.call.target) == str(reference)), name
                    )
        return name

    def typed(self, declared: Declaration, value: Any, at: int) -> Any:
        try:
            return convert(declared.type, value)
        except ValueError as error:
            raise self.failure(at, f"for '{declared.name}', {error}") from None

    def render(self, text: Text) -> list[Piece]:
        inserted = [not isinstance(part, str) for part in text.parts]
        return list(zip(self.pieces(text), inserted, strict=True))

    def section(self, name: str, at: int, pieces: Sequence[Piece]) -> Section:
        spans: list[Span] = []
        length = 0
        for text, inserted in pieces:
            if inserted and "\n" in text:
                spans.append((length, length + len(text)))
            length += len(text)
        text = "".join([text for text, _ in pieces])
        return Section(name, self.source.where(at), text, values=tuple(spans))


class Interpreter(Reader):
    """One run of a hook, of a topic's instructions or of a tool."""

    context: ToolContext

    def __init__(self, scope: Scope, context: ToolContext) -> None:
        super().__init__(scope.script, context)
        self.scope = scope
        self.notes = turn_notes(context)
        self.lines: list[tuple[int, list[Piece]]] = []  # the prompt so far, with places
        self.collecting = False
        self._declined = dict(self.notes["declined"])

    async def run(self, statements: list[Statement]) -> None:
        await self._block(statements)
        # Only now: a block that a confirmation paused must make the same calls when it runs again.
        self.notes["declined"] = dict(self._declined)

    def prompt(self) -> Section:
        said = [index for index, (_, pieces) in enumerate(self.lines) if pieces]
        lines = self.lines[said[0] : said[-1] + 1] if said else [(self.scope.topic.at, [])]
        pieces = [piece for _, line in lines for piece in (("\n", False), *line)]
        return self.section("topic", lines[0][0], pieces[1:])

    def inputs(self, call: Call, declared: Mapping[str, Declaration]) -> Arguments:
        """The inputs that the script itself gives: bound values, then declared defaults."""
        given: dict[str, tuple[Expression | None, int]] = {
            **{name: (each.default, each.at) for name, each in declared.items()},
            **{name: (each.value, each.at) for name, each in call.arguments.items() if each.value},
        }
        return {
            name: self.typed(declared[name], self.spend(self.value(value), at), at)
            for name, (value, at) in given.items()
            if value is not None
        }

    def assign(self, name: str, value: Any, at: int) -> None:
        try:
            self.context.state[name] = self.spend(value, at)
        except (StateError, RecursionError) as error:
            raise self.failure(at, str(error).rstrip(".")) from None

    async def _block(self, statements: list[Statement]) -> bool:
        """True if the statements left the topic."""
        for statement in statements:
            try:
                if await self._statement(statement):
                    return True
            except ScriptError:
                if not self.notes["guessing"]:
                    raise
                if isinstance(statement, Text):
                    self.lines.append((statement.at, [("[needs an action's outputs]", False)]))
        return False

    async def _statement(self, statement: Statement) -> bool:
        context = self.context
        match statement:
            case Text():
                self.lines.append((statement.at, self.render(statement)))
            case Set(variable, value):
                self.assign(variable.name, self.value(value), variable.at)
            case If(arms):
                for condition, body in arms:
                    if self.value(condition.test):
                        context.reach(self.scope.branch(condition))
                        return await self._block(body)
            case Transition(target):
                context.reach(self.scope.branch(statement))
                context.transfer(self.scope.agent_name(target))
                return True
            case Collect(variable, message):
                if not self.collecting and self.value(variable) in (None, ""):
                    self.collecting = True
                    ask = f"If the user has given {variable.name}, save it. Otherwise ask only: "
                    self.lines.append((message.at, [(ask, False), *self.render(message)]))
            case Call():
                return await self._call(statement)
        return False

    async def _call(self, call: Call) -> bool:
        # A tool that transitions has its outcome already, and its callback still runs to the end.
        target, outer, settled = call.target, self.outputs, self.context.outcome
        outputs: Outputs | None = {}
        if target.namespace == "actions":
            outputs = await self._action(call)
        elif target.name == "setVariables":
            for name, value in self.inputs(call, variables_of(self.script, call)).items():
                self.assign(name, value, target.at)
        elif target.name == "escalate":
            self.context.escalate()
        else:
            self.context.end_session()
        if outputs is None:
            return False
        self.outputs = outputs
        try:
            return await self._block(call.then) or self.context.outcome is not settled
        finally:
            self.outputs = outer

    async def _action(self, call: Call) -> Outputs | None:
        """`None` if it did not run."""
        name = call.target.name
        arguments = self.inputs(call, self.scope.topic.actions[name].inputs)
        if self.context.explaining:
            self.notes["guessing"] = True
            return None
        key = f"{name} {to_text(arguments)}"
        if key in self._declined:
            return None
        try:
            outputs: Outputs = await self.context.call_tool(self.scope.actions[name], arguments)
        except ToolDeniedError:
            self._declined[key] = name
            return None
        except (ConfigError, SessionError):
            raise
        except Exception as error:
            problem = f"the action '{name}' failed: {type(error).__name__}: {error}"
            raise self.failure(call.target.at, problem.rstrip(".")) from error
        return outputs


def variables_of(script: Script, call: Call) -> dict[str, Declaration]:
    """The variables that a `@utils.setVariables` names, as if they were its inputs."""
    named = [script.variables[name] for name in call.arguments]
    return {v.name: Declaration(v.name, v.at, v.type, description=v.description) for v in named}
