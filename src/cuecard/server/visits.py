"""One caller's request, and the only way from it to a turn. All three APIs pass through here."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from starlette.requests import Request

from cuecard.core.errors import ConfigError, ConflictError, MissingStateError, SessionError
from cuecard.core.events import Event, NoticeEvent
from cuecard.core.messages import Message, UserMessage
from cuecard.core.state import to_json
from cuecard.runtime.options import RunOptions, parse_messages
from cuecard.runtime.runner import Runner, SessionStatus
from cuecard.server.access import Customer, LookUp, Quota, find_customer, for_customer
from cuecard.server.refusals import Refusal, refusal_for
from cuecard.sessions.base import Session, SessionKey
from cuecard.sessions.store import check_name

Json = dict[str, Any]
Events = AsyncGenerator[Event, None]
INSTRUCTORS = ("system", "developer")
_SYSTEM_IGNORED = NoticeEvent(
    "",
    "system_ignored",
    "The request's system message was left out, since it would replace the agent's prompt. "
    "Send it as `suffix` to add it, or start the server with --allow-system-message.",
)
_NEEDS_LOOK_UP = (
    " What `authenticate` gives is not stored. For a turn that the owner takes in a customer's "
    "session, give the server `look_up` (--look-up)."
)


def digest(value: object) -> str:
    return blake2b(to_json(value), digest_size=16).hexdigest()


def parsed(messages: str | Sequence[Json] | None) -> tuple[str | None, list[Message]]:
    try:
        return parse_messages(messages)
    except ConfigError as error:
        raise Refusal(400, str(error)) from None


def split_system(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """Vetted messages, as the system message if there is one, and the conversation."""
    start = int(bool(messages) and messages[0]["role"] == "system")
    return messages[:start], messages[start:]


def _checked(what: str, name: str) -> str:
    try:
        check_name(what, name)
    except SessionError as error:  # which elsewhere means that the store failed
        raise Refusal(400, str(error)) from None
    return name


@dataclass(slots=True)
class Visit:
    request: Request
    runner: Runner  # as of the request's arrival: a reload does not reach a turn under way
    customer: Customer | None  # None is the owner
    queues: Quota
    look_up: LookUp | None
    deps: Any
    allow_system_message: bool
    system_ignored: bool = False

    def owner_only(self, what: str) -> None:
        if self.customer:
            raise Refusal(403, f"Only the owner can {what}.")

    def user(self, named: str | None = None) -> str | None:
        """Whose sessions the request is about. Only the owner has a choice."""
        own = self.customer.user_id if self.customer else self.runner.user_id
        if named is None:
            named = self.request.query_params.get("user_id", own)
        if named != own:
            self.owner_only("act for another user")
        return None if named is None else _checked("The user_id", named)

    def key(self, session_id: str | None = None, user_id: str | None = None) -> SessionKey:
        """The session given, or else the one in the address, or else a new one."""
        if session_id is None:
            # Clients and proxies rewrite some paths, such as "..", but leave a query alone.
            in_path = self.request.path_params.get("id")
            session_id = self.request.query_params.get("session_id", in_path)
        if session_id is None:
            session_id = os.urandom(8).hex()
        user_id = self.user(user_id)
        return SessionKey(self.runner.app_name, user_id, _checked("The session_id", session_id))

    async def session(self, key: SessionKey) -> Session | None:
        return await self.runner.session_service.get_session(**key._asdict())

    async def status(self, key: SessionKey) -> SessionStatus:
        return await self.runner.status(key.session_id, user_id=key.user_id)

    def shown(self, event: Event) -> Event | None:
        return for_customer(event) if self.customer else event

    def count(self, name: str, default: int | None = None, most: int = 10**9) -> int | None:
        """A whole number from the query."""
        if (given := self.request.query_params.get(name)) is None:
            return default
        if not (given.isdecimal() and len(given) < 12 and int(given) <= most):
            raise Refusal(400, f"`{name}` must be a number from 0 to {most}.")
        return int(given)

    def vet(self, messages: str | Sequence[Json] | None, options: RunOptions) -> list[Json]:
        """Refuse what this caller may not send. Gives the messages that are to be used."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}] if messages else []
        said = [m for m in messages or () if m.get("role") not in INSTRUCTORS]
        for message in parsed(said or None)[1]:
            if isinstance(message, UserMessage):
                urls = [part.url for parts in (message.images, message.pdfs) for part in parts]
                if not all(url.startswith("data:") for url in urls):
                    self.owner_only("have the model's server fetch an address. Send a data: URL")
        if any(message["role"] == "tool" for message in said):
            self.owner_only("send tool results")
        if options.get("suffix") is not None:
            self.owner_only("add a suffix")
        for name in options.get("state") or ():
            self.owner_only("write state")
            _checked("State key", name)
        return self._system([m for m in messages or () if m.get("role") in INSTRUCTORS]) + said

    def _system(self, messages: list[Json]) -> list[Json]:
        """Chat front ends send a stock or empty one, which must not erase the agent's policy."""
        texts = [parsed([message])[0] or "" for message in messages if message.get("content")]
        if self.customer or not (text := "\n\n".join(filter(str.strip, texts))):
            return []
        self.system_ignored = not self.allow_system_message
        return [] if self.system_ignored else [{"role": "system", "content": text}]

    async def unseen(self, key: SessionKey, messages: list[Json]) -> list[Json]:
        """Of a vetted history that the client sends in full each time, what the session lacks."""
        system, said = split_system(messages)
        if len(said) <= 1:
            return messages
        session = await self.session(key)
        stored = session.messages if session else ()
        if not stored and not self.customer:
            return messages
        if said[-1]["role"] != "user":
            raise Refusal(400, "A session goes on from a user message, not from tool results.")
        answered = max([i + 1 for i, m in enumerate(said) if m["role"] != "user"], default=0)
        # A message that got no answer, as when it was cancelled, is stored all the same.
        unanswered = said[answered:-1]
        known = [m.text for m in stored if isinstance(m, UserMessage)][-len(unanswered) :]
        missing = [m for m in unanswered if parsed([m])[1][0].text not in known]
        return [*system, *missing, said[-1]]

    async def trusted(self, key: SessionKey, options: RunOptions) -> RunOptions:
        """`options`, with what only the host may say."""
        options = options | {"session_id": key.session_id, "user_id": key.user_id}
        customer = self.customer
        if not customer and key.user_id and self.look_up:  # the owner acts in their session
            customer = await find_customer(self.look_up, key.user_id)
        if not customer:
            return {**options, "deps": self.deps}
        given = options.get("state") or {}
        grants = {name: value for name, value in customer.state.items() if name not in given}
        deps = self.deps if customer.deps is None else customer.deps
        return {**options, "grants": grants, "deps": deps}

    def retry_key(self, request: object, fallback: str = "") -> str | None:
        """A key that was used again for other words must not get the old answer."""
        given = self.request.headers.get("idempotency-key") or fallback
        return digest([given, request]) if given else None

    async def turn(self, key: SessionKey, messages: list[Json], options: RunOptions) -> Events:
        """`messages` and `options` have been vetted."""
        approvals = options.get("approvals")
        if bool(split_system(messages)[1]) == bool(approvals):
            raise Refusal(400, "Send either messages, or approvals for a paused turn.")
        options = await self.trusted(key, options) | {"keep_approval": True}
        with self.queues.hold(key):
            if approvals:
                options["approvals"] = await self._decision(key, approvals)
            last, untold = "", self.system_ignored
            try:
                async with aclosing(self.runner.stream(messages or None, **options)) as events:
                    async for event in events:
                        last = event.content
                        if untold:  # only now, so that a turn that cannot start is an HTTP error
                            untold = False
                            yield _SYSTEM_IGNORED
                        if seen := self.shown(event):
                            yield seen
            except Exception as error:
                raise await self._refusal(key, error, last) from None

    async def _refusal(self, key: SessionKey, error: Exception, last: str) -> Refusal:
        if isinstance(error, ConflictError):
            waiting = self.customer and (await self.status(key)).approval
            if waiting and waiting.approver != "user":  # the cause would name the operator's call
                return Refusal(409, "A person is looking at your request. Please ask again later.")
            return Refusal(409, str(error))
        if isinstance(error, MissingStateError) and key.user_id and not self.look_up:
            error = error if self.customer else MissingStateError(f"{error}{_NEEDS_LOOK_UP}")
        given = self.runner.agent.error_message  # a function's text was the last event
        apology = last.strip() if callable(given) else given or ""
        return refusal_for(error, owner=not self.customer, apology=apology)

    async def _decision(self, key: SessionKey, given: Mapping[str, Any]) -> dict[str, Any]:
        """Only the answer to the call that waits now goes on: the next may be the operator's."""
        waiting = (await self.status(key)).approval
        if not waiting or waiting.call_id not in given:
            raise Refusal(409, "No call with that id is waiting for approval.")
        if waiting.approver != "user":
            self.owner_only("answer this approval")
        return {waiting.call_id: given[waiting.call_id]}
