"""Cuecard's own API: turns as the runner's events, sessions, and explain."""

from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from cuecard.core.errors import SessionError
from cuecard.core.events import BranchEvent, CallEvent, CallStartEvent, Event
from cuecard.core.messages import AssistantMessage, Attachment, Message, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.prompt.literals import with_lines
from cuecard.runtime.options import RunOptions
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.streaming import EventStream, Frames, frame
from cuecard.server.visits import Events, Json, Visit
from cuecard.sessions.base import Session, SessionInfo
from cuecard.sessions.store import read_cursor
from cuecard.tools.base import Denial

MAX_LISTED = 1000
_TIMES = "since", "until"


class _Asked(Struct, forbid_unknown_fields=True, kw_only=True):
    messages: str | list[Json] | None = None
    state: Json | None = None
    suffix: str | None = None  # literal text, never a file's name
    files: list[Attachment] = []

    def options(self) -> RunOptions:
        return RunOptions(state=self.state, suffix=self.suffix, files=self.files)


class TurnRequest(_Asked):
    approvals: dict[str, bool | Denial] | None = None
    trace: bool = False
    redo: bool = False  # in place of the last turn
    expect_status: Literal["open", "human"] | None = None  # else the message is refused


class ExplainRequest(_Asked):
    session_id: str | None = None
    agent: str | None = None
    phase: str = "reason"
    raw: bool = False  # every field of the `Prompt`, as `--attach` reads it


class WelcomeRequest(Struct, forbid_unknown_fields=True):
    session_id: str | None = None
    state: Json | None = None


class HumanRequest(Struct, forbid_unknown_fields=True):
    text: str = ""
    hand_back: bool = False


async def take_turn(visit: Visit, body: TurnRequest) -> EventStream:
    """Take a turn, and stream its events.

    The last event is `done`, once the turn is stored, or `error`. An unknown id starts a session.
    """
    options = body.options() | RunOptions(
        approvals=body.approvals, trace=body.trace, redo=body.redo, expect_status=body.expect_status
    )
    if body.redo:
        visit.owner_only("take a turn back")
    messages = visit.vet(body.messages, options)
    if any(message["role"] == "assistant" for message in messages):
        visit.owner_only("put words in the agent's mouth")
    if body.messages:
        options["idempotency_key"] = visit.retry_key(body.messages)
    return EventStream(_frames(visit.turn(visit.key(), messages, options)))


async def _frames(events: Events) -> Frames:
    async with aclosing(events):
        async for event in events:
            yield frame(_as_json(event))
    yield frame({"type": "done"})


def _as_json(event: Event) -> object:
    """In JSON, a source is text: "file:line"."""
    if isinstance(event, CallEvent | CallStartEvent):
        record = asdict(event.record) | {"prompt": with_lines(event.record.prompt).to_json()}
        return {"type": event.type, "agent": event.agent, "record": record}
    if isinstance(event, BranchEvent):
        return replace(event, branch=replace(event.branch, source=str(event.branch.source)))
    return event


async def list_sessions(visit: Visit) -> list[Json]:
    """Sessions, the latest first: a customer's own, or for the owner everyone's.

    For the next page, give the last one's `cursor` as `after`. `since` and `until` are ISO times.
    """
    query = visit.request.query_params
    if "text" in query or "version" in query:  # they would tell what a customer cannot see
        visit.owner_only("search sessions")
    try:
        since, until = (query.get(n) and datetime.fromisoformat(query[n]) for n in _TIMES)
        read_cursor(query.get("after"))
    except (ValueError, SessionError) as error:
        raise Refusal(400, f"The query cannot be used: {error}") from None
    found = await visit.runner.session_service.list_sessions(
        app_name=visit.runner.app_name,
        user_id=visit.user(),
        since=since or None,
        until=until or None,
        text=query.get("text"),
        version=query.get("version"),
        after=query.get("after"),
        limit=visit.count("limit", 100, MAX_LISTED),
    )
    return [_info(visit, info) for info in found]


def _info(visit: Visit, info: SessionInfo) -> Json:
    names = [
        name for name in SessionInfo.__struct_fields__ if name != "calls" or not visit.customer
    ]
    return {name: getattr(info, name) for name in (*names, "cursor")}


