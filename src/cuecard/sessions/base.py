"""The protocol between the loop and a session store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, json

from cuecard.core.facts import Fact
from cuecard.core.messages import Message, Usage
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes

HASH_BYTES = 16


def digest(data: bytes) -> bytes:
    return sha256(data).digest()[:HASH_BYTES]


def key_of(names: Sequence[str | None]) -> bytes:
    """A short key for an app, a user or a session, whose own names can be long."""
    return digest(json.encode(list(names)))


class SessionKey(NamedTuple):
    app_name: str
    user_id: str | None
    session_id: str


class SessionInfo(Struct, frozen=True):
    app_name: str
    user_id: str | None
    id: str
    title: str  # the start of the first user message
    turns: int
    created_at: float  # seconds since the epoch
    updated_at: float
    calls: int  # of a model

    @property
    def ids(self) -> dict[str, Any]:
        """What names it to a store: `get_session(**info.ids)`."""
        return {"app_name": self.app_name, "user_id": self.user_id, "session_id": self.id}

    @property
    def cursor(self) -> str:
        """Its place in a list: `list_sessions(after=info.cursor)` gives those that follow."""
        return f"{self.updated_at!r}-{key_of((self.app_name, self.user_id, self.id)).hex()}"


class Session(SessionInfo, frozen=True):
    """A snapshot of a conversation."""

    state: Mapping[str, Any]  # the session's keys with its user's and its app's
    messages: Sequence[Message]
    progress: bytes  # the loop's own JSON: active agent, plan, cache layout; empty at first


class VersionSummary(Struct):
    """How one version of an app's prompt has done."""

    app_name: str
    version: str  # empty for calls that were stored without one
    first_used: float  # seconds since the epoch
    last_used: float
    sessions: int = 0
    turns: int = 0
    errors: int = 0  # turns that failed
    calls: int = 0
    usage: Usage = Usage()
    cost: float | None = 0.0  # US dollars, or None if a model's price is not known


class Lease(Protocol):
    """The sole right to write to a session, for one turn."""

    @property
    def messages(self) -> Sequence[Message]:
        """The whole history as of the turn's start. Not to be changed."""

    @property
    def state(self) -> Mapping[str, bytes]:
        """Each key's JSON as of the turn's start, `app:` and `user:` keys included."""

    @property
    def progress(self) -> bytes: ...

    async def save(
        self,
        messages: Sequence[Message],
        state: Changes,
        calls: Sequence[CallRecord],
        progress: bytes,
        *,
        facts: Sequence[Fact] = (),
        expected: Changes | None = None,
        refresh: bool = False,
        last: bool = False,
    ) -> Mapping[str, bytes] | None:
        """Append messages, calls and facts, and apply the rest: all of it or none, and durably.

        `expected` maps `app:` and `user:` keys to the very bytes that they must hold, or to None
        for a key that must be absent. If one differs, nothing is stored, `StaleStateError` gives
        the present value of each, and the lease can save again. With `refresh`, the result is
        every `app:` and `user:` value, no older than this save. No save follows the `last`, so a
        store may give the lease up with it.

        A save that has begun is finished even if its task is cancelled. The cancellation is
        raised afterwards, so after a `CancelledError` the caller knows that it was stored. After
        a `StaleStateError` it stays pending, and is raised by the next save or other wait.
        """


class SessionService(ABC):
    """A store. It raises only `SessionError`, works from any event loop, and needs no closing."""

    @abstractmethod
    def lease(self, key: SessionKey, *, keep: bool = True) -> AbstractAsyncContextManager[Lease]:
        """Wait until no other turn runs on this session, in any process.

        An unknown session comes into being with its first save. Without `keep`, the session is
        always a new one, and of each save only the `app:` and `user:` keys are stored.
        """

    @abstractmethod
    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Session:
        """Start a session. An id that is taken is an error; `temp:` keys are one too."""

    @abstractmethod
    async def get_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> Session | None: ...

    @abstractmethod
    async def get_shared_state(
        self, *, app_name: str, user_id: str | None = None
    ) -> dict[str, Any]:
        """The `app:` and `user:` keys that a new session would start with."""

    @abstractmethod
    async def get_calls(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str,
        turn: int | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> list[CallRecord]:
        """What the model was sent, oldest first: in one turn, or in all."""

    @abstractmethod
    async def get_facts(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[Fact]:
        """What happened beside the messages, oldest first: in one turn, or in all."""

    @abstractmethod
    async def list_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        text: str | None = None,
        version: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        """Sessions that match every filter given, the most recently used first.

        `since` and `until` bound the last use. `text` is in a message, in any letter case, and
        `version` is that of a model call. `after` is the `cursor` of the last page's last session.
        """

    @abstractmethod
    async def latest_session(
        self, *, app_name: str | None = None, user_id: str | None = None
    ) -> SessionInfo | None:
        """The one that this user used last, where no `user_id` means those that have no user."""

    @abstractmethod
    async def summarize_versions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[VersionSummary]:
        """The model calls made in that time, added up by version, the newest version first."""

    @abstractmethod
    async def delete_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """Delete sessions that match every filter given, with their prompts, and count them.

        No filter at all is an error. Deleting by user, with no id or age, removes that user's
        `user:` state too. A turn under way that matches fails at its next save, in any process,
        even if its session was never saved.
        """

    @abstractmethod
    async def delete_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> bool:
        """Delete exactly this session, where no `user_id` means the one that has no user."""

    async def close(self) -> None:  # noqa: B027
        """Let go of connections now, rather than at exit."""
