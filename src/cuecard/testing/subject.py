"""The agent under test: its tools and actions, and what the scenarios reached of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import getclosurevars, ismodule, unwrap
from typing import Any

import msgspec

from cuecard.core.events import Branch, BranchEvent, Event
from cuecard.core.keys import without_keys
from cuecard.core.state import to_json
from cuecard.models.base import ModelSettings
from cuecard.runtime.agent import Agent
from cuecard.runtime.routing import name_of
from cuecard.runtime.runner import Runner
from cuecard.script import ActionTool, BindingTool, ScriptAgent
from cuecard.testing.format import Values
from cuecard.testing.results import CoverageItem
from cuecard.testing.scripted import ScriptedModel
from cuecard.tools.base import Tool

USER = "tester"
_HOOKS = ("check_input", "before_reasoning", "guidance", "check_answer", "after_reasoning")


def is_built_in(tool: Tool | None) -> bool:
    """Those of plans, skills and rules. They change the prompt and nothing else."""
    module = getattr(tool and tool.function, "__module__", None) or ""
    return module.startswith(("cuecard.extensions", "cuecard.context"))


def mock_names(tool: Tool) -> Sequence[str]:
    """A script's tool is never mocked itself: its action is, so that its `set`s still run."""
    if isinstance(tool, ActionTool):
        return [*tool.action.names, tool.name]
    return () if isinstance(tool, BindingTool) or tool.target else [tool.name]


def _inherited(agents: Mapping[str, Agent], field: str) -> dict[str, Any]:
    """Of each agent that has one, its own value or that of the agent above it."""
    found: dict[str, Any] = {}
    for name, agent in agents.items():  # each comes after the one above it
        if value := getattr(agent, field):
            found[name] = value
        targets = [getattr(tool, "target", tool) for tool in agent.tools]
        for below in [*agent.sub_agents, *targets] if name in found else ():
            if isinstance(below, Agent):
                found.setdefault(below.name, found[name])
    return found


def named_models(agents: Mapping[str, Agent]) -> dict[str, str]:
    """The model that each agent names or inherits. What the environment says is left out."""
    models = _inherited(agents, "model").items()
    return {name: model if isinstance(model, str) else model.name for name, model in models}


class Subject:
    def __init__(self, agent: Agent) -> None:
        self._runner = Runner(agent, user_id=USER, model=ScriptedModel())  # which needs no key
        self.agent, self.agents = agent, self._runner.agents
        self.models = named_models(self.agents)
        self.variables = {name for one in self.agents.values() for name in one.variables}
        self.tools: dict[str, list[Tool]] = {}  # by agent
        self.reached: set[CoverageItem] = set()
        self._topics = {
            name: CoverageItem("topic", name, "", str(topic.source))
            for name, topic in self.topics().items()
        }

    async def list_tools(self) -> None:
        """Fill `tools`. Some come from MCP servers, so it is not done until it is needed."""
        if not self.tools:
            self.tools = {name: await self._runner.tools(name) for name in self.agents}

    @cached_property
    def setups(self) -> dict[str, Values]:
        """Each agent's model, placement and settings, which a scripted model takes no notice of."""
        placements, settings = (_inherited(self.agents, key) for key in ("placement", "settings"))
        defaults = msgspec.json.decode(to_json(ModelSettings()))
        found = {}
        for name in self.agents:
            own = without_keys(msgspec.json.decode(to_json(settings.get(name, {}))))
            found[name] = {
                "model": self.models.get(name, "none is named"),
                "placement": placements.get(name, "auto"),
                **{key: value for key, value in own.items() if value != defaults.get(key)},
            }
        return found

    def _all_tools(self) -> Iterator[Tool]:
        for name, agent in self.agents.items():
            yield from self.tools[name]
            if isinstance(agent, ScriptAgent):
                yield from agent.actions.values()
                continue
            for hooks in [getattr(agent, key) for key in _HOOKS]:
                for hook in hooks if isinstance(hooks, list | tuple) else [hooks]:
                    yield from _tools_in_reach(hook)

    @cached_property
    def callable(self) -> dict[str, set[str]]:
        """Each name that can be called, with the names of its arguments."""
        found: dict[str, set[str]] = defaultdict(set)
        for tool in self._all_tools():
            found[tool.name].update(tool.parameters.get("properties", ()))
            found[tool.name].update(tool.action.inputs if isinstance(tool, ActionTool) else ())
        return dict(found)

    def parameters(self, name: str) -> list[Mapping[str, Any]]:
        """The schema of each tool with this name."""
        return [tool.parameters for tool in self._all_tools() if tool.name == name]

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
        for tool in self.tools.get(topic, ()):
            if tool.spec.routes:
                found.setdefault(name_of(tool.target), []).append(tool.name)
        return found

    def topics(self) -> dict[str, Agent]:
        """The agents that call a model."""
        return {name: agent for name, agent in self.agents.items() if not agent.entry}

    def coverage_items(self) -> list[CoverageItem]:
        return [*self._topics.values(), *[_item(branch) for branch in self._runner.branches]]

    def reach(self, event: Event) -> None:
        if isinstance(event, BranchEvent):
            self.reached.add(_item(event.branch))
        elif event.agent in self._topics:
            self.reached.add(self._topics[event.agent])


def _item(branch: Branch) -> CoverageItem:
    return CoverageItem(branch.kind, branch.agent, branch.label, str(branch.source))


def _tools_in_reach(hook: Any) -> list[Tool]:
    """No agent lists what a hook calls: those of its closure, its module and that one's imports."""
    with suppress(TypeError, ValueError):  # no hook, or not a plain function
        function = unwrap(getattr(hook, "func", hook))
        values = [*getclosurevars(function).nonlocals.values(), *function.__globals__.values()]
        values += [item for value in values if ismodule(value) for item in vars(value).values()]
        return [value for value in values if isinstance(value, Tool)]
    return []
