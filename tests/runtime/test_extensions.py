from contextlib import contextmanager
from dataclasses import dataclass, field

import pydantic
import pytest
from msgspec.structs import replace

from cuecard import (
    Agent,
    Extension,
    ModelSettings,
    NotYet,
    Retry,
    Runner,
    Section,
    SystemPromptConfig,
    tool,
)
from cuecard.core.errors import ConfigError, ModelUnavailableError
from cuecard.extensions.fallback import Fallback
from cuecard.extensions.planning import Planning
from cuecard.models import Reply
from cuecard.sessions import open_store
from cuecard.testing import ScriptedModel, call
from tests.runtime.helpers import Puppet, answer, collect, of_type, results, scripted, told


def ping():
    return "pong"


@dataclass
class Tally:
    names: list[str] = field(default_factory=list)


class Counting(Extension):
    async def contribute(self, ctx, parts):
        counts = [
            len(ctx.stored(f"tally {lasts}", Tally, lasts).names) for lasts in ("session", "turn")
        ]
        parts.add("rule", "Count your calls.")
        parts.add("tally", f"Calls: {counts}", changes=True)
        parts.tools.append(PING)

    async def wrap_tool(self, ctx, tool, arguments, proceed):
        for lasts in ("session", "turn"):
            ctx.stored(f"tally {lasts}", Tally, lasts).names.append(tool.name)
        return (await proceed(tool, arguments, ctx)).upper()


PING = tool(ping, confirm=True)


async def test_sections_tools_and_stored_values_outlast_a_pause_and_a_restart(tmp_path):
    async def take(*steps, **options):
        store = open_store(str(tmp_path / "s.db"))
        runner, model = scripted(Agent("a", extensions=[Counting()]), *steps, session_service=store)
        return await collect(runner, **options), model, runner

    events, _, _ = await take(call("ping"))
    events, _, _ = await take(call("ping"), messages=None, approvals={events[-1].call_id: True})
    _, model, runner = await take("ok", messages=None, approvals={events[-1].call_id: True})
    assert told(model.requests[0]).endswith("Count your calls.\n\nCalls: [2, 2]")
    assert model.requests[0].messages[-1].text == "PONG"
    last = (await runner.explain(session_id="s")).sections[-1]
    assert (last.text, last.moves) == ("Calls: [2, 0]", "late")
    assert last.source.file.endswith("test_extensions.py")


async def test_wrappers_nest_and_a_runners_hold_for_delegates_too():
    seen = []

    class Named(Extension):
        def __init__(self, name):
            self.name = name

        def wrap_model(self, ctx, call, proceed):
            seen.append(f"{self.name} {ctx.agent_name}")
            return proceed(replace(call, settings=ModelSettings(seed=len(seen))))

        @contextmanager
        def wrap_turn(self, ctx):
            yield
            seen.append(f"{self.name} ends")

    agent = Agent("a", tools=[Agent("b")], extensions=[Named("own")])
    runner, _ = scripted(agent, call("ask_b"), "x", "ok", extensions=[Named("all")])
    events = await collect(runner, trace=True)
    assert seen == ["own a", "all a", "all b", "own a", "all a", "all ends", "own ends"]
    assert [e.record.prompt.settings["seed"] for e in of_type(events, "call")] == [2, 3, 5]


async def test_an_extension_can_answer_for_the_model():
    class Canned(Extension):
        async def wrap_model(self, ctx, call, proceed):
            yield "From the cache"
            yield Reply()

    assert await scripted(Agent("a", extensions=[Canned()]))[0].run("Hi") == "From the cache"


async def test_an_extension_holds_calls_and_reviews_answers():
    class Strict(Extension):
        async def contribute(self, ctx, parts):
            parts.quiet = True

        def hold(self, ctx, tool, arguments):
            return "not on Sundays."

        def before_answer(self, ctx, text):
            return NotYet(keep=True) if text == "Thinking" else None

        async def review(self, ctx, answer):
            return Retry("Be kind.") if answer == "No" else f"{answer}!"

    runner, model = scripted(
        Agent("a", tools=[PING], extensions=[Strict()]), call("ping"), "Thinking", "No", "Yes"
    )
    assert answer(await collect(runner)) == "Yes!"
    assert model.requests[1].messages[-1].text == "Not run: not on Sundays."
    assert "Thinking" in [message.text for message in model.requests[-1].messages]


