"""Records a live run, and replays it for as long as the model would be asked the same."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ContextOverflowError
from cuecard.core.files import place, read_text
from cuecard.core.keys import HIDDEN, keys_in_environment, without_keys
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult, Usage
from cuecard.core.state import to_text
from cuecard.extensions.base import CallModel, ModelCall, ModelStream
from cuecard.models.base import ModelSettings, Reply
from cuecard.testing import first_recordings
from cuecard.testing.checks import PlayedTurn, Problem, show
from cuecard.testing.format import Turn
from cuecard.testing.recorded import without_paths
from cuecard.testing.replies import FixedReply, Replies, StoppedError
from cuecard.testing.snapshots import difference, write_text

VERSION = 2
_AGAIN = "If the change is meant, record again with --record."


class RecordedCall(Struct, omit_defaults=True):
    turn: int
    request: list[str] = []  # lines; of the history, only what the call before did not have
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    model: str = ""
    usage: Usage = Usage()
    truncated: bool = False
    # So that a replay compacts its history at the same points
    context_window: int | None = None
    overflowed: bool = False  # the model refused the request as too long


class Recording(Struct):
    version: int = 1
    model: str = ""
    exchanges: list[RecordedCall] = []


class _Masks:
    """Swaps what must not be stored for markers, and swaps them back for a replay."""

    def __init__(self, folder: Path) -> None:
        self._markers = {str(folder): "[folder]"} if folder.name else {}
        self._counts: dict[str, int] = {}
        self._markers |= dict.fromkeys(keys_in_environment(), HIDDEN)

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
        return _swap(text, {m: value for value, m in self._markers.items() if m != HIDDEN})


def _swap(text: str, pairs: dict[str, str]) -> str:
    """In one pass, the longest first. A very short text counts only as a word of its own."""
    found = sorted([old for old in pairs if old in text], key=len, reverse=True)
    forms = [re.escape(x) if len(x) > 3 else rf"(?<!\w){re.escape(x)}(?!\w)" for x in found]
    return re.sub("|".join(forms), lambda match: pairs[match[0]], text) if found else text


class _Requests(Replies):
    """What recording and replaying share: a request, as lines that can be stored."""

    def __init__(self, path: Path, folder: Path, models: Mapping[str, str]) -> None:
        """`models` has the model that each agent names, whichever one answers for it."""
        self.path, self._masks, self._models = path, _Masks(folder), models
        self._recording, self._turn = Recording(VERSION), 0
        self._histories: dict[str, Sequence[Message]] = {}  # by branch

    def begin(self, turn: Turn) -> None:
        self._turn += 1

    def hide(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self._masks.add(key, value)

    def _lines(self, call: ModelCall, branch: str) -> list[str]:
        prompt, before = call.prompt, self._histories.get(branch, ())
        self._histories[branch] = history = list(call.messages)
        pairs = enumerate(zip(before, history, strict=False))
        known = next((i for i, (a, b) in pairs if a != b), min(len(before), len(history)))
        parts = [f"[{section.name}]\n{section.redacted().text}\n" for section in prompt.sections]
        for tool in prompt.specs:
            takes = f"\n{tool.name} takes {show(tool.parameters)}"
            text = f"{tool.name}: {tool.description}".rstrip()
            parts.append(f"[tool]\n{text}{takes if tool.parameters.get('properties') else ''}\n")
        settings = without_keys(msgspec.to_builtins(call.settings))
        settings = {k: v for k, v in settings.items() if k in _SETTINGS and v != _SETTINGS[k]}
        settings |= {"model": self._models.get(prompt.agent), "output_schema": prompt.output_schema}
        parts += [
            f"[{name}] {show(value)}" for name, value in settings.items() if value is not None
        ]
        parts += map(_said, history[known:])
        return self._masks.cover("\n".join(parts)).split("\n")


_SETTINGS = {  # that can change a reply, with their defaults
    name: default
    for name, default in msgspec.to_builtins(ModelSettings()).items()
    if name not in ("timeout", "retries", "cache")
}


def _said(message: Message) -> str:
    if isinstance(message, ToolResult):
        return f"[result of {message.name}] {message.text}"
    if isinstance(message, AssistantMessage):
        calls = [f"\n[call] {call.name} {call.arguments}" for call in message.calls]
        return f"[assistant] {message.text}{''.join(calls)}"
    return f"[user] {message.text}"


class Recorder(_Requests):
    async def answer(self, call: ModelCall, branch: str, proceed: CallModel) -> ModelStream:
        model, before = call.model, dict(self._histories)
        kept = RecordedCall(self._turn, self._lines(call, branch), model=model.name)
        kept.context_window, pieces, cover = model.context_window, list[str](), self._masks.cover
        try:
            async with aclosing(proceed(call)) as stream:
                async for piece in stream:
                    if isinstance(piece, Reply):
                        calls = [replace(c, arguments=cover(c.arguments)) for c in piece.calls]
                        kept.text, kept.calls = cover("".join(pieces)), tuple(calls)
                        kept.usage, kept.truncated = piece.usage, piece.truncated
                        self._recording.exchanges.append(kept)
                        self._recording.model = self._recording.model or model.name
                    elif isinstance(piece, str):
                        pieces.append(piece)
                    yield piece
        except ContextOverflowError:
            self._recording.exchanges.append(replace(kept, overflowed=True))
            raise
        except Exception:  # a fallback model may take over, and a replay has only its call
            self._histories[branch] = before.get(branch, ())
            raise

    def save(self) -> None:
        write_text(self.path, msgspec.json.format(to_text(self._recording)) + "\n")


class Replayer(_Requests):
    mode = "replay"
    model: FixedReply

    def __init__(self, path: Path, folder: Path, models: Mapping[str, str]) -> None:
        super().__init__(path, folder, models)
        if not path.exists():
            raise ConfigError(f"{place(path)}: there is no such recording. Make it with --record.")
        try:
            self._recording = msgspec.json.decode(read_text(path), type=Recording)
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"{place(path)}: is not a recording: {error}. Make it again with --record."
            ) from None
        if self._recording.version > VERSION:
            raise ConfigError(f"{place(path)}: was recorded by a later Cuecard. Upgrade this one.")
        self.is_first_version = self._recording.version == 1
        self.model = FixedReply(self._recording.model)
        # It is never called. As for the live model, an empty reply then gets one more try.
        self.model.is_local_script = self.is_first_version
        self._left: list[RecordedCall] = []  # of this turn

    def begin(self, turn: Turn) -> None:
        super().begin(turn)
        self._left = [call for call in self._recording.exchanges if call.turn == self._turn]
        self._set_window()

    def _set_window(self) -> None:
        self.model.context_window = self._left[0].context_window if self._left else None

    def answer(self, call: ModelCall, branch: str, proceed: CallModel) -> ModelStream:
        if not self._left:
            raise StoppedError(self._changed(f"one more model call, by {call.prompt.agent}"))
        self._left.remove(kept := self._find(call, branch))
        self._set_window()
        uncover = self._masks.uncover
        calls = tuple([replace(c, arguments=uncover(c.arguments)) for c in kept.calls])
        end: Reply | ContextOverflowError = (
            ContextOverflowError("The request was too long for the recorded model.")
            if kept.overflowed
            else Reply(calls=calls, usage=kept.usage, truncated=kept.truncated)
        )
        model = FixedReply(kept.model or self.model.name, uncover(kept.text), end)
        return proceed(replace(call, model=model))

    def _find(self, call: ModelCall, branch: str) -> RecordedCall:
        if self.is_first_version and self._left[0].overflowed:
            return self._left[0]  # whose request was not kept
        now = self._lines(call, "" if self.is_first_version else branch)

        def comparable(lines: list[str]) -> list[str]:
            lines = [*map(without_paths, lines)]
            return first_recordings.comparable(lines) if self.is_first_version else lines

        # Delegates run side by side, so their calls can come in another order than they did.
        for kept in self._left if branch else self._left[:1]:
            if comparable(kept.request) == comparable(now):
                return kept
        diff = difference(comparable(self._left[0].request), comparable(now), "recorded")
        raise StoppedError(self._changed(f"another request from {call.prompt.agent}", diff))

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        if self._left:
            yield self._changed("fewer model calls")

    def _changed(self, how: str, diff: str = "") -> Problem:
        return Problem("replay", f"the requests in {place(self.path)}", f"{how}. {_AGAIN}", diff)
