"""The protocol between the loop and whatever adds to a prompt from outside the agent."""

from collections.abc import Collection, Mapping
from typing import Protocol

from msgspec import Struct

from cuecard.core.prompts import Section
from cuecard.tools.base import Arguments, Tool, ToolContext


class Parts(Struct):
    """What the sources add to one model call. Reuse `Section` and `Tool` objects between calls."""

    skills: list[Section] = []  # for the preset's {{skills}} slot
    rules: list[Section] = []  # always on
    context: list[Section] = []  # what changes during a session
    tools: list[Tool] = []


class Source:
    """Serves many sessions at once, so what it remembers of one goes in `context.notes`."""

    async def contribute(self, context: ToolContext, parts: Parts) -> None:
        """Add sections and tools for the next model call. `explain` calls this too."""

    def hold(self, context: ToolContext, tool: Tool, arguments: Arguments) -> str | None:
        """See a call before it runs. To stop it, return the reason that the model is given."""
        return None


class PromptServer(Protocol):
    """Where presets come from when an agent names a server."""

    async def get(
        self, context: ToolContext, name: str, arguments: Mapping[str, str]
    ) -> tuple[Section, Collection[str]]:
        """The prompt `name`, and which of `arguments` it declares and so was given."""
