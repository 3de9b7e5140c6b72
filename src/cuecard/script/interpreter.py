"""Runs the statements of one block against a session."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, SessionError, StateError
from cuecard.core.events import Branch
from cuecard.core.messages import UserMessage
from cuecard.core.prompts import Insert, Section
from cuecard.core.state import to_text
from cuecard.prompt.config import ReadonlyContext
from cuecard.script.actions import Outputs
from cuecard.script.compiled import ActionTool
from cuecard.script.evaluator import Evaluator, ScriptError
from cuecard.script.tree import (
    Action,
    Call,
    Collect,
    Condition,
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
    walk,
)
from cuecard.script.values import convert
from cuecard.tools.base import Arguments, ToolContext, ToolDeniedError

_MOST_FILES = 10
# What Salesforce's voice and messaging channels would say of a plain text chat.
_CHANNEL = {
    "current_modality": "text",
    "current_connection": None,
    "last_reply": {"interrupted": False, "interrupted_heard_text": None},
}


class Piece(NamedTuple):
    """A stretch of a prompt, and where it was written."""

    text: str
    at: int
    insert: str = ""  # the placeholder or the condition that it depends on


class Scope(NamedTuple):
    """What the names in one topic stand for."""

    script: Script
    topic: Topic
    actions: Mapping[str, ActionTool]
    connected: Mapping[str, str]  # the name of each block's agent

    def agent_name(self, target: Reference) -> str:
        is_connected = target.namespace == "connected_subagent"
        return self.connected[target.name] if is_connected else target.name

    def branch(self, way: Transition | Condition | Action) -> Branch:
        where = self.script.source.where
        if isinstance(way, Action):
            return Branch("action", self.topic.name, way.name, where(way.at))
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
    turn = -1 if context.explaining else context.turn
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
            case "inputs":
                return None
            case "knowledge":
                return self.script.knowledge[name]
            case "system_variables":
                return self._system_variable(name)
            case "actions":
                topic = self.script.topics.get(context.agent_name)
                if topic and name not in topic.tools:
                    tools = topic.tools.values()
                    return next(
                        (t.name for t in tools if str(t.call.target) == str(reference)), name
                    )
        return name

    def _system_variable(self, name: str) -> Any:
        context = self.context
        if name == "user_input":
            return context.user_content
        if (given := context.state.get(f"system_variables.{name}")) is not None:
            return given
        return _uploaded_files(context) if name == "uploaded_files" else _CHANNEL[name]

    def typed(self, declared: Declaration, value: Any, at: int) -> Any:
        try:
            return convert(declared.type, value)
        except ValueError as error:
            raise self.failure(at, f"for '{declared.name}', {error}") from None

    def render(self, text: Text) -> list[Piece]:
        """A new piece begins with each line break that the author wrote."""
        rows = iter(text.rows)
        pieces = [Piece("", next(rows, text.at))]
        for part, shown in zip(text.parts, self.pieces(text), strict=True):
            if isinstance(part, str):
                first, *rest = shown.split("\n")
                pieces.append(Piece(first, pieces[-1].at))
                pieces += [Piece(f"\n{line}", next(rows, text.at)) for line in rest]
            else:
                pieces.append(Piece(shown, part.at, part.text))
        return pieces

    def section(self, name: str, pieces: Sequence[Piece]) -> Section:
        source = self.source
        first = next((piece for piece in pieces if piece.text), pieces[0])
        lines, inserts, length = [source.line(first.at)], [], 0
        for text, at, insert in pieces:
            if breaks := text.count("\n"):
                lines += [source.line(at)] * breaks
            if insert:
                inserts.append(Insert(length, length + len(text), insert, source.where(at)))
            length += len(text)
        whole = "".join([piece.text for piece in pieces])
        return Section(
            name, source.where(first.at), whole, lines=tuple(lines), inserts=tuple(inserts)
        )


class Interpreter(Reader):
    """One run of a hook, of a topic's instructions or of a tool."""

    context: ToolContext

    def __init__(self, scope: Scope, context: ToolContext) -> None:
        super().__init__(scope.script, context)
        self.scope = scope
        self.notes = turn_notes(context)
        self.pieces_so_far: list[Piece] = []  # of the prompt
        self._breaks: list[Piece] | None = None  # that wait for more text; None before any
        self.collecting = False
        self._declined = dict(self.notes["declined"])

    async def run(self, statements: list[Statement]) -> None:
        await self._block(statements)
        # Only now: a block that a confirmation paused must make the same calls when it runs again.
        self.notes["declined"] = dict(self._declined)

    def prompt(self) -> Section:
        pieces = self.pieces_so_far or [Piece("", self.scope.topic.at)]
        return replace(self.section("topic", pieces), moves="late")

    def _say(self, pieces: list[Piece]) -> None:
        """Adds a line to the prompt. Empty ones count only between others."""
        if self._breaks is not None:
            self._breaks.append(Piece("\n", pieces[0].at))
        if any(piece.text or piece.insert for piece in pieces):
            self.pieces_so_far += [*(self._breaks or ()), *pieces]
            self._breaks = []

    def inputs(self, call: Call, declared: Mapping[str, Declaration]) -> Arguments:
        """The inputs that the script itself gives: bound values, then declared defaults."""
        given: dict[str, tuple[Expression | None, int]] = {
            **{name: (each.default, each.at) for name, each in declared.items()},
            **{name: (each.value, each.at) for name, each in call.arguments.items() if each.value},
        }
        return {
            name: self.typed(declared[name], self.spend(self.value(value), at), at)
            for name, (value, at) in given.items()
            if value is not None and name in declared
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
                    self._say([Piece("[needs an action's outputs]", statement.at)])
        return False

    async def _statement(self, statement: Statement) -> bool:
        context = self.context
        match statement:
            case Text():
                self._say(self.render(statement))
            case Set(_, Operation("...")):
                pass
            case Set(variable, value):
                self.assign(variable.name, self.value(value), variable.at)
            case If(arms):
                if any(isinstance(step, Text | Collect) for step in walk([statement])):
                    # From here on the prompt depends on the session, whichever arm is taken.
                    self.pieces_so_far.append(Piece("", statement.at, f"if {arms[0][0].text}"))
                for condition, body in arms:
                    if self.value(condition.test):
                        context.reach(self.scope.branch(condition))
                        return await self._block(body)
            case Transition(target):
                context.reach(self.scope.branch(statement))
                context.transfer(self.scope.agent_name(target))
                return True
            case Collect(variable, message, keyword):
                unanswered = (None, "") if keyword == "collect" else (None,)
                if not self.collecting and self.value(variable) in unanswered:
                    self.collecting = True
                    ask = f"If the user has given {variable.name}, save it. Otherwise"
                    ask += " ask only: " if keyword == "collect" else " ask for it, like this: "
                    self._say([Piece(ask, message.at), *self.render(message)])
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
            await self.context.call_tool(self.scope.actions[name], arguments)  # only lists it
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
        self.context.reach(self.scope.branch(self.scope.topic.actions[name]))
        return outputs


def _uploaded_files(context: ReadonlyContext) -> list[dict[str, str]]:
    """The latest files that the user attached. Nothing hosts them, so they have no address."""
    from mimetypes import guess_type

    asked = [message for message in context.session.messages if type(message) is UserMessage]
    names = [file.name for m in asked for kind in (m.files, m.images, m.pdfs) for file in kind]
    return [
        {"id": str(number), "name": name, "mime_type": guess_type(name)[0] or "", "file_url": ""}
        for number, name in list(enumerate(names, 1))[-_MOST_FILES:]
    ]


def variables_of(script: Script, call: Call) -> dict[str, Declaration]:
    """The variables that a `@utils.setVariables` names, as if they were its inputs."""
    named = [script.variables[name] for name in call.arguments]
    return {v.name: Declaration(v.name, v.at, v.type, description=v.description) for v in named}
