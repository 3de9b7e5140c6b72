"""Plays cases against one agent: any number at once, each in a session of its own."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cuecard.core.prompts import CallRecord
from cuecard.models.base import Model
from cuecard.runtime.agent import AnyAgent
from cuecard.runtime.runner import MAX_STEPS, Runner
from cuecard.testing import roles
from cuecard.testing.case import Case
from cuecard.testing.conversation import Cast, Conversation
from cuecard.testing.names import check_names
from cuecard.testing.replies import Replies
from cuecard.testing.results import Outcome
from cuecard.testing.subject import Subject


class Player:
    """Make one for each agent and model, and use it for every case.

    player = Player(agent, model="openai:gpt-6.1-sol")
    outcomes = await asyncio.gather(*map(player.play, load_cases(["tests"])))
    """

    def __init__(
        self,
        agent: AnyAgent,
        model: str | Model | None = None,  # in place of every agent's own
        *,
        judge: str | Model | None = None,  # for rubrics; by default the root agent's model
        user_model: str | Model | None = None,  # plays simulated users; by default the judge
        max_steps: int = MAX_STEPS,
    ) -> None:
        self.subject, self.model, self.max_steps = Subject(agent), model, max_steps
        self._judge = judge or model or agent.model
        self._user_model = user_model or self._judge

    async def check(self, case: Case) -> None:
        """Raise a `ConfigError` if the case names what the agent does not have.

        `play` does not, so that a version which lacks a tool can simply fail the case.
        """
        await self.subject.list_tools()
        check_names(case, self.subject)

    async def play(
        self,
        case: Case,
        *,
        replies: Replies | None = None,  # by default the live model's
        clock: Callable[[], float] = time.perf_counter,
        on_call: Callable[[CallRecord], object] | None = None,  # each model call of the agent
        **options: Any,  # of `Runner.stream`
    ) -> Outcome:
        """One run. An expectation that cannot be checked raises a `ConfigError`.

        A `call_model` option sees the calls of the judge and the simulated user too.
        """
        replies = replies or Replies()
        return await Conversation(
            self.subject, self._cast, case, replies, clock, on_call, options
        ).play()

    @cached_property
    def _cast(self) -> Cast:
        return Cast(
            Runner(self.subject.agent, model=self.model, max_steps=self.max_steps),
            Runner(roles.JUDGE, model=self._judge),
            Runner(roles.USER, model=self._user_model),
        )
