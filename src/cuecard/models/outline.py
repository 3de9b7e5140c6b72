"""Where a reply's text and calls stood among its reasoning, so that all can go back in order.

An outline holds neither the text nor the calls. They stay in the message, stored once, and a
call keeps whatever id the loop gave it.
"""

from typing import Any, Literal

from cuecard.core.messages import AssistantMessage, Native, ToolCall
from cuecard.models.wire import NOTHING, Json

CALL: Literal["call"] = "call"
Part = tuple[str | ToolCall | None, Json]  # with the provider's own fields; None: only those


class Outline:
    def __init__(self) -> None:
        self._slots: list[list[Any]] = []

    def add(self, slot: int | Literal["call"] | None, fields: Json) -> None:
        """`slot` is the length of a text, a call, or `None` for a part such as reasoning."""
        self._slots.append([slot, fields])

    def native(self, api: str, model: str, **more: Any) -> Native | None:
        needed = any(fields for _, fields in self._slots)
        return Native(api, model, {"outline": self._slots, **more}) if needed else None


def filled(message: AssistantMessage, native: Json | None) -> list[Part] | None:
    """The parts of a message by its outline, unless it has none or no longer fits it."""
    if native is None or not (message.calls or message.text.strip()):
        return None
    parts: list[Part] = []
    calls, at = list(reversed(message.calls)), 0
    for slot, fields in native["outline"]:
        if slot is None:
            parts.append((None, fields))
        elif slot != CALL:
            parts.append((message.text[at : at + slot], fields))
            at += slot
        elif calls:
            parts.append((calls.pop(), fields))
        else:
            return None
    return parts if at == len(message.text) and not calls else None


def plain(message: AssistantMessage) -> list[Part]:
    said: list[Part] = [(message.text, {})] if message.text.strip() else []
    return [*said, *[(call, {}) for call in message.calls]] or [(NOTHING, {})]
