"""Finds what a provider refuses in a history, so that the session can go on without it."""

from collections.abc import Collection

from msgspec.structs import replace

from cuecard.core.errors import ContentRefusedError
from cuecard.core.messages import AssistantMessage, ToolResult
from cuecard.extensions.base import ModelCall
from cuecard.runtime.compaction import requests_of
from cuecard.runtime.completion import complete
from cuecard.runtime.history import SUMMARY, history, visible
from cuecard.runtime.run import Actor


async def find_refused(actor: Actor, call: ModelCall) -> int | None:
    """The position of a message to withhold, or None if it is the request that is refused.

    A provider does not say which message it means. One new tool result is the likely cause.
    Otherwise trial calls, whose replies are dropped, halve the history until one message is left.
    """
    record, messages = actor.session.record, actor.session.messages
    spared = requests_of(actor) | record.withheld
    sent = [*[SUMMARY] * bool(actor.window.summary), *actor.window.pinned, *visible(actor)]
    suspects = [i for i in sent if i not in spared]
    new = [i for i in suspects if i >= record.accepted and isinstance(messages[i], ToolResult)]
    if len(new) == 1:
        return new[0]

    async def is_refused(without: Collection[int]) -> bool:
        try:
            await complete(actor, replace(call, messages=history(actor, without)))
        except ContentRefusedError:
            return True
        return False

    if new and not await is_refused(new):
        suspects = new
    elif not suspects or await is_refused(suspects):
        return None
    taken, refused = 0, len(suspects)  # how many of the suspects, from the first, are sent
    while refused - taken > 1:
        middle = (taken + refused) // 2
        if await is_refused(suspects[middle:]):
            refused = middle
        else:
            taken = middle
    return suspects[taken]


def describe(actor: Actor, position: int) -> str:
    if position == SUMMARY:
        return "the summary of the earlier conversation"
    if isinstance(message := actor.session.messages[position], ToolResult):
        return f"the result of '{message.name}' (call {message.call_id})"
    return (
        "an earlier reply" if isinstance(message, AssistantMessage) else "an earlier user message"
    )
