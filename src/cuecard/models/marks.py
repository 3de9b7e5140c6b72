"""Chooses a request's cache marks, for the providers that take them.

Writing to the cache costs a quarter more than not caching, or double for the longer lifetime, and
reading costs a tenth or less. All that lies ahead of the last mark is written. So the last mark
goes only as far as another request is likely to repeat, and marks ahead of it are free.
"""

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.caching import MINUTE, CacheRules
from cuecard.core.messages import AssistantMessage, Message
from cuecard.core.prompts import SEPARATOR
from cuecard.models.base import Request

MAX_MARKS = 4
ENOUGH_HITS = 4  # of a session's last twelve calls; marks break even at about one hit in five
MAX_UNANSWERED = 3  # first calls in a row that are cached whole, though no second call follows
MAX_REMEMBERED = 1024


class Marks(Struct, frozen=True):
    system: list[tuple[str, bool]]  # the leading message in blocks, and whether each is marked
    messages: frozenset[int] = frozenset()  # the places of those that end in a mark
    tools: bool = False  # whether a mark is left for the list of tools
    long: bool = False  # whether the marks ask for the longer lifetime


class Marker:
    """Chooses marks for one model, and learns from all the sessions that use it."""

    def __init__(self, rules: CacheRules) -> None:
        self._lifetime, self._long_lifetime = rules.lifetime or 5 * MINUTE, rules.long_lifetime
        self._sent: dict[int, tuple[float, bool]] = {}  # by the hash of a leading message's start
        self._unanswered: dict[str, int] = {}  # by cache key

    def choose(self, request: Request, messages: Sequence[Message], previous: int | None) -> Marks:
        """The marks for `messages`. The session's last cache entry ends at `previous`."""
        blocks, reuse = _blocks(request), request.reuse
        if request.settings.cache == "off":
            return Marks([(text, False) for text in blocks])
        long = self._wants_long(request)
        lifetime = self._long_lifetime if long else self._lifetime
        repeated = self._shared(request, blocks, lifetime)
        ends: set[int] = set()
        if self._goes_on(request, lifetime):
            # The earlier entry has a mark of its own, since a provider looks back only so far.
            ends = {at for at in (previous, len(messages) - 1) if at is not None and at >= 0}
            repeated = len(blocks)
        # Other sessions repeat the shared part. If this one is slow, wait to see that they come.
        slow = bool(reuse.waits) and all((wait or 0) > lifetime for wait in reuse.waits[-4:])
        if reuse.shared != 0 and not slow:
            repeated = max(repeated, 1)
        marked = min(repeated, len(blocks), MAX_MARKS - len(ends))
        return Marks(
            [(text, at < marked) for at, text in enumerate(blocks)],
            frozenset(ends),
            marked + len(ends) < MAX_MARKS and (marked > 0 or not slow),
            long,
        )

    def _wants_long(self, request: Request) -> bool:
        """By default, once two pauses have lost a cache that the longer lifetime would keep."""
        if not self._long_lifetime or request.settings.cache != "auto":
            return bool(self._long_lifetime) and request.settings.cache == "long"
        pauses = request.reuse.pauses
        return sum([self._lifetime < pause <= self._long_lifetime for pause in pauses]) >= 2

    def _goes_on(self, request: Request, lifetime: float) -> bool:
        """Whether a next call is likely enough to repeat all of this one."""
        key = request.cache_key
        if hits := [wait is not None and wait <= lifetime for wait in request.reuse.waits]:
            if hits[-1]:
                self._unanswered.pop(key, None)
            often = sum(hits) >= min(len(hits) / 2, ENOUGH_HITS)
            return all(hits[-2:]) or (often and any(hits[-4:]))
        count = self._unanswered.get(key, 0)
        _remember(self._unanswered, key, count + 1)
        return not key or count < MAX_UNANSWERED

    def _shared(self, request: Request, blocks: list[str], lifetime: float) -> int:
        """How many of the blocks have outlasted a change, a pause or the end of a session."""
        wait = request.reuse.waits[-1] if request.reuse.waits else None
        follows = wait is not None and wait <= lifetime  # then it is no news that all are repeated
        now, start, count = time.time(), 0, 0
        for number, text in enumerate(blocks, 1):
            start = hash((start, text))
            sent, outlasted = self._sent.get(start, (-math.inf, False))
            outlasted = now - sent <= lifetime and (outlasted or not follows)
            _remember(self._sent, start, (now, outlasted))
            count = number if outlasted else count
        return count


def _remember(latest: dict[Any, Any], key: object, value: object) -> None:
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > MAX_REMEMBERED:
        del latest[next(iter(latest))]


def _blocks(request: Request) -> list[str]:
    """The same bytes in pieces, none of them blank, since an API refuses that."""
    system, blocks, blank = request.system, [], ""
    for start, end in pairwise([0, *request.reuse.cuts, len(system)]):
        if (text := blank + system[start:end]).strip():
            blocks.append(text)
            text = ""
        blank = text
    if blank and blocks:
        blocks[-1] += blank
    return blocks


def previous_end(request: Request, messages: Sequence[Message]) -> int | None:
    """The place of the message that the session's last request ended with."""
    if (replies := request.reuse.replies) is None:
        return None
    places = [at for at, message in enumerate(messages) if type(message) is AssistantMessage]
    if replies >= len(places) or not places[replies] or places[replies] - 1 in places:
        return None
    return places[replies] - 1


def without_block(request: Request) -> Sequence[Message]:
    """The messages as the next call will send them, less the tagged block that ends this one."""
    if not request.block:
        return request.messages
    *earlier, last = request.messages
    if last.text == request.block:
        return earlier
    return [*earlier, replace(last, text=last.text.removesuffix(SEPARATOR + request.block))]
