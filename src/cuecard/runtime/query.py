"""One call from a prompt to an answer's events."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuecard.core.events import AnyEvent
from cuecard.models.base import Model
from cuecard.prompt.config import InstructionProvider, SystemPromptConfig
from cuecard.runtime.agent import Agent
from cuecard.runtime.options import Messages
from cuecard.runtime.runner import Runner
from cuecard.tools.base import Tool


@dataclass(frozen=True)
class AgentOptions:
    system_prompt: str | InstructionProvider | SystemPromptConfig | None = None
    model: str | Model | None = None
    tools: Sequence[Callable[..., Any] | Tool] = ()
    state: Mapping[str, Any] | None = None
    prompt_server: Any = None
    mcp_servers: Any = None


def query(prompt: Messages, options: AgentOptions | None = None) -> AsyncGenerator[AnyEvent, None]:
    """Take one turn in a fresh session. `system_prompt` is the agent's `instruction`."""
    options = options or AgentOptions()
    agent = Agent(
        "Agent",
        options.system_prompt,
        model=options.model,
        tools=options.tools,
        prompt_server=options.prompt_server,
        mcp_servers=options.mcp_servers,
        source="AgentOptions",
    )
    return Runner(agent).stream(prompt, state=options.state)
