"""Finds sessions, and gives one as the page shows it."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import asdict

from cuecard.core.errors import SessionError
from cuecard.core.facts import Fact, Routing, StateChange
from cuecard.core.messages import Message
from cuecard.runtime.cache_advice import advise_stored
from cuecard.server.inspector.transcript import by_turn, rows_of
from cuecard.server.refusals import Refusal
from cuecard.server.visits import Json, Visit, digest
from cuecard.sessions.base import SessionInfo
from cuecard.sessions.store import MAX_NAME_LENGTH, read_cursor

TURNS = 20  # that a session opens with, and that each "earlier" adds
SESSIONS = 25  # on a page
SEARCHED = 500  # sessions that one request looks through for those that wait


async def read_session(visit: Visit) -> Json:
    """A session's latest turns as rows, and where it stands.

    `since` and `before` are turns. If `seen` is still its `stamp`, that is all the answer has.
    With `settled`, this waits for a turn under way to be stored.
    """
    store, key, query = visit.runner.session_service, visit.key(), visit.request.query_params
    if "settled" in query:
        async with store.lease(key):
            pass
    if session := await visit.session(key):
        state, messages = session.state, session.messages
    else:
        state = await store.get_shared_state(app_name=key.app_name, user_id=key.user_id)
        messages = ()
    stamp = digest([session and session.updated_at, state])
    if query.get("seen") == stamp:
        return {"stamp": stamp}
    status, facts = await visit.status(key), await store.get_facts(**key._asdict())
    facts = [fact for fact in facts if fact.position <= len(messages)]  # a save came between
    window = visit.count("since"), visit.count("before")
    return (
        asdict(status)
        | await asyncio.to_thread(_turns, messages, facts, *window)
        | {"stamp": stamp, "state": state, "calls": session.calls if session else 0}
        | {"created_at": session and session.created_at}
    )


def _turns(
    messages: Sequence[Message], facts: list[Fact], since: int | None, before: int | None
) -> Json:
    turns = by_turn(messages, facts)
    numbers = [number for number in turns if number < (before or number + 1)]
    shown = [number for number in numbers if number >= since] if since else numbers[-TURNS:]
    writes = [e for e in turns.get(max(turns, default=0), ()) if isinstance(e, StateChange)]
    routes = [f for f in facts if isinstance(f, Routing) and f.kind in ("transfer", "delegate")]
    return {
        "turns": [{"turn": number, "rows": rows_of(turns[number])} for number in shown],
        "first_turn": min(turns, default=0),
        "changed": sorted({key for write in writes for key in write.changed}),
        "taken": sorted({(route.agent, route.detail) for route in routes}),
    }


async def get_advice(visit: Visit) -> list[Json]:
    """Why the session's calls missed the provider's cache, the dearest cause first."""
    store, key = visit.runner.session_service, visit.key()
    calls = await store.get_calls(**key._asdict())
    return [advice.to_json() for advice in await advise_stored(store, key, calls)]


async def find_sessions(visit: Visit) -> Json:
    """A page of everyone's sessions, each with what it `waits` for. `after` leads to the next.

    `search` is a session's id, a user's id, or words of a message. With `waiting`, only those
    that wait are given.
    """
    query = visit.request.query_params
    search, after = query.get("search", "").strip(), query.get("after")
    try:
        read_cursor(after)
    except SessionError as error:
        raise Refusal(400, str(error)) from None
    most = SEARCHED if "waiting" in query else SESSIONS
    found, listed = await _matching(visit, search, after, most + 1), list[Json]()
    for count, info in enumerate(found):
        if count == most or len(listed) == SESSIONS:
            return {"sessions": listed, "after": found[count - 1].cursor}
        status = await visit.runner.status(info.id, user_id=info.user_id)
        approver = status.approval and status.approval.approver
        waits = "person" if status.status == "human" else approver
        if waits or "waiting" not in query:
            listed.append(asdict(info) | {"waits": waits})
    return {"sessions": listed, "after": None}


async def _matching(visit: Visit, search: str, after: str | None, limit: int) -> list[SessionInfo]:
    filters: list[Json] = [{"text": search}]
    if 0 < len(search) <= MAX_NAME_LENGTH and "\0" not in search:
        filters += {"session_id": search}, {"user_id": search}
    found: dict[str, SessionInfo] = {}
    for which in filters:
        page = await visit.runner.session_service.list_sessions(
            app_name=visit.runner.app_name, after=after, limit=limit, **which
        )
        found |= {info.cursor: info for info in page}
    return sorted(found.values(), key=lambda info: read_cursor(info.cursor) or (), reverse=True)
