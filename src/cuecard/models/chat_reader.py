"""Responses from Chat Completions, in the many dialects that servers speak."""

from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from cuecard.core.messages import Native, ToolCall, Usage
from cuecard.models.base import Reply
from cuecard.models.failures import Rejection, declined
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, json_text


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    text: str = ""


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    message: _Delta | None = None
    error: Any = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class ChatReader(Reader):
    def __init__(self, model: str) -> None:
        self._model = model
        self._calls: list[tuple[str, list[str], list[str]]] = []  # id, and pieces of the rest
        self._places: dict[int | None, int] = {}  # from a server's index to one in `_calls`
        self._pieces: dict[str, list[str]] = {}  # of the refusal and the reasoning
        self._details: list[Json] = []
        self._usage = Usage()
        self._finish = ""

    def read(self, data: bytes) -> str | None:
        chunk = _decode(data)
        if chunk.error:
            raise Rejection(chunk.error)
        if usage := chunk.usage:
            cache = usage.prompt_tokens_details or _Details()
            self._usage = Usage(
                usage.prompt_tokens or 0,
                usage.completion_tokens or 0,
                cache.cached_tokens or 0,
                cache.cache_write_tokens or 0,
            )
        if not chunk.choices:
            return None
        choice = chunk.choices[0]
        if choice.finish_reason:
            self._finish = choice.finish_reason
            if self._finish in ("error", "abort", "insufficient_system_resource"):
                raise Rejection(choice.error or f"the reply ended with '{self._finish}'")
        if not (delta := choice.delta or choice.message):
            return None
        for call in delta.tool_calls or ():
            self._add_call(call)
        if delta.refusal or delta.reasoning or delta.reasoning_content or delta.reasoning_details:
            self._add_unshown(delta)
        text = delta.content
        return "".join([part.text for part in text]) if isinstance(text, list) else text

    def _add_call(self, call: _Call) -> None:
        """Some servers give every call the same index, or none: a new id starts a new call."""
        at, function = self._places.get(call.index), call.function or _Function()
        another = at is not None and function.name and call.id != self._calls[at][0]
        if at is None or (another and (call.id or call.index is None)):
            at = self._places[call.index] = len(self._calls)
            self._calls.append((call.id or "", [], []))
        _, name, arguments = self._calls[at]
        if function.name and name != [function.name]:  # some repeat it with every piece
            name.append(function.name)
        if isinstance(piece := function.arguments, dict):
            piece = json_text(piece)
        arguments.append(piece or "")

    def _add_unshown(self, delta: _Delta) -> None:
        for field in ("refusal", "reasoning", "reasoning_content"):
            if piece := getattr(delta, field):
                self._pieces.setdefault(field, []).append(piece)
        self._details += delta.reasoning_details or ()

    def reply(self) -> Reply | None:
        if not self._finish:
            return None
        data: Json = {field: "".join(pieces) for field, pieces in self._pieces.items()}
        if "refusal" in data or self._finish == "content_filter":
            raise declined(data.get("refusal", self._finish))
        if self._details:
            data = {"reasoning_details": _joined(self._details)}
        calls = [ToolCall(i, "".join(name), "".join(args) or "{}") for i, name, args in self._calls]
        return Reply(
            calls=tuple(calls),
            usage=self._usage,
            native=Native("chat", self._model, data) if data else None,
            truncated=self._finish == "length",
        )


def _joined(details: list[Json]) -> list[Json]:
    """OpenRouter streams each block of reasoning in pieces, and wants it back whole."""
    blocks = []
    for (kind, _), group in groupby(details, lambda piece: (piece.get("type"), piece.get("index"))):
        pieces = list(group)
        if kind not in ("reasoning.text", "reasoning.summary"):
            blocks += pieces
            continue
        field = kind.removeprefix("reasoning.")
        block = {k: v for piece in pieces for k, v in piece.items() if v not in (None, "")}
        blocks.append(block | {field: "".join([str(piece.get(field) or "") for piece in pieces])})
    return blocks
