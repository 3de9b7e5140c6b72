"""What a runner and a run are given, checked and put in one form."""

import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError
from cuecard.core.events import ApprovalEvent
from cuecard.core.files import read_text
from cuecard.core.functions import MaybeAwaitable
from cuecard.core.messages import AssistantMessage, Attachment, Image, Message, UserMessage
from cuecard.core.prompts import NOT_STORED, Section
from cuecard.models.base import Model, Reply, Request
from cuecard.prompt.config import ReadonlyContext
from cuecard.runtime.agent import PathLike
from cuecard.tools.base import Arguments, Tool, ToolContext

log = logging.getLogger("cuecard")

Messages = str | Sequence[Mapping[str, Any]] | None
Approver = Callable[[ApprovalEvent], MaybeAwaitable[bool]]
EscalationHandler = Callable[[ReadonlyContext, str], MaybeAwaitable[bool | None]]

SUFFIX_VARIABLE = "CUECARD_APPEND_SYSTEM_PROMPT"
# Set while a tool runs, so that an agent which the tool starts gets the suffix too.
outer_suffix: ContextVar[Section | None] = ContextVar("outer_suffix")


class RunOptions(TypedDict, total=False):
    """The keyword arguments of one run."""

    session_id: str | None
    user_id: str | None
    state: Mapping[str, Any] | None  # merged before the turn
    deps: Any  # for tools and instruction functions; never stored
    files: Sequence[PathLike | Attachment]
    suffix: str | None  # for this run alone, in place of the runner's; always literal text
    approve: Approver | None  # in place of the runner's
    approvals: Mapping[str, bool] | None  # the answer to a paused turn, by call id
    idempotency_key: str | None  # a repeated key gives the first answer again
    trace: bool  # also yield `call` and `branch` events
    # Called in place of `model.stream` and `tool.run`, so that a test can watch or stand in.
    call_model: Callable[[Model, Request], AsyncGenerator[str | Reply, None]]
    call_tool: Callable[[Tool, Arguments, ToolContext], Awaitable[Any]]


class Policy(Struct, frozen=True):
    """The limits and callbacks that a runner gives each of its turns."""

    max_steps: int
    tool_timeout: float
    token_budget: int | None
    cache_layout: bool
    approve: Approver | None
    on_escalate: EscalationHandler | None


def literal_suffix(text: str, source: str) -> Section | None:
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


class _Given(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Picture]


def parse_messages(messages: Messages) -> tuple[str | None, list[Message]]:
    """The system message at index 0, if there is one, and the conversation after it."""
    if messages is None:
        return None, []
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    try:
        given = msgspec.json.decode(msgspec.json.encode(listed), type=list[_Given])
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"messages must be text, or a list of {{'role', 'content'}} items: {error}"
        ) from None
    system = None
    parsed: list[Message] = []
    for index, item in enumerate(given):
        parts = [_Text(item.content)] if isinstance(item.content, str) else item.content
        text = "\n".join([part.text for part in parts if isinstance(part, _Text)])
        urls = [part.image_url for part in parts if isinstance(part, _Picture)]
        if item.role == "user":
            images = [Image(url if isinstance(url, str) else url.url) for url in urls]
            parsed.append(UserMessage(text, tuple(images)))
        elif item.role == "assistant":
            parsed.append(AssistantMessage(text))
        elif index == 0:
            system = text
        else:
            raise ConfigError(f"messages[{index}] is a system message. Only the first can be.")
    # A system message alone can go with the approvals that resume a turn.
    if not (isinstance(parsed[-1], UserMessage) if parsed else system is not None):
        raise ConfigError("messages must end with a user message.")
    return system, parsed
