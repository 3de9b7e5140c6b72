import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import pydantic
import pytest

from cuecard import (
    Agent,
    Extension,
    Model,
    ModelSettings,
    Runner,
    SystemPromptConfig,
    ToolContext,
    tool,
)
from cuecard.core import errors
from cuecard.core.messages import ToolCall
from cuecard.models import Reply
from cuecard.sessions import InMemorySessionService, open_store
from cuecard.testing import ScriptedModel, call
from tests.runtime.helpers import (
    answer,
    assert_well_formed,
    collect,
    of_type,
    results,
    scripted,
    stored,
)

DOWN = errors.ModelUnavailableError("down", retry_after=0)


def add(a: int, b: int) -> int:
    return a + b


async def test_only_answer_text_has_content():
    runner, _ = scripted(Agent("a", tools=[add]), call("add", a=1, b="2"), "It is 3.")
    events = await collect(runner)
    assert [e.type for e in events] == [
        "usage",
        "tool_call",
        "tool_result",
        "text",
        "text",
        "text",
        "usage",
    ]
    assert answer(events) == "It is 3."
    assert events[2].result == "3"


async def test_text_before_a_call_is_a_paragraph_of_its_own():
    runner, _ = scripted(Agent("a", tools=[add]), ["Adding.", call("add", a=1, b=2)], "3")
    turn = await runner.run_turn("Hi")
    assert (turn.output, turn.text) == ("3", "Adding.\n\n3")


async def test_calls_run_side_by_side_and_are_stored_in_order():
    barrier = threading.Barrier(12, timeout=20)

    def meet(n: int):
        barrier.wait()
        return n

    runner, model = scripted(Agent("a", tools=[meet]), [call("meet", n=n) for n in range(12)], "ok")
    await runner.run("Hi")
    assert [m.text for m in model.requests[1].messages[2:]] == [str(n) for n in range(12)]


@pytest.mark.parametrize(
    ("made", "status", "said"),
    [
        (call("add", a=1), "not_started", "`b`"),
        (call("add", a="x", b=1), "not_started", "$.a"),
        (call("add", a=1, b=2, c=3), "not_started", "`c`"),
        (ToolCall("1", "add", '{"a": '), "not_started", "invalid arguments"),
        (call("ad"), "not_started", "Did you mean 'add'"),
        (call("fail"), "failed", "failed with KeyError."),
        (call("leave"), "failed", "SystemExit"),
        (call("quit"), "failed", "SystemExit"),
        (call("hang"), "interrupted", "may have had effects"),
        (call("keep"), "failed", "cannot be stored"),
        (call("flood"), "done", "more characters were cut"),
        (call("names"), "done", "caf"),
    ],
)
async def test_what_goes_wrong_in_a_call_goes_back_to_the_model(made, status, said):
    def fail():
        raise KeyError("gone")

    def leave():
        raise SystemExit(1)

    async def quit():
        raise SystemExit(0)

    def hang():
        threading.Event().wait(5)

    def keep(ctx):
        ctx.state["x"] = object()

    def names():
        return ["caf\udce9.txt"]

    def flood():
        return "\udcff" * 300_000

    tools = [add, fail, leave, quit, tool(hang, timeout=0.01), keep, flood, names]
    runner, model = scripted(Agent("a", tools=tools), made, "Sorry")
    assert await runner.run("Hi") == "Sorry"
    result = model.requests[1].messages[-1]
    assert result.status == status
    assert said in result.text


async def test_the_context_has_deps_a_call_id_and_state_that_can_change_in_place():
    def buy(ctx: ToolContext):
        ctx.state["cart"].append(ctx.deps)
        del ctx.state["old"]
        return ctx.call_id

    runner, _ = scripted(Agent("a", tools=[buy]), call("buy"), "ok")
    events = await collect(runner, state={"cart": [], "old": 1}, deps="tea")
    [result] = of_type(events, "tool_result")
    assert result.result == result.call_id
    assert (await stored(runner)).state == {"cart": ["tea"]}


