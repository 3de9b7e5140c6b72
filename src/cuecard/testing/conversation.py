"""Plays the turns of one case against the real runtime, and checks what they do."""

from collections.abc import Callable
from contextlib import aclosing
from copy import copy, deepcopy
from typing import Any, NamedTuple

from cuecard.core import events
from cuecard.core.errors import (
    AnswerError,
    ConfigError,
    ContentRefusedError,
    ContextOverflowError,
    CuecardError,
    ModelError,
)
from cuecard.core.prompts import CallRecord
from cuecard.loaders.deps import load_deps
from cuecard.runtime.options import outer_extensions
from cuecard.runtime.runner import Runner
from cuecard.sessions.memory import InMemorySessionService
from cuecard.testing import roles
from cuecard.testing.case import Case
from cuecard.testing.checks import Called, Exchange, PlayedTurn, Problem, check, check_limits, show
from cuecard.testing.format import Expect, Said, SimulatedUser, Turn, Values, listed
from cuecard.testing.replies import Replies, StoppedError, offline_unless
from cuecard.testing.results import Failure, Outcome, add_costs
from cuecard.testing.scoring import function_checks, score
from cuecard.testing.stand_ins import StandIns
from cuecard.testing.subject import USER, Subject

SESSION = "scenario"


class Cast(NamedTuple):
    agent: Runner[Any, Any]
    judge: Runner[Any, Any]
    user: Runner[Any, Any]


def _as_message(said: Said) -> Values:
    return {"role": "user" if said.user else "assistant", "content": said.user or said.agent}


