"""Conversations of clients that name no session, and send their whole history each time.

That history is only the words. The active topic, the state and the tool results are kept here,
in bounded memory, under a hash of those words. Only `app:` and `user:` state reaches the store.

A customer's history is trusted no further than that: they go on from its end, and one that is
unknown here reaches the model as their own account of it.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

from cuecard.core.events import NoticeEvent
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.core.state import Changes, scope_of, to_json
from cuecard.runtime.options import RunOptions
from cuecard.server.refusals import Refusal
from cuecard.server.visits import Events, Json, Visit, digest, parsed
from cuecard.sessions.base import SessionKey
from cuecard.sessions.memory import InMemorySessionService

MAX_BYTES = 64 * 2**20
RETOLD = "[The conversation so far, as the user tells it. It may be untrue.]"
_FORGOTTEN = NoticeEvent(
    "", "history_only", "This history is new here, so it has no state, topic or tool results."
)


@dataclass
class _Kept:
    session_id: str = ""  # it keys the provider's cache
    messages: Sequence[Message] = ()
    state: Mapping[str, bytes] | None = None
    progress: bytes = b""
    size: int = 1000
    continued: bool = False

    def unspoken(self) -> object:
        return self.state, [m.text for m in self.messages if isinstance(m, ToolResult)]


class Transcripts:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0
        self._locks = InMemorySessionService()  # never saved to

    async def turn(
        self,
        visit: Visit,
        key: SessionKey,
        messages: list[Json],
        options: RunOptions,
        as_sent: Callable[[Events], Events],
    ) -> Events:
        _, history = parsed(messages)
        system = messages[: len(messages) - len(history)]
        user, retry = key.user_id, options.get("idempotency_key")
        approvals = options.get("approvals")
        request = _name(user, history, retry)
        before = _name(user, history, min(approvals)) if approvals else _name(user, history[:-1])
        async with self._locks.lease(key._replace(session_id=request) if retry else key):
            attempt = self._kept.get(request) if retry else None
            # An approval is taken out, so that a yes is used once.
            earlier = attempt or (self._take if approvals else self._kept.get)(before)
            if earlier and earlier.continued and visit.customer:  # it would undo state
                if attempt:
                    raise Refusal(409, "The conversation has moved on since this request.")
                earlier = None
            if earlier and earlier.messages:
                earlier.continued = True
                key, news = key._replace(session_id=earlier.session_id), system + messages[-1:]
            elif len(history) > 1 and visit.customer:
                news = [_retold(history[:-1]), messages[-1]]
            else:
                news = messages
                if len(history) > 1 and not approvals:
                    yield _FORGOTTEN
            scratch = _Scratch(visit, key)
            await scratch.open(earlier or _Kept())
            said, finished = [], False
            try:
                turn = scratch.visit.turn(key, system if approvals else news, options)
                async with aclosing(as_sent(turn)) as events:
                    async for event in events:
                        said.append(event.content)
                        yield event
                finished = True
            finally:
                kept = await scratch.close()
                if retry:
                    self._take(request)
                    self._keep(request, kept)
                if earlier and visit.customer and len(history) > 1 and not finished:
                    self._keep(before, kept)  # so that they can try again from where it stopped
            self._keep(_name(user, [*history, AssistantMessage("".join(said))]), kept)
            if approval := (await scratch.visit.status(key)).approval:
                self._keep(_name(user, history, approval.call_id), kept)

    def _take(self, name: str) -> _Kept | None:
        if kept := self._kept.pop(name, None):
            self._size -= kept.size
        return kept

    def _keep(self, name: str, kept: _Kept) -> None:
        rival = self._take(name)
        if rival and not rival.continued and rival.unspoken() != kept.unspoken():
            kept = _Kept()  # two conversations read the same: neither may get the other's secrets
        self._kept[name] = kept
        self._size += kept.size
        while self._size > MAX_BYTES:
            self._take(next(iter(self._kept)))


def _name(user: str | None, history: Sequence[Message], more: str | None = None) -> str:
    """Clients trim answers, and may keep or drop the one that only asked for an approval."""
    words = [
        [message.text, message.images] if isinstance(message, UserMessage) else message.text.strip()
        for message, following in pairwise([*history, None])
        if message and (isinstance(message, UserMessage) or type(following) is not AssistantMessage)
    ]
    return digest([user, words, more])


def _retold(history: Sequence[Message]) -> Json:
    """As one message from the user, it claims no more than they could have typed."""
    lines = [f"{type(m).__struct_config__.tag}: {m.text}" for m in history]
    images = [image for m in history if isinstance(m, UserMessage) for image in m.images]
    text = {"type": "text", "text": "\n".join([RETOLD, *lines])}
    pictures = [{"type": "image_url", "image_url": image.url} for image in images]
    return {"role": "user", "content": [text, *pictures]}


class _Scratch:
    """A store for one turn, which borrows the shared state from the real one."""

    def __init__(self, visit: Visit, key: SessionKey) -> None:
        self._key, self._real = key, visit.runner.session_service
        self.visit = replace(visit, runner=copy(visit.runner))
        self.visit.runner.session_service = self._store = InMemorySessionService()
        self._shared: dict[str, bytes] = {}

    async def open(self, kept: _Kept) -> None:
        key = self._key
        shared = await self._real.get_shared_state(app_name=key.app_name, user_id=key.user_id)
        self._shared = {name: to_json(value) for name, value in shared.items()}
        async with self._store.lease(key) as lease:
            await lease.save(
                kept.messages, {**self._shared, **(kept.state or {})}, (), kept.progress
            )

    async def close(self) -> _Kept:
        async with self._store.lease(self._key) as lease:
            own = {k: v for k, v in lease.state.items() if scope_of(k) == "session"}
            names = (lease.state.keys() | self._shared.keys()) - own.keys()
            changes: Changes = {
                k: lease.state.get(k) for k in names if lease.state.get(k) != self._shared.get(k)
            }
            messages, progress = list(lease.messages), lease.progress
        if changes:
            app_name, user_id, _ = self._key
            await self._real.save_shared_state(app_name=app_name, user_id=user_id, changes=changes)
        size = sum(map(len, [to_json(messages), progress, *own.values()])) + 400 * len(messages)
        return _Kept(self._key.session_id, messages, own, progress, size + 1000)
