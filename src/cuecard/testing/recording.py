"""Records a live run, and replays it for as long as the model would be asked the same."""

import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ContextOverflowError
from cuecard.core.files import place, read_text
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult
from cuecard.core.prompts import CallRecord
from cuecard.core.state import to_text
from cuecard.models.base import Model, Reply, Request
from cuecard.testing.checks import PlayedTurn, Problem, show
from cuecard.testing.format import Turn
from cuecard.testing.replies import Replies, StoppedError
from cuecard.testing.snapshots import as_text, difference, tool_sections, write_text

_KEY_VARIABLE = re.compile("(KEY|TOKEN|SECRET)$", re.IGNORECASE)
_AGAIN = "If the change is meant, record again with --record."


class Exchange(Struct, omit_defaults=True):
    turn: int
    request: list[str] = []  # lines; of the history, only what the call before did not have
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    # So that a replay compacts its history at the same points
    context_window: int | None = None
    overflowed: bool = False  # the model refused the request as too long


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
        # Calls whose prompt has not been reported yet: a summary can take several in a row.
        self.waiting: deque[tuple[Request, Exchange]] = deque()
        self._history: Sequence[Message] = ()

    def begin(self, turn: Turn) -> None:
        self.turn += 1
        self.waiting.clear()  # a turn that failed may not have reported its last call

    def hide(self, state: Mapping[str, Any]) -> None:
        keys = [key for key in state if key.startswith("temp:")]
        for key in keys:
            self.masks.add(key, state[key])
        if hasattr(state, "temp_reads"):
            state.temp_reads -= len(keys)

    def lines(self, request: Request, record: CallRecord) -> list[str]:
        before = self._history
        self._history = history = request.messages
        pairs = enumerate(zip(before, history, strict=False))
        known = next((i for i, (a, b) in pairs if a != b), min(len(before), len(history)))
        # A replay has no model to write its `tool_format` section.
        told = [section for section in record.prompt.sections if section.name != "tool_format"]
        parts = [as_text([*told, *tool_sections(record.prompt, request.offered)])]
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
        exchange = Exchange(self.turn, context_window=model.context_window)
        pieces, cover = list[str](), self.masks.cover
        try:
            async with aclosing(model.stream(request)) as stream:
                async for piece in stream:
                    if isinstance(piece, Reply):
                        calls = [replace(c, arguments=cover(c.arguments)) for c in piece.calls]
                        exchange.text, exchange.calls = cover("".join(pieces)), tuple(calls)
                        self.recording.exchanges.append(exchange)
                        self.waiting.append((request, exchange))
                    else:
                        pieces.append(piece)
                    yield piece
        except ContextOverflowError:
            self.recording.exchanges.append(replace(exchange, overflowed=True))
            raise

    def called(self, record: CallRecord) -> None:
        request, exchange = self.waiting.popleft()
        exchange.request = self.lines(request, record)
        self.recording.model = self.recording.model or record.model

    def save(self) -> None:
        write_text(self.path, msgspec.json.format(to_text(self.recording)) + "\n")


class Replayer(_Tape):
    mode = "replay"

    def __init__(self, path: Path, folder: Path, stand_in: Model) -> None:
        super().__init__(path, folder)
        self._stand_in = stand_in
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

    def begin(self, turn: Turn) -> None:
        super().begin(turn)
        self._set_window()

    def _set_window(self) -> None:
        self._stand_in.context_window = (
            upcoming.context_window if (upcoming := self._next()) else None
        )

    async def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        if not self._next():
            raise StoppedError(self._changed(f"one more model call, by {request.agent}"))
        exchange, uncover = self._left.pop(), self.masks.uncover
        self._set_window()
        if exchange.overflowed:
            raise ContextOverflowError("The request was too long for the recorded model.")
        self.waiting.append((request, exchange))
        yield uncover(exchange.text)
        yield Reply(calls=tuple(replace(c, arguments=uncover(c.arguments)) for c in exchange.calls))

    def called(self, record: CallRecord) -> None:
        request, exchange = self.waiting.popleft()
        if (now := self.lines(request, record)) != exchange.request:
            diff = difference(exchange.request, now, "recorded")
            raise StoppedError(self._changed(f"another request from {record.prompt.agent}", diff))

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        if self._next():
            yield self._changed("fewer model calls")

    def _changed(self, how: str, diff: str = "") -> Problem:
        return Problem("replay", f"the requests in {place(self.path)}", f"{how}. {_AGAIN}", diff)