async def test_a_value_spoilt_in_place_fails_its_call_and_not_the_session():
    def spoil(ctx):
        ctx.state["cart"].append(object())

    runner, model = scripted(Agent("a", tools=[spoil]), call("spoil"), "ok")
    [result] = of_type(await collect(runner, state={"cart": []}), "tool_result")
    assert result.status == "failed"
    assert "'cart' cannot be stored" in result.result
    assert (await stored(runner)).state == {"cart": []}
    assert_well_formed(model.requests[-1].messages)


async def test_repeated_call_ids_are_made_unique():
    same = ToolCall("0", "add", '{"a": 1, "b": 1}')
    runner, model = scripted(Agent("a", tools=[add]), [same, same], same, "ok")
    await runner.run("Hi")
    assert len({m.call_id for m in model.requests[2].messages if hasattr(m, "call_id")}) == 3
    assert_well_formed(model.requests[2].messages)


@dataclass
class Point:
    x: int


class Struct(msgspec.Struct):
    x: int


class Record(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize("kind", [Point, Struct, Record])
async def test_output_is_validated_and_a_bad_answer_is_never_shown(kind):
    runner, model = scripted(Agent("a", output_type=kind), '{"x": "no"}', '```json\n{"x": 1}\n```')
    events = await collect(runner)
    assert answer(events) == '{"x": 1}'
    assert of_type(events, "output")[0].value == kind(x=1)
    assert model.requests[0].output_schema["required"] == ["x"]
    assert "does not match" in model.requests[1].messages[-1].text


async def test_output_as_json_schema_and_giving_up():
    schema = {"type": "object", "required": ["x"]}
    runner, _ = scripted(Agent("a", output_type=schema), '{"x": 1}', "{}", "{}", "{}")
    assert await runner.run("Hi") == {"x": 1}
    with pytest.raises(errors.AnswerError, match="'x' is a required"):
        await runner.run("Hi")


async def test_the_step_limit_raises_and_the_session_goes_on():
    runner, model = scripted(
        Agent("a", tools=[add]), *[call("add", a=1, b=1)] * 2, "ok", max_steps=2
    )
    with pytest.raises(errors.LimitError, match="max_steps"):
        await collect(runner)
    assert answer(await collect(runner)) == "ok"
    assert_well_formed(model.requests[-1].messages)


async def test_a_token_budget():
    runner, _ = scripted(Agent("a"), "one", token_budget=10)
    await collect(runner)
    with pytest.raises(errors.LimitError, match="budget is 10"):
        await collect(runner)


async def test_a_retry_waits_as_asked_and_repeats_no_effect(monkeypatch):
    ran, waits, sleep = [], [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))

    def effect():
        ran.append(1)

    steps = [
        call("effect"),
        errors.RateLimitError("slow", 7),
        *[errors.ModelUnavailableError("x")] * 2,
        "ok",
    ]
    runner, _ = scripted(Agent("a", tools=[effect]), *steps)
    assert await runner.run("Hi") == "ok"
    assert ran == [1]
    assert waits[0] == 7
    assert 0.75 <= waits[1] <= 1.25 < waits[2]


class Halting(Model):
    """Says a word, then stops in the given way."""

    def __init__(self, how):
        self.how, self.calls, self.closed = how, 0, False

    async def stream(self, request):
        self.calls += 1
        try:
            yield "Half"
            if self.how == "hang":
                await asyncio.Event().wait()
            if self.how == "length":
                yield Reply(truncated=True)
        finally:
            self.closed = True


async def test_a_stream_cut_short_is_an_error_and_is_not_streamed_again():
    model, spare = Halting("cut"), ScriptedModel()
    runner = Runner(Agent("a", model=model, fallback_model=spare))
    with pytest.raises(errors.ModelUnavailableError, match="cut short"):
        await collect(runner)
    assert (model.calls, spare.requests) == (1, [])
    assert not (await stored(runner)).messages


async def test_stopping_at_the_output_limit_is_reported():
    events = await collect(Runner(Agent("a", model=Halting("length"))))
    assert [e.code for e in of_type(events, "notice")] == ["truncated"]


