"""One session as the terminal sees it, whether it runs here or on a server."""

import os
import sys
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing, redirect_stdout, suppress
from typing import Any, Protocol

from cuecard.core.errors import SessionError
from cuecard.core.events import Event, StateEvent, UsageEvent
from cuecard.core.messages import UserMessage
from cuecard.core.prompts import Prompt
from cuecard.core.state import scope_of
from cuecard.runtime import planning
from cuecard.runtime.options import Approver
from cuecard.runtime.runner import Runner, SessionStatus

RECALLED_SESSIONS = 5
LONGEST_RECALLED = 10_000  # characters: more than that was piped in, not typed


class Conversation(Protocol):
    name: str  # the root agent's
    session_id: str
    quiet_tools: Collection[str]  # those that only route or plan, whose calls are not shown

    def stream(self, text: str, approve: Approver) -> AsyncGenerator[Event, None]:
        """Take one turn. Each call that needs a yes or a no is put to `approve`."""

    async def welcome(self) -> str: ...

    async def explain(self, *, agent: str | None = None) -> Prompt:
        """The prompt of the next model call."""

    async def status(self) -> SessionStatus: ...

    async def state(self) -> Mapping[str, Any]: ...

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Merge these in before the next turn."""


class LocalConversation:
    """A conversation in this process. `state` and `files` go with its first turn."""

    def __init__(
        self,
        runner: Runner,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        files: Sequence[str] = (),
        deps: str | None = None,
    ) -> None:
        self.runner, self.name = runner, runner.agent.name
        self.session_id = session_id or os.urandom(6).hex()
        self._state, self._files = dict(state or {}), files
        self._unloaded_deps, self._deps = deps, None
        self._owner: dict[str, Any] = {"app_name": runner.app_name, "user_id": runner.user_id}
        self.quiet_tools: Collection[str] = {planning.TOOL_NAME, *runner.routing_tools}

    async def stream(self, text: str, approve: Approver) -> AsyncGenerator[Event, None]:
        turn = self.runner.stream(text, approve=approve, **await self._run_options())
        async with aclosing(turn) as events:
            async for event in events:
                if isinstance(event, StateEvent):
                    self._forget_state()
                elif isinstance(event, UsageEvent):  # a model has seen them
                    self._files = ()
                yield event
        self._forget_state()

    def _forget_state(self) -> None:
        """Once stored, it must not undo what tools set. `temp:` keys are needed by every run."""
        self._state = {key: value for key, value in self._state.items() if scope_of(key) == "temp"}

    async def _run_options(self) -> dict[str, Any]:
        if self._unloaded_deps is not None:  # now, since a factory needs the loop of the turns
            from cuecard.loaders.deps import load_deps

            with redirect_stdout(sys.stderr):
                self._deps = await load_deps(self._unloaded_deps, self.runner)
            self._unloaded_deps = None
        given = {"state": self._state, "files": self._files, "deps": self._deps}
        return {"session_id": self.session_id, **given}

    async def welcome(self) -> str:
        return await self.runner.welcome(**await self._run_options())

    async def explain(self, message: str | None = None, **choices: Any) -> Prompt:
        return await self.runner.explain(message, **choices, **await self._run_options())

    async def status(self) -> SessionStatus:
        return await self.runner.status(self.session_id)

    async def state(self) -> Mapping[str, Any]:
        runner, store = self.runner, self.runner.session_service
        session = await store.get_session(**self._owner, session_id=self.session_id)
        stored = session.state if session else await store.get_shared_state(**self._owner)
        declared = [pair for agent in runner.agents.values() for pair in agent.variables.items()]
        return {**{key: variable.default for key, variable in declared}, **stored, **self._state}

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._state.update(values)

    async def recall(self) -> list[str]:
        """What the user said to this agent in their latest sessions, and last in this one."""
        store = self.runner.session_service
        latest = await store.list_sessions(**self._owner, limit=RECALLED_SESSIONS)
        others = [info.id for info in reversed(latest) if info.id != self.session_id]
        said: list[str] = []
        for name in (*others, self.session_id):
            with suppress(SessionError):  # a damaged one must not keep this chat from starting
                if session := await store.get_session(**self._owner, session_id=name):
                    asked = [m for m in session.messages if isinstance(m, UserMessage)]
                    said += [m.text for m in asked if m.origin == "user"]
        return [text for text in said if len(text) <= LONGEST_RECALLED]