async def stored(visit: Visit) -> Session:
    if session := await visit.session(visit.key()):
        return session
    raise Refusal(404, "There is no such session.")


async def get_session(visit: Visit) -> Json:
    """A session and where it stands. A customer gets what was said, and no more.

    `last` gives only that many of the latest messages.
    """
    session, status = await stored(visit), await visit.status(visit.key())
    info, last = _info(visit, session), visit.count("last")
    if not visit.customer:
        latest = session.messages[::-1][:last][::-1]
        messages = [{"role": m.__struct_config__.tag, **asdict(m)} for m in latest]
        return info | asdict(status) | {"state": session.state, "messages": messages}
    waiting = status.approval and visit.shown(status.approval)
    return info | {
        "status": "human" if waiting and waiting.type != "approval" else status.status,
        "approval": waiting if waiting and waiting.type == "approval" else None,
        "messages": [said for m in session.messages[::-1] if (said := _spoken(m))][:last][::-1],
    }


def _spoken(message: Message) -> Json | None:
    if message.branch and isinstance(message, UserMessage):  # a task that code gave to a child
        return None
    if isinstance(message, UserMessage) and message.origin == "user":
        names = [file.name for file in message.files]
        return {"role": "user", "text": message.text} | ({"files": names} if names else {})
    if isinstance(message, AssistantMessage) and message.shown and message.text:
        return {"role": "assistant", "text": message.text}
    return None


async def delete_session(visit: Visit) -> dict[str, bool]:
    """Delete a session, with its prompts."""
    return {"deleted": await visit.runner.session_service.delete_session(**visit.key()._asdict())}


async def answer_as_human(visit: Visit, body: HumanRequest) -> Json:
    """Reply in a session that was handed to a person, or hand it back, or both."""
    _, user_id, session_id = key = visit.key()
    if (await visit.status(key)).status != "human":
        raise Refusal(409, "The session has not been handed to a person.")
    if body.text:
        await visit.runner.reply_as_human(body.text, session_id=session_id, user_id=user_id)
    if body.hand_back:
        await visit.runner.hand_back(session_id=session_id, user_id=user_id)
    return {"status": "open" if body.hand_back else "human"}


async def welcome(visit: Visit, body: WelcomeRequest) -> dict[str, str]:
    """What the agent greets a user with. It is not part of any history."""
    options = RunOptions(state=body.state)
    visit.vet(None, options)
    options = await visit.trusted(visit.key(body.session_id), options)
    return {"text": await visit.runner.welcome(**options)}


async def explain(visit: Visit, body: ExplainRequest) -> Json | Prompt:
    """The prompt of the next model call. No model is called, and nothing is stored."""
    messages = visit.vet(body.messages, body.options())
    options = await visit.trusted(visit.key(body.session_id), body.options())
    prompt = await visit.runner.explain(
        messages or None, agent=body.agent, phase=body.phase, **options
    )
    prompt = with_lines(prompt)
    return prompt if body.raw else prompt.to_json()


ONE = "/sessions/{id:path}"
NAMES = "user_id", "session_id"  # the second takes the place of the id in the path
of_user = partial(Endpoint, query=NAMES[:1])
of_session = partial(Endpoint, query=NAMES)
ENDPOINTS = [
    of_session(
        "POST",
        f"{ONE}/turns",
        "customer",
        take_turn,
        takes=TurnRequest,
        streams=True,
        headers=["Idempotency-Key"],
    ),
    of_session("POST", f"{ONE}/human", "owner", answer_as_human, takes=HumanRequest, gives=Json),
    Endpoint(
        "GET",
        "/sessions",
        "customer",
        list_sessions,
        gives=list[Json],
        query=["user_id", "limit", "after", *_TIMES, "text", "version"],
    ),
    Endpoint("GET", ONE, "customer", get_session, gives=Json, query=[*NAMES, "last"]),
    of_session("DELETE", ONE, "owner", delete_session, gives=dict[str, bool]),
    of_user("POST", "/welcome", "customer", welcome, takes=WelcomeRequest, gives=dict[str, str]),
    of_user("POST", "/explain", "owner", explain, takes=ExplainRequest, gives=Json),
]
