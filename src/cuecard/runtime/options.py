"""What a runner and a run are given, checked and put in one form."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError
from cuecard.core.events import ApprovalEvent
from cuecard.core.files import read_text
from cuecard.core.functions import MaybeAwaitable
from cuecard.core.messages import (
    AssistantMessage,
    Attachment,
    Image,
    Message,
    Pdf,
    ToolCall,
    ToolResult,
    UserMessage,
)
from cuecard.core.prompts import NOT_STORED, SEPARATOR, Section
from cuecard.core.state import to_json, to_text
from cuecard.extensions.base import CallTool, Extension
from cuecard.extensions.stand_ins import ModelStandIn
from cuecard.models.base import Model, ModelSettings
from cuecard.prompt.config import ReadonlyContext
from cuecard.runtime.agent import PathLike
from cuecard.runtime.cache_advice import WasteWatcher
from cuecard.tools.base import Denial

log = logging.getLogger("cuecard")

Messages = str | Sequence[Any] | None  # items as in Chat Completions
Approver = Callable[[ApprovalEvent], MaybeAwaitable[bool | Denial]]
EscalationHandler = Callable[[ReadonlyContext, str], MaybeAwaitable[bool | None]]

SUFFIX_VARIABLE = "CUECARD_APPEND_SYSTEM_PROMPT"
# Set while a tool runs, so that an agent which the tool starts gets the suffix too.
outer_suffix: ContextVar[Section | None] = ContextVar("outer_suffix")
# Every run that starts in this context gets these too: a live test guards a hook's own Runner so.
outer_extensions: ContextVar[Sequence[Extension]] = ContextVar("outer_extensions", default=())


class Options(TypedDict, total=False):
    """The keyword arguments of one run, but for `deps`, whose type depends on the agent."""

    session_id: str | None
    user_id: str | None
    state: Mapping[str, Any] | None  # merged before the turn
    grants: Mapping[str, Any] | None  # state that holds for this run alone
    files: Sequence[PathLike | Attachment]
    suffix: str | None  # for this run alone, in place of the runner's; always literal text
    model: str | Model | None  # in place of every agent's own
    settings: ModelSettings | None  # what it sets goes over every agent's own
    extensions: Sequence[Extension]  # for every agent, delegate and child turn
    approve: Approver | None  # in place of the runner's
    approvals: Mapping[str, bool | Denial] | None  # the answer to a paused turn, by call id
    idempotency_key: str | None  # a repeated key gives the first answer again
    redo: bool  # the model no longer sees the last turn, unless that changed something
    trace: bool  # also yield `call` and `branch` events
    # For a host that serves others
    keep: bool  # False stores no session, only what the turn writes to `app:` and `user:` keys
    keep_approval: bool  # refuse a message while an operator's approval waits
    expect_status: Literal["open", "human"] | None  # refuse a message if the session is otherwise
    # Called in place of `model.stream` and `tool.run`, so that a test can watch or stand in.
    call_model: ModelStandIn
    call_tool: CallTool


class RunOptions(Options, total=False):
    deps: Any  # for tools and instruction functions; never stored


class Policy(Struct, frozen=True):
    """What a runner gives each of its runs."""

    max_steps: int
    tool_timeout: float
    token_budget: int | None
    cache_layout: bool
    approve: Approver | None
    on_escalate: EscalationHandler | None
    extensions: Sequence[Extension]
    waste: WasteWatcher
    refuse_late: set[str] = set()  # models that have refused a system message after the history


class _Fields(dict[str, Any]):
    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)


def deps_from(values: Mapping[str, Any], kind: type | None) -> Any:
    if kind is None:
        return _Fields(values)
    from cuecard.tools.shapes import shape_of

    try:
        try:
            parse = shape_of(kind).parse
        except TypeError:  # an ordinary class
            return kind(**values)
        return parse(to_text(values))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"These deps make no {kind.__name__}: {error}") from None


def literal_suffix(text: str, source: str) -> Section | None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"The suffix in {source} is not UTF-8 text.") from None
    return Section("suffix", source, text.strip(), NOT_STORED) if text.strip() else None


def resolve_suffix(given: str | None) -> Section | None:
    """The one-off suffix: `given`, or else the environment's. Either may be `@file`."""
    source = "--append-system-prompt"
    if given is None:
        with suppress(LookupError):
            return outer_suffix.get()  # even if that run has none
        given, source = os.environ.get(SUFFIX_VARIABLE, ""), SUFFIX_VARIABLE
    if given.startswith("@") and (path := os.path.expanduser(given[1:].strip())):
        try:
            os.lstat(path)
        except PermissionError:
            pass  # it may well exist: reading it says why it cannot be used
        except (OSError, ValueError):
            log.warning("%s starts with @ but names no file, so it is used as text.", source)
            return literal_suffix(given, source)
        return literal_suffix(read_text(path), path)
    return literal_suffix(given, source)


