"""What the formats share: the one streaming loop, and the choices that a profile decides."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cuecard.core.errors import (
    ConfigError,
    ContentRefusedError,
    LayoutRejectedError,
    ModelError,
    ModelUnavailableError,
    did_you_mean,
)
from cuecard.core.events import CitationEvent, Event, ReasoningEvent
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
from cuecard.models import media, schemas, wire
from cuecard.models.base import Model, ModelSettings, Reply, Request
from cuecard.models.failures import Rejection
from cuecard.models.profiles import NO_REASONING, Profile, profile_for
from cuecard.models.providers import Provider
from cuecard.models.providers.base import ApiKey
from cuecard.models.think_tags import ThinkTags
from cuecard.models.wire import Json, merged, raw

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint, Exchange

MAX_ERROR_BYTES = 2**16
MAX_MESSAGE_CHARACTERS = 1000
MAX_CONTINUATIONS = 10  # of one reply that its provider pauses; then it counts as cut off
_UNSET = ModelSettings()
_BRACKET = ord("[")
# In a run's scratch.
FORGET, LONG_MARKS, _REFUSAL = "forget reasoning", "long cache marks", "layout refusal"

logger = logging.getLogger("cuecard")


class Reader(ABC):
    """Follows one reply, event by event."""

    finished = False  # the provider has said all that it will
    headers: Mapping[str, str] = {}  # what this one request needs besides the usual
    binding: Mapping[str, Any] = {}  # what the reply's thinking is bound to

    def __init__(self, model: "RemoteModel", request: Request) -> None:
        self.events: list[Event] = []  # not yet passed on
        self.tags = ThinkTags(unopened=model.profile.think_tags == "closing")
        self.tags.is_answering = model.profile.think_tags == "never"
        self._model, self._request = model.name, request
        self._has_long_marks = request.scratch.pop(LONG_MARKS, False)
        self._cited: set[tuple[str, str]] = set()

    @abstractmethod
    def read(self, data: bytes) -> str | None:
        """Take in one event, or a whole unstreamed response, and return its text."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """What the events came to; `None` if they stopped short."""

    def continuation(self, body: Json) -> Json | None:
        """If the provider only paused the reply to `body`, the body that asks for the rest."""
        return None

    def pieces(self, text: str | None) -> Iterator[str | Event]:
        """The events since the last call, then `text` without any reasoning that is in it."""
        thought = ""
        if text:
            thought, text = self.tags.feed(text)
        if thought:
            self.events.append(ReasoningEvent(self._request.agent, thought))
        yield from self.events
        self.events.clear()
        if text:
            yield text

    def held_back(self, reply: Reply) -> str | Event:
        """What might still have turned out to be reasoning, or the end of it."""
        thought, text = self.tags.finish()
        if reply.truncated and self.tags.unopened:  # it never came to the answer
            thought += text
        return ReasoningEvent(self._request.agent, thought) if thought else text

    def _think(self, text: Any) -> None:
        if text and isinstance(text, str):
            self.tags.unopened = False  # the server has taken the reasoning out of the text
            self.events.append(ReasoningEvent(self._request.agent, text))

    def _cite(self, url: Any, title: Any = None, quote: Any = None) -> None:
        quote = str(quote or "")
        if url and isinstance(url, str) and (url, quote) not in self._cited:
            self._cited.add((url, quote))
            self.events.append(CitationEvent(self._request.agent, url, str(title or ""), quote))

    def _usage_of(self, sent: int, made: int, read: int, written: int) -> Usage:
        return Usage(sent, made, read, written, written if self._has_long_marks else 0)

    def _reached_limit(self, tokens: int) -> bool:
        """Some servers call a reply complete although they cut it off."""
        limit = self._request.settings.max_tokens
        return limit is not None and tokens >= limit


class RemoteModel(Model):
    """A model behind HTTP. A subclass is the format of an API, and a `Provider` is its host."""

    api: ClassVar[str]
    default_provider: ClassVar[type[Provider]]
    lacks: ClassVar[tuple[str, ...]] = ()  # settings that the API does not have
    has_system_role: ClassVar[bool] = True  # among the messages

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        profile: Profile | None = None,
        provider: Provider | None = None,
    ) -> None:
        if provider is None:
            provider = self.default_provider(base_url=base_url, api_key=api_key, headers=headers)
        elif not isinstance(provider, Provider):
            raise ConfigError(f"provider must be an object such as Groq(), not {provider!r}.")
        elif base_url or api_key or headers:
            raise ConfigError("With a provider, give base_url, api_key and headers to it.")
        self.provider, prefix = provider, provider.prefix
        self.model_id = name.removeprefix(f"{prefix}:")
        if not self.model_id:
            raise ConfigError(f"'{prefix}' names no model. Write {prefix}:NAME.")
        self.name = f"{prefix}:{self.model_id}"
        self.profile = profile or profile_for(self.name, self.api)
        self.context_window = self.profile.context_window
        self._late_system = self.profile.late_system if self.has_system_role else False
        self._warned: set[str] = set()
        self._refused_files: set[int] = set()  # hashes of the tools' results that held them

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def base_url(self) -> str:
        return self.provider.base_url

    @abstractmethod
    def _begin(self, request: Request) -> tuple[Json, Reader]:
        """The body to send, and what will read the response."""

    @abstractmethod
    def _encode(self, message: Message, native: Any) -> Raw:
        """A message's wire form, with the data of its `Native` if that is to be sent back."""

    @abstractmethod
    def _tool(self, described: Json, parameters: Json) -> Json:
        """A tool's wire form. `described` has its name and description."""

    @abstractmethod
    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        """Whether the API both holds an answer to this schema and shows it to the model."""

    def describe_tools(self, tools: Sequence[ToolSpec], schema: Json | None) -> str:
        if not schema or self._enforces(schema, tools):
            return ""
        shape = json.dumps(schema, ensure_ascii=False)
        return f"Give your final answer as JSON alone, with no code fence, to this schema:\n{shape}"

    async def takes_late_system(self) -> bool:
        return bool(self._late_system)

    async def stream(self, request: Request) -> AsyncGenerator[str | Event | Reply, None]:
        try:
            exchange, body, reader = await self._open(request)
            read, tags, events = reader.read, reader.tags, reader.events
            for left in reversed(range(MAX_CONTINUATIONS + 1)):
                with closing(exchange):
                    async for batch in self._batches(exchange, reader):
                        for data in batch:
                            if data[0] == _BRACKET and data.strip() == b"[DONE]":  # gateways too
                                reader.finished = True
                            elif (text := read(data)) and tags.is_answering and not events:
                                yield text
                            elif text or events:
                                for piece in reader.pieces(text):
                                    yield piece
                if not (left and (rest := reader.continuation(body))):
                    break
                exchange = await self._send(rest, reader, request.settings)
            if not (reply := reader.reply()):
                raise ModelUnavailableError("the reply was cut short.")
            if held := reader.held_back(reply):
                yield held
        except Rejection as rejection:
            if not (call := rejection.garbled_call):
                raise self._named(self._judged(rejection, request)) from None
            reply = Reply(calls=(call,))  # the loop tells the model what is wrong with it
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            garbled = ModelUnavailableError(f"the server's reply makes no sense: {error}.")
            raise self._named(garbled) from None
        except ModelError as error:
            raise self._named(error) from None
        yield replace(reply, calls=tuple([self._as_declared(c, request) for c in reply.calls]))

    def _as_declared(self, call: ToolCall, request: Request) -> ToolCall:
        """With the tool's own name and keys, whatever the model's format or `plain_keys` made."""
        tools = {tool.name: tool for tool in request.tools}
        name = re.sub(r"^(functions|tools?|default_api)[.:]|<\|.*|:\d+$", "", call.name.strip())
        if name not in tools:
            return call
        written = "{}" if call.arguments.strip() == "null" else call.arguments
        plain = self.profile.plain_keys and schemas.plain_keys(tools[name].parameters)
        if plain and wire.is_object(written):
            own = {stand_in: key for key, stand_in in plain.items()}
            given = msgspec.json.decode(written.encode(errors="replace"), type=dict[str, Raw])
            written = wire.json_text({own.get(key, key): value for key, value in given.items()})
        return replace(call, name=name, arguments=written)

    async def _batches(self, exchange: "Exchange", reader: Reader) -> AsyncIterator[list[bytes]]:
        """The events of one response, as many at a time as have arrived."""
        received = await exchange.read()
        start = received.lstrip()[:1]  # which tells more than the content type does
        is_whole = start in b"{[" if start else exchange.is_json
        if is_whole and "ndjson" not in exchange.content_type:  # a gateway that cannot stream
            yield [received + await exchange.read_all() or b" ", b"[DONE]"]
            return
        feed = self.provider.event_parser(exchange.content_type)
        while received:
            yield feed(received)
            received = b"" if reader.finished else await exchange.read()
        if not reader.finished:
            yield feed(b"\n\n")  # the last event may lack its blank line
        await exchange.drain()

    @cached_property
    def _endpoint(self) -> "Endpoint":
        return self._endpoint_at(self.provider.path(self.api, self.model_id))

    def _endpoint_at(self, path: str, without: str = "") -> "Endpoint":
        return self.provider.endpoint(self.name, self.api, path, without)

    async def _open(self, request: Request) -> tuple["Exchange", Json, Reader]:
        if request.late and self._late_system is False:
            raise LayoutRejectedError("it does not take a system message after the history.")
        await self.provider.prepare()
        while True:
            profile = self.profile
            body, reader = self._begin(self._fitted(request))
            if request.settings.extra:
                body = merged(body, request.settings.extra)
            try:
                return await self._send(body, reader, request.settings), body, reader
            except Rejection as rejection:
                if not self._gives_way(rejection, request, profile):
                    raise

    async def _send(self, body: Json, reader: Reader, settings: ModelSettings) -> "Exchange":
        body, headers = dict(body), dict(reader.headers)
        self.provider.frame(self.api, body, headers)
        exchange = await self._endpoint.send(self._content(body), settings.timeout, headers)
        response = exchange.response
        if response.status == 200 and not exchange.is_page:
            return exchange
        with closing(exchange):
            said = await exchange.read_all(MAX_ERROR_BYTES)
        if response.status == 200:
            raise ModelError("the server sent a web page, not a reply. Check the base address.")
        words = said if said and not exchange.is_page else response.reason
        raise Rejection(words, response.status, response.headers)

    def _content(self, body: Json) -> bytes:
        return msgspec.json.encode(body)

    def _fitted(self, request: Request) -> Request:
        """What this model takes, so that one agent can run on any, or fall back to any."""
        request = replace(request, settings=self._fitted_settings(request.settings))
        if request.settings.tool_choice:
            request = self._fitted_choice(request)
        if media.has_media(request.messages):
            request = replace(request, messages=self._fitted_media(request.messages))
        return request

    def _fitted_settings(self, settings: ModelSettings) -> ModelSettings:
        profile, lacks = self.profile, list(self.lacks)
        if settings.web_search and not profile.web_search:
            raise ConfigError(
                f"{self.name} has no web search of its own. Give the agent a tool that searches, "
                "or use a model of openai:, anthropic:, gemini: or openrouter:."
            )
        lacks += [] if profile.sampling else ["temperature", "top_p"]
        lacks += [] if profile.stop_sequences else ["stop"]
        lacks += ["reasoning"] if profile.efforts == NO_REASONING else []
        for name in lacks:
            if getattr(settings, name) != (unset := getattr(_UNSET, name)):
                settings = replace(settings, **{name: unset})
                self._warn(f"has no setting '{name}', so it is left out.")
        if (wanted := settings.reasoning) and (near := profile.nearest_effort(wanted)) != wanted:
            settings = replace(settings, reasoning=near)
            self._warn(f"has no reasoning effort '{wanted}', so it gets '{near}'.")
        return settings

    def _fitted_choice(self, request: Request) -> Request:
        """A call is demanded only until the agent has made one, or else it could never answer."""
        choice, hidden = request.settings.tool_choice or "", request.hidden
        names = [tool.name for tool in request.offered]
        if choice == "auto" or not names or (choice != "none" and _has_called(request)):
            choice = ""
        elif choice not in ("none", "required", *names):
            hint = did_you_mean(choice, ["none", "required", *names])
            self._warn(f"is offered no tool '{choice}', so tool_choice is left out.{hint}")
            choice = ""
        elif choice != "none" and not self.profile.forced_tools:
            self._warn("cannot be made to call a tool, so it may answer without one.")
            hidden |= frozenset(names) - {choice} if choice != "required" else frozenset()
            choice = ""
        settings = replace(request.settings, tool_choice=choice or None)
        return replace(request, settings=settings, hidden=hidden)

    def _fitted_media(self, messages: Sequence[Message]) -> list[Message]:
        """A question about a file that the model cannot read fails. Other files become a note."""
        if self._refused_files:
            messages = [self._without_refused(message) for message in messages]
        for message in messages:
            for why in filter(None, map(self._unreadable, media.media_of(message))):
                if message is messages[-1] and isinstance(message, UserMessage):
                    raise ContentRefusedError(f"this model {why}.")
                self._warn(f"{why}, so it is told that a file was left out.")
        readable = [media.without_unreadable(message, self._unreadable) for message in messages]
        return media.after_results(readable, self._stays_in_result)

    def _without_refused(self, message: Message) -> Message:
        if not (isinstance(message, ToolResult) and _hash(message) in self._refused_files):
            return message
        self._warn("refused a file from a tool, so it is told that the file was left out.")
        return media.without_unreadable(message, lambda _: "refused it")

    def _unreadable(self, file: media.Media) -> str:
        """Why the model cannot be given this file; nothing if it can."""
        kind = "images" if isinstance(file, Image) else "PDFs"
        if not getattr(self.profile, kind.lower()):
            return f"cannot read {kind}"
        if not (self._fetches(file) or file.url.startswith("data:")):
            return f"cannot fetch {kind} from an address, and needs the file itself"
        return ""

    def _fetches(self, file: media.Media) -> bool:
        return self.profile.media_urls

    def _stays_in_result(self, file: media.Media) -> bool:
        return self.profile.result_media

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s %s", self.name, text)

    def _gives_way(self, rejection: Rejection, request: Request, used: Profile) -> bool:
        """Leave out from now on what was refused, if the call can do without it."""
        if rejection.blames_reasoning and FORGET not in request.scratch:
            request.scratch[FORGET] = True  # as after a change of account
            return any(getattr(message, "native", None) for message in request.messages)
        if rejection.wants_completion_tokens and used.max_tokens_field == "max_tokens":
            self.profile = replace(self.profile, max_tokens_field="max_completion_tokens")
            return True
        is_sent = {
            "images": media.has_media(request.messages),
            "allowed_tools": request.hidden,
            "forced_tools": request.settings.tool_choice,
            "json_schema": request.output_schema and not used.strict_schema,
        }
        for quirk in rejection.blamed_quirks:
            if not (getattr(used, quirk) and is_sent.get(quirk, True)):
                continue
            logger.info("%s: the server refuses '%s', so it is left out.", self.name, quirk)
            self.profile = replace(self.profile, **{quirk: False})
            if quirk == "breakpoints":  # without marks, a late message would spoil such a cache
                self._late_system = self._late_system and None
            return True
        return rejection.blames_media and self._gives_up_files(request)

    def _gives_up_files(self, request: Request) -> bool:
        """Those of the results that have just come, so that their text still reaches the model."""
        newest = takewhile(lambda m: type(m) is not AssistantMessage, reversed(request.messages))
        held = {_hash(m) for m in newest if isinstance(m, ToolResult) and media.media_of(m)}
        is_new = not held <= self._refused_files
        self._refused_files |= held
        return is_new

    def _judged(self, rejection: Rejection, request: Request) -> ModelError:
        """A refused layout is given up, unless the same refusal comes without it."""
        error = rejection.to_error(bool(request.late), media.has_media(request.messages))
        if isinstance(error, LayoutRejectedError):
            self._late_system, request.scratch[_REFUSAL] = False, (self.name, str(error))
        elif request.scratch.pop(_REFUSAL, None) == (self.name, str(error)):
            self._late_system = self.profile.late_system
        return error

    def _named(self, error: ModelError) -> ModelError:
        """Say which model failed. A server's words may quote a key, or hold terminal codes."""
        text = self.provider.without_secrets(str(error))
        if len(text) > MAX_MESSAGE_CHARACTERS:
            text = f"{text[: MAX_MESSAGE_CHARACTERS - 200]} ... {text[-200:]}"
        error.args = (f"{self.name}: {''.join(c if c.isprintable() else ' ' for c in text)}",)
        return error

    def _tools(self, request: Request) -> tuple[Sequence[ToolSpec], list[str] | None]:
        """The tools to send and, if some of those are withheld, the names of the others."""
        offered = request.offered if request.hidden else request.tools
        if len(offered) < len(request.tools) and self.profile.allowed_tools:
            return request.tools, [tool.name for tool in offered]
        return offered, None

    def _encode_tools(self, tools: Sequence[ToolSpec]) -> list[Raw]:
        """Each tool is encoded once in its life."""
        plain = self.profile.plain_keys
        key = f"{self.api} {plain}"
        for tool in tools:
            if key not in tool.__dict__:
                described = {"name": tool.name, "description": tool.description}
                schema = schemas.with_plain_keys(tool.parameters) if plain else tool.parameters
                tool.__dict__[key] = raw(self._tool(described, schemas.for_tool(schema)))
        return [tool.__dict__[key] for tool in tools]

    @cached_property
    def _dialect(self) -> str:
        """Names all that a message's wire form depends on."""
        return self.api

    def _history(self, request: Request) -> list[Raw]:
        key, form, native = self._dialect, self._form, self._native
        return [m.__dict__.get(key) or form(m, native(m, request)) for m in request.messages]

    def _form(self, message: Message, native: Any) -> Raw:
        """Each message is encoded once in its life, so a long history costs next to nothing."""
        key = self._dialect
        if isinstance(message, AssistantMessage) and message.native:
            key += " without" if native is None else " with"  # it depends on who is asking
        if (form := message.__dict__.get(key)) is None:
            form = message.__dict__[key] = self._encode(message, native)
        return form

    def _native(self, message: Message, request: Request) -> Any:
        """Reasoning goes back only to the model and the agent that did it."""
        if not isinstance(message, AssistantMessage) or not (native := message.native):
            return None
        ours = native.api == self.api and native.model == self.name
        wanted = message.agent == request.agent and FORGET not in request.scratch
        return native.data if ours and wanted else None


def _hash(result: ToolResult) -> int:
    return hash((result.call_id, *[file.url for file in media.media_of(result)]))


def _has_called(request: Request) -> bool:
    """Whether this agent has called a tool since the user last spoke."""
    for message in reversed(request.messages):
        match message:
            case UserMessage(origin="user"):
                break
            case AssistantMessage(calls=(_, *_), agent="" | request.agent):
                return True
    return False
