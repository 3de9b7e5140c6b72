"""The providers' rules for their prompt caches, and what an adapter needs to know to use one."""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from msgspec import Struct

MINUTE, HOUR = 60, 3600


class CacheRules(Struct, frozen=True):
    minimum: int = 0  # tokens; a shorter prefix is not cached. 0: none is known
    lifetime: int = 0  # seconds after its last use that an entry lasts. 0: none is promised
    long_lifetime: int = 0  # the same for an entry that costs more to write. 0: not on offer


# Every row with a pattern that matches the full name applies, later rows over earlier ones.
_RULES: list[tuple[str, dict[str, Any]]] = [
    ("*gpt-[4-9]* openai*:o[34]*", {"minimum": 1024}),
    ("*gpt-5.[6-9]* *gpt-6*", {"lifetime": 30 * MINUTE}),
    (
        "openai:gpt-5.[6-9]* openai:gpt-6* azure:gpt-5.[6-9]* azure:gpt-6*",
        {"long_lifetime": 12 * HOUR},
    ),
    ("*claude-*", {"minimum": 1024, "lifetime": 5 * MINUTE, "long_lifetime": HOUR}),
    ("*claude-opus-4[-.]7*", {"minimum": 2048}),
    ("*claude-opus-4[-.][56]* *claude-haiku-4[-.]5*", {"minimum": 4096}),
    ("*claude-opus-5* *claude-fable-5* *claude-mythos-5*", {"minimum": 512}),
    ("*gemini-3.[5-9]* *gemini-*-latest", {"minimum": 4096}),
]


@lru_cache(maxsize=256)
def cache_rules(model_name: str) -> CacheRules:
    fields: dict[str, Any] = {}
    for patterns, row in _RULES:
        if any(fnmatchcase(model_name.lower(), pattern) for pattern in patterns.split()):
            fields |= row
    return CacheRules(**fields)


class Reuse(Struct, frozen=True):
    """Which parts of a request other requests are likely to repeat."""

    # Offsets at which to cut the leading message into blocks. The same text has the same cuts.
    cuts: tuple[int, ...] = ()
    shared: int | None = None  # how much of that message all sessions have in common; None: all
    # How many assistant messages the agent's last request had. None: its cache is of no use now.
    replies: int | None = None
    # The seconds between the session's latest calls, or None where text that leads changed.
    waits: tuple[float | None, ...] = ()
    pauses: tuple[float, ...] = ()  # its latest waits that were long enough to lose a cache
