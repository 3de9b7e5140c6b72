"""One caller's request, and the only way from it to a turn. All three APIs pass through here."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from starlette.requests import Request

from cuecard.core.errors import ConfigError, SessionError
from cuecard.core.events import Event
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.state import to_json
from cuecard.runtime.lifecycle import ConflictError
from cuecard.runtime.options import RunOptions, parse_messages
from cuecard.runtime.runner import Runner, SessionStatus
from cuecard.server.access import Customer, LookUp, Quota, for_customer, vouched
from cuecard.server.refusals import Refusal, refusal_for
from cuecard.sessions.base import Session, SessionKey
from cuecard.sessions.store import check_name

Json = dict[str, Any]
Events = AsyncGenerator[Event, None]


def digest(value: object) -> str:
    return blake2b(to_json(value), digest_size=16).hexdigest()


def parsed(messages: str | Sequence[Json] | None) -> tuple[str | None, list[Message]]:
    try:
        return parse_messages(messages)
    except ConfigError as error:
        raise Refusal(400, str(error)) from None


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
        """The session given, or else the one in the path, or else a new one."""
        if session_id is None:
            session_id = self.request.path_params.get("id", os.urandom(8).hex())
        user_id = self.user(user_id)
        return SessionKey(self.runner.app_name, user_id, _checked("The session_id", session_id))

    async def session(self, key: SessionKey) -> Session | None:
        return await self.runner.session_service.get_session(**key._asdict())

    async def status(self, key: SessionKey) -> SessionStatus:
        return await self.runner.status(key.session_id, user_id=key.user_id)

    def shown(self, event: Event) -> Event | None:
        return for_customer(event) if self.customer else event

    def vet(self, messages: str | Sequence[Json] | None, options: RunOptions) -> list[Message]:
        """Refuse what this caller may not send. Gives the conversation, parsed."""
        system, conversation = parsed(messages)
        if system is not None:
            self.owner_only("send a system message")
        if options.get("suffix") is not None:
            self.owner_only("add a suffix")
        for name in options.get("state") or ():
            self.owner_only("write state")
            _checked("State key", name)
        images = (i for m in conversation if isinstance(m, UserMessage) for i in m.images)
        if not all(image.url.startswith("data:") for image in images):
            self.owner_only("have the model's server fetch an address. Send a data: URL")
        return conversation

    async def unseen(self, key: SessionKey, messages: list[Json]) -> list[Json]:
        """Of a history that the client sends in full each time, what the session lacks."""
        conversation = self.vet(messages, {})
        if len(conversation) <= 1:
            return messages
        session = await self.session(key)
        stored = session.messages if session else ()
        if not stored and not self.customer:
            return messages
        start = len(messages) - len(conversation)
        answers = [i for i, m in enumerate(conversation) if isinstance(m, AssistantMessage)]
        # A message that got no answer, as when it was cancelled, is stored all the same.
        unanswered = range(answers[-1] + 1 if answers else 0, len(conversation) - 1)
        known = [m.text for m in stored if isinstance(m, UserMessage)][-len(unanswered) :]
        missing = [messages[start + i] for i in unanswered if conversation[i].text not in known]
        return [*messages[:start], *missing, messages[-1]]

    async def trusted(self, key: SessionKey, options: RunOptions) -> RunOptions:
        """`options`, with what only the host may say."""
        options = options | {"session_id": key.session_id, "user_id": key.user_id}
        customer = self.customer
        if not customer and key.user_id and self.look_up:  # the owner acts in their session
            customer = await vouched(self.look_up, key.user_id)
        if customer:
            state = {**customer.state, **(options.get("state") or {})}
            options |= {"state": state, "deps": customer.deps}
        return options

    def retry_key(self, request: object, fallback: str = "") -> str | None:
        """A key that was used again for other words must not get the old answer."""
        given = self.request.headers.get("idempotency-key") or fallback
        return digest([given, request]) if given else None

    async def turn(
        self, key: SessionKey, messages: str | list[Json] | None, options: RunOptions
    ) -> Events:
        conversation = self.vet(messages or None, options)
        if bool(conversation) == bool(options.get("approvals")):
            raise Refusal(400, "Send either messages, or approvals for a paused turn.")
        options = await self.trusted(key, options)
        with self.queues.hold(key):
            if not conversation:
                options["approvals"] = await self._decision(key, options)
            last = ""
            try:
                async with aclosing(self.runner.stream(messages or None, **options)) as events:
                    async for event in events:
                        last = event.content
                        if seen := self.shown(event):
                            yield seen
            except ConflictError as error:
                raise Refusal(409, str(error)) from None
            except Exception as error:
                given = self.runner.agent.error_message  # a function's text was the last event
                apology = last.strip() if callable(given) else given or ""
                raise refusal_for(error, owner=not self.customer, apology=apology) from None

    async def _decision(self, key: SessionKey, options: RunOptions) -> dict[str, bool]:
        """Only the answer to the call that waits now goes on: the next may be the operator's."""
        given, waiting = options.get("approvals") or {}, (await self.status(key)).approval
        if not waiting or waiting.call_id not in given:
            raise Refusal(409, "No call with that id is waiting for approval.")
        if waiting.approver != "user":
            self.owner_only("answer this approval")
        return {waiting.call_id: given[waiting.call_id]}
