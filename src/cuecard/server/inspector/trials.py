"""Asks a past call again with other text, state or model. No tool runs, and nothing is stored."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.facts import Draft, StateChange, Summary
from cuecard.core.messages import AssistantMessage, ToolCall, Usage, UserMessage
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.extensions.base import ModelCall
from cuecard.models.names import resolve_model
from cuecard.prompt.changes import compare
from cuecard.runtime.options import RunOptions
from cuecard.runtime.runner import Runner
from cuecard.server.inspector.markdown import tree_of
from cuecard.server.refusals import Refusal
from cuecard.server.sessions import stored
from cuecard.server.visits import Json, Visit

MAX_REPEATS = 10


class Edit(Struct, forbid_unknown_fields=True):
    call: Annotated[int, Meta(ge=1)]  # its number in the session
    sections: dict[int, str] = {}  # the new text, by the section's index
    state: Json = {}  # over the state of that moment
    model: str = ""
    repeat: Annotated[int, Meta(ge=1, le=MAX_REPEATS)] = 1


async def get_moment(visit: Visit, edit: Edit) -> Json:
    """What can be edited of a past call, and the `reply` that it got."""
    record, call = await _recall(visit, edit.call)
    text, calls = await _reply_to(visit, record)
    return {
        "sections": call.prompt.to_json()["sections"],
        "state": await _state_at(visit, record),
        "model": call.model.name,
        "reply": _reply(record.model, text, calls, record.usage, record.seconds)
        | {"error": record.error},
    }


async def try_edit(visit: Visit, edit: Edit) -> Json:
    """Ask that call again, `repeat` times. Gives the `replies`, and the `changes` to its prompt."""
    record, call = await _recall(visit, edit.call)
    edited = _edited(call.prompt, edit)
    prompt = replace(call.prompt, sections=tuple([_with(s, edited) for s in call.prompt.sections]))
    if edit.state:
        prompt = await _with_state(visit, record, call, prompt, edit)
    prompt = replace(prompt, sections=tuple([s for s in prompt.sections if s.text.strip()]))
    model = resolve_model(edit.model) if edit.model not in ("", call.model.name) else call.model
    tools = {spec.name: spec for spec in (*call.tools, *prompt.specs)}
    tried = replace(call, model=model, prompt=prompt, tools=[*tools.values()])
    before = replace(call.prompt, model=record.model)
    return {
        "changes": compare(before, replace(prompt, model=model.name)),
        "replies": await asyncio.gather(*[_ask(visit.runner, tried) for _ in range(edit.repeat)]),
    }


async def make_diff(visit: Visit, edit: Edit) -> dict[str, str]:
    """The edited sections, as a `diff` for the files that they were written in."""
    from cuecard.server.inspector.patches import diff_of

    _, call = await _recall(visit, edit.call)
    return {"diff": await asyncio.to_thread(diff_of, _edited(call.prompt, edit))}


async def _recall(visit: Visit, number: int) -> tuple[CallRecord, ModelCall]:
    key, runner = visit.key(), visit.runner
    found = await runner.session_service.get_calls(**key._asdict(), offset=number - 1, limit=1)
    if not found:
        raise Refusal(404, f"The session has no call {number}.")
    return found[0], await runner.recall(key.session_id, number - 1, user_id=key.user_id)


def _edited(prompt: Prompt, edit: Edit) -> dict[Section, str]:
    for index in edit.sections.keys() - range(len(prompt.sections)):
        raise Refusal(400, f"Call {edit.call} has no section with the index {index}.")
    texts = {prompt.sections[index]: text for index, text in edit.sections.items()}
    return {section: text for section, text in texts.items() if text != section.text}


def _with(section: Section, edited: dict[Section, str]) -> Section:
    if section not in edited:
        return section
    return replace(section, source="your edit", text=edited[section], lines=(), inserts=())


async def _state_at(visit: Visit, record: CallRecord) -> Json:
    agents = visit.runner.agents.values()
    state = {name: v.default for agent in agents for name, v in agent.variables.items()}
    for fact in await visit.runner.session_service.get_facts(**visit.key()._asdict()):
        if isinstance(fact, StateChange) and (fact.turn, fact.position) <= (
            record.turn,
            record.position,
        ):
            state = {k: v for k, v in (state | fact.changed).items() if k not in fact.removed}
    return state


async def _with_state(
    visit: Visit, record: CallRecord, call: ModelCall, prompt: Prompt, edit: Edit
) -> Prompt:
    """`prompt`, with what the other state changes.

    The agent is rendered with the state of then and with the edited one, and only the difference
    is used. So what the state does not decide, such as a plan, stays as it was sent.
    """
    asked = [m.text for m in call.messages if isinstance(m, UserMessage) and m.origin == "user"]
    state = await _state_at(visit, record)
    key = visit.key(os.urandom(16).hex())  # not the session itself, which has later state
    then, now = [
        await visit.runner.explain(
            asked[-1] if asked else None,
            agent=record.prompt.agent,
            phase=record.prompt.phase,
            **await visit.trusted(key, RunOptions(state=given)),
        )
        for given in (state, state | edit.state)
    ]
    was, becomes, sent = (_by_name(one.sections) for one in (then, now, call.prompt))
    sections = dict(zip(sent, prompt.sections, strict=True))
    for slot in {**was, **becomes}:
        old, new = was.get(slot), becomes.get(slot)
        if (old and old.text) == (new and new.text):
            continue
        if sections.get(slot) != sent.get(slot):
            raise ConfigError(
                f"That state changes the section '{slot[0]}', whose text is edited too. Try one "
                "or the other."
            )
        new = new or Section(slot[0], "", "")
        sections[slot] = replace(new, moves=sent.get(slot, new).moves)  # in the place that it had
    gone = {*then.tools} - {*now.tools}
    specs = {spec.name: spec for spec in prompt.specs if spec.name not in gone}
    specs |= {spec.name: spec for spec in now.specs if spec not in then.specs}
    return replace(
        prompt, sections=(*sections.values(),), tools=(*specs,), specs=(*specs.values(),)
    )


def _by_name(sections: Sequence[Section]) -> dict[tuple[str, int], Section]:
    """Each with how many of its name came before."""
    named, seen = {}, Counter[str]()
    for section in sections:
        named[section.name, seen[section.name]] = section
        seen[section.name] += 1
    return named


async def _reply_to(visit: Visit, record: CallRecord) -> tuple[str, Sequence[ToolCall]]:
    """Of several calls on one history, the first ones' replies were turned down."""
    store, key = visit.runner.session_service, visit.key()._asdict()
    spot = record.position, record.branch
    facts = await store.get_facts(**key, turn=record.turn)
    facts = [fact for fact in facts if (fact.position, fact.branch) == spot]
    if record.error or not record.position:  # the first release stored no position
        return "", ()
    if record.prompt.phase == "summary":
        return next((fact.text for fact in facts if isinstance(fact, Summary)), ""), ()
    calls = await store.get_calls(**key, turn=record.turn)
    calls = [c for c in calls if (c.position, c.branch) == spot and c.prompt.phase != "summary"]
    calls = [call for call in calls if not call.error]
    drafts = [fact.text for fact in facts if isinstance(fact, Draft)]
    if (index := calls.index(record)) < max(len(drafts), len(calls) - 1):
        return "".join(drafts[index : index + 1]), ()
    later = [m for m in (await stored(visit)).messages[record.position :] if m.branch == spot[1]]
    reply = later[0] if later else None
    return (reply.text, reply.calls) if isinstance(reply, AssistantMessage) else ("", ())


async def _ask(runner: Runner, call: ModelCall) -> Json:
    started = time.monotonic()
    try:
        text, reply = await runner.ask(call)
    except CuecardError as error:
        return _reply(call.model.name, "", (), Usage(), 0) | {"error": str(error) or repr(error)}
    return _reply(call.model.name, text, reply.calls, reply.usage, time.monotonic() - started)


def _reply(model: str, text: str, calls: Sequence[ToolCall], usage: Usage, seconds: float) -> Json:
    facts = {"model": model, "usage": usage, "cost": cost_of(model, usage), "seconds": seconds}
    return {"text": text, "tree": tree_of(text), "calls": calls, **facts}
