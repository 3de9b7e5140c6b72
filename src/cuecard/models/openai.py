"""What OpenAI's two APIs share: where instructions and cache marks go."""

from abc import abstractmethod
from functools import cached_property

from msgspec import Raw

from cuecard.core.caching import cache_rules
from cuecard.core.messages import Message, UserMessage
from cuecard.core.prompts import SEPARATOR
from cuecard.models.base import Request
from cuecard.models.marks import Marker, previous_end, without_block
from cuecard.models.remote import LONG_MARKS, RemoteModel
from cuecard.models.wire import Json, raw, safe_id


class OpenAIModel(RemoteModel):
    _text_type: str  # of a part that holds text

    @abstractmethod
    def _given(self, message: Message) -> Json:
        """A user's message or a tool's result, before it is encoded."""

    @cached_property
    def _marker(self) -> Marker:
        return Marker(cache_rules(self.name))

    def _mark(self) -> Json:
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def _long_mark(self) -> Json:
        mark = self._mark()
        ttl = "1h" if "cache_control" in mark else "12h"
        return {name: fields | {"ttl": ttl} for name, fields in mark.items()}

    def _messages(self, request: Request) -> list[Raw]:
        messages = self._history(request)
        system: str | list[Json] = request.system
        if self.profile.breakpoints:
            system = self._add_marks(request, messages)
        if system:
            messages.insert(0, raw({"role": "system", "content": system}))
        if request.late:
            messages.append(raw({"role": "system", "content": request.late}))
        return messages

    def _add_marks(self, request: Request, encoded: list[Raw]) -> list[Json]:
        """Put marks in the encoded history, and give the parts of the leading message."""
        lasting = without_block(request)
        marks = self._marker.choose(request, lasting, previous_end(request, lasting))
        request.scratch[LONG_MARKS] = marks.long
        mark = self._long_mark() if marks.long else self._mark()
        for at in marks.messages:
            message = self._given(lasting[at])
            field = "output" if "output" in message else "content"
            parts = message[field]
            parts = [self._text(parts)] if isinstance(parts, str) else list(parts)
            parts[-1] = parts[-1] | mark
            if isinstance(lasting[at], UserMessage) and lasting[at] is not request.messages[at]:
                parts.append(self._text(SEPARATOR + request.block))
            encoded[at] = raw(message | {field: parts})
        return [self._text(text) | (mark if marked else {}) for text, marked in marks.system]

    def _text(self, text: str) -> Json:
        return {"type": self._text_type, "text": text}

    def _cache_fields(self, request: Request) -> Json:
        """Only our own marks count. OpenAI's would write to the cache what is never read."""
        fields: Json = {}
        if request.cache_key and self.profile.cache_key:
            fields["prompt_cache_key"] = safe_id(request.cache_key)
        if self.profile.breakpoints and "prompt_cache_breakpoint" in self._mark():
            fields["prompt_cache_options"] = {"mode": "explicit"}
        return fields