async def test_what_it_reads_of_one_off_state_is_not_stored():
    class Telling(Extension):
        async def contribute(self, ctx, parts):
            parts.add("pin", f"PIN {ctx.state['temp:pin']}")

    runner, model = scripted(Agent("a", extensions=[Telling()]), "ok")
    await collect(runner, state={"temp:pin": 4711})
    assert "4711" in told(model.requests[0])
    assert "4711" not in (await runner.explain(session_id="s", turn=1)).text


async def test_sections_that_a_replaced_prompt_leaves_out_are_reported():
    runner, model = scripted(
        Agent("a", SystemPromptConfig(replace="ONLY"), extensions=[Counting()]), "ok"
    )
    [notice] = of_type(await collect(runner), "notice")
    assert (told(model.requests[0]), "rule, tally" in notice.message) == ("ONLY", True)


async def test_fallbacks_make_a_chain():
    def down(name):
        model = ScriptedModel([ModelUnavailableError("down")])
        model.name = name
        return model

    agent = Agent(
        "a",
        model=down("one"),
        tools=[ping],
        extensions=[Fallback(Puppet()), Fallback(down("two"))],
        settings=ModelSettings(retries=0),
    )
    assert await Runner(agent).run("/ping") == "pong"


async def test_reading_may_come_before_a_plan():
    look = tool(ping, name="look", read_only=True)
    agent = Agent("a", tools=[look, ping], extensions=[Planning(read_first=True)])
    runner, model = scripted(agent, *[call("look")] * 5, call("ping"), *["Done"] * 3)
    await collect(runner)
    assert results(model.requests[-1].messages) == [("look", "done")] * 5 + [
        ("ping", "not_started")
    ]


async def test_explain_reaches_no_model_even_through_a_runner_of_a_hooks_own():
    async def ask(ctx):
        return await Runner(Agent("inner"), model=Puppet()).run("Hi")

    with pytest.raises(ConfigError, match="explain calls no model"):
        await Runner(Agent("a", guidance=ask)).explain()


async def test_explain_names_what_its_hooks_would_have_run():
    async def guidance(ctx):
        return f"{await ctx.call_tool(PING)} {await ctx.run(Agent('clerk'), 'Hi')}"

    assert (await Runner(Agent("a", guidance=guidance)).explain()).skipped == ("ping", "clerk")


async def test_text_that_an_extension_holds_back_is_not_doubled_by_a_retry():
    class Flaky(Puppet):
        async def stream(self, request):
            yield "Hello"
            raise ModelUnavailableError("down", 0)

    class Filter(Extension):
        async def wrap_model(self, ctx, call, proceed):
            for piece in [piece async for piece in proceed(call)]:
                yield piece

    runner = Runner(Agent("a", extensions=[Filter()]), model=Flaky())
    with pytest.raises(ModelUnavailableError):
        await collect(runner)
    assert len(await runner.session_service.get_calls(app_name="a", session_id="s")) == 1


async def test_a_wrapper_can_ask_for_a_yes_and_add_one_off_text():
    class Telling(Extension):
        async def wrap_model(self, ctx, call, proceed):
            added = Section("pin", "here", f"{await ctx.call_tool(PING)} {ctx.state['temp:pin']}")
            prompt = replace(call.prompt, sections=(*call.prompt.sections, added))
            async for piece in proceed(replace(call, prompt=prompt)):
                yield piece

    runner, model = scripted(Agent("a", extensions=[Telling()]), "ok", approve=lambda _: True)
    await collect(runner, state={"temp:pin": 4711})
    assert told(model.requests[0]).endswith("pong 4711")
    assert "4711" not in (await runner.explain(session_id="s", turn=1)).text


async def test_a_stored_value_whose_type_was_edited_begins_afresh():
    class Trip(pydantic.BaseModel):
        seat: str = ""

    def hook(kind):
        return Agent("a", before_reasoning=lambda ctx: seen.append(ctx.stored("trip", kind)))

    seen, store = [], open_store("memory")
    for kind in (Trip, Trip, list[int]):
        events = await collect(scripted(hook(kind), "ok", session_service=store)[0])
    assert seen == [Trip(), Trip(), []]
    assert [notice.code for notice in of_type(events, "notice")] == ["stored_value"]
