"""The protocol between the loop and whatever adds to a prompt from outside the agent."""

from collections.abc import Collection, Mapping
from typing import Protocol

from cuecard.core.prompts import Section
from cuecard.extensions.base import Extension
from cuecard.extensions.base import Parts as Parts
from cuecard.tools.base import ToolContext

Source = Extension


class PromptServer(Protocol):
    """Where presets come from when an agent names a server."""

    async def get(
        self, context: ToolContext, name: str, arguments: Mapping[str, str]
    ) -> tuple[Section, Collection[str]]:
        """The prompt `name`, and which of `arguments` it declares and so was given."""
