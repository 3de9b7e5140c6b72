"""A tree of agents, resolved once: what each inherits, its tools, its sources, its model."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.events import Branch
from cuecard.core.keys import without_keys
from cuecard.core.prompts import Placement, Section
from cuecard.core.state import to_text
from cuecard.extensions.base import Extension
from cuecard.models import resolve_model
from cuecard.models.base import Model, ModelSettings
from cuecard.prompt.config import MCP_PROMPT_NAMES, SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent, AnyAgent
from cuecard.runtime.routing import delegate_to, name_of, transfer_to
from cuecard.runtime.variables import Variable, joined_variables
from cuecard.runtime.versions import version_of, written
from cuecard.tools.base import Tool
from cuecard.tools.shapes import Shape, answer_shape

if TYPE_CHECKING:
    from cuecard.context.mcp import McpPrompts

Text = Template | Section | Callable[[Any], Any]
_PRESETS = {*MCP_PROMPT_NAMES, *MCP_PROMPT_NAMES.values()}
_NO_SETTINGS = ModelSettings()


class Member:
    """An agent in its place in the tree."""

    def __init__(self, team: "Team", agent: AnyAgent, parent: "Member | None") -> None:
        self.team, self.agent, self.parent, self.name = team, agent, parent, agent.name
        self.lineage: list[Member] = [self, *(parent.lineage if parent else ())]
        self.settings: ModelSettings = self._inherited("settings") or _NO_SETTINGS
        authors = (m.agent for m in self.lineage if m.agent.instruction or m.agent.prompt_manager)
        self.config = _config_of(next(authors, agent))
        text, source = self.config.append, self.config.source
        self.instruction = (
            Template(text, source, lines=self.config.lines) if isinstance(text, str) else text
        )
        self.guidance: list[Text] = [
            Template(item, agent.source, "guidance") if isinstance(item, str) else item
            for item in agent.guidance_items
        ]
        self.has_computed_guidance = any(map(callable, self.guidance))
        self.placement: Placement = self._inherited("placement") or "auto"
        self.tools: dict[str, Tool] = {}

        if self.config.is_replacement:
            self.check_replaceable()
        elif (preset := self.config.preset) and not (
            preset in _PRESETS or self._inherited("prompt_server")
        ):
            raise self._error(
                f"has the preset '{preset}', which is not built in, and no prompt_server to "
                f"fetch it from.{did_you_mean(preset, MCP_PROMPT_NAMES)}"
            )

    def _inherited(self, field: str) -> Any:
        return next((value for m in self.lineage if (value := getattr(m.agent, field))), None)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.agent.source}: agent '{self.name}' {problem}")

    def check_replaceable(self) -> None:
        if problem := self.agent.replace_conflict(inherited_rules=bool(self._inherited("rules"))):
            raise self._error(problem)

    def check_shared_with(self, caller: "Member") -> None:
        if any(m.agent.rules and m not in self.lineage for m in caller.lineage):
            raise self._error(
                f"is a tool of two agents, and would not get the rules of '{caller.name}'. "
                "Give each its own, with dataclasses.replace(agent, name=...)."
            )

    def bind_tools(self) -> None:
        own = [t if isinstance(t, Tool) else delegate_to(t) for t in self.agent.converted_tools]
        explicit = {name_of(t.target) for t in own if t.spec.routes}
        automatic = [
            self.team[name].transfer for name in self._neighbours() if name not in explicit
        ]
        for item in (*own, *automatic):
            if item.name in self.tools:
                raise self._error(f"has two tools named '{item.name}'.")
            if item.target is not None:
                item = self.team[name_of(item.target)].described(item)
            self.tools[item.name] = item

    def described(self, route: Tool) -> Tool:
        """A tool that leads here, with this agent's description if it has none of its own."""
        default = self.agent.description or f"Hand over to {self.name}."
        return route if route.description else replace(route, description=default)

    @cached_property
    def transfer(self) -> Tool:
        """The automatic transfer to this agent, which all of its neighbours share."""
        return self.described(replace(transfer_to(self.name), source=self.agent.source))

    def _neighbours(self) -> Iterator[str]:
        if not self.agent.auto_transfer:
            return
        yield from (child.name for child in self.agent.sub_agents)
        if self.parent and self.agent in self.parent.agent.sub_agents:
            yield self.parent.name
            yield from (s.name for s in self.parent.agent.sub_agents if s is not self.agent)

    @property
    def named_model(self) -> str | Model | None:
        """With none, the keys in the environment choose. `explain` then needs no model."""
        if own := self.team.override or self._inherited("model"):
            return own
        return self.team.caller.named_model if self.team.caller else os.environ.get("CUECARD_MODEL")

    @cached_property
    def model(self) -> Model:
        return self.team.model(self.named_model)

    @cached_property
    def output(self) -> Shape | None:
        try:
            kind = self.agent.output_type
            return None if kind in (None, str) else answer_shape(kind)
        except TypeError as error:
            raise self._error(f"has an output_type that JSON cannot express: {error}") from None

    # These import late, so that an agent pays only for what it uses.

    @cached_property
    def rules(self) -> Extension | None:
        """Its own rules, after those of every agent above it."""
        if not (given := [rule for m in reversed(self.lineage) for rule in m.agent.rules]):
            return None
        if self.parent and not self.agent.rules:
            return self.parent.rules
        from cuecard.context.rules import Rules

        return Rules(given)

    @cached_property
    def mcp(self) -> Extension | None:
        if not self.agent.mcp_servers:
            return None
        from cuecard.context.mcp import McpServers

        return McpServers(self.agent.mcp_servers)

    @cached_property
    def prompt_server(self) -> "McpPrompts | None":
        if not self.agent.prompt_server:
            return self.parent.prompt_server if self.parent else None
        from cuecard.context.mcp import McpPrompts

        return McpPrompts(self.agent.prompt_server)

    @cached_property
    def extensions(self) -> list[Extension]:
        """Its own, with those that its flags stand for. A plan comes last in a prompt."""
        agent = self.agent
        found = [self.mcp]
        if agent.skills:
            from cuecard.context.skills import Skills

            found.append(Skills(agent.skills))
        found += self.rules, *agent.extensions
        if agent.staged or agent.planning:
            from cuecard.extensions.planning import Planning
            from cuecard.extensions.staging import Staging

            found.append(Staging() if agent.staged else Planning())
        if spare := self._inherited("fallback_model"):
            from cuecard.extensions.fallback import Fallback

            found.append(Fallback(spare))
        return [extension for extension in found if extension]

    def written(self) -> Iterator[str]:
        """What its authors wrote for its model."""
        agent, config = self.agent, self.config
        yield from (self.name, agent.fingerprint, self.placement, str(config.preset))
        yield from written([self.instruction, config.replace, *self.guidance, agent.memory])
        yield to_text([[t.name, t.description, t.spec.parameters] for t in self.tools.values()])
        yield to_text([self.output and self.output.schema, shown_settings(self.settings)])


