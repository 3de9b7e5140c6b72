import asyncio
import logging

import pytest

from cuecard import (
    Agent,
    AgentOptions,
    BasePromptManager,
    Runner,
    SystemPromptConfig,
    SystemPromptPreset,
    ToolContext,
    Variable,
    inject_session_state,
    query,
    tool,
)
from cuecard.core.errors import ConfigError, MissingStateError, ModelUnavailableError, StateError
from cuecard.sessions import SqliteSessionService
from cuecard.testing import ScriptedModel, call
from tests.runtime.helpers import collect, scripted, stored, told


def set_language(language: str, ctx: ToolContext):
    ctx.state["language"] = language


async def test_a_string_keeps_the_preset_and_explain_matches_the_run():
    runner, model = scripted(Agent("a", "Call me {name}."), "Hi")
    explained = await runner.explain(session_id="s", state={"name": "Alex"})
    assert await stored(runner) is None
    await runner.run("Hello", session_id="s", state={"name": "Alex"})
    assert model.requests[0].system == explained.text
    assert explained.text.startswith("Agent Name: a")
    assert (explained.sections[-1].name, explained.sections[-1].text) == (
        "instruction",
        "Call me Alex.",
    )
    assert "test_instructions.py:" in str(explained.sections[-1].source)


async def test_a_tools_change_shows_in_the_very_next_call_and_old_values_do_not():
    agent = Agent("a", "Answer in {language}.", tools=[set_language])
    runner, model = scripted(agent, call("set_language", language="French"), "Oui")
    await runner.run("Hi", state={"language": "Welsh"})
    assert "Answer in French." in told(model.requests[1])
    assert "Welsh" not in repr(model.requests[1])


async def test_missing_keys_fail_before_any_call_and_leave_no_message():
    runner, model = scripted(Agent("a", "{x} {y}"), "Fine")
    with pytest.raises(MissingStateError, match="x, y"):
        await runner.run("First", session_id="s")
    await runner.run("Second", session_id="s", state={"x": 1, "y": 2})
    assert [m.text for m in model.requests[0].messages] == ["Second"]


async def test_providers_see_the_context_and_are_not_scanned():
    def sync(ctx):
        return f"{ctx.agent_name} {ctx.user_id} {ctx.user_content} {ctx.session.id} {{x}}"

    async def injected(ctx):
        return await inject_session_state("x is {x}", ctx)

    for provider, expected in ((sync, "a u Hello s {x}"), (injected, "x is 1")):
        runner, model = scripted(Agent("a", provider), "ok", user_id="u")
        await runner.run("Hello", session_id="s", state={"x": 1})
        assert model.requests[0].system.endswith(expected)


async def test_a_provider_cannot_write():
    def provider(ctx):
        ctx.state["cart"].append("sneaked")
        with pytest.raises(TypeError):
            ctx.state["x"] = 1
        return "ok"

    runner, _ = scripted(Agent("a", provider), "ok")
    await runner.run("Hi", session_id="s", state={"cart": []})
    assert (await stored(runner)).state == {"cart": []}


async def test_a_retry_does_not_render_again():
    renders = []
    agent = Agent("a", lambda ctx: renders.append(1) or "text")
    runner, model = scripted(agent, ModelUnavailableError("down", 0), "ok")
    assert await runner.run("Hi") == "ok"
    assert (len(renders), len(model.requests)) == (1, 2)


async def test_a_manager_overrides_the_instruction():
    class Manager(BasePromptManager):
        async def get_prompt(self, context):
            return f"Managed {context.agent_name}"

    agent = Agent("a", SystemPromptConfig(replace="Own"), prompt_manager=Manager())
    text = (await Runner(agent).explain()).text
    assert text.endswith("Managed a")
    assert "Own" not in text


async def test_replace_is_exact_and_wins():
    config = SystemPromptConfig(append="lost", replace="You are {Ada}")
    agent = Agent("a", config, tools=[set_language], sub_agents=[Agent("b")])
    runner, model = scripted(agent, "ok")
    await runner.run("Hi")
    assert told(model.requests[0]) == "You are {Ada}"
    assert [t.name for t in model.requests[0].tools] == ["set_language", "transfer_to_b"]


@pytest.mark.parametrize("need", [{"planning": True}, {"rules": ["r"]}, {"skills": ["s"]}])
async def test_replace_refuses_what_needs_the_prompt(need):
    with pytest.raises(ConfigError, match=next(iter(need))):
        Agent("a", SystemPromptConfig(replace="x"), **need)


