"""The order of a reply's text, calls and reasoning, kept so that all can go back as they came.

It holds neither the text nor the calls. They stay in the message, stored once, and a call keeps
whatever id the loop gave it.
"""

from typing import Any, Literal

from cuecard.core.messages import AssistantMessage, Native, ToolCall
from cuecard.models.wire import NOTHING, Json

CALL: Literal["call"] = "call"
Part = tuple[str | ToolCall | None, Json]  # with the provider's own fields; None: only those


class PartOrder:
    def __init__(self) -> None:
        self._slots: list[list[Any]] = []

    def add(self, slot: int | Literal["call"] | None, fields: Json) -> None:
        """`slot` is the length of a text, a call, or `None` for a part such as reasoning."""
        self._slots.append([slot, fields])

    def native(self, api: str, model: str, **more: Any) -> Native | None:
        needed = any(fields for _, fields in self._slots)
        return Native(api, model, {"outline": self._slots, **more}) if needed else None


def parts_of(message: AssistantMessage, native: Json | None) -> list[Part]:
    """The parts as they came if their order is known, or else the text and then the calls."""
    said: list[Part] = [(message.text, {})] if message.text.strip() else []
    plain: list[Part] = [*said, *[(call, {}) for call in message.calls]]
    return in_order(message, native) or plain or [(NOTHING, {})]


def in_order(message: AssistantMessage, native: Json | None) -> list[Part] | None:
    """The parts as they came, unless no order was kept or the message no longer fits it."""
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
