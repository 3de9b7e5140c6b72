"""The tools of MCP servers as an agent's own, and the instructions that those servers publish."""

import asyncio
import base64
import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from cuecard.context.mcp.config import Server, read_servers
from cuecard.context.mcp.connection import McpError, all_pages, connection_to, text_of
from cuecard.context.notices import report_once
from cuecard.core.errors import ToolError
from cuecard.core.listings import ListedTool, Listing, current_listings, saved_listing
from cuecard.core.messages import Image, Pdf
from cuecard.core.prompts import Section
from cuecard.core.state import to_text
from cuecard.extensions.base import Extension, Parts
from cuecard.tools.base import Arguments, Tool, ToolContext, ToolInterruptedError, ToolOutput
from cuecard.tools.results import label_of, media_of, output_with
from cuecard.tools.shapes import lenient_shape

if TYPE_CHECKING:
    from mcp import Client, types


class _Offer(NamedTuple):
    listing: Listing
    tasks: list[str]  # tools that run only as MCP tasks, so that a plain call would fail


class McpServers(Extension):
    """The usual `mcpServers` mapping, or the path of a JSON file with one.

    `confirm` and `prefix` turn those keys on for every entry.
    """

    def __init__(self, config: Any, *, confirm: bool = False, prefix: bool = False) -> None:
        servers = config._servers if isinstance(config, McpServers) else read_servers(config)
        self._servers: list[Server] = [
            replace(server, confirm=server.confirm or confirm, prefix=server.prefix or prefix)
            for server in servers
        ]
        self._last: tuple[list[_Offer], list[Tool], list[Section]] = [], [], []
        self._down: set[str] = set()  # servers that a saved listing has had to stand in for

    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        for server in self._servers:
            report_once(ctx, "mcp", server.problems)
        offers = await asyncio.gather(*[self._offer_of(server, ctx) for server in self._servers])
        for server, offer in zip(self._servers, offers, strict=True):
            left_out = [
                f"MCP server '{server.name}': '{name}' is left out, since it runs only as a task."
                for name in offer.tasks
            ]
            report_once(ctx, "mcp", left_out)
        if offers != (last := self._last)[0]:
            last = self._last = offers, self._tools(offers), self._instructions(offers)
        parts.tools += last[1]
        parts.rules += last[2]

    async def _offer_of(self, server: Server, ctx: ToolContext) -> _Offer:
        saved, warn = saved_listing(server.name), partial(ctx.notice, "mcp")
        if saved and (server.address.url or server.unset or server.name in self._down):
            return _Offer(saved, [])
        try:
            offer = await connection_to(server).recall("tools", _offer, warn)
        except McpError as error:
            if not saved:
                raise
            self._down.add(server.name)
            warn(f"{error} The scenario's listing of it is used.")
            return _Offer(saved, [])
        if listings := current_listings.get():
            listings.seen[server.name] = offer.listing
        return offer

    def _tools(self, offers: list[_Offer]) -> list[Tool]:
        listed = [
            (server, offered)
            for server, offer in zip(self._servers, offers, strict=True)
            for offered in offer.listing.tools
        ]
        shared = Counter([offered.name for _, offered in listed])
        wanted = [
            f"{server.name}_" * (server.prefix or shared[offered.name] > 1) + offered.name
            for server, offered in listed
        ]
        plain = Counter(map(_portable, wanted))
        tools = []
        for name, (server, offered) in zip(wanted, listed, strict=True):
            if len(name := _portable(name)) > 64 or (plain[name] > 1 and name != offered.name):
                name = f"{name[:55]}_{crc32(f'{server.name} {offered.name}'.encode()):08x}"
            tools.append(_tool(name, server, offered))
        return tools

    def _instructions(self, offers: list[_Offer]) -> list[Section]:
        return [
            Section(
                "mcp_instructions",
                f"MCP server '{server.name}'",
                f"## From the MCP server '{server.name}', about its tools\n{text}",
            )
            for server, offer in zip(self._servers, offers, strict=True)
            if server.instructions and (text := offer.listing.instructions)
        ]


async def _offer(client: "Client") -> _Offer:
    """In order of name, since a reordered list of tools would empty the provider's cache."""
    tools = await all_pages(client.list_tools, "tools") if client.server_capabilities.tools else []
    by_name = {offered.name: offered for offered in tools}
    tasks = [t.name for t in tools if t.execution and t.execution.task_support == "required"]
    plain = [_listed(by_name[name]) for name in sorted(by_name.keys() - tasks)]
    return _Offer(Listing(plain, (client.instructions or "").strip()), tasks)


def _listed(offered: "types.Tool") -> ListedTool:
    read_only = bool(offered.annotations and offered.annotations.read_only_hint)
    description = offered.description or offered.title or ""
    return ListedTool(offered.name, description, offered.input_schema, read_only)


def _portable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", name)


def _tool(name: str, server: Server, offered: ListedTool) -> Tool:
    async def run(arguments: Arguments, context: ToolContext) -> str | ToolOutput:
        try:
            result = await connection_to(server).ask(
                lambda client: client.call_tool(offered.name, arguments), repeatable=False
            )
        except McpError as error:
            if error.maybe_ran:
                caution = "The call was interrupted. It may have had effects."
                raise ToolInterruptedError(f"{error} {caution}") from None
            raise ToolError(str(error)) from None
        output = _output(result)
        if result.is_error:
            raise ToolError(output.text or "the tool failed, and did not say why.")
        return output if output.images or output.pdfs else output.text

    schema = {"type": "object", "properties": {}} | offered.parameters
    return Tool(
        name=name,
        description=offered.description,
        parameters=schema,
        parse=lenient_shape(schema, msgspec.json.Decoder(Arguments).decode).parse,
        run=run,
        confirm=server.confirm,
        read_only=offered.read_only,
        source=f"MCP server '{server.name}'",
    )


def _output(result: "types.CallToolResult") -> ToolOutput:
    texts: list[str] = []
    media: list[Image | Pdf] = []
    for block in result.content:
        resource = getattr(block, "resource", None)
        encoded = getattr(block, "data", None) or getattr(resource, "blob", "")
        text = text_of(block)
        with suppress(ValueError):  # audio and the like keep the label that says what they are
            data = base64.b64decode(encoded)
            if found := media_of(data):
                media.append(found)
                text = label_of(media)
            elif data and resource:
                text = data.decode()
        texts.append(text)
    if (data := result.structured_content) is not None and not _repeats(data, texts):
        texts.append(to_text(data))
    return output_with("\n".join(texts), media)


def _repeats(data: Any, texts: list[str]) -> bool:
    """Servers are meant to send structured content as text too, and some wrap it in "result"."""
    values: list[Any] = list(texts)
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(text)
    forms = [*texts, *values, texts, values]
    return data in forms or data in [{"result": form} for form in forms]
