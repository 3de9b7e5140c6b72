"""The agent under test: its runners, its tools and actions, its prompts, and what was reached."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import getclosurevars, ismodule, unwrap
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.events import Branch, BranchEvent, Event
from cuecard.core.prompts import Prompt, Section
from cuecard.core.state import State
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.routing import name_of
from cuecard.runtime.runner import PHASES, Runner
from cuecard.runtime.turn import Turn
from cuecard.script import ActionTool, BindingTool, ScriptAgent
from cuecard.script.tree import Call, Collect, If, Script, Statement, Text, Topic
from cuecard.testing.format import Values
from cuecard.testing.results import CoverageItem
from cuecard.testing.scripted import ScriptedModel
from cuecard.testing.snapshots import tool_sections
from cuecard.tools.base import Tool

USER = "tester"
_HOOKS = ("before_reasoning", "guidance", "check_answer", "after_reasoning")


class WatchedRunner(Runner):
    """Shows the state of its latest turn, whose `temp:` values no event carries."""

    state: State

    def _turn(self, *given: Any) -> Turn:
        turn = super()._turn(*given)
        self.state = turn.state
        return turn


def mock_names(tool: Tool) -> Sequence[str]:
    """A script's tool is never mocked itself: its action is, so that its `set`s still run."""
    if isinstance(tool, ActionTool):
        return [*tool.action.names, tool.name]
    return () if isinstance(tool, BindingTool) or tool.target else [tool.name]


