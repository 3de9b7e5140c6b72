"""Compares what two versions of an agent tell each topic."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from msgspec import Struct

from cuecard.core.prompts import Prompt, estimate_tokens
from cuecard.prompt.changes import Change, compare_sections
from cuecard.prompt.contents import TopicPrompt
from cuecard.testing.format import Values
from cuecard.testing.versions import locate, read_version

_NOTHING = TopicPrompt(Prompt(()))


class TopicDiff(Struct, frozen=True):
    topic: str
    phase: str
    status: Literal["same", "changed", "added", "removed"]
    changes: list[Change]
    tokens_before: int
    tokens_after: int
    cache_lost: bool
    tokens_cached: int  # of the new prompt, those that a provider can still reuse


def diff_agents(
    old: str, new: str, state: Values | None = None, deps: str | None = None
) -> list[TopicDiff]:
    """Each is an agent file or `REVISION:FILE`. `old` can be a bare git revision of `new`."""
    newer = locate(new)
    versions = locate(old, like=newer), newer
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(lambda one: read_version(one, state or {}, deps), versions)
    old_names, new_names = ([t.prompt.agent for t in topics] for topics in (before, after))
    # An agent is named after its file by default, so two files' first topics may be one.
    if new_names[0] not in old_names and old_names[0] not in new_names:
        old_names = [new_names[0] if name == old_names[0] else name for name in old_names]
    olds = {(name, t.prompt.phase): t for name, t in zip(old_names, before, strict=True)}
    news = {(name, t.prompt.phase): t for name, t in zip(new_names, after, strict=True)}
    return [_diff(*key, olds.get(key, _NOTHING), news.get(key, _NOTHING)) for key in news | olds]


def _diff(topic: str, phase: str, old: TopicPrompt, new: TopicPrompt) -> TopicDiff:
    was, now = _as_cached(old), _as_cached(new)
    same_model = old.prompt.model == new.prompt.model
    lost = was != now or not same_model
    changes = compare_sections(old.contents(), new.contents())
    shared = os.path.commonprefix([was[1], now[1]])  # noqa: RUF071 - these are not paths
    kept = now[0] + shared if same_model and was[0] == now[0] else ""
    status: Literal["same", "changed", "added", "removed"] = (
        "changed" if lost or changes else "same"
    )
    if _NOTHING in (old, new):
        status = "added" if old is _NOTHING else "removed"
    sizes = [estimate_tokens(text) for text in ("".join(was), "".join(now), kept)]
    lost = lost and status == "changed"
    return TopicDiff(topic, phase, status, changes, sizes[0], sizes[1], lost, sizes[2])


def _as_cached(topic: TopicPrompt) -> tuple[str, str]:
    """Providers cache the tools and the answer's schema first, then the system prompt."""
    prompt = topic.prompt
    ahead = [s for s in topic.contents() if s.name in ("tool", "output_schema")]
    return Prompt(tuple(ahead)).text, prompt.text
