"""One turn's hold on its session: the history, the state, and saving them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from cuecard.core.errors import SessionError
from cuecard.core.events import BranchEvent, Event, NoticeEvent, StateEvent
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from cuecard.core.prompts import CallRecord, Section
from cuecard.core.state import ReadonlyState, State, to_json
from cuecard.models.base import Model
from cuecard.prompt.config import ReadonlyContext, SessionView
from cuecard.runtime.emitting import emit
from cuecard.runtime.options import Policy, RunOptions, log
from cuecard.runtime.progress import Frame, Replay, load_progress
from cuecard.runtime.team import Member, Team
from cuecard.runtime.tracing import Tracer
from cuecard.sessions.base import Lease, SessionKey
from cuecard.tools.base import Tool

MESSAGE_SIZE = 48  # what a message costs besides its text, in characters
SUMMARY_LABEL = "[Summary of the earlier conversation]\n"


def size_of(message: Message) -> int:
    calls = message.calls if isinstance(message, AssistantMessage) else ()
    return sum([MESSAGE_SIZE + len(c.arguments) for c in calls], MESSAGE_SIZE + len(message.text))


class Turn:
    def __init__(
        self, team: Team, policy: Policy, key: SessionKey, lease: Lease, options: RunOptions
    ) -> None:
        self.team, self.policy, self.key, self.options = team, policy, key, options
        self.progress = load_progress(lease.progress, key.session_id)
        self.previous_agent = self.progress.active
        self.messages = list(lease.messages)
        self.state = State(
            lease.state,
            has_user=key.user_id is not None,
            convert=team.convert if team.variables else None,
        )
        self._readonly = ReadonlyState(self.state)
        self.view = SessionView(
            key.session_id, key.app_name, key.user_id, self._readonly, self.messages
        )
        self.user_content = ""
        self.replacement: str | None = None  # a system message at index 0
        self.suffix: Section | None = None
        self.explaining = False
        self.tracing = options.get("trace", False)
        self.tracer = Tracer()
        self.replay = Replay()
        self.events: list[Event] = []  # from tools and hooks, which cannot emit
        self.ending: Event | None = None  # announced last, once it is stored
        self.records: list[CallRecord] = []
        self.correction: Section | None = None  # for the next model call only
        self.feedback: Section | None = None  # from `check_answer`, until the next answer
        self.partial: list[str] = []  # shown to the user, but not yet in the history
        self.has_spoken = False
        self.failed_models: list[Model] = []
        self.tools: dict[str, Tool] | None = None  # those that the open calls were made with
        self.scratch: dict[str, Any] = {}
        self.steps = 0
        self.rejections = 0
        self.route: list[tuple[str, int]] = []  # each agent entered, with a hash of the state
        self._lease = lease
        self._saved, self._saved_progress = len(self.messages), lease.progress
        self._failure: SessionError | None = None
        self._notices: set[NoticeEvent] = set()

    @property
    def frame(self) -> Frame:
        return self.progress.frames[-1]

    @property
    def member(self) -> Member:
        return self.team[self.frame.agent]

    @property
    def speaker(self) -> str:
        """The agent that an event is from, also before and after the loop."""
        progress = self.progress
        return self.frame.agent if progress.frames else progress.active or self.team.root.name

    @property
    def is_replaced(self) -> bool:
        """Whether the agent at work is told one exact text, and nothing else."""
        return self.replacement is not None or self.member.config.is_replacement

    def context_fields(self, agent: str) -> dict[str, Any]:
        return {
            "user_id": self.key.user_id,
            "user_content": self.user_content,
            "session": self.view,
            "agent_name": agent,
            "previous_agent": self.previous_agent,
            "deps": self.options.get("deps"),
        }

    def readonly_context(self, agent: str) -> ReadonlyContext:
        return ReadonlyContext(state=self._readonly, **self.context_fields(agent))

    def add(self, message: Message) -> None:
        self.messages.append(message)
        if not message.branch:
            self.progress.size += size_of(message)

    def forget_unsaved(self) -> None:
        """Put the history back as it was last stored, but for the results that it lacked."""
        results = [m for m in self.messages[self._saved :] if isinstance(m, ToolResult)]
        del self.messages[self._saved :]
        stored = load_progress(self._saved_progress, self.key.session_id)
        for name in ("summary", "summarised", "size", "has_files"):
            setattr(self.progress, name, getattr(stored, name))
        for result in results:
            self.add(result)

    def history(self) -> Sequence[Message]:
        """What the agent at work sees: a delegate sees the conversation up to its call."""
        progress = self.progress
        visible = self.messages[progress.summarised :]
        if progress.branched:
            ends = {frame.branch: frame.asked_at for frame in progress.frames}
            ends[self.frame.branch] = len(self.messages)
            numbered = enumerate(visible, progress.summarised)
            visible = [message for i, message in numbered if i < ends.get(message.branch, 0)]
        if progress.summary:
            visible.insert(0, UserMessage(SUMMARY_LABEL + progress.summary, origin="runtime"))
        return visible

    def open_calls(self, frame: Frame) -> list[ToolCall]:
        """The calls of `frame` that have no result yet."""
        if frame.stage != "tools":
            return []
        asked, *later = self.messages[frame.asked_at :]
        assert isinstance(asked, AssistantMessage)
        answered = {message.call_id for message in later if isinstance(message, ToolResult)}
        return [call for call in asked.calls if call.id not in answered]

    async def notice(self, code: str, message: str) -> None:
        self.events.append(NoticeEvent(self.speaker, code, message))
        await self.flush()

    async def flush(self) -> None:
        """Emit what tools and hooks reported. A notice is given once in a turn."""
        while self.events:
            event = self.events.pop(0)
            if isinstance(event, NoticeEvent):
                if event in self._notices:
                    continue
                self._notices.add(event)
                log.warning("%s", event.message)
            if self.tracing or not isinstance(event, BranchEvent):
                await emit(event)

    async def save(self) -> None:
        await self.store()
        await self.flush()

    async def store(self) -> None:
        """Save without emitting, as is needed inside a hook or on the way out of a failed turn."""
        if self._failure:  # a later save would leave a gap; the next turn mends the session
            raise self._failure
        changes, progress = self.state.take_changes(), to_json(self.progress)
        messages, records = self.messages[self._saved :], self.records
        self._saved, self._saved_progress, self.records = len(self.messages), progress, []
        try:
            await self._lease.save(messages, changes, records, progress)
        except SessionError as error:
            self._failure = error
            raise
        if changes:
            changed = {k: msgspec.json.decode(v) for k, v in changes.items() if v is not None}
            removed = tuple([key for key, value in changes.items() if value is None])
            self.events.append(StateEvent(self.speaker, changed, removed))