async def test_presets_by_member_and_value_and_a_typo():
    assert (
        await Runner(Agent("a", SystemPromptConfig("minimal", "Only"))).explain()
    ).text == "Only"
    review = await Runner(Agent("a", SystemPromptConfig(SystemPromptPreset.REVIEW, "x"))).explain()
    assert "review.md" in str(review.sections[0].source)
    with pytest.raises(ConfigError, match="Did you mean 'review'"):
        Runner(Agent("a", SystemPromptConfig("reveiw")))


async def test_a_leading_system_message_replaces_for_one_run_and_is_not_history():
    runner, model = scripted(Agent("a", "Own"), "1", "2", "3", late_system=True)
    for text in ("Be a pirate", "Be a poet"):
        messages = [{"role": "system", "content": text}, {"role": "user", "content": "Hi"}]
        await runner.run(messages, session_id="s")
        assert told(model.requests[-1]) == text
    await runner.run("Hi", session_id="s")
    assert model.requests[-1].system.endswith("Own")
    assert "Be a" not in repr((await stored(runner)).messages)


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "user"}],
        [{"role": "tool", "content": "x"}],
        5,
        [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}],
    ],
)
async def test_bad_messages(messages):
    with pytest.raises(ConfigError, match="messages"):
        await scripted(Agent("a"))[0].run(messages)


async def test_the_four_scopes():
    agent = Agent("a", SystemPromptConfig("minimal", "{app:k?}|{user:k?}|{k?}|{temp:k?}"))
    runner, model = scripted(agent, *"1234")
    state = {"app:k": "A", "user:k": "U", "k": "S", "temp:k": "T"}
    await runner.run("Hi", session_id="1", user_id="ann", state=state)
    for session, user in (("1", "ann"), ("2", "ann"), ("1", "bob")):
        await runner.run("Hi", session_id=session, user_id=user)
    assert [r.system for r in model.requests] == ["A|U|S|T", "A|U|S|", "A|U||", "A|||"]
    with pytest.raises(StateError, match="user_id"):
        await runner.run("Hi", state={"user:k": 1})


async def test_variables_convert_and_default():
    variables = {"n": Variable(int, 3), "on": Variable(bool), "tags": Variable(list[str])}
    runner = Runner(
        Agent("a", SystemPromptConfig("minimal", "{n} {on} {tags}"), variables=variables)
    )
    assert (await runner.explain(state={"on": "True", "tags": '["x"]'})).text == '3 true ["x"]'
    with pytest.raises(StateError, match="'n' cannot take 'many'"):
        await runner.explain(state={"n": "many"})


async def test_one_agent_serves_many_sessions_at_once():
    agent = Agent("a", SystemPromptConfig("minimal", "I am {n}"), tools=[pause])
    steps = [lambda r: call("pause") if len(r.messages) == 1 else r.system] * 100
    runner, _ = scripted(agent, *steps)
    answers = await asyncio.gather(*[runner.run("Hi", state={"n": n}) for n in range(50)])
    assert answers == [f"I am {n}" for n in range(50)]


async def pause():
    await asyncio.sleep(0.001)


async def test_query():
    model = ScriptedModel(["Ahoy there"])
    events = [e async for e in query("Hi", AgentOptions(system_prompt="Pirate.", model=model))]
    assert "".join(e.content for e in events) == "Ahoy there"
    assert model.requests[0].system.endswith("Pirate.")


async def test_debug_logs_the_phase_and_the_prompt(caplog):
    runner, _ = scripted(Agent("a", "Be kind."), "ok", append_system_prompt="SECRET")
    with caplog.at_level(logging.DEBUG, "cuecard"):
        await runner.run("Hi")
    assert "[PHASE:NODE_REASON] llm_input" in caplog.text
    assert "Be kind." in caplog.text
    assert "SECRET" not in caplog.text


