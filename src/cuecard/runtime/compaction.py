"""Summarises older messages when a history outgrows the model. All of it stays stored."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cuecard.core.errors import ContentRefusedError, ContextOverflowError, ModelError
from cuecard.core.facts import Summary
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.core.state import to_json
from cuecard.extensions.base import ModelCall
from cuecard.prompt import presets
from cuecard.runtime.completion import complete
from cuecard.runtime.history import SUMMARY, SUMMARY_LABEL, WITHHELD, as_sent, visible
from cuecard.runtime.run import Actor, size_of

CHARACTERS_PER_TOKEN = 3.5
FULL = 0.8  # the share of the context window at which to compact
KEPT = 0.25  # the share of the history, at most, that stays word for word
_SMALLEST_BATCH = 1000


def is_nearly_full(actor: Actor, prompt: Prompt) -> bool:
    if not (window := actor.model.context_window):
        return False
    size, room = actor.window.size, window * CHARACTERS_PER_TOKEN * FULL
    if size < room / 4:  # then the prompt is what fills the window, and a summary gains little
        return False
    return size + len(to_json(prompt.specs)) + sum([len(s.text) for s in prompt.sections]) > room


def requests_of(actor: Actor) -> set[int]:
    """What the agent is working on: the user's words, and a delegate's own request."""
    return {position for position in (actor.request, actor.frame.request) if position is not None}


async def compact(actor: Actor, *, overflowed: bool) -> bool:
    """Replace the older part of the history with a summary. False if there is no such part."""
    window, messages, positions = actor.window, actor.session.messages, visible(actor)
    cut = _cut(actor, positions, overflowed)
    older = [*window.pinned, *[i for i in positions if i < cut]]
    pinned = [i for i in older if i in requests_of(actor)]
    if not cut or older == pinned:
        return False
    transcript = "\n\n".join(_transcript(as_sent(actor, older)))
    withheld = actor.session.record.withheld
    window.summary = await _summarise(
        actor, "" if SUMMARY in withheld else window.summary, transcript
    )
    withheld.discard(SUMMARY)
    window.start, window.pinned, window.layouts = cut, tuple(pinned), {}
    kept = [*pinned, *[i for i in positions if i >= cut]]
    window.size = len(window.summary) + sum([size_of(messages[i]) for i in kept])
    actor.note(Summary(window.summary, cut))
    count = len(older) - len(pinned)
    await actor.notice("compacted", f"{count} older messages were summarised to make room.")
    return True


def _cut(actor: Actor, positions: Sequence[int], overflowed: bool) -> int:
    """Where the kept part begins: never at a tool's result, and at a request if possible."""
    messages, requests = actor.session.messages, requests_of(actor)
    at_request = at_step = kept = 0
    for index in reversed(positions[1:]):
        kept += size_of(message := messages[index])
        fits = kept <= actor.window.size * KEPT
        if index in requests or (isinstance(message, UserMessage) and message.origin == "user"):
            if fits or not at_request:
                at_request = index
        elif isinstance(message, AssistantMessage) and fits:
            at_step = index
        if at_request and not fits:
            break
    if at_request and any(i < at_request and i not in requests for i in positions):
        return at_request
    # One turn can fill the window alone. If even its last results do, they are summarised too.
    ends_in_results = positions and isinstance(messages[positions[-1]], ToolResult)
    return at_step or (positions[-1] + 1 if overflowed and ends_in_results else 0)


def _transcript(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        if isinstance(message, ToolResult):
            yield f"Result of {message.name}: {message.text}"
        elif isinstance(message, UserMessage):
            yield f"User: {message.text}{' [image]' * len(message.images)}"
        else:
            calls = "".join(f"\n[calls {call.name} {call.arguments}]" for call in message.calls)
            yield f"Assistant: {message.text}{calls}"


async def _summarise(actor: Actor, summary: str, transcript: str) -> str:
    """Fold the transcript into the summary, in batches that the model can take."""
    window = actor.model.context_window
    batch = int(window * CHARACTERS_PER_TOKEN / 2) if window else len(transcript)
    # These are for answers, and no later call shares this one's prefix.
    settings = replace(
        actor.settings, max_tokens=None, stop=(), tool_choice=None, web_search=False, cache="off"
    )
    prompt = Prompt((presets.builtin("summary"),), (), actor.frame.agent, "summary")
    size = batch
    while transcript:
        size = min(size, batch, len(transcript))
        text = f"{SUMMARY_LABEL}{summary}\n\n{transcript[:size]}" if summary else transcript[:size]
        call = ModelCall(actor.model, prompt, [UserMessage(text)], (), settings)
        try:
            written, reply = await complete(actor, call)
        except ContextOverflowError:
            if (batch := size // 2) < _SMALLEST_BATCH:
                raise
        except ContentRefusedError:
            if size > _SMALLEST_BATCH:
                size //= 2
                continue
            await actor.notice("withheld", "The provider refuses a passage, so no summary has it.")
            transcript, size = transcript[size:], batch
        else:
            if not written.strip():
                raise ModelError("The history needs a summary, but the model wrote none.")
            if reply.truncated:
                await actor.notice("cut_off", "A summary stopped at the limit on output.")
            summary, transcript, size = written.strip(), transcript[size:], batch
    return summary or WITHHELD
