"""Tool calls on a model whose chat template drops tools: choose one, write the call, or answer."""

import json
import re
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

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
from cuecard.core.prompts import SEPARATOR
from cuecard.models.base import Reply, Request
from cuecard.models.local import menu
from cuecard.models.local.client import EngineClient
from cuecard.models.wire import Json, new_id

NEUTRAL = "I have a question"
CORRECTION = 0.5  # how much of the model's liking for a route's label is undone
# What the odds of a follow-up count for, against those of a route. Tiny models see one everywhere.
STAY, TINY_STAY = 0.3, 0.05
MAX_CALLS = 8
# What a reply records for later calls, whose agents may not have the tool.
ROUTE = "route"  # it hands over to the agent that has this description
WAITING = "waiting"  # this tool lacked a value, which the user's next message may bring


class Decision:
    """What one model call does before any answer. No tool is used twice for one user message."""

    def __init__(self, client: EngineClient, request: Request) -> None:
        self._client, self._request, self._usage = client, request, Usage()
        self.lacking: list[str] = []  # the parameters for which a call was held back
        self._routes, self._actions = menu.split(request.offered)
        self._asked, self._before, since = _last_question(request.messages)
        steps = _replies(since)
        self._is_routed = any(_noted(step, ROUTE) is not None for step in steps)
        self._called = {c.name for step in steps if step.agent == request.agent for c in step.calls}

    async def make(self) -> Reply:
        """A reply with calls, or with none if it is time to answer."""
        return replace(await self._decide(), usage=self._usage)

    async def _decide(self) -> Reply:
        choice = self._request.settings.tool_choice
        if choice == "none":
            return Reply()
        is_required = choice == "required" and not self._called
        named = next((tool for tool in self._request.offered if tool.name == choice), None)
        if named and not self._called:
            return await self._call(named)
        reply = Reply()
        if tool := await self._choose_action(is_required):
            reply = await self._call(tool, may_wait=not is_required)
        if reply.calls or self._called or self._is_routed or not self._routes:
            return reply
        route = await self._choose_route(is_required)
        return await self._call(route) if route else reply

    async def _choose_action(self, is_required: bool) -> ToolSpec | None:
        actions = self._actions
        if all(tool.name in self._called for tool in actions.values()):
            return None
        topics = menu.topics(menu.described(actions), or_other=True)
        labels = [*actions] if is_required else [*actions, menu.FOLLOW_UP, menu.OTHER]
        chances = await self._weigh(topics, self._asked, labels)
        tool = actions.get(max(labels, key=chances.__getitem__))
        if tool is None and (earlier := _replies(self._before)):
            waiting = _noted(earlier[-1], WAITING)
            tool = next((tool for tool in actions.values() if tool.name == waiting), None)
        return None if tool is None or tool.name in self._called else tool

    async def _choose_route(self, is_required: bool) -> ToolSpec | None:
        """An agent has no route to itself, so its own topic is that of the route which led here."""
        known = menu.described(self._routes)
        if arrival := _arrival(self._request.messages, self._request.agent):
            known.setdefault(menu.label_of(arrival.calls[0].name), _noted(arrival, ROUTE) or "")
        # With neither a topic nor tools, an agent is there to route: the nearest topic will do.
        or_other = bool(self._actions) and not arrival
        topics = menu.topics(known, or_other=or_other)
        labels = [*known, menu.FOLLOW_UP, *([menu.OTHER] if or_other else [])]
        chances = await self._weigh(topics, self._asked, labels)
        chances[menu.FOLLOW_UP] *= TINY_STAY if self._client.serving.is_tiny else STAY
        if len(known) > 1:  # the model likes some labels whatever is asked
            likings = await self._weigh(topics, NEUTRAL, [*known])
            biases = {label: max(liking, 1e-9) ** CORRECTION for label, liking in likings.items()}
            usual = geometric_mean(biases.values())
            chances |= {label: chances[label] * usual / bias for label, bias in biases.items()}
        best = max(self._routes if is_required else labels, key=chances.__getitem__)
        return self._route_back() if best == menu.FOLLOW_UP else self._routes.get(best)

    def _route_back(self) -> ToolSpec | None:
        """A router's way to the agent that spoke last, which spares an answer that nobody reads."""
        answers = [reply for reply in _replies(self._before) if reply.shown and not reply.calls]
        if self._actions or not answers or answers[-1].agent == self._request.agent:
            return None
        arrival = _arrival(self._before, answers[-1].agent)
        name = arrival and arrival.calls[0].name
        return next((tool for tool in self._routes.values() if tool.name == name), None)

    async def _weigh(self, topics: str, message: str, labels: list[str]) -> dict[str, float]:
        prompt = topics + menu.question(message)
        chances, usage = await self._client.weigh(self._request, prompt, labels)
        self._usage += usage
        return chances

    async def _call(self, tool: ToolSpec, *, may_wait: bool = False) -> Reply:
        note = _note(ROUTE, tool.description or tool.name) if tool.routes else None
        if not tool.parameters.get("properties"):
            return Reply(calls=(ToolCall(new_id(), tool.name, "{}"),), native=note)
        chat = without_tools(self._request)
        system = SEPARATOR.join(filter(None, [chat.system, chat.late, menu.functions([tool])]))
        text, usage = await self._client.continue_reply(
            replace(chat, system=system, late=""), menu.OPENING, _calls_schema(tool)
        )
        self._usage += usage
        try:
            written = [dict(call["arguments"]) for call in json.JSONDecoder().raw_decode(text)[0]]
        except (ValueError, LookupError, TypeError):  # the loop says what is wrong with it
            is_cut_off = usage.output == self._request.settings.max_tokens
            return Reply(calls=(ToolCall(new_id(), tool.name, text),), truncated=is_cut_off)
        if may_wait:
            said = " ".join([chat.system, chat.late, *(m.text for m in chat.messages)]).casefold()
            founded = [values for values in written if not _invented(values, tool, said)]
            if written and not founded:
                self.lacking = _invented(written[0], tool, said)
                return Reply(native=_note(WAITING, tool.name))
            written = founded
        distinct = dict.fromkeys(json.dumps(values, ensure_ascii=False) for values in written)
        calls = [ToolCall(new_id(), tool.name, arguments) for arguments in distinct]
        return Reply(calls=tuple(calls), native=note)


