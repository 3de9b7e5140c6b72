"""What a compiled script says about itself, for tools that test or inspect an agent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cuecard.core.prompts import Section
from cuecard.runtime.agent import Agent
from cuecard.script.tree import Action, Call, Collect, If, Script, Statement, Text, Topic
from cuecard.tools.base import Tool


@dataclass(frozen=True, kw_only=True, eq=False)
class ActionTool(Tool):
    """Runs a declared action. This is the tool to mock, so that the script's `set`s still run."""

    action: Action


@dataclass(frozen=True, kw_only=True, eq=False)
class BindingTool(Tool):
    """An entry of `reasoning.actions`. It calls `action`, if it has one, through its own tool."""

    action: Action | None


@dataclass(frozen=True, kw_only=True, eq=False)
class ScriptAgent(Agent):
    """One topic of a script or, with no `topic`, the root above them."""

    script: Script
    topic: Topic | None = None
    actions: Mapping[str, ActionTool] = field(default_factory=dict)  # the topic's, by name

    def conditions(self) -> Iterator[Section]:
        """The texts and guards that only some states show, each with its condition."""
        if self.topic is None:
            return
        where = self.script.source.where
        for under, text in _texts(self.topic.instructions):
            if under:
                yield Section("conditional", where(text.at), f"{under}{text}")
        for tool in self.topic.tools.values():
            for guard in tool.guards:
                yield Section("guard", where(guard.at), f"{tool.name} available when {guard.text}")

    def placeholders(self) -> Iterator[Section]:
        """Those of the texts that every state shows."""
        if self.topic is None:
            return
        system = filter(None, [self.topic.system or self.script.system])
        for under, text in _texts([*system, *self.topic.instructions]):
            for part in () if under else text.placeholders:
                yield Section("placeholder", self.script.source.where(part.at), str(part))


def _texts(statements: Sequence[Statement], under: str = "") -> Iterator[tuple[str, Text]]:
    """Each piece of text, after the conditions that it depends on."""
    for step in statements:
        match step:
            case If(arms):
                for condition, body in arms:
                    yield from _texts(body, f"{under}[{condition.text}] ")
            case Call(target, then=then):
                yield from _texts(then, f"{under}[run {target}] ")
            case Collect(variable, message, keyword):
                yield f"{under}[{keyword} {variable}] ", message
            case Text():
                yield under, step
