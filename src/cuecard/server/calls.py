"""A session's model calls, a page at a time, each with what changed in its prompt."""

import asyncio

from msgspec.structs import asdict, replace
from starlette.responses import Response

from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord
from cuecard.core.state import to_json
from cuecard.prompt.changes import compare, review
from cuecard.prompt.literals import with_lines
from cuecard.runtime.cache_advice import Advice, advise_stored
from cuecard.server.endpoints import Endpoint
from cuecard.server.sessions import NAMES, ONE
from cuecard.server.visits import Json, Visit

MAX_CALLS = 100
PAGE_BYTES = 4 * 2**20
LOOK_BACK = 20  # calls before a page, among which its first ones find the call to compare with


async def get_calls(visit: Visit) -> Response:
    """Model calls of a session: each one's prompt, what changed, and `advice` on the cache.

    They come oldest first, and each has its number as `call`. A page holds the latest 100, or as
    many as fit 4 MiB. For the page before, give its first number as `before`.
    """
    store, key = visit.runner.session_service, visit.key()
    found = await store.list_sessions(**key._asdict())
    total = next((info.calls for info in found if info.user_id == key.user_id), 0)
    before, limit = visit.count("before"), visit.count("limit", MAX_CALLS, MAX_CALLS) or 0
    end = total if before is None else min(total, max(0, before - 1))
    start = max(0, end - limit - LOOK_BACK)
    calls = await store.get_calls(**key._asdict(), offset=start, limit=end - start)
    advice = await advise_stored(store, key, calls)
    page = await asyncio.to_thread(_page, calls, advice, start, limit)
    return Response(page, media_type="application/json")


def _page(calls: list[CallRecord], advice: list[Advice], skipped: int, limit: int) -> bytes:
    listed: list[bytes] = []
    size, reviewed = 0, review(calls)
    for index in reversed(range(max(0, len(calls) - limit), len(calls))):
        call, found = calls[index], reviewed[index]
        if index and not found.against:  # an agent's first call, against the one it follows
            was, now = calls[index - 1].prompt, call.prompt
            added, removed = {*now.tools} - {*was.tools}, {*was.tools} - {*now.tools}
            found = replace(found, against=index, changes=compare(was, now))
            found = replace(found, tools_added=sorted(added), tools_removed=sorted(removed))
        against = found.against and found.against + skipped
        found = replace(found, call=found.call + skipped, against=against)
        causes = [each for each in advice if index + 1 in each.calls]
        more = {
            "prompt": with_lines(call.prompt).to_json(),
            "cost": cost_of(call.model, call.usage),
            "late_lines": found.late,
            "advice": [
                {"problem": c.problem, "edit": c.edit, "source": str(c.source)} for c in causes
            ],
        }
        item = to_json(asdict(found) | asdict(call) | more)
        if (size := size + len(item)) > PAGE_BYTES and listed:
            break
        listed.append(item)
    return b"[%b]" % b",".join(reversed(listed))


ENDPOINTS = [
    Endpoint(
        "GET",
        f"{ONE}/calls",
        "owner",
        get_calls,
        gives=list[Json],
        query=[*NAMES, "before", "limit"],
    )
]
