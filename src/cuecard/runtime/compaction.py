"""Summarises older turns when the history outgrows the model. All of it stays stored."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cuecard.core.errors import ContextOverflowError, ModelError
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.core.state import to_json
from cuecard.prompt import presets
from cuecard.runtime.completion import complete, model_of
from cuecard.runtime.compose import Step
from cuecard.runtime.turn import SUMMARY_LABEL, Turn, size_of

CHARACTERS_PER_TOKEN = 3.5
FULL = 0.8  # the share of the context window at which to compact
KEPT = 0.25  # the share of the history, at most, that stays word for word
_SMALLEST_BATCH = 1000


def is_nearly_full(turn: Turn, step: Step) -> bool:
    if not (window := model_of(turn).context_window):
        return False
    size, room = turn.progress.size, window * CHARACTERS_PER_TOKEN * FULL
    if size < room / 4:  # then the prompt is what fills the window, and a summary gains little
        return False
    tools = sum([len(to_json(tool.spec)) for tool in step.tools.values()])
    return size + tools + sum([len(section.text) for section in step.sections]) > room


async def compact(turn: Turn, *, overflowed: bool) -> bool:
    """Replace the older part of the history with a summary. False if there is no such part."""
    progress = turn.progress
    if not (cut := _cut(turn, within_turn=overflowed)):
        return False
    older = [m for m in turn.messages[progress.summarised : cut] if not m.branch]
    summary = await _summarise(turn, progress.summary, "\n\n".join(_transcript(older)))
    progress.summary, progress.summarised = summary, cut
    progress.size = len(summary) + sum([size_of(m) for m in turn.messages[cut:] if not m.branch])
    await turn.notice("compacted", f"{len(older)} older messages were summarised to make room.")
    return True


def _cut(turn: Turn, *, within_turn: bool) -> int | None:
    """Where the kept part begins: never at a tool's result, and at a user message if possible."""
    progress = turn.progress
    end = progress.frames[0].asked_at if len(progress.frames) > 1 else len(turn.messages)
    at_user = at_step = None
    kept = 0
    for index in range(end - 1, progress.summarised, -1):
        if (message := turn.messages[index]).branch:
            continue
        kept += size_of(message)
        fits = kept <= progress.size * KEPT
        if isinstance(message, UserMessage) and message.origin == "user":
            if fits or at_user is None:
                at_user = index
        elif isinstance(message, AssistantMessage) and fits:
            at_step = index
        if at_user and not fits:
            break
    # One turn can fill the window alone. If even its last results do, they are summarised too.
    last_results = end if isinstance(turn.messages[end - 1], ToolResult) and within_turn else None
    return at_user or at_step or last_results


def _transcript(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        if isinstance(message, ToolResult):
            yield f"Result of {message.name}: {message.text}"
        elif isinstance(message, UserMessage):
            yield f"User: {message.text}{' [image]' * len(message.images)}"
        else:
            calls = "".join(f"\n[calls {call.name} {call.arguments}]" for call in message.calls)
            yield f"Assistant: {message.text}{calls}"


async def _summarise(turn: Turn, summary: str, transcript: str) -> str:
    """Fold the transcript into the summary, in batches that the model can take."""
    window = model_of(turn).context_window
    batch = int(window * CHARACTERS_PER_TOKEN / 2) if window else len(transcript)
    settings = replace(turn.member.settings, max_tokens=None, stop=())  # those are for answers
    step = Step([presets.builtin("summary")], {}, frozenset(), None, settings)
    frame, suffix = turn.frame, turn.suffix
    # The summary is stored, so the model that writes it must not see the suffix.
    phase, frame.phase, turn.suffix = frame.phase, "summary", None
    try:
        while transcript:
            text = (
                f"{SUMMARY_LABEL}{summary}\n\n{transcript[:batch]}"
                if summary
                else transcript[:batch]
            )
            try:
                written, reply = await complete(turn, step, [UserMessage(text)], live=False)
            except ContextOverflowError:
                if (batch := min(batch, len(transcript)) // 2) < _SMALLEST_BATCH:
                    raise
            else:
                if not written.strip():
                    raise ModelError("The history needs a summary, but the model wrote none.")
                if reply.truncated:
                    await turn.notice("truncated", "A summary stopped at the limit on output.")
                summary, transcript = written.strip(), transcript[batch:]
    finally:
        frame.phase, turn.suffix = phase, suffix
    return summary
