"""The agent under test: its runners, its tools and actions, its prompts, and what was reached."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.events import BranchEvent, Event
from cuecard.core.files import read_text
from cuecard.core.prompts import Prompt
from cuecard.models.base import Model
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.routing import name_of
from cuecard.runtime.runner import PHASES, Runner
from cuecard.script.tree import Action, Script, Topic
from cuecard.testing.format import Values
from cuecard.testing.results import Way
from cuecard.testing.scripted import ScriptedModel
from cuecard.testing.snapshots import tool_sections
from cuecard.tools.base import Tool, ToolContext

USER = "tester"


class ScriptAction(NamedTuple):
    script: Script
    topic: Topic
    action: Action

    @property
    def name(self) -> str:
        return self.action.name

    @property
    def names(self) -> list[str]:
        """What a mock can call it: its own name, or its target's."""
        target = self.action.target
        return [name for name in (self.name, target, target.partition("://")[2]) if name]

    async def give(self, value: Any, context: ToolContext) -> Any:
        """A mock's value as the action's outputs, converted as those of a real one are."""
        from cuecard.script.actions import bind

        if not isinstance(value, dict):
            value = {} if value is None else {next(iter(self.action.outputs), "result"): value}
        return await bind(self.action, self.script.source, {self.name: value}, False).run(
            {}, context
        )


class Subject:
    def __init__(self, agent: Agent, file: str, model: str | Model | None = None) -> None:
        self.agent, self.file, self.model = agent, file, model
        self.folder = Path(os.path.abspath(file)).parent
        self.no_model = ScriptedModel()  # it is never called, and needs no key
        self.offline = Runner(agent, user_id=USER, model=self.no_model)
        self.reached: set[Way] = set()
        self._topics = {name: Way("topic", name, "", a.source) for name, a in self.topics().items()}
        self.tools: dict[str, list[Tool]] = {}  # by agent
        self.scripts: list[Script] = []
        self.actions: dict[str, ScriptAction] = {}  # by source, which their tools carry
        self._bindings: dict[str, str] = {}  # a script's tools by source, and what each stands for
        for source in {agent.source.rpartition(":")[0] for agent in self.offline.agents.values()}:
            if source.lower().endswith(".agent"):
                self._read_script(source)

    def _read_script(self, file: str) -> None:
        from cuecard.script import parse

        self.scripts.append(script := parse(read_text(file), file))
        for topic in script.topics.values():
            for action in topic.actions.values():
                self.actions[script.source.where(action.at)] = ScriptAction(script, topic, action)
            for binding in topic.tools.values():
                self._bindings[script.source.where(binding.at)] = binding.call.target.namespace

    @cached_property
    def live(self) -> Runner:
        return Runner(self.agent, user_id=USER, model=self.model)

    def mock_names(self, tool: Tool) -> Sequence[str]:
        """A script's tool is never mocked itself: its action is, so that its `set`s still run."""
        if action := self.actions.get(tool.source):
            return [*action.names, tool.name]
        return () if tool.source in self._bindings or tool.target else [tool.name]

    async def list_tools(self) -> None:
        """Fill `tools`. Some come from MCP servers, so it is not done until it is needed."""
        if not self.tools:
            self.tools = {name: await self.offline.tools(name) for name in self.offline.agents}

    def tool_names(self) -> tuple[set[str], set[str]]:
        """The names that can be called, and those that can be mocked."""
        tools = [tool for own in self.tools.values() for tool in own]
        called = {tool.name for tool in tools} | {action.name for action in self.actions.values()}
        mocked = {name for action in self.actions.values() for name in action.names}
        mocked |= {
            t.name for t in tools if self.mock_names(t) or self._bindings.get(t.source) == "actions"
        }
        return called, mocked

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

    def outputs_of(self, name: str) -> list[str]:
        return [out for a in self.actions.values() if name in a.names for out in a.action.outputs]

    def ways(self) -> list[Way]:
        return [*self._topics.values(), *[Way(*astuple(b)) for b in self.offline.branches]]

    def reach(self, event: Event) -> None:
        if isinstance(event, BranchEvent):
            self.reached.add(Way(*astuple(event.branch)))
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

    def completed(self, state: Values) -> Values:
        """With each key that an instruction needs and nothing gives, standing for itself."""
        agents, filled = self.offline.agents.values(), dict(state)
        given = {*state, *[key for agent in agents for key in agent.variables]}
        for agent in agents:
            text = agent.instruction
            text = text.append if isinstance(text, SystemPromptConfig) else text
            for key, optional, _ in Template(text).placeholders if isinstance(text, str) else ():
                if not optional and given.isdisjoint([key, key.partition(".")[0]]):
                    filled[key] = f"{{{key}}}"
        return filled
