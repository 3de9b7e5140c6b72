"""Compares what two versions of an agent tell each topic."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from msgspec import Struct

from cuecard.core.prompts import Prompt, estimate_tokens
from cuecard.prompt.changes import Change, compare
from cuecard.testing.format import Values
from cuecard.testing.versions import Told, locate, read_version

_NOTHING = Told("", "", Prompt(()), (), "")


class TopicDiff(Struct, frozen=True):
    topic: str
    phase: str
    status: Literal["same", "changed", "added", "removed"]
    changes: list[Change]
    tokens_before: int
    tokens_after: int
    cache_lost: bool
    tokens_cached: int  # of the new prompt, those that a provider can still reuse


def diff_agents(old: str, new: str, state: Values | None = None) -> list[TopicDiff]:
    """Each is an agent file or `REVISION:FILE`. `old` can be a bare git revision of `new`."""
    newer = locate(new)
    versions = locate(old, like=newer), newer
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(lambda version: read_version(version, state or {}), versions)
    # An agent is named after its file by default, so two files' first topics may be one.
    was, now = before[0].topic, after[0].topic
    apart = all(t.topic != now for t in before) and all(t.topic != was for t in after)
    olds = {(now if apart and t.topic == was else t.topic, t.phase): t for t in before}
    news = {(told.topic, told.phase): told for told in after}
    return [_diff(*key, olds.get(key, _NOTHING), news.get(key, _NOTHING)) for key in news | olds]


def _diff(topic: str, phase: str, old: Told, new: Told) -> TopicDiff:
    was, now = _as_cached(old), _as_cached(new)
    lost = was != now or old.model != new.model
    changes = compare(old.prompt, new.prompt) + compare(Prompt(old.unsent), Prompt(new.unsent))
    tools_kept = old.model == new.model and was[0] == now[0]
    shared = os.path.commonprefix([was[1], now[1]])  # noqa: RUF071 - these are not paths
    kept = now[0] + shared if tools_kept else ""
    status: Literal["same", "changed", "added", "removed"] = (
        "changed" if lost or changes else "same"
    )
    if _NOTHING in (old, new):
        status = "added" if old is _NOTHING else "removed"
    sizes = [estimate_tokens(text) for text in ("".join(was), "".join(now), kept)]
    lost = lost and status == "changed"
    return TopicDiff(topic, phase, status, changes, sizes[0], sizes[1], lost, sizes[2])


def _as_cached(told: Told) -> tuple[str, str]:
    """Providers cache the tools first, then the system prompt."""
    tools = [section for section in told.prompt.sections if section.name == "tool"]
    others = [section for section in told.prompt.sections if section.name != "tool"]
    return Prompt(tuple(tools)).text, Prompt(tuple(others)).text
