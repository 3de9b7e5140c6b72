"""Rebuilds a past model call from what its session stored, so that it can be made again."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from cuecard.core.facts import Fact, Summary
from cuecard.core.keys import without_keys
from cuecard.core.messages import AssistantMessage
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.extensions.base import ModelCall
from cuecard.models.base import ModelSettings
from cuecard.runtime.compaction import requests_of
from cuecard.runtime.history import history
from cuecard.runtime.records import Frame, Window
from cuecard.runtime.run import Actor, Run

_ADDED_WHEN_SENT = ("tool_format", "placement", "suffix")


def recall(run: Run, call: CallRecord, facts: Sequence[Fact]) -> ModelCall:
    """`run` is on a copy of the session. One-off text was never stored, and stays a marker."""
    session = run.session
    del session.messages[call.position :]
    request = run.latest_request() or 0
    session.record.omitted -= set(range(request, call.position))  # if it was taken again since
    actor = _actor_of(run, call.branch, call.prompt.agent)
    branches = {above.frame.branch for above in actor.lineage}
    actor.frame.window = window = Window()
    for fact in facts:
        if isinstance(fact, Summary) and fact.position <= call.position and fact.branch in branches:
            window.summary, window.start = fact.text, fact.start
    window.pinned = tuple(sorted(i for i in requests_of(actor) if i < window.start))

    member = run.team.members.get(call.prompt.agent)
    given = run.options.get("model") or (member.named_model if member else run.team.override)
    own = run.team.model(given) if given else None
    model = own if own and own.name == call.model else run.team.model(call.model)
    settings = msgspec.convert(call.prompt.settings, ModelSettings)
    if member and without_keys(member.settings.extra) == settings.extra:  # its keys were not stored
        settings = replace(settings, extra=member.settings.extra)
    return ModelCall(model, _as_composed(call.prompt), history(actor), call.prompt.specs, settings)


def _actor_of(run: Run, branch: str, agent: str) -> Actor:
    """A delegate sees what came before the reply that called it. A child has no such reply."""
    if not branch:
        return Actor(run, Frame(agent))
    messages = run.session.messages
    frame = Frame(agent, branch=branch)
    frame.request = next((i for i, m in enumerate(messages) if m.branch == branch), None)
    for position, message in enumerate(messages):
        if isinstance(message, AssistantMessage) and any(c.id == branch for c in message.calls):
            frame.sees = position
            return Actor(run, frame, _actor_of(run, message.branch, message.agent))
    actor = Actor(run, frame)
    actor.request = frame.request
    return actor


def _as_composed(prompt: Prompt) -> Prompt:
    """With each section held to the place that it had."""
    places = prompt.places or ["leading"] * len(prompt.sections)
    kept = [
        (replace(section, moves="never") if place == "leading" else section, place)
        for section, place in zip(prompt.sections, places, strict=True)
        if section.name not in _ADDED_WHEN_SENT
    ]
    return replace(prompt, sections=tuple([s for s, _ in kept]), places=tuple([p for _, p in kept]))
