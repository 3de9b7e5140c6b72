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
from cuecard.extensions import planning
from cuecard.models.base import Model
from cuecard.runtime.options import Approver, Messages
from cuecard.runtime.runner import Runner, SessionStatus

RECALLED_SESSIONS = 5
LONGEST_RECALLED = 10_000  # characters: more than that was piped in, not typed


class Conversation(Protocol):
    name: str  # the root agent's
    session_id: str
    quiet_tools: Collection[str]  # those that only route or plan, whose calls are not shown

    def stream(
        self, text: str, approve: Approver, *, again: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Take one turn, or the last one `again`. `approve` decides the calls that need a yes."""

    async def welcome(self) -> str: ...

    async def explain(self, *, agent: str | None = None) -> Prompt:
        """The prompt of the next model call."""

    async def status(self) -> SessionStatus: ...

    async def state(self) -> Mapping[str, Any]: ...

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Merge these in before the next turn."""

    def attach(self, paths: Sequence[str]) -> None:
        """Send these files with the next message."""

    def restart(self) -> None:
        """Go on in a new session, with the state that this one began with."""

    async def use_model(self, name: str) -> str:
        """Change the model, unless `name` is empty. Gives the name of the one in use."""

    async def last_message(self) -> str:
        """What the user last said in this session, if anything."""


class LocalConversation:
    """A conversation in this process. `state` and `files` go with its first turn."""

    def __init__(
        self,
        runner: Runner[Any, Any],
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        files: Sequence[str] = (),
        deps: str | None = None,
    ) -> None:
        self.runner, self.name = runner, runner.agent.name
        self.session_id = session_id or os.urandom(6).hex()
        self._first_state = dict(state or {})
        self._state, self._files = dict(self._first_state), files
        self._turns_before = -1  # how many the session had when the latest began here
        self._model: Model | None = None  # in place of the runner's
        self._unloaded_deps, self._deps = deps, None
        self._owner: dict[str, Any] = {"app_name": runner.app_name, "user_id": runner.user_id}
        self.quiet_tools: Collection[str] = {planning.TOOL_NAME, *runner.routing_tools}

    async def stream(
        self, text: str, approve: Approver, *, again: bool = False
    ) -> AsyncGenerator[Event, None]:
        options = await self._run_options()
        messages: Messages = text
        turns = (await self.status()).turn
        # A turn that failed at once was not stored, and then there is none to take back.
        if again and turns != self._turns_before and (said := await self._said_in(self.session_id)):
            messages = [{"role": "user", "content": _parts(said[-1])}]
            options |= {"redo": True, "files": [*said[-1].files, *self._files]}
        self._turns_before = turns
        turn = self.runner.stream(messages, approve=approve, **options)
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
        given: dict[str, Any] = {"state": self._state, "files": self._files, "deps": self._deps}
        if self._model:
            given["model"] = self._model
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

    def attach(self, paths: Sequence[str]) -> None:
        self._files = [*self._files, *paths]

    def restart(self) -> None:
        self.session_id = os.urandom(6).hex()
        self._state, self._files = dict(self._first_state), ()

    async def use_model(self, name: str) -> str:
        from cuecard.models.names import resolve_model

        if name:
            self._model = resolve_model(name)
            return self._model.name
        return (await self.explain()).model or resolve_model(None).name

    async def last_message(self) -> str:
        return "".join([message.text for message in (await self._said_in(self.session_id))[-1:]])

    async def recall(self) -> list[str]:
        """What the user said to this agent in their latest sessions, and last in this one."""
        store = self.runner.session_service
        latest = await store.list_sessions(**self._owner, limit=RECALLED_SESSIONS)
        others = [info.id for info in reversed(latest) if info.id != self.session_id]
        said: list[str] = []
        for name in (*others, self.session_id):
            with suppress(SessionError):  # a damaged one must not keep this chat from starting
                said += [message.text for message in await self._said_in(name)]
        return [text for text in said if len(text) <= LONGEST_RECALLED]

    async def _said_in(self, session_id: str) -> list[UserMessage]:
        store = self.runner.session_service
        session = await store.get_session(**self._owner, session_id=session_id)
        asked = [m for m in (session.messages if session else ()) if isinstance(m, UserMessage)]
        return [m for m in asked if m.origin == "user" and not m.branch]


def _parts(message: UserMessage) -> list[dict[str, Any]]:
    """As Chat Completions has them."""
    return [
        {"type": "text", "text": message.text},
        *[{"type": "image_url", "image_url": image.url} for image in message.images],
        *[{"type": "file", "file": {"file_data": p.url, "filename": p.name}} for p in message.pdfs],
    ]
