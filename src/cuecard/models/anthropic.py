"""Requests to Anthropic's Messages API."""

from collections.abc import Collection, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Raw

from cuecard.core.caching import cache_rules
from cuecard.core.messages import (
    AssistantMessage,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from cuecard.core.prompts import SEPARATOR
from cuecard.core.seals import is_seal_of, seal
from cuecard.models import schemas, wire
from cuecard.models.anthropic_reader import AnthropicReader
from cuecard.models.base import Request
from cuecard.models.marks import Marker, Marks, previous_end, without_block
from cuecard.models.outline import filled, plain
from cuecard.models.remote import FORGET, Reader, RemoteModel
from cuecard.models.wire import Json, present, raw

CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"


class AnthropicModel(RemoteModel):
    """`anthropic:NAME`."""

    provider = "anthropic"
    api = "anthropic"
    default_url = "https://api.anthropic.com"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY",)
    lacks = ("seed",)

    def _path(self) -> str:
        return "/messages" if self.base_url.endswith("/v1") else "/v1/messages"

    def _own_headers(self, key: str) -> dict[str, str]:
        return present(**{"anthropic-version": "2023-06-01", "x-api-key": key or None})

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.strict_schema and schemas.for_claude(schema) is not None

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        settings, messages = request.settings, without_block(request)
        marks = self._marks(request, messages)
        sent, allowed = self._tools(request) if self._late_system else (request.offered, None)
        tools = self._encode_tools(sent)
        system = [raw({"type": "text", "text": text}) for text, _ in marks.system]
        hidden = sorted({tool.name for tool in sent} - set(allowed)) if allowed is not None else []

        transcript = _Transcript(self, request, b"".join([*tools, b"\n", *system]), messages, marks)
        betas, binding = transcript.finish(hidden)
        for at, (_, marked) in enumerate(marks.system):
            if marked:
                system[at] = _marked(system[at], marks.long)
        if tools and marks.tools:
            tools[-1] = _marked(tools[-1], marks.long)
        body = present(
            model=self.model_id,
            max_tokens=settings.max_tokens or self.profile.max_tokens,
            stream=True,
            tools=tools or None,
            system=system or None,
            messages=transcript.turns.encoded(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop or None,
        )
        body |= self._thinking(settings.reasoning, body["max_tokens"], transcript.last.may_think)
        if (schema := request.output_schema) and self._enforces(schema, sent):
            body.setdefault("output_config", {})["format"] = schemas.for_claude(schema)
        reader = AnthropicReader(self.name, binding)
        if betas:
            named = [*sorted(betas), self._headers.get("anthropic-beta")]
            reader.headers = {"anthropic-beta": ",".join(filter(None, named))}
        return body, reader

    @cached_property
    def _marker(self) -> Marker:
        return Marker(cache_rules(self.name))

    def _marks(self, request: Request, messages: Sequence[Message]) -> Marks:
        if not self.profile.breakpoints:
            return Marks([(request.system, False)] if request.system.strip() else [])
        previous = previous_end(request, messages)
        if previous and self.profile.bound_thinking and isinstance(messages[-1], UserMessage):
            # Thinking that followed one-off text is left out once its run is over, so the cache
            # holds only as far as the first such reply of the last turn.
            for at in range(previous, 0, -1):
                if isinstance(messages[at], UserMessage):
                    break
                if (native := self._native(messages[at], request)) and "late" not in native:
                    previous = at - 1
        return self._marker.choose(request, messages, previous)

    def _thinking(self, effort: str | None, max_tokens: int, may_think: bool) -> Json:
        if not effort:
            return {}
        if effort != "none" and self.profile.thinking == "effort":
            return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        if effort == "none" or not may_think:
            return {"thinking": {"type": "disabled"}}
        budget = max(1024, min(wire.thinking_budget(effort), max_tokens * 3 // 4))
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _tool(self, described: Json, parameters: Json) -> Json:
        return described | {"input_schema": parameters}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, ToolResult):
            result = present(
                type="tool_result",
                tool_use_id=wire.safe_id(message.call_id),
                content=message.text if message.text.strip() else wire.NOTHING,
                is_error=message.status != "done" or None,
            )
            return raw(result)
        if isinstance(message, UserMessage):
            blocks = [_image(image) for image in message.images]
            if text := message.text if message.text.strip() else "" if blocks else wire.NOTHING:
                blocks.append({"type": "text", "text": text})
            return wire.several(blocks)
        blocks = []
        for part, fields in filled(message, native) or plain(message):
            if isinstance(part, ToolCall):
                call = {"id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                blocks.append({"type": "tool_use", **call, "input": wire.arguments(part.arguments)})
            elif part is None:
                blocks.append(fields)
            elif part.strip():
                blocks.append({"type": "text", "text": part})
        return wire.several(blocks)


class _Entry(NamedTuple):
    """A message in its place, and how things stand after it. The message keeps it for next time."""

    digest: str  # of all that is sent up to here
    follows: str = ""  # the digest of the entry before
    notes: Sequence[Raw] = ()  # the system messages that come just ahead of it
    role: str = ""
    form: Raw = Raw()
    hidden: Collection[str] = ()
    betas: frozenset[str] = frozenset()
    may_think: bool = True  # with a budget, thinking cannot start in the middle of a turn
    is_result: bool = False
    one_off: bool = False  # the digest covers a suffix or a `temp:` value, so it is never stored


class _Transcript:
    """The `messages` of one request.

    Newer models sign their thinking together with all that came before it. So thinking goes back
    only where a digest shows the same prefix, and with the system messages that it followed,
    which `clear_at` keeps out of the model's sight.
    """

    def __init__(
        self,
        model: AnthropicModel,
        request: Request,
        head: bytes,
        messages: Sequence[Message],
        marks: Marks,
    ) -> None:
        self.turns = turns = wire.Turns("content", "user", "assistant")
        self._model, self._request = model, request
        self._bound = model.profile.bound_thinking
        profile = model.profile
        # With the digest, this names all that an entry depends on.
        key = str(
            (
                model.name,
                request.agent,
                FORGET in request.scratch,
                model._late_system,
                profile.allowed_tools,
                self._bound,
                request.system_is_one_off,
            )
        )
        last = _Entry(
            sha256(head).hexdigest() if self._bound else "", one_off=request.system_is_one_off
        )
        if messages and isinstance(messages[0], AssistantMessage):
            turns.add("user", raw({"type": "text", "text": wire.OPENING}))
        for at, message in enumerate(messages):
            entry = message.__dict__.get(key)
            if entry is None or entry.follows != last.digest:
                entry = self._enter(message, last, key)
            for note in entry.notes:
                turns.add_whole(note)
            form = _marked(entry.form, marks.long) if at in marks.messages else entry.form
            turns.add(entry.role, form)
            last = entry
        if request.block:
            gap = SEPARATOR if len(messages) == len(request.messages) else ""
            turns.add("user", raw({"type": "text", "text": gap + request.block}))
        self.last = last

    def _enter(self, message: Message, last: _Entry, key: str) -> _Entry:
        speaks = isinstance(message, AssistantMessage)
        native = self._model._native(message, self._request) if last.role == "user" else None
        lasts, late, hidden = True, "", last.hidden
        if native and self._bound:
            lasts = "late" in native  # or else it is one-off text, which ends with its run
            late = native.get("late", self._request.scratch.get(f"late after {last.digest}"))
            if late is not None and self._may_replay(message, native, late, last):
                hidden = native["hidden"]
            else:
                native, late = None, ""
        notes, betas = self._notes(last, late, hidden)
        role, form = "assistant" if speaks else "user", self._model._form(message, native)
        digest = sha256(b"".join([last.digest.encode(), *notes, role.encode(), form])).hexdigest()
        is_result = isinstance(message, ToolResult)
        may_think = last.may_think if is_result or last.is_result else not speaks or bool(native)
        one_off = last.one_off or (bool(late) and not lasts)
        entry = _Entry(
            digest, last.digest, notes, role, form, hidden, betas, may_think, is_result, one_off
        )
        if lasts:
            message.__dict__[key] = entry
        return entry

    def _may_replay(self, message: Any, native: Json, late: str, last: _Entry) -> bool:
        prefix = native.get("prefix", "")
        if not (prefix == last.digest or is_seal_of(prefix, last.digest)):
            return False
        if not filled(message, native):
            return False
        if native["hidden"] and not self._model.profile.allowed_tools:
            return False
        return bool(self._model._late_system) or not (late or native["hidden"])

    def finish(self, hidden: list[str]) -> tuple[frozenset[str], Json]:
        """Add this call's system messages. Gives the betas, and what its thinking is bound to."""
        request, prefix = self._request, self.last.digest
        notes, betas = self._notes(self.last, request.late, hidden)
        for note in notes:
            self.turns.add_whole(note)
        if not self._bound:
            return betas, {}
        if request.block:  # no later request has this prefix
            return betas, {"prefix": "", "hidden": hidden, "late": ""}
        binding = {"prefix": seal(prefix) if self.last.one_off else prefix, "hidden": hidden}
        if request.late and request.late_is_one_off:
            request.scratch[f"late after {prefix}"] = request.late
            return betas, binding
        return betas, binding | {"late": request.late}

    def _notes(
        self, last: _Entry, late: str, hidden: Collection[str]
    ) -> tuple[list[Raw], frozenset[str]]:
        notes: list[Json] = []
        betas = last.betas
        if changed := sorted({*hidden} ^ {*last.hidden}):
            betas |= {TOOL_CHANGES}
            notes.append({"content": [_tool_change(name, name in hidden) for name in changed]})
        if late:
            notes.append({"content": [{"type": "text", "text": late}]})
        if late and self._bound:
            betas |= {CLEAR_AT}
            notes[-1]["clear_at"] = "next_user_message"
        return [raw({"role": "system", **note}) for note in notes], betas


def _marked(blocks: Raw, long: bool) -> Raw:
    """With a cache mark on the last block, put in before its closing brace."""
    ttl = b',"ttl":"1h"' if long else b""
    return Raw(bytes(blocks)[:-1] + b',"cache_control":{"type":"ephemeral"%s}}' % ttl)


def _tool_change(name: str, removed: bool) -> Json:
    kind = "tool_removal" if removed else "tool_addition"
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def _image(image: Image) -> Json:
    source = {"type": "url", "url": image.url}
    if inline := wire.inline_image(image.url):
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "image", "source": source}
