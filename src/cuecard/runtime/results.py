"""What a finished turn gives its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from cuecard.core.errors import AnswerError, InputRefusedError
from cuecard.core.messages import AssistantMessage, Message, Usage, UserMessage
from cuecard.runtime.run import Run
from cuecard.tools.base import Output

HUMAN = "human"  # the `agent` of a message that a person wrote in the agent's place


@dataclass(frozen=True)
class TurnResult(Generic[Output]):
    """All of one turn, also of the part before a pause."""

    text: str  # all that the user was shown
    session_id: str
    agent: str  # the last to speak
    messages: Sequence[Message]  # those that the turn added, from the user's on
    refused: bool  # `check_input` refused the message, with `text`
    is_typed: bool  # the last answer was an `output_type`
    _answer: tuple[Any] | AnswerError = field(repr=False)
    _spent: Sequence[tuple[str, Usage]] = field(repr=False)

    @property
    def output(self) -> Output:
        """The last answer. If a typed one was due and there is none, this raises `AnswerError`."""
        if isinstance(self._answer, AnswerError):
            raise self._answer
        return self._answer[0]  # type: ignore[no-any-return]

    @cached_property
    def usage(self) -> Usage:
        """Of all its model calls, those of delegates and child turns included."""
        return sum([usage for _, usage in self._spent], Usage())

    @cached_property
    def cost(self) -> float | None:
        """US dollars, where the `prices` extra is installed and knows every model."""
        from cuecard.core.prices import cost_of

        costs = [cost_of(model, usage) for model, usage in self._spent]
        return None if None in costs else sum([cost or 0.0 for cost in costs])


def result_of(
    run: Run, start: int, spent: Sequence[tuple[str, Usage]], known: tuple[Any] | None
) -> TurnResult[Any]:
    """The turn whose messages begin at `start`. `known` is its answer, if this run validated it."""
    session, messages = run.session, list[Message]()
    refused = start in session.record.refused
    for message in session.messages[start:]:
        if type(message) is UserMessage and message.turn:
            if any(type(earlier) is UserMessage and earlier.turn for earlier in messages):
                break
            messages = []  # what came ahead of the request was the caller's own history
        if not message.branch:
            messages.append(message)
    said = [
        m
        for m in messages
        if type(m) is AssistantMessage and m.shown and m.agent not in ("", HUMAN)
    ]
    text = "\n\n".join([message.text for message in said if message.text])
    last = next((m for m in reversed(said) if not m.calls), said[-1] if said else None)
    agent = last.agent if last else run.session.speaker
    shape = member.output if (member := run.team.members.get(agent)) else None
    answered = bool(last and not last.calls and not refused)
    answer: tuple[Any] | AnswerError
    if not shape:
        answer = (last.text if last else "",)
    elif last and answered:
        answer = known or (shape.parse(last.text),)
    elif refused:
        answer = InputRefusedError(text)
    else:
        answer = AnswerError(f"The turn ended before '{agent}' gave its answer.")
    is_typed = bool(shape) and answered
    return TurnResult(
        text, session.key.session_id, agent, messages, refused, is_typed, answer, spent
    )
