"""Loopback servers, and a conversation held with a model directly."""

from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from cuecard.core.messages import AssistantMessage, Message, ToolResult, ToolSpec, UserMessage
from cuecard.models import Request, resolve_model
from tests.models.strict import StrictProvider, sse

KEY = "sk-test-0123456789abcdef"
ONE_PER_API = [
    "openai-chat:gpt-4o-mini",
    "openai:gpt-6.1-sol",
    "anthropic:claude-sonnet-5-6",
    "gemini:gemini-3.8-flash",
]
MODELS = [
    *ONE_PER_API,
    "openai-chat:gpt-5.6-sol",
    "openai-chat:unknown",
    "openai:gpt-4.1",
    "anthropic:claude-opus-4-8",
    "anthropic:claude-haiku-4-5",
    "anthropic:unknown",
    "gemini:gemini-2.5-flash",
    "ollama:qwen3:8b",
    "openrouter:openai/gpt-5.6-sol",
]
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = [ToolSpec(name, f"Does {name}.", PARAMETERS) for name in "abc"]


@asynccontextmanager
async def serving(handler, tls=None):
    """The address of a server that gives every request to `handler`."""
    server = web.Server(
        handler,
        handler_cancellation=True,
        request_factory=lambda *parts: web.BaseRequest(*parts, None, client_max_size=2**26),
    )
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def strict_provider():
    provider = StrictProvider()
    async with serving(provider.handle) as url:
        provider.model = lambda name, **options: model_at(url, name, **options)
        try:
            yield provider
        finally:
            assert not provider.faults, provider.faults[0]


def model_at(url, name, **options):
    path = "" if name.startswith(("anthropic", "gemini")) else "/v1"
    usual, profile = resolve_model(name), options.pop("profile", None)
    provider = type(usual.provider)(base_url=url + path, **{"api_key": KEY, **options})
    return type(usual)(name, provider=provider, profile=profile)


def answering(body, status=200, kind="text/event-stream", headers=None):
    async def handler(request):
        return web.Response(text=body, status=status, content_type=kind, headers=headers)

    return serving(handler)


def replying(*streams):
    """A server that gives each list of events in turn, and the bodies that it is sent."""
    bodies, left = [], list(streams)

    async def handler(request):
        bodies.append(await request.json())
        return web.Response(text=sse(left.pop(0) if left[1:] else left[0]))

    return serving(handler), bodies


async def ask(model, messages="Hi", **fields):
    """The text and the `Reply` of one call."""
    *pieces, reply = await streamed(model, messages, **fields)
    return "".join(piece for piece in pieces if isinstance(piece, str)), reply


async def streamed(model, messages="Hi", **fields):
    if isinstance(messages, str):
        messages = [UserMessage(messages)]
    request = Request(**{"system": "Be brief.", "messages": messages, **fields})
    return [item async for item in model.stream(request)]


async def turn(model, history, text, **fields):
    """One run, as the loop does it, with each message passed through JSON as a store would."""
    fields = {"tools": TOOLS, "scratch": {}, "agent": "main", **fields}
    history.append(UserMessage(text))
    while True:
        said, reply = await ask(model, history, **fields)
        message = AssistantMessage(said, reply.calls, fields["agent"], reply.native)
        history.append(msgspec.json.decode(msgspec.json.encode(message), type=Message))
        history += [ToolResult(call.id, call.name, "done") for call in reply.calls]
        if not reply.calls:
            return said
