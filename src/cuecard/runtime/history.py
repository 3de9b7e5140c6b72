"""The messages that an agent's model is sent. The stored history itself is never changed."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.runtime.run import Actor

SUMMARY_LABEL = "[Summary of the earlier conversation]\n"
SUMMARY = -1  # stands for the summary, among the positions of messages
WITHHELD = "[withheld, since the model's provider refused it]"


def visible(actor: Actor) -> Sequence[int]:
    """Where the messages of its window stand. A delegate sees its caller's, up to the call."""
    messages, record = actor.session.messages, actor.session.record
    positions: Sequence[int] = range(actor.window.start, len(messages))
    if record.branched:
        ends, below = {actor.frame.branch: len(messages)}, actor
        while below.caller and below.frame.sees:
            ends[below.caller.frame.branch] = below.frame.sees
            below = below.caller
        positions = [i for i in positions if i < ends.get(messages[i].branch, 0)]
    return [i for i in positions if i not in record.omitted] if record.omitted else positions


def as_sent(actor: Actor, positions: Sequence[int], without: Collection[int] = ()) -> list[Message]:
    """These messages, with their files spelled out and a marker for each that is withheld."""
    messages, record = actor.session.messages, actor.session.record
    if isinstance(positions, range):
        sent = messages[positions.start : positions.stop]
    else:
        sent = [messages[i] for i in positions]
    if record.has_files:
        from cuecard.context.files import spelled_out

        sent = [spelled_out(m) if type(m) is UserMessage else m for m in sent]
    if withheld := {*record.withheld, *without}:
        sent = [_marker(m) if i in withheld else m for i, m in zip(positions, sent, strict=True)]
    return sent


def history(actor: Actor, without: Collection[int] = ()) -> list[Message]:
    window, positions = actor.window, visible(actor)
    sent = as_sent(actor, positions, without)
    if rejected := actor.frame.rejected:
        at = len(sent) - sum([i >= rejected.position for i in positions])
        draft = AssistantMessage(rejected.text, agent=actor.frame.agent, shown=False)
        sent[at:at] = draft, UserMessage(rejected.note, origin="runtime")
    if window.summary:
        # After the request, lest the model take that for new and begin it again.
        is_withheld = SUMMARY in without or SUMMARY in actor.session.record.withheld
        text = WITHHELD if is_withheld else window.summary
        summary = UserMessage(SUMMARY_LABEL + text, origin="runtime")
        sent[:0] = *as_sent(actor, window.pinned, without), summary
    return sent


def _marker(message: Message) -> Message:
    if isinstance(message, ToolResult):
        return replace(message, text=WITHHELD, images=(), pdfs=())
    if isinstance(message, UserMessage):
        return UserMessage(WITHHELD, origin="runtime")
    calls = tuple([replace(call, arguments="{}") for call in message.calls])
    return replace(message, text=WITHHELD, calls=calls, native=None)