class TestSuffix:
    async def test_it_comes_last_and_leaves_the_rest_alone(self):
        for instruction in ("Text", SystemPromptConfig(replace="Text")):
            agent = Agent("a", instruction)
            plain = await Runner(agent).explain()
            suffixed = await Runner(agent, append_system_prompt="Say {x}").explain()
            assert suffixed.text == plain.text + "\n\nSay {x}"

    async def test_the_argument_wins_and_the_environment_is_read_per_run(self, monkeypatch):
        runner = Runner(Agent("a", "Text"))
        monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "ENV")
        assert (await runner.explain()).text.endswith("ENV")
        for given, end in (("ARG", "Text\n\nARG"), (" \n", "Text")):
            assert (await Runner(runner.agent, append_system_prompt=given).explain()).text.endswith(
                end
            )

    async def test_files(self, tmp_path, caplog):
        async def last(given, **options):
            return (
                (await Runner(Agent("a"), append_system_prompt=given).explain(**options))
                .sections[-1]
                .text
            )

        (file := tmp_path / "my policy.md").write_bytes("\ufeffEins\r\nZwei\r\n".encode())
        assert await last(f"@{file}") == "Eins\nZwei"
        assert await last(None, suffix=f"@{file}") == f"@{file}"
        assert await last("@team be brief") == "@team be brief"
        assert "names no file" in caplog.text
        with pytest.raises(ConfigError, match="cannot be read"):
            await last(f"@{tmp_path}")

    async def test_it_reaches_sub_agents_and_agents_that_tools_start(self):
        inner, inner_model = scripted(Agent("inner"), "deep")

        def nested():
            return inner.run_sync("Hi")

        agent = Agent("a", sub_agents=[Agent("b", "B", tools=[nested])])
        runner, model = scripted(
            agent, call("transfer_to_b"), call("nested"), "ok", append_system_prompt="END"
        )
        await runner.run("Hi")
        assert [told(r)[-3:] for r in model.requests + inner_model.requests] == ["END"] * 4

    async def test_one_off_text_reaches_no_file(self, tmp_path):
        agent = Agent(
            "a",
            "Fixed line.\nPin {temp:pin}, turn {n}.\nPublic {n}.",
            memory=lambda ctx: f"Read {ctx.state['temp:pin']}",
        )
        store = SqliteSessionService(tmp_path / "s.db")
        failure = ModelUnavailableError("quoting SUFFIXTEXT", 1000)
        runner, model = scripted(
            agent,
            "1",
            "2",
            failure,
            late_system=True,
            session_service=store,
            append_system_prompt="SUFFIXTEXT",
        )
        for n in range(2):
            await collect(runner, state={"temp:pin": f"PINCODE{n}", "n": n})
        with pytest.raises(ModelUnavailableError):
            await collect(runner, state={"temp:pin": "PINCODE2"})
        assert "PINCODE1" in model.requests[1].late
        past = await runner.explain(session_id="s", turn=2)
        assert "Pin [temp:pin, not stored], turn 1." in past.text
        assert [s.text for s in past.sections[-3:]][::2] == [
            "## Memory",
            "[one-off text, not stored]",
        ]
        everything = repr(await store.get_calls(app_name="a", session_id="s")).encode()
        everything += b"".join(f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
        assert b"Fixed line." in everything
        assert b"PINCODE" not in everything
        assert b"SUFFIXTEXT" not in everything


async def test_a_changing_time_is_fresh_and_the_prefix_survives_a_restart(tmp_path):
    agent = Agent("a", "Be kind.", guidance="It is {time}.")
    requests = []
    for hour in range(4):
        store = SqliteSessionService(tmp_path / "s.db")
        runner, model = scripted(agent, "ok", late_system=True, session_service=store)
        await collect(runner, state={"time": f"{hour}:00"})
        requests += model.requests
    assert [r.late for r in requests] == ["", "It is 1:00.", "It is 2:00.", "It is 3:00."]
    assert len({r.system for r in requests[1:]}) == 1


@pytest.mark.parametrize(
    "options", [{"late_system": False}, {"late_system": True, "cache_layout": False}]
)
async def test_elsewhere_the_leading_message_is_rewritten(options):
    runner, model = scripted(Agent("a", "N is {n}."), "1", "2", **options)
    for n in (1, 2):
        await collect(runner, state={"n": n})
    assert model.requests[1].system.endswith("N is 2.")
    assert not model.requests[1].late


def through_a_helper(ctx, *_):
    deps = ctx.deps
    return str(deps["name"])


@pytest.mark.parametrize(
    "use",
    [
        {"instruction": through_a_helper},
        {"guidance": through_a_helper},
        {"check_input": through_a_helper},
        {"tools": [tool(lambda: "", name="t", when=through_a_helper)]},
    ],
)
async def test_a_failure_for_want_of_deps_says_so(use):
    with pytest.raises(TypeError) as caught:
        await Runner(Agent("a", **use), model=ScriptedModel()).run("Hi")
    assert "".join(caught.value.__notes__).count("give --deps") == 1


async def test_so_does_that_of_a_tool(caplog):
    agent = Agent("a", tools=[through_a_helper])
    await Runner(agent, model=ScriptedModel([call("through_a_helper"), "Sorry."])).run("Hi")
    assert "give --deps" in caplog.text


async def test_another_none_is_not_put_down_to_deps():
    runner = Runner(Agent("a", lambda ctx: ctx.deps["name"].title()))
    with pytest.raises(AttributeError) as caught:
        await runner.explain(deps={"name": None})
    assert "--deps" not in "".join(caught.value.__notes__)
