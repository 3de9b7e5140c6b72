"""A terminal's conversation that runs on a server. Files are read here, never there."""

import asyncio
import os
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import urlencode

import msgspec

from cuecard.core.errors import ConfigError, SessionError
from cuecard.core.events import ApprovalEvent, Event, StateEvent, TextEvent, UsageEvent
from cuecard.core.functions import settle
from cuecard.core.messages import Usage, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.core.state import scope_of
from cuecard.runtime.options import Approver, resolve_suffix
from cuecard.runtime.runner import SessionStatus
from cuecard.server.client import Client, ServerError
from cuecard.tools.base import Denial

_KINDS = {kind.type: kind for kind in Event.__subclasses__()}


class RemoteConversation:
    def __init__(
        self,
        client: Client,
        session_id: str | None = None,
        *,
        resume: bool = False,
        user_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        files: Sequence[str] = (),
        suffix: str | None = None,  # text or @file
    ) -> None:
        self._client, self._files, self._suffix = client, files, suffix
        self._turns_before: int | None = None  # when the last attempt began
        self._first_state = state or {}
        self._state = dict(self._first_state)
        self._whose = {} if user_id is None else {"user_id": user_id}
        agent = client.call("GET", "/agent")
        self.name: str = agent["name"]
        self.quiet_tools: Collection[str] = agent["quiet_tools"]
        self._defaults = agent["state"]
        if resume:
            session_id = self._latest(user_id)
        self.session_id: str = session_id or os.urandom(6).hex()

    def _latest(self, user_id: str | None) -> str:
        """With no user, the owner is given everyone's sessions."""
        query = self._whose | {"limit": "100"}
        while page := self._client.call("GET", f"/sessions?{urlencode(query)}"):
            if ids := [info["id"] for info in page if info["user_id"] == user_id]:
                return str(ids[0])
            query |= {"limit": "1000", "after": page[-1]["cursor"]}
        raise SessionError("The server has no session to continue. Leave out --continue.")

    async def stream(
        self, text: str, approve: Approver, *, again: bool = False
    ) -> AsyncGenerator[Event, None]:
        asked = _request(UserMessage(text), self._files)
        turns = (await self.status()).turn
        # A turn that failed at once was not stored, and then there is none to take back.
        if again and turns != self._turns_before and (said := await self._last_said()):
            asked = _request(said, self._files) | {"redo": True}
        self._turns_before = turns
        body: dict[str, Any] | None = self._one_off() | asked
        spoke, gap = False, ""
        while body:
            waiting = None
            async with aclosing(self._client.stream(self._path("/turns"), body)) as events:
                async for data in events:
                    event = msgspec.convert(data, _KINDS[data["type"]])
                    if isinstance(event, StateEvent):
                        self._forget_state()
                    elif isinstance(event, UsageEvent):  # a model has seen them
                        self._files = ()
                    if isinstance(event, ApprovalEvent):
                        waiting = event
                    elif event.content:
                        yield TextEvent(event.agent, gap + event.content)
                        spoke, gap = True, ""
                    else:
                        yield event
            self._forget_state()
            body, gap = None, "\n\n" * spoke
            if waiting:
                given = await settle(approve(waiting))
                decision = given if isinstance(given, Denial) else given is True
                body = self._one_off() | {"approvals": {waiting.call_id: decision}}

    def _forget_state(self) -> None:
        self._state = {key: value for key, value in self._state.items() if scope_of(key) == "temp"}

    def _one_off(self) -> dict[str, Any]:
        suffix = resolve_suffix(self._suffix)
        return {"state": self._state, "suffix": suffix.text if suffix else self._suffix and ""}

    def _path(self, more: str = "", **query: int) -> str:
        named = self._whose | {"session_id": self.session_id}
        return f"/sessions/-{more}?{urlencode({**named, **query})}"

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        body = body | {"session_id": self.session_id}
        path += f"?{urlencode(self._whose)}"
        return await asyncio.to_thread(self._client.call, "POST", path, body)

    async def _session(self, **query: int) -> Any:
        try:
            return await asyncio.to_thread(self._client.call, "GET", self._path("", **query))
        except ServerError as error:
            if error.status != 404:
                raise
        return None

    async def welcome(self) -> str:
        return str((await self._post("/welcome", {"state": self._state}))["text"])

    async def explain(self, *, agent: str | None = None) -> Prompt:
        asked = self._one_off() | {"agent": agent, "raw": True}
        return msgspec.convert(await self._post("/explain", asked), Prompt)

    async def status(self) -> SessionStatus:
        if session := await self._session(last=0):
            return msgspec.convert(session, SessionStatus)
        return SessionStatus(None, "open", None, (), Usage())

    async def state(self) -> Mapping[str, Any]:
        session = await self._session(last=0)
        return {**self._defaults, **(session["state"] if session else {}), **self._state}

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._state.update(values)

    def attach(self, paths: Sequence[str]) -> None:
        self._files = [*self._files, *paths]

    def restart(self) -> None:
        self.session_id, self._state = os.urandom(6).hex(), dict(self._first_state)

    async def use_model(self, name: str) -> str:
        if name:
            raise ConfigError("With --attach, the server chooses the model.")
        return (await self.explain()).model

    async def last_message(self) -> str:
        said = await self._last_said()
        return said.text if said else ""

    async def _last_said(self) -> UserMessage | None:
        messages = (await self._session() or {}).get("messages", ())
        asked = [m for m in messages if m.get("origin") == "user" and not m["branch"]]
        return msgspec.convert(asked[-1], UserMessage) if asked else None


def _request(message: UserMessage, paths: Sequence[str]) -> dict[str, Any]:
    if paths:
        from cuecard.context.files import attach

        message = attach(message, paths)
    parts = [
        {"type": "text", "text": message.text},
        *({"type": "image_url", "image_url": image.url} for image in message.images),
        *({"type": "file", "file": {"file_data": p.url, "filename": p.name}} for p in message.pdfs),
    ]
    return {"messages": [{"role": "user", "content": parts}], "files": message.files}