class Team:
    """Every agent that a run can reach from `root`, by name."""

    def __init__(
        self, root: AnyAgent, model: str | Model | None = None, caller: Member | None = None
    ) -> None:
        self.override, self.caller = model, caller  # for a child turn, whose model it falls back on
        self.below = lru_cache(maxsize=128)(lambda agent, by: Team(agent, model, by))
        self.members: dict[str, Member] = {}
        self.variables: dict[str, Variable] = {}
        self._models: dict[str | None, Model] = caller.team._models if caller else {}
        self.root = self._add(root, None)
        pending = list(self.members.values())
        placed = {member.agent for member in pending}
        for member in pending:  # agents that only a tool names join below that tool's owner
            for item in member.agent.tools:
                target = item.target if isinstance(item, Tool) else item
                if isinstance(target, Agent) and not self._has(target):
                    known = len(self.members)
                    self._add(target, member)
                    pending += list(self.members.values())[known:]
                elif isinstance(target, Agent) and target not in placed:
                    self.members[target.name].check_shared_with(member)
        for member in pending:
            member.bind_tools()

    def _has(self, agent: AnyAgent) -> bool:
        return agent.name in self.members and self.members[agent.name].agent is agent

    def _add(self, agent: AnyAgent, parent: Member | None) -> Member:
        if other := self.members.get(agent.name):
            raise ConfigError(
                f"{agent.source}: the name '{agent.name}' is already taken by the agent at "
                f"{other.agent.source}. Each agent of a tree needs its own."
            )
        member = self.members[agent.name] = Member(self, agent, parent)
        if agent.variables:
            self.variables = joined_variables(self.variables, agent.variables)
        for child in agent.sub_agents:
            self._add(child, member)
        return member

    def __getitem__(self, name: str) -> Member:
        if name not in self.members:
            hint = did_you_mean(name, self.members) or f" There are: {', '.join(self.members)}."
            raise ConfigError(f"{self.root.agent.source}: there is no agent '{name}'.{hint}")
        return self.members[name]

    def model(self, choice: str | Model | None) -> Model:
        if isinstance(choice, Model):
            return choice
        if choice not in self._models:
            self._models[choice] = resolve_model(choice)
        return self._models[choice]

    def version(self, extensions: Sequence[Extension], settings: ModelSettings | None) -> str:
        """With what a runner or a run adds. Extensions are asked each time, as files can change."""
        fixed, own = self._written
        added = [text for extension in (*own, *extensions) for text in extension.fingerprint()]
        changed = shown_settings(settings) if settings else None
        return version_of((fixed, *added, *[to_text(changed)] * bool(changed)))

    @cached_property
    def _written(self) -> tuple[str, list[Extension]]:
        members = self.members.values()
        texts = tuple([text for member in members for text in member.written()])
        return version_of(texts), list({e: None for member in members for e in member.extensions})

    def branches(self) -> list[Branch]:
        """Every way that a conversation can go."""
        found: list[Branch] = []
        for member in self.members.values():
            found += member.agent.branches
            for item in member.tools.values():
                found += filter(
                    None, (route_branch(member.name, item), guard_branch(member.name, item))
                )
        return list(dict.fromkeys(found))


