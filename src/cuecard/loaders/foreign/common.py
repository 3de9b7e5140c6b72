"""What the translations share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from cuecard.core.errors import ConfigError
from cuecard.core.files import Diagnostic
from cuecard.core.messages import AssistantMessage
from cuecard.core.yaml_reader import Node
from cuecard.runtime.agent import Agent
from cuecard.tools.base import ToolContext

_PROVIDERS = {"gpt": "openai", "o1": "openai", "o3": "openai", "o4": "openai"} | {
    "claude": "anthropic",
    "gemini": "gemini",
}
_PREFIXES = {"google": "gemini", "ollama_chat": "ollama", "vertex_ai": "vertex"}


class Translation(NamedTuple):
    root: Node  # a mapping with Cuecard's keys
    product: str = ""
    finish: Callable[[Agent], Agent] = lambda agent: agent  # adds what no key can say

    def naming_product(self, error: Diagnostic) -> Diagnostic:
        if self.product in error.message:
            return error
        return structs.replace(
            error, message=f"{error.message} (Read as a file of {self.product}.)"
        )


def text_at(node: Node, key: str) -> str:
    found = node.get(key)
    return found.value if found and isinstance(found.value, str) else ""


def items_at(node: Node, key: str) -> list[Node]:
    found = node.get(key)
    return [] if not found else found.value if isinstance(found.value, list) else [found]


def model_name(name: str) -> str:
    """`gpt-4o` or LiteLLM's `openai/gpt-4o` as Cuecard writes it."""
    provider, slash, rest = name.partition("/")
    if slash and ":" not in provider:
        return f"{_PREFIXES.get(provider, provider)}:{rest}"
    maker = _PROVIDERS.get(name.partition("-")[0].lower())
    return f"{maker}:{name}" if maker and ":" not in name else name


@dataclass(frozen=True)
class AfterAnswer:
    """A hook that keeps an agent's answer in the state, and starts the next step."""

    key: str = ""
    then: str = ""

    def __call__(self, ctx: ToolContext) -> None:
        if self.key:
            answers = (m for m in reversed(ctx.session.messages) if isinstance(m, AssistantMessage))
            ctx.state[self.key] = next(answers).text
        if self.then:
            ctx.transfer(self.then)


def in_sequence(agent: Agent) -> Agent:
    """Each turn passes through all of its sub-agents, in their order."""
    if not agent.sub_agents:
        raise ConfigError("A sequence needs sub_agents.")
    steps = []
    for step, following in zip(agent.sub_agents, [*agent.sub_agents[1:], None], strict=True):
        hook = step.after_reasoning or AfterAnswer()
        if step.sub_agents or not isinstance(hook, AfterAnswer):
            raise ConfigError(
                f"The step '{step.name}' has sub-agents or hooks of its own. "
                "Write this sequence in Python, with ctx.run."
            )
        hook = replace(hook, then=following.name if following else "")
        steps.append(replace(step, after_reasoning=hook, auto_transfer=False, sticky=False))
    return replace(agent, sub_agents=steps, entry=steps[0].name, auto_transfer=False)
