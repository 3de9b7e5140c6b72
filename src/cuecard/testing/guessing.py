"""A session keeps only its last state. This guesses at the first until its turns repeat."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.core.state import to_text
from cuecard.runtime.progress import load_progress
from cuecard.runtime.runner import HUMAN
from cuecard.sessions.base import Session
from cuecard.testing.checks import same
from cuecard.testing.format import Turn, Values
from cuecard.testing.reenact import Clues, Reenactment
from cuecard.testing.subject import Subject

GUESSES = 5  # at the unseen outputs of one turn's actions


class Attempt(NamedTuple):
    start: Values
    turns: list[Turn]
    state: Values  # at the end
    agreed: Values  # of that, what the session ended with too
    strange: int  # prompts that were not sent in that turn
    stopped: str  # why the next turn did not repeat

    def score(self) -> tuple[int, int, int]:
        return len(self.turns), len(self.agreed), -self.strange


class Past:
    def __init__(self, subject: Subject, session: Session, calls: Sequence[CallRecord]) -> None:
        self.subject, self.session, self.final = subject, session, dict(session.state)
        self.sent = dict.fromkeys([(call.turn, _own_text(call.prompt)) for call in calls])
        last_calls = {call.turn: call for call in calls}
        self.failed = {turn for turn, call in last_calls.items() if call.error}
        self.declined = {
            call.turn: re.findall(r"\w+", section.text.partition(":")[2])
            for call in calls
            for section in call.prompt.sections
            if section.name == "declined"
        }
        declared = [v for agent in subject.offline.agents.values() for v in agent.variables.items()]
        self.defaults = {key: v.default for key, v in declared if v.default is not None}
        self.turns: list[tuple[UserMessage, list[Message]]] = []
        for message in session.messages:
            if isinstance(message, UserMessage) and message.origin == "user":
                self.turns.append((message, []))
            elif self.turns:
                self.turns[-1][1].append(message)

    async def best_attempt(self) -> Attempt:
        final, defaults = self.final, self.defaults
        given = {k: v for k, v in final.items() if k not in defaults and v is not None}
        best = await self._attempt(given, "")
        written = {k for k, v in best.state.items() if not same(v, (defaults | given).get(k))}
        kept = {k: v for k, v in final.items() if k not in written and not same(v, defaults.get(k))}
        _, first = next(iter(self.sent), (0, ""))
        shown = {key: value for key, value in kept.items() if to_text(value) in first}
        tools = dict.fromkeys(m.name for m in self.session.messages if isinstance(m, ToolResult))
        for start, setter in [(kept, ""), (final, ""), *[(shown, name) for name in tools]]:
            if best.stopped or best.strange or len(best.agreed) < len(final):
                best = max(best, await self._attempt(start, setter), key=Attempt.score)
        return best

    async def _attempt(self, start: Values, setter: str) -> Attempt:
        """A turn that does not repeat is tried again with other outputs for its actions."""
        start = self.subject.completed(start)  # such as `temp:` values, which were never stored
        guesses = Counter[int]()  # by turn
        while True:
            attempt = await self._play(start, setter, guesses)
            guesses[stuck := len(attempt.turns)] += 1
            if not (attempt.stopped and self.subject.actions and guesses[stuck] < GUESSES):
                return attempt

    async def _play(self, start: Values, setter: str, guesses: Counter[int]) -> Attempt:
        play, turns, strange = Reenactment(self.subject, start, self.final, setter), list[Turn](), 0
        for user, messages in self.turns:
            answered = any(isinstance(m, AssistantMessage) and m.agent != HUMAN for m in messages)
            if play.seen.handover and not answered:
                continue  # a person held the conversation
            clues = self._clues(user, guesses[len(turns)])
            if not (turn := await play.repeat(user.text, messages, clues)):
                why = play.seen.error or "It takes another course."
                stopped = f"turn {len(turns) + 1} does not repeat. {why}"
                return Attempt(start, turns, play.seen.state, {}, strange, stopped)
            turns.append(turn)
            strange += sum([(user.turn, _own_text(p)) not in self.sent for p in play.seen.prompts])
        state = play.seen.state
        agreed = {key: value for key, value in self.final.items() if same(value, state.get(key))}
        return Attempt(start, turns, state, agreed, strange, "")

    def _clues(self, user: UserMessage, guess: int) -> Clues:
        declined = self.declined.get(user.turn, ())
        if (
            user is self.turns[-1][0]
            and load_progress(self.session.progress, self.session.id).status == "ended"
        ):
            return Clues("end_session", declined, guess)
        return Clues(None if user.turn in self.failed else "escalate", declined, guess)


def _own_text(prompt: Prompt) -> str:
    sections = prompt.redacted().sections
    told = [s.text for s in sections if s.name not in ("suffix", "tool_format")]
    return "\n".join([*told, *prompt.tools])