def route_branch(agent: str, item: Tool) -> Branch | None:
    if item.target is None:
        return None
    return Branch(
        "delegation" if item.delegates else "transition", agent, name_of(item.target), item.source
    )


def guard_branch(agent: str, item: Tool) -> Branch | None:
    return Branch("guard", agent, item.name, item.source) if item.when else None


def _config_of(agent: AnyAgent) -> SystemPromptConfig:
    given = agent.prompt_manager.get_prompt if agent.prompt_manager else agent.instruction
    config = given if isinstance(given, SystemPromptConfig) else SystemPromptConfig(append=given)
    return config if config.source else replace(config, source=agent.source)


def changed_settings(settings: ModelSettings) -> dict[str, Any]:
    """Those that differ from their defaults."""
    if settings is _NO_SETTINGS:
        return {}
    pairs = msgspec.structs.asdict(settings).items()
    return {name: value for name, value in pairs if value != getattr(_NO_SETTINGS, name)}


def shown_settings(settings: ModelSettings) -> dict[str, Any]:
    """Those, as they may be stored: `extra` can hold a key, such as an MCP server's token."""
    changed = changed_settings(settings)
    return changed | {"extra": without_keys(settings.extra)} if settings.extra else changed


def overridden(settings: ModelSettings, by: ModelSettings) -> ModelSettings:
    if not isinstance(by, ModelSettings):
        raise ConfigError(f"A run takes a ModelSettings as its settings, not {by!r:.80}.")
    return msgspec.structs.replace(settings, **changed_settings(by))
