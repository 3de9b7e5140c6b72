"""The loop's own adapters, changed to send a caller's items as they are and to open no socket."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.messages import AssistantMessage, Message, ToolSpec
from cuecard.engine.history import GivenResult, GivenTool, GivenUser, blocks_of, items_of
from cuecard.models.anthropic import AnthropicModel
from cuecard.models.base import Model, Request
from cuecard.models.chat import ChatModel, block_in_question
from cuecard.models.openai import OpenAIModel
from cuecard.models.parts import CALL
from cuecard.models.remote import RemoteModel
from cuecard.models.responses import ResponsesModel
from cuecard.models.wire import Json, merged, raw, several

UNSTREAMED_TOKENS = 20_000  # Anthropic's SDK refuses much more than this without streaming
_THINKING = ("thinking", "redacted_thinking")
_SAMPLING = ("temperature", "top_p", "top_k")
_BINDINGS, _NEXT = "bindings", "next"  # in a request's scratch; the key of the reply to come


class Adapter(RemoteModel):
    history_field = "messages"

    def arguments(self, request: Request, bindings: dict[str, Json]) -> Json:
        """The SDK's arguments. `bindings` is kept up to date with what thinking is bound to."""
        own, reader = self._begin(self._fitted(request))
        own = {name: value for name, value in own.items() if not name.startswith("stream")}
        body = merged(msgspec.json.decode(raw(own)), request.settings.extra)
        if self.api != "anthropic":  # whose SDK has a client for each host
            self.provider.frame(self.api, body, {})
        if extra := {name: body.pop(name) for name in [*body] if name not in own}:
            body["extra_body"] = extra
        if reader.headers:
            body["extra_headers"] = dict(reader.headers)
        if reader.binding:
            bindings[_NEXT] = dict(reader.binding)
        return body

    def _encode_tools(self, tools: Sequence[ToolSpec]) -> list[Raw]:
        encode = super()._encode_tools
        return [raw(t.item) if isinstance(t, GivenTool) else encode([t])[0] for t in tools]


class _OpenAI(Adapter, OpenAIModel):
    def _given(self, message: Message) -> Json:
        if isinstance(message, GivenUser) and (block := message.text[message.size :]):
            said = message.item["content"]
            said = said + block if isinstance(said, str) else [*said, self._text(block)]
            return message.item | {"content": said}
        if isinstance(message, GivenUser | GivenResult):
            return message.item
        return {"role": "user", "content": message.text}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, AssistantMessage):
            return several(items_of(message))
        return raw(self._given(message))


class _Responses(_OpenAI, ResponsesModel):
    history_field = "input"


class _Chat(_OpenAI, ChatModel):
    def _messages(self, request: Request) -> list[Raw]:
        """Whether the roles take turns is left to the history's owner."""
        request = block_in_question(request) if self.profile.alternating else request
        return super(ChatModel, self)._messages(request)


class _Anthropic(Adapter, AnthropicModel):
    def arguments(self, request: Request, bindings: dict[str, Json]) -> Json:
        """A binding is filed under its reply's signature, so a history can be cut or branched."""
        keys = [_signature(m) for m in request.messages if isinstance(m, AssistantMessage)]
        if any(keys):  # a copy forgets its form, which for these depends on the memo
            messages = [
                replace(m) if isinstance(m, AssistantMessage) and _signature(m) else m
                for m in request.messages
            ]
            request = replace(request, messages=messages)
        if keys and _NEXT in bindings:
            bindings.setdefault(keys[-1], bindings[_NEXT])
        for key in bindings.keys() - filter(None, keys):
            del bindings[key]
        request.scratch[_BINDINGS] = bindings
        body = super().arguments(request, bindings)
        # The SDK has no argument for these, and asks for a version of the API that refuses them.
        extra = body.get("extra_body", {})
        extra |= {name: body.pop(name) for name in _SAMPLING if name in body}
        if extra.keys() & _SAMPLING:
            headers = body.get("extra_headers", {}) | {"anthropic-version": "2023-06-01"}
            body |= {"extra_body": extra, "extra_headers": headers}
        return body

    def _begin(self, request: Request) -> Any:
        limit = request.settings.max_tokens or min(self.profile.max_tokens, UNSTREAMED_TOKENS)
        return super()._begin(
            replace(request, settings=replace(request.settings, max_tokens=limit))
        )

    def _native(self, message: Message, request: Request) -> Any:
        """For a reply that has thinking, what the loop would have stored with it."""
        if not (isinstance(message, AssistantMessage) and (key := _signature(message))):
            return None
        binding = request.scratch[_BINDINGS].get(key) if self.profile.bound_thinking else {}
        if binding is None:
            return None
        return {"outline": [(len(message.text), {}), *[(CALL, {})] * len(message.calls)], **binding}

    def _encode(self, message: Message, native: Any) -> Raw:
        blocks = blocks_of(message.item) if isinstance(message, GivenUser | GivenResult) else []
        if isinstance(message, AssistantMessage):
            blocks = [b for b in _blocks(message) if native or b.get("type") not in _THINKING]
        return several(blocks) if blocks else super()._encode(message, None)


def _blocks(reply: AssistantMessage) -> list[Json]:
    return [block for item in items_of(reply) for block in blocks_of(item)]


def _signature(reply: AssistantMessage) -> str:
    """A short name for a reply's thinking; empty if it has none."""
    for block in _blocks(reply):
        if block.get("type") in _THINKING:
            return blake2b(
                raw(block.get("signature", block.get("data"))), digest_size=8
            ).hexdigest()
    return ""


def adapter_for(model: Model) -> Adapter:
    kinds: dict[str, type[Adapter]] = {kind.api: kind for kind in (_Responses, _Chat, _Anthropic)}
    if isinstance(model, RemoteModel) and model.api in kinds:
        return kinds[model.api](model.model_id, provider=model.provider, profile=model.profile)
    raise ConfigError(
        f"'{model.name}' is not a model for OpenAI's or Anthropic's SDK. Name one as openai:NAME, "
        "anthropic:NAME or, for any server that speaks Chat Completions, openai-chat:NAME."
    )
