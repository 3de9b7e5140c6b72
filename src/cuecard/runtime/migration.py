"""Reads a session's record, in today's format or in the first release's."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from cuecard.core.errors import SessionError
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.runtime.records import SessionRecord

FORMAT = 2
Json = dict[str, Any]
_decode = msgspec.json.Decoder(SessionRecord).decode


def load_record(
    stored: bytes, session_id: str, messages: Sequence[Message], state: Mapping[str, bytes]
) -> SessionRecord:
    if not stored:
        return SessionRecord(FORMAT)
    try:
        try:
            return _decode(stored)
        except msgspec.ValidationError:
            if "format" in (old := msgspec.json.decode(stored, type=Json)):
                raise
        return _decode(msgspec.json.encode(_from_first(old, session_id, messages, state)))
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
        raise SessionError(
            f"Session '{session_id}' is damaged ({error}). Restore the store, or start a new one."
        ) from None


def _from_first(
    old: Json, session_id: str, messages: Sequence[Message], state: Mapping[str, bytes]
) -> Json:
    """Its cache layouts are dropped, since they placed single lines."""
    window = {"start": old.get("summarised", 0), "summary": old.get("summary", "")}
    plans = old.get("plans", {})
    items = {agent: plan.get("items", []) for agent, plan in plans.items()}
    record = old | {
        "format": FORMAT,
        "notes": old.get("notes", {}) | {"plans": items},
        "hooks": old.get("hooks_run", 0) + 1,
        "window": window | {"size": old.get("size", 0)},
    }
    if not (frames := [_frame(frame, old, messages) for frame in old.get("frames", ())]):
        return record

    root, top, notes = frames[0], frames[-1], {}
    for caller, frame in zip([None, *frames], frames, strict=False):
        plan = plans.get(frame["agent"])
        own = (
            {f"plan {frame['agent']}": plan | {"planned": frame.get("planned", False)}}
            if plan
            else {}
        )
        if caller:
            caller["children"] = {frame["branch"]: frame}
            frame["notes"] |= own
            frame |= {"window": record["window"], "sees": caller["asked_at"]}
        else:
            notes = own
    asked = [i for i, m in enumerate(messages) if isinstance(m, UserMessage) and m.turn]
    turn = {"frame": root, "start": asked[-1] if asked else 0, "notes": notes}
    turn["previous_agent"] = old.get("active")
    if approval := old.get("approval"):
        if top["stage"] != "tools":
            top["hook"] = f"{session_id}-hook-{old.get('hooks_run', 0)}"
        turn |= _pause(approval, old.get("replay", {}), top, state)
    return record | {"current": turn}


def _frame(old: Json, progress: Json, messages: Sequence[Message]) -> Json:
    frame = old | {"stage": old.get("stage", "enter")}
    frame["notes"] = {"staging": {"reviews": old.get("reviews", 0), "announced": True}}
    if frame["stage"] == "after":
        frame["reply"] = AssistantMessage(old.get("answer", ""), agent=old["agent"])
    elif frame["stage"] == "tools":
        asked, *later = messages[frame.setdefault("asked_at", 0) :]
        assert isinstance(asked, AssistantMessage)
        answered = {message.call_id for message in later if isinstance(message, ToolResult)}
        waiting = [call.id for call in asked.calls if call.id not in answered]
        frame["batch"] = {
            "position": frame["asked_at"],
            "open": waiting,
            "hidden": old.get("hidden", []),
            "running": [call for call in progress.get("running", ()) if call in waiting],
            "outcomes": {asked.calls[0].id: old["outcome"]} if "outcome" in old else {},
        }
    return frame


def _pause(approval: Json, old: Json, top: Json, state: Mapping[str, bytes]) -> Json:
    """The first release named a call that code made after its caller: "call_7.1"."""
    owners = top["batch"]["running"] if "batch" in top else [top["hook"]]
    replays: Json = {owner: {"steps": {}} for owner in owners}
    finished = {key.rpartition(" ")[::2]: done for key, done in old.get("results", {}).items()}
    for call_id, name in sorted(finished, key=lambda key: (len(key[0]), key)):  # as they began
        status, value = finished[call_id, name]
        steps = replays.setdefault(call_id.rpartition(".")[0], {"steps": {}})["steps"]
        steps[call_id] = {"name": name, "status": status, "value": value}
    call_id, undo = approval["call_id"], old.get("undo", {})
    if any(call_id.startswith(f"{owner}.") for owner in owners):
        approval["parent_call_id"] = call_id.rpartition(".")[0]
        while call_id not in owners:
            replay = replays.setdefault(call_id.rpartition(".")[0], {"steps": {}})
            replay["steps"][call_id] = {"name": ""}
            replay |= {"first": undo, "base": {key: state.get(key) for key in undo}}
            call_id = call_id.rpartition(".")[0]
    top["replays"] = replays
    return {"approval": approval, "decisions": old.get("decisions", {})}
