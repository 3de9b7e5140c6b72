"""What OpenAI's two APIs share: their address, and where instructions and cache marks go."""

from abc import abstractmethod

from msgspec import Raw

from cuecard.core.messages import Message
from cuecard.models.base import Request
from cuecard.models.remote import RemoteModel
from cuecard.models.wire import Json, lasting_ends, raw, safe_id


class OpenAIModel(RemoteModel):
    default_url = "https://api.openai.com/v1"
    url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    _text_type: str  # of a part that holds text

    @abstractmethod
    def _given(self, message: Message) -> Json:
        """A user's message or a tool's result, before it is encoded."""

    def _mark(self) -> Json:
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def _messages(self, request: Request) -> list[Raw]:
        messages = self._history(request)
        system: Json = {"role": "system", "content": request.system}
        if self.profile.breakpoints:
            for at in lasting_ends(request.messages):
                messages[at] = raw(self._marked(self._given(request.messages[at])))
            system = self._marked(system)
        if request.system:
            messages.insert(0, raw(system))
        if request.late:
            messages.append(raw({"role": "system", "content": request.late}))
        return messages

    def _marked(self, message: Json) -> Json:
        field = "output" if "output" in message else "content"
        parts = message[field]
        if isinstance(parts, str):
            parts = [{"type": self._text_type, "text": parts}]
        return message | {field: [*parts[:-1], parts[-1] | self._mark()]}

    def _cache_fields(self, request: Request) -> Json:
        """OpenAI's own mark would land on the late message, which the next call lacks."""
        fields: Json = {}
        if request.cache_key and self.profile.cache_key:
            fields["prompt_cache_key"] = safe_id(request.cache_key)
        if request.late and self.profile.breakpoints:
            fields["prompt_cache_options"] = {"mode": "explicit"}
        return fields
