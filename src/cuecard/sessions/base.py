"""The protocol between the loop and a session store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord
from cuecard.core.state import Changes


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

    @property
    def ids(self) -> dict[str, Any]:
        """What names it to a store: `get_session(**info.ids)`."""
        return {"app_name": self.app_name, "user_id": self.user_id, "session_id": self.id}


class Session(SessionInfo, frozen=True):
    """A snapshot of a conversation."""

    state: Mapping[str, Any]  # the session's keys with its user's and its app's
    messages: Sequence[Message]
    progress: bytes  # the loop's own JSON: active agent, plan, cache layout; empty at first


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
    ) -> None:
        """Append messages and calls, and apply the rest: all of it or none, and durably.

        A save that has begun is finished even if its task is cancelled. The cancellation is
        raised afterwards, so after a `CancelledError` the caller knows that it was stored.
        """


class SessionService(ABC):
    """A store. It raises only `SessionError`, works from any event loop, and needs no closing."""

    @abstractmethod
    def lease(self, key: SessionKey) -> AbstractAsyncContextManager[Lease]:
        """Wait until no other turn runs on this session, in any process.

        An unknown session comes into being with its first save.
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
    async def save_shared_state(
        self, *, app_name: str, user_id: str | None = None, changes: Changes
    ) -> None:
        """Write `app:` and `user:` keys without a session."""

    @abstractmethod
    async def get_calls(
        self, *, app_name: str, user_id: str | None = None, session_id: str, turn: int | None = None
    ) -> list[CallRecord]:
        """What the model was sent, oldest first: in one turn, or in all."""

    @abstractmethod
    async def list_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        """Sessions that match every filter given, the most recently used first."""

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
        `user:` state too.
        """

    @abstractmethod
    async def delete_session(
        self, *, app_name: str, user_id: str | None = None, session_id: str
    ) -> bool:
        """Delete exactly this session, where no `user_id` means the one that has no user."""

    async def close(self) -> None:  # noqa: B027
        """Let go of connections now, rather than at exit."""