async def test_the_fallback_takes_over_on_an_outage_only():
    main = ScriptedModel([DOWN, DOWN, errors.ModelError("bad request")])
    spare = ScriptedModel([call("add", a=1, b=1), "Spare"])
    agent = Agent(
        "a", model=main, fallback_model=spare, tools=[add], settings=ModelSettings(retries=1)
    )
    runner = Runner(agent)
    events = await collect(runner)
    assert answer(events) == "Spare"
    assert [e.code for e in of_type(events, "notice")] == ["retry", "fallback"]
    with pytest.raises(errors.ModelError, match="bad request"):
        await collect(runner)


async def test_a_rejected_layout_is_rewritten():
    steps = ["1", errors.LayoutRejectedError("no"), "2"]
    runner, model = scripted(Agent("a", guidance="N is {n}."), *steps, late_system=True)
    await collect(runner, state={"n": 1})
    assert answer(await collect(runner, state={"n": 2})) == "2"
    assert [bool(r.late) for r in model.requests] == [False, True, False]
    assert model.requests[2].system.endswith("N is 2.")


async def test_closing_the_stream_cancels_the_call_and_keeps_what_was_said():
    model = Halting("hang")
    runner = Runner(Agent("a", model=model))
    async with aclosing(runner.stream("Hi", session_id="s")) as events:
        async for _ in events:
            break
    assert model.closed
    assert [m.text for m in (await stored(runner)).messages] == ["Hi", "Half [interrupted]"]


async def test_a_timeout_around_a_run_works():
    runner = Runner(Agent("a", model=Halting("hang")))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runner.run("Hi", session_id="s"), 0.01)
    assert (await stored(runner)).messages[0].text == "Hi"


async def test_after_a_cancel_each_call_has_a_truthful_result(tmp_path):
    written = asyncio.Event()

    async def quick():
        return "fine"

    async def slow():
        (tmp_path / "file").touch()
        written.set()
        await asyncio.Event().wait()

    agent = Agent("a", tools=[quick, slow, tool(add, sequential=True)])
    runner, model = scripted(agent, [call("quick"), call("slow"), call("add", a=1, b=1)], "ok")
    task = asyncio.create_task(runner.run("Hi", session_id="s"))
    await written.wait()
    assert (await stored(runner)).messages[1].calls, "a call is stored before it runs"
    task.cancel()
    await asyncio.wait([task])
    await collect(runner)
    history = model.requests[1].messages
    assert results(history) == [("quick", "done"), ("slow", "interrupted"), ("add", "not_started")]
    assert "may have had effects" in history[3].text


@pytest.mark.parametrize("stop_after", range(1, 14))
async def test_a_turn_stopped_at_any_event_continues(stop_after):
    def reply(request):
        last = request.messages[-1]
        if request.agent == "b":
            return call("add", a=1, b=1) if last.text.endswith("go") else "inner"
        return (
            [call("add", a=1, b=1), call("ask_b", request="go")] if last.text == "Hi" else "The end"
        )

    runner, model = scripted(Agent("a", tools=[add, Agent("b", tools=[add])]), *[reply] * 9)
    async with aclosing(runner.stream("Hi", session_id="s")) as events:
        for _ in range(stop_after):
            await anext(events)
    assert await runner.run("Again", session_id="s") == "The end"
    assert_well_formed(model.requests[-1].messages)
    assert model.requests[-1].messages[0].text == "Hi"


async def test_turns_of_one_session_do_not_interleave():
    async def wait():
        await asyncio.sleep(0.001)

    runner, model = scripted(Agent("a", tools=[wait]), *[call("wait"), "ok"] * 5)
    await asyncio.gather(*[runner.run(str(n), session_id="s") for n in range(5)])
    assert [len(r.messages) for r in model.requests] == [1, 3, 5, 7, 9, 11, 13, 15, 17, 19]


