"""Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from cuecard.core.caching import cache_rules
from cuecard.core.errors import ContextOverflowError, ModelUnavailableError
from cuecard.core.messages import (
    AssistantMessage,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.core.prompts import SEPARATOR
from cuecard.core.seals import is_seal_of, seal
from cuecard.models import media, schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.marks import Marker, Marks, previous_end, without_block
from cuecard.models.parts import CALL, PartOrder, in_order, parts_of
from cuecard.models.providers import Anthropic
from cuecard.models.remote import FORGET, LONG_MARKS, Reader, RemoteModel
from cuecard.models.wire import Json, present, raw

CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
_WEB_SEARCH = raw({"type": "web_search_20250305", "name": "web_search"})


class AnthropicModel(RemoteModel):
    """`anthropic:NAME`."""

    api = "anthropic"
    default_provider = Anthropic
    lacks = ("seed",)

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.strict_schema and schemas.for_claude(schema) is not None

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        settings, messages = request.settings, without_block(request)
        marks = self._marks(request, messages)
        request.scratch[LONG_MARKS] = marks.long
        sent, allowed = self._tools(request) if self._late_system else (request.offered, None)
        tools = [_WEB_SEARCH] * settings.web_search + self._encode_tools(sent)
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
            tool_choice=_choice(settings.tool_choice),
            system=system or None,
            messages=transcript.turns.encoded(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop or None,
        )
        may_think = transcript.last.may_think and settings.tool_choice in (None, "none")
        body |= self._thinking(settings.reasoning, body["max_tokens"], may_think)
        if (schema := request.output_schema) and self._enforces(schema, sent):
            body.setdefault("output_config", {})["format"] = schemas.for_claude(schema)
        reader = _Reader(self, request, binding)
        if betas:
            named = [*sorted(betas), self.provider.headers.get("anthropic-beta")]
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
            shown = {"display": "summarized"} if self.profile.summaries else {}
            return {"thinking": {"type": "adaptive", **shown}, "output_config": {"effort": effort}}
        if effort == "none" or not may_think:
            return {"thinking": {"type": "disabled"}}
        budget = max(1024, min(wire.thinking_budget(effort), max_tokens * 3 // 4))
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _tool(self, described: Json, parameters: Json) -> Json:
        return described | {"input_schema": parameters}

    def _encode(self, message: Message, native: Any) -> Raw:
        if not isinstance(message, AssistantMessage):
            blocks = [_file(file) for file in media.media_of(message)]
            if text := message.text if message.text.strip() else "" if blocks else wire.NOTHING:
                blocks.append({"type": "text", "text": text})
            if isinstance(message, UserMessage):
                return wire.several(blocks)
            result = present(
                type="tool_result",
                tool_use_id=wire.safe_id(message.call_id),
                content=blocks if message.images or message.pdfs else text,
                is_error=message.status != "done" or None,
            )
            return raw(result)
        blocks = []
        for part, fields in parts_of(message, native):
            if isinstance(part, ToolCall):
                call = {"id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                blocks.append({"type": "tool_use", **call, "input": wire.arguments(part.arguments)})
            elif part is None:
                blocks.append(fields)
            elif part.strip():
                blocks.append({"type": "text", "text": part, **fields})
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
        if not in_order(message, native):
            return False
        if native["hidden"] and not self._model.profile.allowed_tools:
            return False
        return self._model._late_system is not False or not (late or native["hidden"])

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


def _choice(choice: str | None) -> Json | None:
    if choice in ("none", "required"):
        return {"type": "any" if choice == "required" else "none"}
    return {"type": "tool", "name": choice} if choice else None


def _tool_change(name: str, removed: bool) -> Json:
    kind = "tool_removal" if removed else "tool_addition"
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def _file(file: media.Media) -> Json:
    source = {"type": "url", "url": file.url}
    if inline := media.inline(file):
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    if isinstance(file, Image):
        return {"type": "image", "source": source}
    return present(type="document", source=source, title=file.name or None)


class _Delta(Struct, gc=False):
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    citation: Json | None = None
    stop_reason: str | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Event(Struct, gc=False):
    """An event, or a whole message."""

    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    message: "_Event | str | None" = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class _Reader(Reader):
    def __init__(self, model: AnthropicModel, request: Request, binding: Json) -> None:
        super().__init__(model, request)
        self.binding = binding
        self._earlier: list[Json] = []  # the blocks from before the reply was paused,
        self._spent = Usage()  # and their tokens
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[int, list[_Delta]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._stop: str | None = None

    def read(self, data: bytes) -> str | None:
        event = _decode(data)
        if event.type == "content_block_delta" and (delta := event.delta):
            self._deltas[event.index].append(delta)
            if not delta.text:
                self._report(delta.thinking, [delta.citation])
            return delta.text
        if event.error or event.type == "error":
            raise Rejection(data)
        if usage := event.message.usage if isinstance(event.message, _Event) else event.usage:
            self._counts |= present(**msgspec.structs.asdict(usage))  # they are running totals
        self._stop = (event.delta or event).stop_reason or self._stop
        self.finished = self.finished or event.type in ("message_stop", "message")
        started = dict(enumerate(event.content or ()))
        if event.content_block:
            started[event.index] = event.content_block
        self._blocks |= started
        for block in started.values():
            self._report(block.get("thinking"), block.get("citations"))
        return "".join([str(block.get("text") or "") for block in started.values()])

    def _report(self, thought: Any, citations: Any) -> None:
        self._think(thought)
        for page in citations if isinstance(citations, list) else ():
            if isinstance(page, dict):
                self._cite(page.get("url"), page.get("title"), page.get("cited_text"))

    def continuation(self, body: Json) -> Json | None:
        """A long search is paused, and goes on when the reply so far is sent back."""
        if not (self.finished and self._stop == "pause_turn"):
            return None
        self._earlier, self._spent = self._whole_blocks(), self._usage()
        self._blocks, self._stop, self.finished = {}, None, False
        self._deltas.clear()
        self._counts.clear()
        blocks = [block for block in self._earlier if block.get("text") != ""]
        so_far = raw({"role": "assistant", "content": blocks})
        return body | {"messages": Raw(bytes(raw(body["messages"]))[:-1] + b"," + so_far + b"]")}

    def reply(self) -> Reply | None:
        if not (self.finished and (self._stop or self._blocks)):
            return None
        if self._stop == "refusal":
            raise declined("refusal")
        if self._stop == "model_context_window_exceeded":
            raise ContextOverflowError("the context window filled up in the middle of the reply.")
        if self._stop in ("server_timeout", "schema_enforcement_failed"):
            raise ModelUnavailableError(f"the reply ended with {self._stop}.")
        order, calls = PartOrder(), []
        for block in self._whole_blocks():
            if (kind := block.get("type")) == "text":
                cited = present(citations=block.get("citations") or None)
                order.add(len(str(block.get("text") or "")), cited)
            elif kind == "tool_use":
                written = block.get("partial_json") or wire.json_text(block.get("input", {}))
                call_id = str(block.get("id") or wire.new_id())
                calls.append(ToolCall(call_id, str(block.get("name", "")), written))
                order.add(CALL, {})
            elif kind != "thinking" or block.get("signature"):
                order.add(None, block)
        is_cut_off = bool(calls) and (
            self._reached_limit(self._counts["output_tokens"])
            or not (self._stop or wire.is_object(calls[-1].arguments))
        )
        return Reply(
            calls=tuple(calls),
            usage=self._usage(),
            native=order.native("anthropic", self._model, **self.binding),
            truncated=is_cut_off or self._stop in ("max_tokens", "pause_turn"),
        )

    def _whole_blocks(self) -> list[Json]:
        blocks = [_whole(start, self._deltas[at]) for at, start in self._blocks.items()]
        return self._earlier + blocks

    def _usage(self) -> Usage:
        counts = self._counts
        read, cached = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
        sent = counts["input_tokens"] + read + cached
        return self._spent + self._usage_of(sent, counts["output_tokens"], read, cached)


def _whole(start: Json, deltas: list[_Delta]) -> Json:
    block = dict(start)
    for field in ("text", "thinking", "signature", "partial_json"):
        if rest := "".join([getattr(delta, field) for delta in deltas]):
            block[field] = f"{block.get(field) or ''}{rest}"
    if citations := [delta.citation for delta in deltas if delta.citation]:
        block["citations"] = citations
    if block.get("type") != "tool_use" and (written := block.pop("partial_json", "")):
        block["input"] = wire.arguments(str(written))  # a tool that the provider ran itself
    return block
