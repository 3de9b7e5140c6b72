"""Plays cases against one agent: any number at once, each in a session of its own."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cuecard.core.prompts import CallRecord
from cuecard.models.base import Model
from cuecard.runtime.agent import Agent
from cuecard.runtime.runner import Runner
from cuecard.testing import roles
from cuecard.testing.conversation import Cast, Conversation
from cuecard.testing.files import Case
from cuecard.testing.names import check_names
from cuecard.testing.replies import CallModel, Replies
from cuecard.testing.results import Outcome
from cuecard.testing.subject import Subject, WatchedRunner


class Player:
    """Make one for each agent and model, and use it for every case.

    player = Player(agent, model="openai:gpt-6.1-sol")
    outcomes = await asyncio.gather(*map(player.play, load_cases(["tests"])))
    """

    def __init__(
        self,
        agent: Agent,
        model: str | Model | None = None,  # in place of every agent's own
        *,
        judge: str | Model | None = None,  # for rubrics; by default the root agent's model
        user_model: str | Model | None = None,  # plays simulated users; by default the judge
    ) -> None:
        self.subject, self.model = Subject(agent), model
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
        call_model: CallModel | None = None,  # sees the judge's and the simulated user's calls too
        clock: Callable[[], float] = time.perf_counter,
        on_call: Callable[[CallRecord], object] | None = None,  # each model call of the agent
        **options: Any,  # of `Runner.stream`
    ) -> Outcome:
        """One run. An expectation that cannot be checked raises a `ConfigError`."""
        replies = replies or Replies(call_model)
        cast = self._live if replies.mode == "live" else self._offline
        conversation = Conversation(self.subject, cast, case, replies, clock, on_call, options)
        return await conversation.play()

    @cached_property
    def _live(self) -> Cast:
        return Cast(
            WatchedRunner(self.subject.agent, model=self.model),
            Runner(roles.JUDGE, model=self._judge),
            Runner(roles.USER, model=self._user_model),
        )

    @cached_property
    def _offline(self) -> Cast:
        model = self.subject.no_model
        judge, user = Runner(roles.JUDGE, model=model), Runner(roles.USER, model=model)
        return Cast(self.subject.offline, judge, user)
