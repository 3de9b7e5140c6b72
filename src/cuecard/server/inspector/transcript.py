"""A stored session as the rows of a chat, turn by turn: its messages, with its facts in place."""

from collections.abc import Iterator, Sequence
from heapq import merge

from cuecard.core.facts import Draft, Ending, Fact, InnerCall, Routing, StateChange, Summary
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.prompt.contents import inline
from cuecard.runtime.runner import HUMAN
from cuecard.server.inspector.markdown import tree_of
from cuecard.server.visits import Json

Entry = Message | Fact


def by_turn(messages: Sequence[Message], facts: Sequence[Fact]) -> dict[int, list[Entry]]:
    """A turn that failed before its message was kept has only facts."""
    placed: list[list[tuple[int, Entry]]] = [
        sorted([(fact.position, fact) for fact in facts], key=lambda pair: pair[0]),
        list(enumerate(messages)),
    ]
    turns: dict[int, list[Entry]] = {}
    turn = 1
    for _, entry in merge(*placed, key=lambda pair: pair[0]):
        turn = max(turn, getattr(entry, "turn", 0))
        turns.setdefault(turn, []).append(entry)
    return turns


def rows_of(entries: Sequence[Entry]) -> list[Json]:
    results = {e.call_id: e for e in entries if isinstance(e, ToolResult)}
    names = {c.id: c.name for e in entries if isinstance(e, AssistantMessage) for c in e.calls}
    unkept = [e.request for e in entries if isinstance(e, Ending) and e.request]
    rows: list[Json] = [{"kind": "user", "text": text, "unkept": True} for text in unkept]
    for entry in entries:
        if isinstance(entry, UserMessage):
            rows.append(_asked(entry))
        elif isinstance(entry, AssistantMessage):
            rows += _replied(entry, results)
        elif isinstance(entry, InnerCall):
            if names.get(entry.parent_call_id) != entry.name:  # a script's tool wraps its action
                call = _call(entry.agent, entry.call_id, entry.name, entry.arguments)
                rows.append(call | {"status": entry.status, "result": entry.result, "inner": True})
        elif not isinstance(entry, ToolResult) and (note := _remark(entry)):
            rows.append(note)
    return rows


def _asked(message: UserMessage) -> Json:
    if message.origin != "user" or message.branch:  # no words of the user's
        return _note(message.text)
    files = [
        f.name or "a file" for kind in (message.files, message.images, message.pdfs) for f in kind
    ]
    return {"kind": "user", "text": message.text, "files": files}


def _replied(message: AssistantMessage, results: dict[str, ToolResult]) -> Iterator[Json]:
    if message.text.strip():
        kind = "person" if message.agent == HUMAN else "agent" if message.shown else "working"
        yield {"kind": kind, "agent": message.agent, "tree": tree_of(message.text)}
    elif not message.calls:
        yield _note("The model gave an empty reply.", "warning")
    for call in message.calls:
        result = results.get(call.id)
        outcome = {"status": result.status, "result": result.text} if result else {}
        yield _call(message.agent, call.id, call.name, call.arguments) | outcome


def _call(agent: str, call_id: str, name: str, arguments: str) -> Json:
    return {"kind": "tool", "agent": agent, "id": call_id, "name": name, "arguments": arguments}


def _remark(fact: Fact) -> Json | None:
    match fact:
        case Ending(status="failed"):
            return _note(f"The turn failed: {fact.error or 'no reason was given.'}", "error")
        case Ending(status="cancelled"):
            return _note("The turn was stopped.", "warning")
        case Ending():
            return _note("check_input refused the message.", "warning")
        case Routing(kind="escalate"):
            return _note(f"The agent asked for a person. {fact.detail}".strip(), "warning")
        case Draft():
            return _note(f"A reply was turned down: {fact.text}")
        case Summary():
            return _note(f"From here on, a summary stands for the older messages: {fact.text}")
        case StateChange(cause="given"):
            given = [f"{key} = {inline(value):.80}" for key, value in fact.changed.items()]
            return _note(f"State given: {', '.join(given)}")
    return None


def _note(text: str, tone: str = "") -> Json:
    return {"kind": "note", "text": text, "tone": tone}