class Conversation:
    def __init__(
        self,
        subject: Subject,
        cast: Cast,
        case: Case,
        replies: Replies,
        clock: Callable[[], float],
        on_call: Callable[[CallRecord], object] | None,
        options: Values,
    ) -> None:
        self.subject, self.cast, self.case, self.replies = subject, cast, case, replies
        self.clock, self.on_call, self.options = clock, on_call, options
        # The copy shares models and MCP servers, but no `app:` or `user:` state.
        self.runner = copy(cast.agent)
        self.runner.session_service = InMemorySessionService()
        self.runner.user_id = case.scenario.user_id or USER
        self.stand_ins = StandIns(case.scenario, replies)
        self.outcome, self.played = Outcome(case=case.id), PlayedTurn()

    async def play(self) -> Outcome:
        """Up to the first turn that fails."""
        outcome, case = self.outcome, self.case
        self.deps = await load_deps(case.scenario.deps, self.runner, case.path.parent)
        for number, turn in enumerate(self.case.scenario.turns, 1):
            played = self.played = PlayedTurn(
                topic=self.played.topic, row=self.case.row, transcript=outcome.transcript
            )
            try:
                problems = await self._take(turn)
            except StoppedError as stopped:
                problems = [stopped.problem]
            except ModelError as error:
                outcome.status, outcome.error = "unavailable", str(error)
                outcome.retry_after = getattr(error, "retry_after", None)
                break
            finally:
                outcome.usage += played.usage
                outcome.cost = add_costs(outcome.cost, played.cost)
                outcome.seconds += played.seconds
            if problems:
                placed = [p._replace(where=self.case.place_of(number, p.key)) for p in problems]
                outcome.status = "failed"
                outcome.failure = Failure.of_turn(placed, number, turn, played)
                break
        return outcome

    async def _take(self, turn: Turn) -> list[Problem]:
        played, expect = self.played, turn.expect
        self.stand_ins.begin(turn, played)
        self.replies.begin(turn)
        if isinstance(turn.user, SimulatedUser):
            await self._simulate(turn, turn.user)
        else:
            await self._say(turn, turn.user)
        if played.error and not expect.error:
            return [Problem("user", "the turn to finish", played.error)]
        if expect.topic or expect.state or expect.plan is not None or expect.checks:
            await self._read_session()
        problems = [*check(expect, played), *self.stand_ins.end(), *await self._score(expect)]
        # A model's opinion or bill for words that the author wrote would prove nothing.
        if self.replies.mode != "scripted":
            problems += check_limits(expect, played, timed=self.replies.mode == "live")
            for rubric in listed(expect.reply and expect.reply.rubric):
                problems += await self._judge(rubric)
        return [*problems, *self.replies.end(played)]

    async def _simulate(self, turn: Turn, user: SimulatedUser) -> None:
        played = self.played
        if self.replies.mode == "scripted":
            raise ConfigError(
                f"{self.case.where}: a simulated user needs a model. Run with --live or --record."
            )
        for _ in range(user.max_turns):
            question = roles.question_for_user(user.goal, played.transcript)
            said: roles.NextMessage = await self._ask(self.cast.user, question)
            if said.done and played.replies:
                return
            if not said.message.strip():
                raise ModelError("The simulated user wrote no message.")
            await self._say(turn, said.message)
            if played.error or played.ended or played.handover:
                return
        played.steps.append(f"the simulated user stops at its limit of {user.max_turns} turn(s)")

    async def _say(self, turn: Turn, text: str) -> None:
        played, start = self.played, self.case.scenario.state
        given = start | turn.state
        # A `temp:` value lasts one run, so it is given again with each message.
        state = {key: value for key, value in given.items() if key.startswith("temp:")}
        if not played.replies:
            state |= turn.state if played.transcript else given
        played.user, played.reply, played.output = text, "", None
        played.steps.append(f"user says {show(text)}")
        options: Any = {
            "suffix": "",  # not the developer's own, from the environment
            "deps": self.deps,
            "model": self.replies.model,
            **self.options,
            "session_id": SESSION,
            "state": deepcopy(state) | (self.options.get("state") or {}),
            "trace": True,
            "extensions": [*self.options.get("extensions", ()), self.stand_ins],
        }
        earlier = [] if played.transcript else self.case.scenario.history
        messages = [*map(_as_message, earlier), _as_message(Said(user=text))] if earlier else text
        started, is_live = self.clock(), self.replies.mode == "live"
        token = outer_extensions.set([self.stand_ins] if is_live else [])
        try:
            with offline_unless(is_live):
                await self._stream(turn, messages, options)
        except StoppedError:
            raise
        except Exception as error:
            # These two come of what the agent sent, so its users would meet them too.
            own = isinstance(error, ContextOverflowError | ContentRefusedError)
            if isinstance(error, ModelError) and not (own or turn.expect.error):
                raise
            message = str(error) if isinstance(error, CuecardError) else repr(error)
            played.error = " ".join([message, *getattr(error, "__notes__", ())])
        finally:
            outer_extensions.reset(token)
            played.seconds += self.clock() - started
        if self.stand_ins.stopped:
            raise self.stand_ins.stopped
        played.replies.append(played.reply)
        played.transcript.append(Exchange(text, played.reply))
        if played.reply:
            played.steps.append(f"{played.topic} says {show(played.reply)}")

    async def _stream(self, turn: Turn, messages: Any, options: Any) -> None:
        """Only a turn that is to be left waiting pauses for its confirmations."""
        if "wait" not in listed(turn.confirm):
            options["approve"] = self.stand_ins.confirm
        while True:
            last = None
            async with aclosing(self.runner.stream(messages, **options)) as stream:
                async for last in stream:
                    self._watch(last)
            paused = last if isinstance(last, events.ApprovalEvent) else None
            if not paused or (answer := self.stand_ins.confirm(paused)) == "wait":
                return
            temp = {k: v for k, v in options["state"].items() if k.startswith("temp:")}
            messages, options = (
                None,
                options | {"state": temp, "approvals": {paused.call_id: answer}},
            )

    async def _read_session(self) -> None:
        runner, played = self.runner, self.played
        status = await runner.status(SESSION)
        session = await runner.session_service.get_session(
            app_name=runner.app_name, user_id=runner.user_id, session_id=SESSION
        )
        played.state = dict(session.state) if session else {}
        last = played.prompts[-1].agent if played.prompts else runner.agent.name
        played.topic, played.plan = status.active_agent or last, status.plan

    def _watch(self, event: events.Event) -> None:
        played = self.played
        self.subject.reach(event)
        match event:
            case events.TextEvent():
                played.reply, played.topic = played.reply + event.content, event.agent
            case events.OutputEvent():
                played.output = event.value
            case events.CallEvent(record=record):
                played.prompts.append(record.prompt)
                if self.on_call:
                    self.on_call(record)
            case events.UsageEvent():
                self.outcome.model_calls += 1
                self.outcome.model = self.outcome.model or event.model
                played.usage += event.usage
                played.cost = add_costs(played.cost, event.cost)
            case events.ToolCallEvent():
                arguments = "" if event.arguments == "{}" else f" {event.arguments}"
                played.steps.append(f"{event.agent} calls {event.name}{arguments}")
            case events.ToolResultEvent():
                self._note_result(event)
            case events.TransferEvent():
                played.steps.append(f"{event.to} takes over")
            case events.NoticeEvent():
                played.steps.append(event.message)
            case events.HandoverEvent():
                played.handover = True
            case events.EndEvent():
                played.ended = True

    def _note_result(self, event: events.ToolResultEvent) -> None:
        played = self.played
        call = next((call for call in played.calls if call.id == event.call_id), Called("", {}))
        if event.status in ("denied", "not_started"):
            played.calls = [other for other in played.calls if other is not call]
            played.refused.append(event.name)
        if event.status == "not_started":
            played.not_started.append((event.name, event.result))
        if not call.routes:
            played.steps.append(f"{event.name} gives {event.result}")
        if event.status == "done" and not (call.routes or call.delegates or event.parent_call_id):
            played.results.append(event.result)

    async def _score(self, expect: Expect) -> list[Problem]:
        problems, scores = [], self.outcome.scores
        for one in function_checks(expect):
            given = await score(self.case.functions[one.function], one, self.played)
            name = one.function.rpartition(":")[2]
            scores[name] = min(given, scores.get(name, given))
            if given.value < one.min_score:
                got = f"{given.value:g}: {given.reason}".removesuffix(": ")
                wanted = f"a score of at least {one.min_score:g} from {name}"
                problems.append(Problem("expect.checks", wanted, got))
        return problems

    async def _judge(self, rubric: str) -> list[Problem]:
        question = roles.question_for_judge(rubric, self.played.transcript)
        verdict: roles.Verdict = await self._ask(self.cast.judge, question)
        got = f"the verdict no: {verdict.reason}\non the reply {show(self.played.reply)}"
        return [] if verdict.passed else [Problem("expect.reply.rubric", rubric, got)]

    async def _ask(self, runner: Runner[Any, Any], question: str) -> Any:
        """These calls go through `replies` too, so that they are recorded and replayed."""
        outcome, answer = self.outcome, None
        options: Any = {"model": self.replies.model, "call_model": self.options.get("call_model")}
        stream = runner.stream(question, suffix="", extensions=[self.stand_ins], **options)
        try:
            async with aclosing(stream):
                async for event in stream:
                    if isinstance(event, events.UsageEvent):
                        outcome.overhead_cost = add_costs(outcome.overhead_cost, event.cost)
                    elif isinstance(event, events.OutputEvent):
                        answer = event.value
        except AnswerError as error:  # no fault of the agent's
            raise ModelError(f"The {runner.agent.name} gave no usable answer: {error}") from None
        return answer
