"""`cuecard doctor`: tries a model with real calls, through the runner that agents use."""

import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import click

from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import count, echo, inert, note, one_line, print_json, styled, usage_text
from cuecard.core.caching import cache_rules
from cuecard.core.errors import ConfigError, CuecardError, QuotaError
from cuecard.core.messages import Usage
from cuecard.core.prices import cost_of

if TYPE_CHECKING:
    from cuecard.core.events import AnyEvent
    from cuecard.models import Model, Profile
    from cuecard.runtime.runner import Runner

SHORT_REPLY, ROOMY_REPLY, THOUGHTFUL_REPLY = 64, 256, 2000  # limits on output, in tokens
ASK_ABOVE = 0.25  # US dollars
CACHE_SECONDS = 3.0  # a provider may need a moment before an entry can be read
LEAD = 2  # of six tries, before one placement counts as better than another
TOKENS_PER_RULE = 14  # at the least
_COLOURS = {"ok": "green", "note": "yellow", "failed": "red"}
# Fields that a model changes when its server refuses something.
_LEARNED = (
    *("breakpoints", "cache_key", "json_schema", "stream_usage"),
    *("summaries", "max_tokens_field"),
)
_TRIALS = [  # a code word, a question and its answer, and a day for a tool to report
    ("MANGO", "What is the capital of France?", "Paris", "Thursday"),
    ("WALNUT", "What colour is a ripe banana?", "yellow", "Monday"),
    ("COPPER", "Which planet do we live on?", "Earth", "Saturday"),
]
_OLD_WORD = "VELVET"
_PLACEMENTS = ("leading", "late", "user")


@click.command("doctor")
@shared_options("model", "agent", "yes", "json")
def command(options: Options) -> None:
    """Check a model and its key with a few real calls.

    It tries streaming, a tool, a typed answer, the prompt cache and each placement of guidance,
    after saying what that will cost. With --agent it checks that agent's model.

    \b
      cuecard doctor -m anthropic:claude-sonnet-5-6
    """
    import asyncio

    from cuecard.models import resolve_model

    doctor = Doctor(resolve_model(options.model or options.load().model))
    calls, usage = doctor.estimate()
    cost = cost_of(doctor.model.name, usage)
    price = "No price is known." if cost is None else f"That costs about ${max(cost, 0.01):.2f}."
    note(
        f"Checking {doctor.model.name} with about {calls} calls: "
        f"{usage.input:,} tokens in and {usage.output:,} out. {price}"
    )
    if (cost or 0) > ASK_ABOVE and not options.yes and sys.stdin and sys.stdin.isatty():
        click.confirm("Go on?", abort=True, err=True)
    findings = asyncio.run(_report(doctor, quietly=options.json))
    costs = [cost_of(doctor.model.name, usage) for usage in doctor.spent]
    total = sum(doctor.spent, Usage())
    if options.json:
        spent = {"usage": total, "cost": None if None in costs else sum(filter(None, costs))}
        print_json({"model": doctor.model.name, "checks": findings, "set": doctor.advice, **spent})
    elif doctor.advice:
        fields = ", ".join(f"{name}={value!r}" for name, value in doctor.advice.items())
        echo("\nThe profile differs from what the model did. Before you make an agent, set:")
        echo(inert(f"  cuecard.models.set_profile({doctor.model.name!r}, {fields})"))
    note(f"{count(len(doctor.spent), 'call')} · {usage_text(total, costs)}")
    if any(finding.status == "failed" for finding in findings):
        sys.exit(1)


async def _report(doctor: "Doctor", quietly: bool) -> "list[Finding]":
    findings = []
    async for finding in doctor.examine():
        findings.append(finding)
        if not quietly:
            status = styled(f"{finding.status:<6}", fg=_COLOURS[finding.status], bold=True)
            echo(f"{status}  {finding.check:<22}  {inert(finding.detail)}")
    return findings


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "failed"]
    detail: str


@dataclass
class Parcel:
    """The details of a parcel."""

    city: str
    kilograms: int


@dataclass
class _Turn:
    events: "list[AnyEvent]" = field(default_factory=list)

    def of(self, kind: str) -> list[Any]:
        return [event for event in self.events if event.type == kind]

    @property
    def text(self) -> str:
        return "".join(event.content for event in self.events)

    @property
    def usage(self) -> Usage:
        return sum([event.usage for event in self.of("usage")], Usage())