async def test_an_idempotency_key_runs_once_and_resumes_a_failed_attempt():
    ran = []

    def effect():
        ran.append(1)

    runner, model = scripted(
        Agent("a", tools=[effect]), call("effect"), errors.ModelError("x"), "Done", "Next"
    )
    with pytest.raises(errors.ModelError):
        await runner.run("Do", session_id="s", idempotency_key="k")
    assert await runner.run("Do", session_id="s", idempotency_key="k") == "Done"
    assert await runner.run("Do", session_id="s", idempotency_key="k") == "Done"
    await runner.run("More", session_id="s")
    assert await runner.run("Do", session_id="s", idempotency_key="k") == "Done"
    assert ran == [1]
    assert [m.text for m in model.requests[-1].messages].count("Do") == 1


async def test_a_failed_turn_shows_the_error_message_and_raises_the_cause():
    runner, _ = scripted(
        Agent("a", error_message="Sorry.", welcome=lambda c: f"Hi {c.state['n']}"),
        errors.ModelError("why"),
    )
    seen = []
    with pytest.raises(errors.ModelError, match="why"):
        async for event in runner.stream("Hi"):
            seen.append(event)
    assert answer(seen) == "Sorry."
    assert await runner.welcome(state={"n": 1}) == "Hi 1"


async def test_run_sync_works_inside_a_running_loop_and_a_misspelt_option_is_named():
    runner, _ = scripted(Agent("a"), "ok")
    assert runner.run_sync("Hi") == "ok"
    with pytest.raises(TypeError, match="session_id"):
        await runner.run("Hi", sesion_id="s")


async def test_spans_hold_no_text():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    runner, _ = scripted(Agent("a", "PRIVATE", tools=[add]), call("add", a=1, b=1), "PRIVATE")
    await runner.run("PRIVATE")
    *children, root = spans = exporter.get_finished_spans()
    assert [s.name for s in spans] == [
        "chat scripted",
        "execute_tool add",
        "chat scripted",
        "invoke_agent a",
    ]
    assert {s.parent.span_id for s in children} == {root.context.span_id}
    assert children[0].attributes["gen_ai.usage.input_tokens"] > 0
    assert "PRIVATE" not in "".join(s.to_json() for s in spans)


@pytest.mark.parametrize("failing", [1, 2, 3])
async def test_a_failed_save_leaves_no_gap_in_the_history(failing):
    class Flaky(InMemorySessionService):
        saves = 0

        @asynccontextmanager
        async def lease(self, key):
            async with super().lease(key) as real:

                async def save(*changes, **more):
                    self.saves += 1
                    if self.saves == failing:
                        raise errors.SessionError("disk full")
                    return await real.save(*changes, **more)

                yield SimpleNamespace(
                    messages=real.messages, state=real.state, progress=real.progress, save=save
                )

    def reply(request):
        return call("add", a=1, b=1) if request.messages[-1].text == "Hi" else "ok"

    runner, model = scripted(Agent("a", tools=[add]), *[reply] * 3, session_service=Flaky())
    with pytest.raises(errors.SessionError, match="disk full"):
        await collect(runner)
    assert answer(await collect(runner, "Again")) == "ok"
    assert_well_formed(model.requests[-1].messages)


async def test_lists_stay_live_in_a_tool_and_are_copied_from_the_caller():
    def buy(ctx: ToolContext):
        ctx.state.setdefault("cart", []).append("tea")
        ctx.state["seen"] = seen = []
        seen.append(1)
        ctx.state["given"].append(2)

    given = []
    runner, _ = scripted(Agent("a", tools=[buy]), call("buy"), "ok")
    await collect(runner, state={"given": given})
    assert (await stored(runner)).state == {"cart": ["tea"], "seen": [1], "given": [2]}
    assert given == []


async def test_a_cancellation_inside_a_tool_is_not_that_of_the_run():
    async def wait():
        (future := asyncio.Future()).cancel()
        await future

    runner, model = scripted(Agent("a", tools=[wait]), call("wait"), "ok")
    assert await runner.run("Hi") == "ok"
    assert results(model.requests[1].messages) == [("wait", "interrupted")]


