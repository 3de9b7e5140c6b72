"""Prompts from an MCP server: as an agent's presets, or as its instruction."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from cuecard.context.mcp.config import read_server
from cuecard.context.mcp.connection import all_pages, connection_to, text_of
from cuecard.context.notices import report_once
from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.functions import MaybeAwaitable, settle
from cuecard.core.prompts import SEPARATOR, Section
from cuecard.core.state import to_text
from cuecard.prompt.config import BasePromptManager, ReadonlyContext
from cuecard.tools.base import ToolContext

if TYPE_CHECKING:
    from mcp import Client, types

Values = Mapping[str, Any]


class McpPrompts:
    """The prompts of one server, named by a URL, a command line or a JSON entry."""

    def __init__(self, spec: Any) -> None:
        self._server = read_server(spec)

    async def get(
        self, context: ReadonlyContext, name: str, arguments: Values
    ) -> tuple[Section, Collection[str]]:
        """The prompt `name`, and which of `arguments` it declares and so was given."""
        warn: Callable[[str], None] = partial(logging.getLogger("cuecard").warning, "%s")
        if isinstance(context, ToolContext):
            warn = partial(context.notice, "mcp")
            report_once(context, "mcp", self._server.problems)
        connection, source = connection_to(self._server), f"MCP server '{self._server.name}'"
        prompts = await connection.recall("prompts", _listed, warn)
        if name not in prompts:
            hint = did_you_mean(name, prompts) or f" It has: {', '.join(prompts) or 'none'}."
            raise ConfigError(f"{source} has no prompt '{name}'.{hint}")
        declared = prompts[name].arguments or []
        if missing := [a.name for a in declared if a.required and a.name not in arguments]:
            raise ConfigError(
                f"{source} needs {', '.join(missing)} for its prompt '{name}'. "
                f"Give it with McpPromptManager(server, '{name}', arguments={{...}})."
            )
        sent = {a.name: to_text(arguments[a.name]) for a in declared if a.name in arguments}

        async def fetch(client: "Client") -> Section:
            messages = (await client.get_prompt(name, sent)).messages
            text = SEPARATOR.join([text_of(message.content) for message in messages])
            return Section("preset", f"{source}, prompt '{name}'", text.strip())

        # Text made for other arguments is never reused: it may hold another user's words.
        return await connection.recall((name, *sent.items()), fetch, warn), sent.keys()


async def _listed(client: "Client") -> "dict[str, types.Prompt]":
    if not client.server_capabilities.prompts:
        return {}
    return {prompt.name: prompt for prompt in await all_pages(client.list_prompts, "prompts")}


class McpPromptManager(BasePromptManager):
    """The instruction is a server's prompt. `arguments` may be a function of the context."""

    def __init__(
        self,
        server: Any,
        name: str,
        arguments: Values | Callable[[ReadonlyContext], MaybeAwaitable[Values]] | None = None,
    ) -> None:
        self._prompts, self._name, self._arguments = McpPrompts(server), name, arguments or {}

    async def get_prompt(self, context: ReadonlyContext) -> Section:
        given = self._arguments
        values: Values = await settle(given(context)) if callable(given) else given
        offered = {"user_message": context.user_content, **values}
        section, used = await self._prompts.get(context, self._name, offered)
        if unknown := [key for key in values if key not in used]:
            raise ConfigError(f"{section.source}: has no argument {', '.join(unknown)}.")
        return Section("instruction", section.source, section.text)
