"""Tool calls on a model whose chat template drops tools: choose one, fill it in, or answer."""

import os
from collections.abc import Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from cuecard.core.messages import (
    AssistantMessage,
    Message,
    Native,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.models.base import Reply, Request
from cuecard.models.local import menu
from cuecard.models.local.client import EngineClient

ODDS = 1.65  # how much likelier than doing nothing a tool must be
NEUTRAL = "I have a question"
ROUTE = Native("local", "", "route")  # marks a hand-over for agents that do not have its tool


async def decide(client: EngineClient, request: Request) -> Reply:
    """A reply with one call, or with none if it is time to answer."""
    tool, usage = await _choose(client, request)
    if tool is None:
        return Reply(usage=usage)
    arguments = "{}"
    if tool.parameters.get("properties"):
        arguments, more = await client.continue_reply(
            without_tools(request), f"{tool.name}(", tool.parameters
        )
        usage += more
    call = ToolCall(f"call_{os.urandom(12).hex()}", tool.name, arguments.strip())
    return Reply(calls=(call,), usage=usage, native=ROUTE if tool.routes else None)


def without_tools(request: Request) -> Request:
    """The request as plain chat. Nothing of routing is left, since a tiny model would copy it."""
    messages: list[Message] = []
    calls: dict[str, ToolCall] = {}
    routes = {tool.name for tool in request.tools if tool.routes}
    for message in request.messages:
        if isinstance(message, ToolResult):
            if call := calls.pop(message.call_id, None):
                text = f"Result of {call.name}({call.arguments}): {message.text}"
                messages.append(UserMessage(text, origin="runtime"))
        elif isinstance(message, AssistantMessage) and message.calls:
            if message.native != ROUTE:
                calls |= {call.id: call for call in message.calls if call.name not in routes}
        else:
            messages.append(message)
    topics = menu.topics(request.offered)
    system, late = (
        text.replace(f"\n\n{topics}", "").replace(topics, "")
        for text in (request.system, request.late)
    )
    return replace(request, system=system, late=late, messages=messages, tools=())


async def _choose(client: EngineClient, request: Request) -> tuple[ToolSpec | None, Usage]:
    """One route for each user message, and one other tool for each agent: there are no circles."""
    asked, since = _last_question(request.messages)
    steps = [m for m in since if isinstance(m, AssistantMessage) and m.calls]
    if any(step.agent == request.agent and step.native != ROUTE for step in steps):
        return None, Usage()
    routed = any(step.native == ROUTE for step in steps)
    tools = menu.labelled(request.offered)
    allowed = [label for label, tool in tools.items() if not (routed and tool.routes)]
    if not allowed:
        return None, Usage()

    # A persona has no route to itself, so the message that led to it stands for its own topic.
    may_leave = any(tools[label].routes for label in allowed)
    arrival = _arrival(request.messages, request.agent) if may_leave else None
    seen = [(arrival[0], menu.label_of(arrival[1]))] if arrival else []
    others = [label for _, label in [*menu.EXAMPLES, *seen] if label not in tools]
    topics = menu.topics(request.offered, seen)
    chances, usage = await _weigh_fairly(client, request, topics, asked, allowed, others)
    best = max(allowed, key=chances.__getitem__)
    if tools[best].routes:  # someone must answer, so the nearest persona will do
        others = [menu.FOLLOW_UP, *(label for _, label in seen if label not in tools)]
    if chances[best] > ODDS * max(map(chances.__getitem__, others)):
        return tools[best], usage
    return None if routed else _route_back(request), usage


async def _weigh_fairly(
    client: EngineClient,
    request: Request,
    topics: str,
    asked: str,
    tools: list[str],
    rest: list[str],
) -> tuple[dict[str, float], Usage]:
    """The model likes some labels whatever is asked, the last above all. Half of that is undone."""
    labels = list(dict.fromkeys(tools + rest))
    chances, usage = await client.weigh(request, f"{topics}\n\n{menu.question(asked)}", labels)
    if len(tools) > 1:
        likings, more = await client.weigh(request, f"{topics}\n\n{menu.question(NEUTRAL)}", tools)
        biases = {label: max(liking, 1e-9) ** 0.5 for label, liking in likings.items()}
        usual = geometric_mean(biases.values())
        chances |= {label: chances[label] * usual / bias for label, bias in biases.items()}
        usage += more
    return chances, usage


def _route_back(request: Request) -> ToolSpec | None:
    """A router's way to the persona that spoke last, which spares an answer that nobody reads."""
    answers = (m for m in reversed(request.messages) if isinstance(m, AssistantMessage))
    speaker = next((m.agent for m in answers if m.shown and not m.calls), request.agent)
    if speaker == request.agent or not all(tool.routes for tool in request.offered):
        return None
    arrival = _arrival(request.messages, speaker)
    return next((tool for tool in request.offered if arrival and tool.name == arrival[1]), None)


def _last_question(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """What the user, or a delegating agent, last asked, and all that has happened since."""
    for at in reversed(range(len(messages))):
        message = messages[at]
        if isinstance(message, UserMessage) and (message.origin == "user" or message.branch):
            return message.text, messages[at + 1 :]
    return "", messages


def _arrival(messages: Sequence[Message], agent: str) -> tuple[str, str] | None:
    """The user message and the name of the route that last led to an agent."""
    following = None
    for at in reversed(range(len(messages))):
        message = messages[at]
        if isinstance(message, AssistantMessage):
            if message.native == ROUTE and following == agent:
                return _last_question(messages[:at])[0], message.calls[0].name
            following = message.agent
    return None