async def test_a_retry_notice_does_not_quote_one_off_text(caplog):
    quoting = errors.ModelUnavailableError("bad input: SUFFIXTEXT", 0)
    await scripted(Agent("a"), quoting, "ok", append_system_prompt="SUFFIXTEXT")[0].run("Hi")
    assert "retry 1" in caplog.text
    assert "SUFFIXTEXT" not in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: SystemPromptConfig(append=["Never refund."]),
        lambda: SystemPromptConfig(replace=add),
        lambda: Agent("a", memory="text"),
        lambda: Agent("a", prompt_manager=add),
        lambda: Agent("a", variables={"n": 0}),
        lambda: Agent("a", settings={"seed": 1}),
        lambda: tool(add, when=False),
        lambda: Agent("a", guidance=[3]),
        lambda: Agent("a", placement="last"),
        lambda: Agent("a", extensions=[Extension]),
        lambda: Runner("agent.yaml"),
        lambda: Runner(Agent("a"), session_service="s.db"),
    ],
)
def test_what_cannot_be_used_is_refused(make):
    with pytest.raises(errors.ConfigError):
        make()


@pytest.mark.parametrize("store", ["memory", "sessions.db"])
def test_a_stream_left_open_at_exit_ends_quietly(store, tmp_path):
    program = f"""
import asyncio, cuecard, cuecard.sessions, cuecard.testing
model = cuecard.testing.ScriptedModel(["one two three"])
store = cuecard.sessions.open_store({store!r})
stream = cuecard.Runner(cuecard.Agent("a"), model=model, session_service=store).stream("Hi")
async def main():
    await anext(stream)
asyncio.run(main())
print(len(asyncio.run(store.list_sessions())))
"""
    command = [sys.executable, "-X", "dev", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")


async def test_an_extension_may_name_its_parameters_as_it_likes():
    class Shouting(Extension):
        async def wrap_model(self, context, request, call_next):
            async for piece in call_next(request):
                yield piece.upper() if isinstance(piece, str) else piece

    agent = Agent("a", model=ScriptedModel(["quiet"]), extensions=[Shouting()])
    assert await Runner(agent).run("Hello") == "QUIET"


async def test_a_welcome_that_fails_for_want_of_deps_says_so():
    with pytest.raises(TypeError) as caught:
        await Runner(Agent("a", welcome=lambda ctx: ctx.deps["name"])).welcome()
    assert "give --deps" in "".join(caught.value.__notes__)


async def test_a_key_in_extra_is_sent_but_never_stored_or_shown(tmp_path):
    def runner_with(token):
        extra = {"mcp_servers": [{"name": "shop", "authorization_token": token}]}
        agent = Agent("a", model=model, settings=ModelSettings(extra=extra))
        return Runner(agent, session_service=store)

    model, store = ScriptedModel(["Hello", "Again"]), open_store(tmp_path / "sessions.db")
    runner = runner_with("s3cret-token")
    await runner.run("Hi", session_id="s")
    await runner.ask(await runner.recall("s", 0))
    sent = [request.settings.extra["mcp_servers"] for request in model.requests]
    assert sent == [[{"name": "shop", "authorization_token": "s3cret-token"}]] * 2
    shown = (await runner.explain(session_id="s")).settings["extra"]["mcp_servers"]
    assert shown == [{"name": "shop", "authorization_token": "[key]"}]
    assert runner.version == runner_with("rotated").version
    await store.close()
    assert b"s3cret" not in (tmp_path / "sessions.db").read_bytes()


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [
        ("url", "https://tools.example/mcp?api_key=abc123", True),
        ("url", "https://ada:abc123@tools.example/mcp", True),
        ("byok", "sk-abcdefghijklmnop", True),
        ("credentials", "abc123", True),
        ("x-auth", "abc123", True),
        ("url", "https://tools.example/mcp", False),
        ("service_tier", "flex", False),
    ],
)
async def test_a_credential_in_extra_is_known_by_its_name_or_its_look(name, value, is_hidden):
    agent = Agent("a", model=ScriptedModel(), settings=ModelSettings(extra={name: value}))
    shown = (await Runner(agent).explain()).settings["extra"]
    assert shown == {name: "[key]" if is_hidden else value}
