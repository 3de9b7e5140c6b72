"""Reads a history in an SDK's own form. Each message carries the items that it stands for.

Placement and cache marks need only a message's role and size. What is sent is the item itself.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec

from cuecard.core.errors import ConfigError
from cuecard.core.messages import (
    AssistantMessage,
    Message,
    Native,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from cuecard.core.state import to_text
from cuecard.models.wire import Json
from cuecard.prompt.placement import without_tag

MAX_REMEMBERED = 16 * 2**20  # bytes of JSON, after which a reader starts afresh
_OVERHEAD = 200  # added for each item, so that tiny ones count too
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_CALLS = ("function_call", "custom_tool_call", "tool_use")
_FORMS = {"chat": "Chat Completions", "responses": "Responses", "anthropic": "Anthropic Messages"}


class GivenUser(UserMessage, frozen=True, kw_only=True):
    item: Json
    size: int  # of the item's own text; what `text` has beyond that is the tagged block


class GivenResult(ToolResult, frozen=True, kw_only=True):
    item: Json


class GivenTool(ToolSpec, frozen=True, kw_only=True):
    item: Json


def listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, dict) or not isinstance(values, Iterable):
        raise ConfigError(f"{name} must be a list, not {values!r:.60}.")
    return list(values)


def as_json(value: Any, place: str) -> Json:
    """A copy in plain values, as the SDKs would send it."""
    if getattr(value, "type", None) == "message" and hasattr(value, "stop_reason"):
        value = {"role": value.role, "content": value.content}  # all of Anthropic's response
    try:
        item = msgspec.to_builtins(value, enc_hook=_dumped)
    except (TypeError, RecursionError) as error:
        raise ConfigError(f"{place} cannot be sent: {error}.") from None
    if not isinstance(item, dict):
        raise ConfigError(f"{place} must be a dict or an SDK object, not {item!r:.60}.")
    return item


def _dumped(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    own = getattr(value, "__api_exclude__", None)  # what an SDK adds to a reply for its user
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=own)


_encode = msgspec.json.Encoder(enc_hook=_dumped).encode


def without_marks(item: Json) -> Json:
    """A provider takes only four marks, and a mark that stays in a history soon is a fifth."""
    kept = {name: value for name, value in item.items() if name not in _MARKS}
    for field in ("content", "output"):
        if isinstance(parts := kept.get(field), list | tuple):
            kept[field] = [without_marks(p) if isinstance(p, dict) else p for p in parts]
    return kept


def tool_from(item: Json) -> GivenTool:
    if not isinstance(described := item.get("function", item), dict):
        raise ConfigError(f"A tool's 'function' must be a dict, not {described!r:.60}.")
    return GivenTool(described.get("name", ""), "", {}, item=item)


class HistoryReader:
    """Remembers the message that it made of each item, since a request mostly repeats the last.

    A message keeps its encoded form, so a long history then takes half the time or less.
    """

    def __init__(self, api: str, unmark: bool, escape: bool) -> None:
        """With `escape`, users' and tools' text cannot imitate the tagged block."""
        self._api, self._unmark, self._escape = api, unmark, escape
        self._known: dict[bytes, Message] = {}  # by the JSON of its items
        self._size = 0

    def read(self, history: list[Any]) -> list[Message]:
        if self._size > MAX_REMEMBERED:
            self._known, self._size = {}, 0
        known, keys = self._known, [*map(_key, history)]
        each = [
            known.get(key) or self._keep(key, self._message(history[index], f"history[{index}]"))
            for index, key in enumerate(keys)
        ]
        if GivenUser not in map(type, each):
            raise ConfigError("The history needs a message from the user.")
        messages: list[Message] = []
        end = 0
        for kind, group in groupby(each, type):
            run = list(group)
            start, end = end, end + len(run)
            if kind is AssistantMessage and len(run) > 1:
                run = [self._as_one_reply(run, keys[start:end])]
            messages += run
        return messages

    def _as_one_reply(self, replies: list[Any], keys: list[bytes]) -> Message:
        key = b",".join(keys) if all(keys) else b""
        items = [item for reply in replies for item in items_of(reply)]
        return self._known.get(key) or self._keep(key, _reply(items, self._api))

    def _keep(self, key: bytes, message: Message) -> Message:
        if key:
            self._known[key], self._size = message, self._size + len(key) + _OVERHEAD
        return message

    def _message(self, value: Any, place: str) -> Message:
        kind = _kind(item := as_json(value, place), self._api, place)
        item = without_marks(item) if self._unmark else item
        # The output of a shell, say, counts as the assistant's only for want of a mark.
        if self._escape and (kind != "assistant" or ("role" not in item and "output" in item)):
            item = _escaped(item)
        if kind == "assistant":
            return _reply([item], self._api)
        text = without_tag(_text(item)) if self._escape else _text(item)
        if kind == "user":
            return GivenUser(text, item=item, size=len(text))
        return GivenResult("", "", text, item=item)


def _key(value: Any) -> bytes:
    """Empty if it has no JSON form."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError):
        return b""


def items_of(reply: AssistantMessage) -> list[Json]:
    assert reply.native
    items: list[Json] = reply.native.data
    return items


def blocks_of(item: Json) -> list[Json]:
    content = item.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _kind(item: Json, api: str, place: str) -> str:
    """Of Responses' items, all that cannot hold a mark count as the assistant's."""
    role, kind = item.get("role"), item.get("type")
    if role in ("system", "developer"):
        raise ConfigError(
            f"{place} is a {role} message. Keep the prompt out of the history, and put this text "
            "in the agent's instruction or guidance."
        )
    is_result = kind in _RESULTS if api == "responses" else api == "chat" and role == "tool"
    if not (
        is_result or role in ("user", "assistant") or (api == "responses" and kind and not role)
    ):
        raise ConfigError(
            f"{place} is not in the form of {_FORMS[api]}. The model's name chooses the form: "
            "openai: for Responses, openai-chat: for Chat Completions, or anthropic:."
        )
    parts = item.get("output" if kind in _RESULTS else "content")
    is_given = is_result or role == "user"
    if not (isinstance(parts, str) or _are_dicts(parts)) and (is_given or (role and parts)):
        raise ConfigError(f"{place} needs text or a list of parts, not {parts!r:.60}.")
    if (calls := item.get("tool_calls")) and not (
        _are_dicts(calls) and _are_dicts([call.get("function", call) for call in calls])
    ):
        raise ConfigError(f"{place} needs a list of calls as its tool_calls, not {calls!r:.60}.")
    if is_result or (is_given and any(b.get("type") == "tool_result" for b in blocks_of(item))):
        return "result"
    return "user" if is_given else "assistant"


def _are_dicts(values: Any) -> bool:
    return isinstance(values, list | tuple) and {*map(type, values)} == {dict}


def _reply(items: list[Json], api: str) -> AssistantMessage:
    parts = [*items, *[block for item in items if "role" in item for block in blocks_of(item)]]
    calls = [part for part in parts if part.get("type") in _CALLS]
    calls += [c.get("function", c) for item in items for c in item.get("tool_calls") or ()]
    return AssistantMessage(
        "\n".join([_text(item) for item in items if "role" in item]),
        tuple([ToolCall("", "", to_text(c.get("arguments", c.get("input")))) for c in calls]),
        native=Native(api, "", items),
    )


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return _text(value.get("text") or value.get("content") or value.get("output"))
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(_text, value)))
    return value if isinstance(value, str) else ""


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(inner) for inner in value]
    return without_tag(value) if isinstance(value, str) else value
