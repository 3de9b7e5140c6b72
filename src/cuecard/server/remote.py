"""A terminal's conversation that runs on a server. Files are read here, never there."""

import asyncio
import os
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from cuecard.core.errors import SessionError
from cuecard.core.events import ApprovalEvent, Event, StateEvent, TextEvent, UsageEvent
from cuecard.core.files import read_text
from cuecard.core.functions import settle
from cuecard.core.messages import Attachment, Usage, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.core.state import scope_of
from cuecard.runtime.options import Approver, resolve_suffix
from cuecard.runtime.runner import SessionStatus
from cuecard.server.client import Client, ServerError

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
        self._state = dict(state or {})
        self._query = "?" + urlencode({} if user_id is None else {"user_id": user_id})
        agent = client.call("GET", "/agent")
        self.name: str = agent["name"]
        self.quiet_tools: Collection[str] = agent["quiet_tools"]
        self._defaults = agent["state"]
        if resume:
            listed = client.call("GET", f"/sessions{self._query}&limit=1000")
            session_id = next((info["id"] for info in listed if info["user_id"] == user_id), None)
            if session_id is None:
                raise SessionError("The server has no session to continue. Leave out --continue.")
        self.session_id: str = session_id or os.urandom(6).hex()

    async def stream(self, text: str, approve: Approver) -> AsyncGenerator[Event, None]:
        body: dict[str, Any] | None = self._one_off() | _with_files(text, self._files)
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
                decision = await settle(approve(waiting))
                body = self._one_off() | {"approvals": {waiting.call_id: decision}}

    def _forget_state(self) -> None:
        self._state = {key: value for key, value in self._state.items() if scope_of(key) == "temp"}

    def _one_off(self) -> dict[str, Any]:
        suffix = resolve_suffix(self._suffix)
        return {"state": self._state, "suffix": suffix.text if suffix else self._suffix and ""}

    def _path(self, more: str = "") -> str:
        return f"/sessions/{quote(self.session_id, safe='')}{more}{self._query}"

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        body = body | {"session_id": self.session_id}
        return await asyncio.to_thread(self._client.call, "POST", path + self._query, body)

    async def _session(self) -> Any:
        try:
            return await asyncio.to_thread(self._client.call, "GET", self._path())
        except ServerError as error:
            if error.status != 404:
                raise
        return None

    async def welcome(self) -> str:
        return str((await self._post("/welcome", {"state": self._state}))["text"])

    async def explain(self, *, agent: str | None = None) -> Prompt:
        asked = self._one_off() | {"agent": agent}
        return msgspec.convert(await self._post("/explain", asked), Prompt)

    async def status(self) -> SessionStatus:
        if session := await self._session():
            return msgspec.convert(session, SessionStatus)
        return SessionStatus(None, "open", None, (), Usage())

    async def state(self) -> Mapping[str, Any]:
        session = await self._session()
        return {**self._defaults, **(session["state"] if session else {}), **self._state}

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._state.update(values)


def _with_files(text: str, paths: Sequence[str]) -> dict[str, Any]:
    parts: list[dict[str, str]] = [{"type": "text", "text": text}]
    files = []
    for path in paths:
        from cuecard.context.files import attach

        if images := attach(UserMessage(""), path).images:  # it refuses what cannot be attached
            parts.append({"type": "image_url", "image_url": images[0].url})
        else:
            files.append(Attachment(os.path.basename(path), read_text(path)))
    return {"messages": [{"role": "user", "content": parts}], "files": files}