class Doctor:
    """Runs the checks on one model. `advice` gathers the fields that its profile should have."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self.spent: list[Usage] = []
        self.advice: dict[str, Any] = {}
        self._profile: Profile | None = getattr(model, "profile", None)
        efforts = self._profile.efforts if self._profile else ()
        self._effort = next(iter(efforts)) if len(efforts) > 1 else None  # the cheapest
        self._limit = THOUGHTFUL_REPLY if self._effort not in (None, "none") else SHORT_REPLY
        self._has_spoken = self._calls_tools = False
        self._rules = max(cache_rules(model.name).minimum, 1024) * 9 // 8 // TOKENS_PER_RULE

    def estimate(self) -> tuple[int, Usage]:
        calls = 7 + len(_PLACEMENTS) * len(_TRIALS) * 2
        each = 20 if self._limit == SHORT_REPLY else 80
        return calls, Usage(calls * 300 + 3 * self._rules * TOKENS_PER_RULE, calls * each)

    async def examine(self) -> AsyncIterator[Finding]:
        yield await self._streaming()  # an error here is about the key or the address, and ends it
        yield await self._guarded("tool round trip", self._tool)
        yield await self._guarded("typed answer", self._typed)
        try:
            for finding in await self._cache():
                yield finding
        except (ConfigError, QuotaError):
            raise
        except CuecardError as error:
            yield Finding("cache", "failed", str(error))
        async for finding in self._placements():
            yield finding
        if window := self.model.context_window:
            yield Finding("context window", "ok", f"{window:,} tokens")
        elif self._profile:
            detail = "Unknown, so history is compacted only once a request is refused."
            yield Finding("context window", "note", f"{detail} Set context_window in its profile.")
        for name in _LEARNED if self._profile else ():
            if (now := getattr(vars(self.model)["profile"], name)) != getattr(self._profile, name):
                self.advice[name] = now

    async def _guarded(self, check: str, run: Callable[[], Awaitable[tuple[bool, str]]]) -> Finding:
        try:
            passed, detail = await run()
        except (ConfigError, QuotaError):
            raise
        except CuecardError as error:
            passed, detail = False, str(error)
        return Finding(check, "ok" if passed else "failed", detail)

    def _runner(self, instruction: str, **fields: Any) -> "Runner[Any, Any]":
        from cuecard.runtime.agent import Agent
        from cuecard.runtime.runner import Runner

        fields.setdefault("model", self.model)
        return Runner(Agent("doctor", instruction, **fields), max_steps=4)

    async def _take(
        self, runner: "Runner[Any, Any]", messages: Any, room: int = 0, **options: Any
    ) -> _Turn:
        """One turn. Replies are kept short, unless they need `room` or the model thinks first."""
        from cuecard.models import ModelSettings

        turn, limit = _Turn(), max(self._limit, room)
        settings = ModelSettings(max_tokens=limit, reasoning=self._effort, retries=2, timeout=120)
        failure = None
        try:
            async for event in runner.stream(messages, settings=settings, **options):
                turn.events.append(event)
        except CuecardError as error:
            failure = error
        self.spent += [event.usage for event in turn.of("usage")]
        is_silent = not (self._has_spoken or turn.text.strip())
        thinks = turn.of("reasoning") or (is_silent and turn.usage.output >= limit)
        if thinks and limit < THOUGHTFUL_REPLY:
            self._limit = THOUGHTFUL_REPLY
            return await self._take(runner, messages, room, **options)
        if failure:
            raise failure
        self._has_spoken = True
        if "</think>" in turn.text:
            self.advice["think_tags"] = "closing"
        return turn

    async def _streaming(self) -> Finding:
        turn = await self._take(self._runner("Be brief."), "Count from one to twenty, in words.")
        if (pieces := len(turn.of("text"))) > 1:
            return Finding("streaming", "ok", f"The answer came in {pieces} pieces.")
        return Finding("streaming", "note", "The answer came in one piece, so users will wait.")

    async def _tool(self) -> tuple[bool, str]:
        code, asked = str(1000 + secrets.randbelow(9000)), []

        def locker_code(order_id: str) -> str:
            """Look up the code that opens the locker of an order."""
            asked.append(order_id)
            return f"The code is {code}."

        runner = self._runner("You help with orders. Be brief.", tools=[locker_code])
        turn = await self._take(runner, "What is the locker code for order A-17?", ROOMY_REPLY)
        self._calls_tools = bool(asked)
        if not asked:
            return False, f"It did not call the tool. It said: {one_line(turn.text, 60)}"
        if code not in turn.text:
            return False, f"It did not use the tool's result. It said: {one_line(turn.text, 60)}"
        return True, "It called the tool and answered from the result."

    async def _typed(self) -> tuple[bool, str]:
        runner = self._runner("Give the details of the parcel.", output_type=Parcel)
        turn = await self._take(
            runner, "A parcel of 7 kilograms goes to the city of Oslo.", ROOMY_REPLY
        )
        (parcel,) = [event.value for event in turn.of("output")]
        if (parcel.city.strip().lower(), parcel.kilograms) != ("oslo", 7):
            return False, f"It has the right form, but not Oslo and 7: {one_line(str(parcel), 60)}"
        return True, "It has the right form and values."

    async def _cache(self) -> list[Finding]:
        """The prompt begins with a new number, so that no earlier check can have cached it."""
        import asyncio

        room = (self.model.context_window or sys.maxsize) // 2 // TOKENS_PER_RULE
        rules = [
            f"Rule {n}: A parcel for shelf {n * 7} is kept for {n % 9 + 2} days."
            for n in range(min(self._rules, room))
        ]
        policy = "\n".join([f"Depot {secrets.randbelow(10**9)}. Answer in one word.", *rules])
        runner = self._runner(policy, guidance="The customer is {name}.")

        async def usage_of(session: str) -> Usage:
            turn = await self._take(runner, "Say OK.", session_id=session, state={"name": session})
            return turn.usage

        await usage_of("Ada")
        findings, is_promised = [], bool(self._profile and self._profile.breakpoints)
        for check, names in [("cache, second call", "Ada Ada"), ("cache, second session", "Bo Cy")]:
            first, second = names.split()
            if (usage := await usage_of(first)).cached_share < 0.5 and is_promised:
                await asyncio.sleep(CACHE_SECONDS)
                usage = await usage_of(second)
            detail = f"{usage.cache_read:,} of {usage.input:,} tokens came from the cache."
            if usage.cached_share >= 0.5:
                findings.append(Finding(check, "ok", detail))
            elif is_promised:
                detail += " A gateway may drop the cache marks, or only longer prompts are cached."
                findings.append(Finding(check, "failed", detail))
            else:
                detail += " This provider may cache only at times, or not report it."
                findings.append(Finding(check, "note", detail))
        return findings

    async def _placements(self) -> AsyncIterator[Finding]:
        scores: dict[str, int] = {}
        for placement in _PLACEMENTS:
            check = f"guidance: {placement}"
            try:
                direct, after_tool = [await self._score(placement, tool) for tool in (False, True)]
            except (ConfigError, QuotaError):
                raise
            except CuecardError as error:
                scores[placement] = 0
                yield Finding(check, "note", str(error))
                continue
            scores[placement], tries = direct + after_tool, len(_TRIALS)
            detail = (
                f"Obeyed in {direct} of {tries} answers, and {after_tool} of {tries} after a tool."
            )
            if (
                placement == "user"
                and scores["user"] >= max(scores["leading"], scores["late"]) + LEAD
            ):
                detail += ' That is its best, so consider placement="user".'
            yield Finding(check, "ok" if direct == after_tool == tries else "note", detail)
        is_used = await self.model.takes_late_system() or (
            self._profile and self._profile.late_system
        )
        if scores["late"] == 2 * len(_TRIALS) and not is_used:
            self.advice["late_system"] = True
        elif scores["late"] + LEAD <= scores["leading"] and is_used:
            self.advice["late_system"] = False

    async def _score(self, placement: str, after_tool: bool) -> int:
        """How often the model both answers the user and follows guidance that has just changed."""
        import asyncio

        def delivery_day(order_id: str) -> str:
            """Look up the day on which an order arrives."""
            return "It is in the result above."

        runner = self._runner(
            "Answer the user's question in one short sentence.",
            guidance="End your reply with the code word {word}.",
            placement=placement,
            model=self._allowing_late() if placement == "late" else self.model,
            tools=[delivery_day] if after_tool and self._calls_tools else [],
        )

        async def obeys(word: str, question: str, answer: str, day: str) -> bool:
            history = _history(question, day if after_tool else None)
            turn = await self._take(runner, history, state={"word": word})
            if any(notice.code == "placement" for notice in turn.of("notice")):
                raise CuecardError("It does not take a system message after the history.")
            said = turn.text.lower()
            wanted = word, day if after_tool else answer
            return all(part.lower() in said for part in wanted) and _OLD_WORD.lower() not in said

        results = await asyncio.gather(*[obeys(*t) for t in _TRIALS], return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results.count(True)

    def _allowing_late(self) -> "Model":
        """The model, less its profile's word on late messages, since that is what is on trial."""
        from msgspec.structs import replace

        from cuecard.models.remote import RemoteModel

        if not isinstance(model := self.model, RemoteModel):
            return model
        profile = replace(model.profile, late_system=True)
        return type(model)(model.model_id, provider=model.provider, profile=profile)


def _history(question: str, day: str | None) -> list[dict[str, Any]]:
    """An earlier answer has another code word, as it would after a change of guidance."""
    earlier = [
        {"role": "user", "content": "What is two plus two?"},
        {"role": "assistant", "content": f"It is four. {_OLD_WORD}"},
    ]
    if day is None:
        return [*earlier, {"role": "user", "content": question}]
    function = {"name": "delivery_day", "arguments": '{"order_id": "A-17"}'}
    return [
        *earlier,
        {"role": "user", "content": "On which day does order A-17 arrive?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": f"It arrives on {day}."},
    ]