class Subject:
    def __init__(self, agent: Agent, file: str = "") -> None:
        self.agent, self.file = agent, file
        self.folder = Path(os.path.abspath(file)).parent
        self.no_model = ScriptedModel()  # it is never called, and needs no key
        self.offline = WatchedRunner(agent, user_id=USER, model=self.no_model)
        self.reached: set[CoverageItem] = set()
        self._topics = {
            name: CoverageItem("topic", name, "", str(a.source))
            for name, a in self.topics().items()
        }
        self.tools: dict[str, list[Tool]] = {}  # by agent
        topics = [a for a in self.offline.agents.values() if isinstance(a, ScriptAgent)]
        self.scripts = list({id(topic.script): topic.script for topic in topics}.values())
        self._actions = [tool for topic in topics for tool in topic.actions.values()]
        self.actions = {tool.source: tool.action for tool in self._actions}

    @cached_property
    def variables(self) -> set[str]:
        return {name for agent in self.offline.agents.values() for name in agent.variables}

    async def list_tools(self) -> None:
        """Fill `tools`. Some come from MCP servers, so it is not done until it is needed."""
        if not self.tools:
            self.tools = {name: await self.offline.tools(name) for name in self.offline.agents}

    def _all_tools(self) -> Iterator[Tool]:
        for name, agent in self.offline.agents.items():
            yield from self.tools[name]
            for hook in _HOOKS:
                yield from _tools_in_reach(getattr(agent, hook))
        yield from self._actions

    @cached_property
    def callable(self) -> dict[str, set[str]]:
        """Each name that can be called, with the names of its arguments."""
        found: dict[str, set[str]] = defaultdict(set)
        for tool in self._all_tools():
            found[tool.name].update(tool.parameters.get("properties", ()))
            found[tool.name].update(tool.action.inputs if isinstance(tool, ActionTool) else ())
        return dict(found)

    @cached_property
    def mockable(self) -> dict[str, set[str]]:
        """Each name that can be mocked, with the outputs that it declares."""
        found: dict[str, set[str]] = defaultdict(set)
        for tool in self._all_tools():
            action = tool.action if isinstance(tool, ActionTool | BindingTool) else None
            for name in mock_names(tool) or ([tool.name] if action else []):
                found[name].update(action.outputs if action else ())
        return dict(found)

    def routes(self, topic: str) -> dict[str, list[str]]:
        """Each topic that this one can transfer to, with the tools that do it."""
        found: dict[str, list[str]] = {}
        for tool in self.tools[topic]:
            if tool.spec.routes:
                found.setdefault(name_of(tool.target), []).append(tool.name)
        return found

    def topics(self) -> dict[str, Agent]:
        """The agents that call a model."""
        return {name: agent for name, agent in self.offline.agents.items() if not agent.entry}

    def coverage_items(self) -> list[CoverageItem]:
        return [*self._topics.values(), *[_item(branch) for branch in self.offline.branches]]

    def reach(self, event: Event) -> None:
        if isinstance(event, BranchEvent):
            self.reached.add(_item(event.branch))
        elif event.agent in self._topics:
            self.reached.add(self._topics[event.agent])

    async def prompts(self, state: Values) -> dict[tuple[str, str], Prompt]:
        """The first prompt of each topic and phase, followed by its tools as sections."""
        runner, prompts = self.offline, {}
        state = self.completed(state)
        for name, agent in self.topics().items():
            for phase in PHASES if agent.staged else PHASES[:1]:
                try:
                    prompt = await runner.explain(agent=name, phase=phase, state=state, suffix="")
                except CuecardError:
                    raise
                except Exception as error:
                    raise ConfigError(
                        f"{agent.source}: the prompt of '{name}' cannot be built: {error!r}. "
                        "If it reads the state, give it some."
                    ) from error
                specs = [tool.spec for tool in await runner.tools(name, state=state)]
                sections = [
                    replace(s, text=s.text.replace(str(self.folder), "[folder]"))
                    if self.folder.name
                    else s
                    for s in (*prompt.redacted().sections, *tool_sections(prompt, specs))
                ]
                prompts[name, phase] = replace(prompt, sections=tuple(sections))
        return prompts

    def conditions(self, name: str) -> Iterator[Section]:
        """What only some states show of a script's topic, so that an edit to it is never missed."""
        for script, topic in self._blocks(name):
            where = script.source.where
            for under, text in _texts(topic.instructions):
                if under:
                    yield Section("conditional", where(text.at), f"{under}{text}")
            for tool in topic.tools.values():
                for guard in tool.guards:
                    rule = f"{tool.name} available when {guard.text}"
                    yield Section("guard", where(guard.at), rule)

    def placeholders(self, name: str) -> Iterator[Section]:
        """Those that can be edited and still give the same text, as when both values are empty."""
        agent = self.offline.agents[name]
        for key, optional, _ in _template(agent).placeholders:
            if optional:
                yield Section("placeholder", agent.source, f"{{{key}?}}")
        for script, topic in self._blocks(name):
            system = filter(None, [topic.system or script.system])
            for under, text in _texts([*system, *topic.instructions]):
                for part in [part for part in text.parts if not (under or isinstance(part, str))]:
                    yield Section("placeholder", script.source.where(text.at), f"{{!{part}}}")

    def _blocks(self, name: str) -> list[tuple[Script, Topic]]:
        return [(script, script.topics[name]) for script in self.scripts if name in script.topics]

    def completed(self, state: Values) -> Values:
        """With each key that an instruction needs and nothing gives, standing for itself."""
        agents, filled = self.offline.agents.values(), dict(state)
        given = {*state, *[key for agent in agents for key in agent.variables]}
        for agent in agents:
            for key, optional, _ in _template(agent).placeholders:
                if not optional and given.isdisjoint([key, key.partition(".")[0]]):
                    filled[key] = f"{{{key}}}"
        return filled


def _item(branch: Branch) -> CoverageItem:
    return CoverageItem(branch.kind, branch.agent, branch.label, str(branch.source))


def _texts(statements: Sequence[Statement], under: str = "") -> Iterator[tuple[str, Text]]:
    """Each piece of text, after the conditions that it depends on."""
    for step in statements:
        match step:
            case If(arms):
                for condition, body in arms:
                    yield from _texts(body, f"{under}[{condition.text}] ")
            case Call(target, _, then):
                yield from _texts(then, f"{under}[run {target}] ")
            case Collect(variable, message):
                yield f"{under}[collect {variable}] ", message
            case Text():
                yield under, step


def _template(agent: Agent) -> Template:
    text = agent.instruction
    text = text.append if isinstance(text, SystemPromptConfig) else text
    return Template(text if isinstance(text, str) else "")


def _tools_in_reach(hook: Any) -> list[Tool]:
    """No agent lists what a hook calls: those of its closure, its module and that one's imports."""
    with suppress(TypeError, ValueError):  # no hook, or not a plain function
        function = unwrap(getattr(hook, "func", hook))
        values = [*getclosurevars(function).nonlocals.values(), *function.__globals__.values()]
        values += [item for value in values if ismodule(value) for item in vars(value).values()]
        return [value for value in values if isinstance(value, Tool)]
    return []