class _Text(Struct, tag_field="type", tag="text"):
    text: str


class _Url(Struct):
    url: str


class _Picture(Struct, tag_field="type", tag="image_url"):
    image_url: _Url | str


class _File(Struct):
    file_data: str
    filename: str = ""


class _Document(Struct, tag_field="type", tag="file"):
    file: _File


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Struct):
    id: str
    function: _Function


class _Given(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Picture | _Document] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


_decode_given = msgspec.json.Decoder(list[_Given]).decode


def parse_messages(messages: Messages) -> tuple[str | None, list[Message]]:
    """The system messages that begin a Chat Completions history, and the conversation after."""
    if messages is None:
        return None, []
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    try:
        given = _decode_given(to_json(listed))
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"messages must be text, or a list of {{'role', 'content'}} items: {error}"
        ) from None
    system: list[str] = []
    parsed: list[Message] = []
    unanswered: dict[str, str] = {}  # the name of each call that has no result yet
    for index, item in enumerate(given):
        parts = [_Text(item.content)] if isinstance(item.content, str) else item.content or []
        text = "\n".join([part.text for part in parts if isinstance(part, _Text)])
        if item.role == "tool":
            if (call_id := item.tool_call_id or "") not in unanswered:
                raise ConfigError(f"messages[{index}] answers no call: '{call_id}' is not waiting.")
            parsed.append(ToolResult(call_id, unanswered.pop(call_id), text))
        elif unanswered:
            break
        elif item.role == "user":
            if item.content is None:
                raise ConfigError(f"messages[{index}] has no content.")
            parsed.append(_from_user(text, parts))
        elif item.role == "assistant":
            asked = [(call.id, call.function) for call in item.tool_calls or ()]
            calls = tuple([ToolCall(id, f.name, to_text(f.arguments)) for id, f in asked])
            parsed.append(AssistantMessage(text, calls))
            unanswered = {call.id: call.name for call in calls}
        elif parsed:
            raise ConfigError(f"messages[{index}] is a system message. Only the first can be.")
        else:
            system.append(text)
    for call_id, name in unanswered.items():
        raise ConfigError(
            f"In messages, the call '{call_id}' to {name} is not followed by its result."
        )
    # A system message alone can go with the approvals that resume a turn.
    asks = any(isinstance(message, UserMessage) for message in parsed)
    if not (asks and not isinstance(parsed[-1], AssistantMessage) if parsed else system):
        raise ConfigError("messages must end with a user message, or with the results of calls.")
    return SEPARATOR.join(system) if system else None, parsed


def _from_user(text: str, parts: Sequence[_Text | _Picture | _Document]) -> UserMessage:
    urls = [part.image_url for part in parts if isinstance(part, _Picture)]
    images = [Image(url if isinstance(url, str) else url.url) for url in urls]
    pdfs = [Pdf(p.file.file_data, p.file.filename) for p in parts if isinstance(p, _Document)]
    return UserMessage(text, tuple(images), pdfs=tuple(pdfs))
