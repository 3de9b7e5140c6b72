"""Records a live run, and replays it for as long as the model would be asked the same."""

import os
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from difflib import unified_diff
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.files import place, read_text
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.core.state import State, to_text
from cuecard.models.base import Model, Reply, Request
from cuecard.testing.checks import Problem, Seen, show
from cuecard.testing.format import Turn
from cuecard.testing.replies import Replies, StoppedError
from cuecard.testing.snapshots import as_text, tool_sections, write_text

_KEY_VARIABLE = re.compile("(KEY|TOKEN|SECRET)$", re.IGNORECASE)
_AGAIN = "If the change is meant, record again with --record."


class Exchange(Struct, omit_defaults=True):
    turn: int
    request: list[str]  # lines; of the history, only what the call before did not have
    text: str = ""
    calls: tuple[ToolCall, ...] = ()


class Recording(Struct):
    model: str = ""
    exchanges: list[Exchange] = []


class _Masks:
    """Swaps what must not be stored for markers, and swaps them back for a replay."""

    def __init__(self, folder: Path) -> None:
        self._markers = {str(folder): "[folder]"} if folder.name else {}
        self._counts: dict[str, int] = {}
        for name, value in os.environ.items():
            if _KEY_VARIABLE.search(name) and len(value) >= 8:
                self._markers[value] = "[key]"

    def add(self, key: str, value: object) -> None:
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self.add(key, item)
        elif not isinstance(value, bool) and (text := to_text(value)).strip():
            for form in (text, show(text)[1:-1]):  # inside a call's arguments, it is JSON
                if form not in self._markers:
                    self._counts[key] = count = self._counts.get(key, 0) + 1
                    self._markers[form] = f"[{key} #{count}]"

    def cover(self, text: str) -> str:
        return _swap(text, self._markers)

    def uncover(self, text: str) -> str:
        return _swap(text, {m: value for value, m in self._markers.items() if m != "[key]"})


def _swap(text: str, pairs: dict[str, str]) -> str:
    """In one pass, the longest first. A very short text counts only as a word of its own."""
    found = sorted([old for old in pairs if old in text], key=len, reverse=True)
    forms = [re.escape(x) if len(x) > 3 else rf"(?<!\w){re.escape(x)}(?!\w)" for x in found]
    return re.sub("|".join(forms), lambda match: pairs[match[0]], text) if found else text


class _Tape(Replies):
    """What recording and replaying share: a request, as lines that can be stored."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.masks = path, _Masks(folder)
        self.recording, self.turn = Recording(), 0
        self.request: Request
        self._history: Sequence[Message] = ()

    def begin(self, turn: Turn) -> None:
        self.turn += 1

    def hide(self, state: Mapping[str, Any]) -> None:
        keys = [key for key in state if key.startswith("temp:")]
        for key in keys:
            self.masks.add(key, state[key])
        if isinstance(state, State):  # or the prompt of a hook would count as having read them
            state.temp_reads -= len(keys)

    def lines(self, record: CallRecord) -> list[str]:
        request, before = self.request, self._history
        self._history = history = request.messages
        pairs = enumerate(zip(before, history, strict=False))
        known = next((i for i, (a, b) in pairs if a != b), min(len(before), len(history)))
        # A replay has no model to write its `tool_format` section.
        told = [section for section in record.prompt.sections if section.name != "tool_format"]
        parts = [as_text(Prompt((*told, *tool_sections(record.prompt, request.offered))))]
        settings = msgspec.to_builtins(request.settings)
        for name in ("extra", "timeout", "retries"):  # one may hold a key; two change no reply
            del settings[name]
        settings["output_schema"] = request.output_schema
        parts += [f"[{k}] {show(v)}" for k, v in settings.items() if v not in (None, (), [])]
        parts += map(_said, history[known:])
        return self.masks.cover("\n".join(parts)).split("\n")


def _said(message: Message) -> str:
    if isinstance(message, ToolResult):
        return f"[result of {message.name}] {message.text}"
    if isinstance(message, AssistantMessage):
        calls = [f"\n[call] {call.name} {call.arguments}" for call in message.calls]
        return f"[assistant] {message.text}{''.join(calls)}"
    return f"[user] {message.text}"


class Recorder(_Tape):
    async def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        self.request = request
        self._pieces: list[str] = []
        async with aclosing(model.stream(request)) as stream:
            async for piece in stream:
                if isinstance(piece, Reply):
                    self._calls = piece.calls
                else:
                    self._pieces.append(piece)
                yield piece

    def called(self, record: CallRecord) -> None:
        cover = self.masks.cover
        calls = tuple([replace(call, arguments=cover(call.arguments)) for call in self._calls])
        exchange = Exchange(self.turn, self.lines(record), cover("".join(self._pieces)), calls)
        self.recording.model = self.recording.model or record.model
        self.recording.exchanges.append(exchange)

    def save(self) -> None:
        write_text(self.path, msgspec.json.format(to_text(self.recording)) + "\n")


class Replayer(_Tape):
    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path, folder)
        if not path.exists():
            raise ConfigError(f"{place(path)}: there is no such recording. Make it with --record.")
        try:
            self.recording = msgspec.json.decode(read_text(path), type=Recording)
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"{place(path)}: is not a recording: {error}. Make it again with --record."
            ) from None
        self._left = self.recording.exchanges[::-1]

    def _next(self) -> Exchange | None:
        return self._left[-1] if self._left and self._left[-1].turn == self.turn else None

    async def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        self.request, uncover = request, self.masks.uncover
        if not (exchange := self._next()):
            raise StoppedError(self._changed(f"one more model call, by {request.agent}"))
        yield uncover(exchange.text)
        yield Reply(calls=tuple(replace(c, arguments=uncover(c.arguments)) for c in exchange.calls))

    def called(self, record: CallRecord) -> None:
        then, now = self._left.pop().request, self.lines(record)
        if now != then:
            diff = "\n".join(unified_diff(then, now, "recorded", "now", lineterm="", n=2))
            raise StoppedError(self._changed(f"another request from {record.prompt.agent}", diff))

    def end(self, seen: Seen) -> Iterator[Problem]:
        if self._next():
            yield self._changed("fewer model calls")

    def _changed(self, how: str, diff: str = "") -> Problem:
        return Problem("replay", f"the requests in {place(self.path)}", f"{how}. {_AGAIN}", diff)
