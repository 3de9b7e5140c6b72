"""Serves the built-in presets, and a folder of the user's templates, as MCP prompts."""

from functools import partial
from pathlib import Path
from socket import socket
from typing import Any, NamedTuple

import anyio
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import PromptsListChanged

from cuecard.context.folders import prompt_files
from cuecard.context.scanning import Scan, Watched
from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.prompt import presets
from cuecard.prompt.config import MCP_PROMPT_NAMES

POLL = 0.5  # seconds between looks at the folder
_OPTIONAL = {*presets.slots_in(presets.builtin("reason").text), "user_message"}


class _Template(NamedTuple):
    text: str
    description: str
    problem: str = ""  # given to whoever asks for it, so that no preset stands in unnoticed

    @property
    def arguments(self) -> list[types.PromptArgument]:
        return [
            types.PromptArgument(name=name, required=not optional and name not in _OPTIONAL)
            for name, optional in presets.slots_in(self.text).items()
        ]


def _templates(folder: Path | None, scan: Scan) -> dict[str, _Template]:
    templates = {
        served: _Template(presets.builtin(name).text, f"Cuecard's {name} preset.")
        for name, served in MCP_PROMPT_NAMES.items()
    }
    for file in prompt_files(scan, folder).values() if folder else ():
        try:
            document = scan.named(file)
            templates[file.stem] = _Template(document.body, document.text("description"))
        except ConfigError as error:
            templates[file.stem] = _Template("", str(error), problem=str(error))
    return templates


class PromptService:
    """A file named like a preset's prompt takes its place. Edits count at once."""

    def __init__(self, folder: Path | None = None) -> None:
        self._watched = Watched(partial(_templates, folder))
        self._watched.get()
        self._bus = InMemorySubscriptionBus()
        self.server: Server[Any] = Server(
            "cuecard",
            on_list_prompts=self._list,
            on_get_prompt=self._get,
            on_subscriptions_listen=ListenHandler(self._bus),
        )

    def _current(self) -> dict[str, _Template]:
        try:
            return self._watched.get()[0]
        except ConfigError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def _list(self, context: object, request: object) -> types.ListPromptsResult:
        prompts = [
            types.Prompt(name=name, description=found.description, arguments=found.arguments)
            for name, found in self._current().items()
        ]
        return types.ListPromptsResult(prompts=prompts)

    async def _get(
        self, context: object, request: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        name, templates = request.name, self._current()
        if not (template := templates.get(name)):
            hint = did_you_mean(name, templates)
            raise MCPError(types.INVALID_PARAMS, f"There is no prompt '{name}'.{hint}")
        if template.problem:
            raise MCPError(types.INTERNAL_ERROR, template.problem)
        values = {"agent_name": "Agent", **(request.arguments or {})}
        if missing := [a.name for a in template.arguments if a.required and a.name not in values]:
            raise MCPError(types.INVALID_PARAMS, f"'{name}' needs {', '.join(missing)}.")
        content = types.TextContent(text=presets.fill_text(template.text, values))
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=content)])

    async def _announce_edits(self) -> None:
        last = self._current()
        while True:
            await anyio.sleep(POLL)
            try:
                current = self._current()
            except MCPError:  # the folder is being replaced, perhaps
                continue
            if current != last:
                last = current
                await self._bus.publish(PromptsListChanged())

    async def serve(self, listener: socket | None = None) -> None:
        """Over standard input and output, or over HTTP on a loopback socket."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._announce_edits)
            if listener is None:
                async with stdio_server() as (incoming, outgoing):
                    options = self.server.create_initialization_options()
                    await self.server.run(incoming, outgoing, options)
            else:
                import uvicorn

                app = self.server.streamable_http_app(stateless_http=True)
                config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
                await uvicorn.Server(config).serve([listener])
            tasks.cancel_scope.cancel()