def without_tools(request: Request) -> Request:
    """The request as plain chat. Nothing of routing is left, since a small model would copy it."""
    messages: list[Message] = []
    calls: dict[str, ToolCall] = {}
    routes = {tool.name for tool in request.tools if tool.routes}
    for message in request.messages:
        if isinstance(message, ToolResult):
            if call := calls.pop(message.call_id, None):
                text = f"Result of {call.name}({call.arguments}): {message.text}"
                messages.append(UserMessage(text, origin="runtime"))
        elif isinstance(message, AssistantMessage) and message.calls:
            if _noted(message, ROUTE) is None:
                calls |= {call.id: call for call in message.calls if call.name not in routes}
        else:
            messages.append(message)
    system = request.system
    if described := menu.describe(request.offered):
        for form in (SEPARATOR + described, described + SEPARATOR, described):
            system = system.replace(form, "")
    return replace(request, system=system, messages=messages, tools=())


def _calls_schema(tool: ToolSpec) -> Json:
    """A list of calls to one tool. References start from the root, so their targets move there."""
    arguments = {"additionalProperties": False, **tool.parameters}
    keys = arguments.keys() & {"$defs", "definitions"}
    definitions = {key: arguments.pop(key) for key in keys}
    call = {
        "type": "object",
        "properties": {"name": {"const": tool.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
    return {"type": "array", "items": call, "minItems": 1, "maxItems": MAX_CALLS, **definitions}


def _invented(values: dict[str, Any], tool: ToolSpec, said: str) -> list[str]:
    """The required parameters whose text has no word that was said, as with a made-up order."""
    names = []
    for name in tool.parameters.get("required", ()):
        value, schema = values.get(name), tool.parameters["properties"].get(name)
        is_listed = isinstance(schema, dict) and {"enum", "const", "$ref"} & schema.keys()
        if isinstance(value, str) and not is_listed:
            words = re.findall(r"\w\w+", value.casefold()) or [value.casefold()]
            if not any(word and word in said for word in words):
                names.append(name)
    return names


def _note(key: str, value: str) -> Native:
    return Native("local", "", {key: value})


def _noted(reply: AssistantMessage, key: str) -> str | None:
    native = reply.native
    is_ours = native and native.api == "local" and isinstance(native.data, dict)
    return native.data.get(key) if native and is_ours else None


def _replies(messages: Sequence[Message]) -> list[AssistantMessage]:
    return [message for message in messages if isinstance(message, AssistantMessage)]


def _last_question(messages: Sequence[Message]) -> tuple[str, Sequence[Message], Sequence[Message]]:
    """What the user, or a delegating agent, last asked, and what came before and after it."""
    for at in reversed(range(len(messages))):
        message = messages[at]
        if isinstance(message, UserMessage) and (message.origin == "user" or message.branch):
            return message.text, messages[:at], messages[at + 1 :]
    return "", (), messages


def _arrival(messages: Sequence[Message], agent: str) -> AssistantMessage | None:
    """The reply whose route last led to an agent."""
    following = None
    for reply in reversed(_replies(messages)):
        if following == agent and _noted(reply, ROUTE) is not None:
            return reply
        following = reply.agent
    return None
