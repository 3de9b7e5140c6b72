"""A shop agent, a model that a test steers through its messages, and a client for real HTTP."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
from openai import AsyncOpenAI

from cuecard import Agent, Runner, ToolContext, tool
from cuecard.core.errors import ModelError
from cuecard.core.events import CitationEvent, ReasoningEvent
from cuecard.core.messages import ToolCall, ToolResult, Usage
from cuecard.models.base import Model, Reply
from cuecard.server import Customer, Server
from cuecard.server.process import listen, web_server

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKEN = "token-of-the-owner"
SECRET = "SECRET"  # in everything that a customer must never see


class Puppet(Model):
    """`CALL name {json}` calls a tool, FAIL fails, HOLD waits, FLOOD never ends, MUSE is cut."""

    name = "puppet"

    def __init__(self):
        self.requests = []
        self.release = asyncio.Event()
        self.open = 0
        self.flooded = 0

    async def stream(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        self.open += 1
        try:
            if isinstance(last, ToolResult):
                yield f"Tool {last.status}."
            elif found := re.search(r"CALL (\w+) (.*)", last.text):
                yield Reply(calls=(ToolCall("", *found.groups()),))
                return
            elif "MUSE" in last.text:
                yield ReasoningEvent("", f"{SECRET} thought")
                yield "It is"
                yield CitationEvent("", "https://a.example")
                yield " so"
                yield Reply(truncated=True)
                return
            elif "FAIL" in last.text:
                raise ModelError(f"The {SECRET} key was refused.")
            else:
                yield "You said"
                if "HOLD" in last.text:
                    await self.release.wait()
                while "FLOOD" in last.text:
                    self.flooded += 10_000
                    yield "x" * 10_000
                yield f": {last.text}"
            yield Reply(usage=Usage(100, 5, 60))
        finally:
            self.open -= 1

    @property
    def heard(self):
        return [message.text for message in self.requests[-1].messages]


def shop(effects, **options):
    def remember(key: str, value: str, ctx: ToolContext) -> str:
        """Store a value."""
        ctx.state[key] = value
        effects.append(key)
        return f"{SECRET} result"

    def forget(key: str, ctx: ToolContext) -> None:
        """Remove a value."""
        del ctx.state[key]

    def cancel(order: str) -> str:
        """Cancel an order."""
        effects.append(f"cancel {order}")
        return f"{SECRET} cancelled"

    def refund(amount: int) -> None:
        """Pay money back."""
        effects.append(f"refund {amount}")

    def escalate(ctx: ToolContext) -> None:
        """Ask for a person."""
        ctx.escalate(f"{SECRET} reason")

    def leave(ctx: ToolContext) -> None:
        """End the session."""
        ctx.end_session()

    tools = [remember, forget, escalate, leave]
    tools += tool(cancel, confirm="user"), tool(refund, confirm="operator")
    instruction = f"{SECRET} rules. Name: {{name?}}. Cart: {{cart?}}. Plan: {{user:plan?}}."
    billing = Agent(f"{SECRET}_billing", "Talk about bills.")
    return Agent("shop", instruction, tools=tools, sub_agents=[billing], **options)


def by_cookie(request):
    if name := request.cookies.get("user"):
        return Customer(name, state={"name": name.title()})
    return None


def remember(key, value):
    return f"CALL remember {json.dumps({'key': key, 'value': value})}"


def text_of(events):
    return "".join(event.get("content", "") for event in events)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Client:
    def __init__(self, http, url, headers, stack=None):
        self.http, self.url, self.headers, self.stack = http, url, headers, stack

    def request(self, method, path, body=None, headers=None, **options):
        headers = self.headers | (headers or {})
        return self.http.request(method, self.url + path, json=body, headers=headers, **options)

    async def send(self, method, path, body=None, headers=None, **options):
        """The status, with the JSON or the list of events."""
        async with self.request(method, path, body, headers, **options) as response:
            text = await response.text()
        if response.content_type != "text/event-stream":
            return response.status, json.loads(text)
        data = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        return response.status, [json.loads(item) for item in data]

    async def get(self, path):
        status, body = await self.send("GET", path)
        assert status == 200, body
        return body

    async def turn(self, session, messages=None, headers=None, **body):
        body |= {"messages": messages}
        status, events = await self.send("POST", f"/sessions/{session}/turns", body, headers)
        assert status == 200, events
        return events

    async def said(self, session):
        return [message["text"] for message in (await self.get(f"/sessions/{session}"))["messages"]]

    def customer(self, name):
        return Client(self.http, self.url, {"cookie": f"user={name}"}, self.stack)

    def openai(self):
        key = self.headers.get("authorization", "none").removeprefix("Bearer ")
        client = AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, default_headers=self.headers)
        self.stack.push_async_callback(client.close)
        return client


@asynccontextmanager
async def client_of(url, token=TOKEN):
    async with aiohttp.ClientSession() as http, AsyncExitStack() as stack:
        yield Client(http, url, {"authorization": f"Bearer {token}"}, stack)


@asynccontextmanager
async def serving(app):
    listener, url = listen("127.0.0.1", 0)
    server = web_server(app)
    # By hand, because `serve` takes over the signals, and sleeps while it stops.
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup([listener])
    try:
        async with client_of(url) as client:
            yield client
    finally:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*server.server_state.tasks)


def shop_server(model, effects, *, agent=None, store=None, **options):
    runner = Runner(
        agent or shop(effects), model=model, session_service=store, on_escalate=lambda *_: True
    )
    return Server(runner, token=TOKEN, authenticate=by_cookie, **options)
