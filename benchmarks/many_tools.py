"""An MCP server with as many tools as its argument says. Each gives as many records as asked."""

import json
import sys

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

SCHEMA = {
    "type": "object",
    "properties": {
        "records": {"type": "integer", "description": "How many to return."},
        "order": {"enum": ["oldest", "newest"]},
        "fields": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["records"],
}


async def list_tools(context: object, request: object) -> types.ListToolsResult:
    return types.ListToolsResult(
        tools=[
            types.Tool(name=f"table_{n}", description=f"Reads table {n}.", input_schema=SCHEMA)
            for n in range(int(sys.argv[1]))
        ]
    )


async def call_tool(context: object, request: types.CallToolRequestParams) -> types.CallToolResult:
    count = (request.arguments or {})["records"]
    data = {"rows": [{"id": n, "name": "A lamp with a green shade"} for n in range(count)]}
    text = types.TextContent(text=json.dumps(data))
    return types.CallToolResult(content=[text], structured_content=data)


async def main() -> None:
    server = Server("tables", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)
