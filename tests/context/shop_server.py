"""An MCP server for the tests, on the official SDK. Its lists come one item a page.

Arguments: `old` refuses the newer protocol, `tasks` makes `hang` run only as a task, and a number
is a port to serve HTTP on.
"""

import json
import os
import socket
import sys
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import PromptsListChanged, ToolsListChanged

OLD = "old" in sys.argv
TOOLS = ["whoami", "add", "grow", "die", "hang", "refuse", "picture", "a.b", "a/b", "9" + "x" * 80]
PROMPTS = {
    "default_reason_prompt": ["user_message", "user_instructions", "memory"],
    "plain": [],
    "haiku": ["count!"],
}
seen = {"gets": 0, "cancelled": 0, "edition": 1}
bus = InMemorySubscriptionBus()


def page(items, request):
    at = int((request and request.cursor) or 0)
    return items[at : at + 1], str(at + 1) if at + 1 < len(items) else None


def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **more)


async def list_tools(context, request):
    names, cursor = page(TOOLS, request)
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
    if "tasks" in sys.argv and names == ["hang"]:
        tools[0].execution = types.ToolExecution(task_support="required")
    return types.ListToolsResult(tools=tools, next_cursor=cursor)


async def call_tool(context, request):
    match request.name:
        case "whoami":
            headers = dict(context.request.headers) if context.request else {}
            facts = {"pid": os.getpid(), "env": dict(os.environ), "headers": headers, **seen}
            return text(json.dumps(facts))
        case "add":
            return text(request.arguments["a"] + request.arguments["b"])
        case "grow":
            TOOLS.insert(0, "extra")
            seen["edition"] += 1
            if OLD:
                await context.session.send_tool_list_changed()
            await bus.publish(ToolsListChanged())
            await bus.publish(PromptsListChanged())
        case "die":
            os._exit(1)
        case "hang":
            try:
                await anyio.sleep_forever()
            finally:
                seen["cancelled"] += 1
        case "refuse":
            return text("Out of stock.", is_error=True)
        case "picture":
            return types.CallToolResult(
                content=[types.ImageContent(data="", mime_type="image/png")]
            )
    return text(request.name)


async def list_prompts(context, request):
    names, cursor = page(list(PROMPTS), request)
    declared = [
        types.PromptArgument(name=name.rstrip("!"), required=name.endswith("!"))
        for name in PROMPTS[names[0]]
    ]
    prompts = [types.Prompt(name=names[0], arguments=declared)]
    return types.ListPromptsResult(prompts=prompts, next_cursor=cursor)


async def get_prompt(context, request):
    seen["gets"] += 1
    said = f"{request.name} {{v}}{seen['edition']} {json.dumps(request.arguments or {})}"
    message = types.PromptMessage(role="user", content=types.TextContent(text=said))
    return types.GetPromptResult(messages=[message])


async def refuse_discovery(context, request):
    raise MCPError(types.METHOD_NOT_FOUND, "Method not found")


server = Server(
    "shop",
    instructions="Check the stock first.",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_prompts=list_prompts,
    on_get_prompt=get_prompt,
    on_subscriptions_listen=ListenHandler(bus),
)
if OLD:
    server.add_request_handler("server/discover", types.RequestParams, refuse_discovery)


async def main():
    if Path("broken").exists():
        sys.exit(f"No database at {os.environ.get('TOKEN')}")
    if port := next(filter(str.isdigit, sys.argv), None):
        import uvicorn

        listener = socket.create_server(("127.0.0.1", int(port)))
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        await uvicorn.Server(config).serve([listener])
        return
    print("A banner, as careless servers print.", flush=True)
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as streams:
        if OLD:
            await serve_loop(server, *streams, lifespan_state={}, init_options=options)
        else:
            await server.run(*streams, options)
    if "stubborn" in sys.argv:
        await anyio.sleep(60)


anyio.run(main)
