"""Compiles a checked script to Agents: a root with the global text, and a child for each topic."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

from cuecard.core.errors import StateError
from cuecard.core.events import Branch
from cuecard.core.files import FileError
from cuecard.core.prompts import Section
from cuecard.models.base import ModelSettings
from cuecard.prompt.config import ReadonlyContext, SystemPromptConfig, SystemPromptPreset
from cuecard.runtime.agent import Agent
from cuecard.runtime.routing import transfer_to
from cuecard.runtime.variables import Variable
from cuecard.script.actions import bind
from cuecard.script.bindings import tool_for, unused
from cuecard.script.checker import default_of
from cuecard.script.compiled import ScriptAgent
from cuecard.script.evaluator import ScriptError
from cuecard.script.interpreter import Interpreter, Reader, Scope, turn_notes
from cuecard.script.mocks import shapes_in
from cuecard.script.tree import (
    Action,
    Argument,
    Binding,
    Call,
    Collect,
    If,
    Language,
    Reference,
    Script,
    Text,
    Transition,
    references,
    walk,
)
from cuecard.script.values import SYSTEM_VARIABLES, convert
from cuecard.tools.base import Tool, ToolContext

_COLLECTING = "script_collecting"  # in a session's notes: the topic that waits for an answer


class _Variable(Variable):
    """Its `type` is the script's name for one, so that `check` and a run agree on values."""

    def convert(self, key: str, value: Any) -> Any:
        try:
            return convert(self.type, value)
        except ValueError as error:
            raise StateError(f"The variable '{key}' cannot be set: {error}.") from None


def compile_script(
    script: Script, actions: Mapping[str, Any], mock_actions: bool, connected: Mapping[str, Agent]
) -> Agent:
    source = script.source
    guests = {
        name: _guest(connected[name]) if name in connected else _absent(script, block, mock_actions)
        for name, block in script.connected.items()
    }
    guest_names = {name: guest.name for name, guest in guests.items()}
    children, shapes = [], shapes_in(script) if mock_actions else None
    for topic in script.topics.values():
        bound = {name: bind(a, source, actions, shapes) for name, a in topic.actions.items()}
        children.append(_Topic(Scope(script, topic, bound, guest_names)).agent())
    if source.errors:
        raise FileError(source.errors)

    def resume_collecting(context: ToolContext) -> None:
        waiting = context.notes.get(_COLLECTING)
        if waiting and waiting == context.previous_agent:
            context.transfer(waiting)

    name = " ".join(script.name.split()) or PurePath(source.file).stem
    return ScriptAgent(
        unused(name, {*script.topics, *guest_names.values()}),
        _system(script, script.system),
        script.description,
        sub_agents=[*children, *guests.values()],
        variables={
            name: _Variable(
                declared.type, default_of(script, declared), constant=declared.is_constant
            )
            for name, declared in script.variables.items()
        }
        | _channel_variables(script),
        settings=ModelSettings(**script.settings) if script.settings else None,
        before_reasoning=resume_collecting,
        auto_transfer=False,
        placement=source.placement,
        entry=script.start,
        sticky=not script.resets,
        welcome=partial(_message, script, script.welcome) if script.welcome else None,
        error_message=partial(_error_message, script, script.error) if script.error else None,
        source=source.where(0),
        fingerprint=source.text,
        script=script,
    )


def _channel_variables(script: Script) -> dict[str, Variable]:
    """The state keys through which a host gives the system variables that the script reads."""
    if "system_variables" not in script.source.text:
        return {}
    read = {str(used)[1:] for value in script.expressions() for used in references(value)}
    keys = {f"system_variables.{name}": kind for name, kind in SYSTEM_VARIABLES.items()}
    del keys["system_variables.user_input"]
    return {key: _Variable(kind) for key, kind in keys.items() if key in read}


class _Topic:
    """The hooks of one topic's agent. They hold no run state."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.script, self.topic = scope, scope.script, scope.topic
        self.is_start = self.topic.name == self.script.start
        self.where = self.script.source.where(self.topic.at)
        bindings = [*self.topic.tools.values(), *self._collecting_tools()]
        self.tools = [tool_for(scope, binding) for binding in bindings]

    def agent(self) -> Agent:
        topic = self.topic
        only_routes = self.tools and all(tool.spec.routes for tool in self.tools)
        return ScriptAgent(
            topic.name,
            _system(self.script, topic.system) if topic.system else None,
            topic.description,
            tools=self.tools,
            before_reasoning=self.before_reasoning,
            guidance=self.guidance,
            check_answer=self.stay_in_topic if self.is_start and only_routes else None,
            after_reasoning=self.after_reasoning if topic.after_reasoning else None,
            auto_transfer=False,
            branches=list(self._branches()),
            source=self.where,
            script=self.script,
            topic=topic,
            actions=self.scope.actions,
        )

    async def before_reasoning(self, context: ToolContext) -> None:
        turn_notes(context)["routed"] |= not self.is_start
        await Interpreter(self.scope, context).run(self.topic.before_reasoning)

    async def after_reasoning(self, context: ToolContext) -> None:
        await Interpreter(self.scope, context).run(self.topic.after_reasoning)

    async def guidance(self, context: ToolContext) -> list[Section]:
        topic, interpreter = self.topic, Interpreter(self.scope, context)
        notes = interpreter.notes
        delegation = topic.tools.get(notes["returning"].get(topic.name, ""))
        await interpreter.run([*(delegation.call.then if delegation else ()), *topic.instructions])
        notes["returning"].pop(topic.name, None)
        context.notes[_COLLECTING] = topic.name if interpreter.collecting else None

        sections = [interpreter.prompt()]
        if declined := ", ".join(dict.fromkeys(notes["declined"].values())):
            text = f"The user did not confirm these actions, so they were not run: {declined}."
            sections.append(Section("declined", self.where, text, moves="late"))
        if self.is_start and context.previous_agent not in (None, topic.name):
            text = f"The active topic is '{context.previous_agent}'."
            sections.append(Section("active_topic", self.where, text, moves="late"))
        return sections

    def stay_in_topic(self, context: ToolContext, answer: str) -> None:
        """A router that chose nothing gives the turn to the active topic, if it may go there."""
        active = context.previous_agent
        if active in (None, self.topic.name) or turn_notes(context)["routed"]:
            return  # a topic that has just sent the turn here does not want it back
        if any(t.target == active and (not t.when or t.when(context)) for t in self.tools):
            context.transfer(str(active))

    def _collecting_tools(self) -> Iterator[Binding]:
        topic = self.topic
        asked = [s.variable for s in walk(topic.instructions) if isinstance(s, Collect)]
        if not asked:
            return
        at = asked[0].at
        arguments = {variable.name: Argument(None, variable.at) for variable in asked}
        save = Call(Reference("utils", "setVariables", at), at, arguments)
        yield Binding(unused("save_answers", topic.tools), at, save)
        if not self.is_start:
            yield Binding(
                unused("stop_collecting", topic.tools),
                at,
                Call(Reference("utils", "transition", at), at),
                Reference("topic", self.script.start, at),
                "The user no longer wants to answer these questions, or wants something else.",
            )

    def _branches(self) -> Iterator[Branch]:
        """Those of actions and statements. The runtime finds those of tools by itself."""
        yield from map(self.scope.branch, self.topic.actions.values())
        for statement in self.topic.statements():
            if isinstance(statement, Transition):
                yield self.scope.branch(statement)
            elif isinstance(statement, If):
                yield from (self.scope.branch(condition) for condition, _ in statement.arms)


def _system(script: Script, text: Text | None) -> SystemPromptConfig:
    language = []
    if script.language and script.language.default:
        where = script.source.where(script.language.at)
        language = [Section("language", where, _language_rule(script.language))]

    def sections(context: ReadonlyContext) -> list[Section]:
        if text is None:
            return language
        reader = Reader(script, context)
        return [reader.section("instruction", reader.render(text)), *language]

    where = script.source.where(text.at if text else 0)
    return SystemPromptConfig(SystemPromptPreset.MINIMAL, sections, source=where)


def _language_rule(language: Language) -> str:
    default = f"the language of the locale {language.default}"
    if language.any_other:
        return f"Answer in the user's language, or if that is unclear in {default}."
    if language.others:
        others = ", ".join(language.others)
        return (
            f"Answer in the user's language if it is that of {others}, and otherwise in {default}."
        )
    return f"Answer in {default}."


def _message(script: Script, text: Text, context: ReadonlyContext) -> str:
    return "".join(Reader(script, context).pieces(text))


def _error_message(script: Script, text: Text, context: ReadonlyContext) -> str:
    try:
        return _message(script, text, context)
    except ScriptError:  # which must not hide the failure that this message is about
        return "".join([part for part in text.parts if isinstance(part, str)])


def _guest(agent: Agent) -> Agent:
    """A connected agent keeps to its own tree: it gets no route to a topic, and no script text."""
    own = {item.target for item in agent.tools if isinstance(item, Tool)}
    children = [child for child in agent.sub_agents if not own & {child, child.name}]
    return replace(
        agent,
        instruction=agent.instruction or SystemPromptConfig(),
        tools=[*agent.tools, *map(transfer_to, children if agent.auto_transfer else ())],
        auto_transfer=False,
    )


def _absent(script: Script, block: Action, mock: bool) -> Agent:
    """Stands where the host gave no agent for a `connected_subagent`."""
    where = script.source.where(block.at)

    def enter(context: ToolContext) -> None:
        if not (mock or context.explaining):
            raise ScriptError(
                f"{where}: no agent is connected as '{block.name}'. Give one with load_agent(path, "
                f"connected={{'{block.name}': agent}}), or try the script with --mock-actions."
            )
        context.notice("mock_action", f"{where}: the model stands in for '{block.name}'.")

    role = Section("instruction", where, block.description)
    return Agent(
        block.name,
        SystemPromptConfig(SystemPromptPreset.MINIMAL, lambda _: role, source=where),
        block.description,
        before_reasoning=enter,
        check_answer=lambda _, answer: f"[mock {block.name}] {answer}",
        auto_transfer=False,
        source=where,
    )
