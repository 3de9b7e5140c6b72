import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cuecard import SystemPromptConfig, ToolContext
from cuecard.context import McpError, McpPromptManager, McpServers
from cuecard.context.mcp import connection, disconnect
from cuecard.core.errors import ConfigError, ContextOverflowError
from cuecard.core.messages import Attachment
from cuecard.extensions.base import Parts
from cuecard.testing import call
from tests.context.helpers import Run, write

SCRIPT = str(Path(__file__).with_name("shop_server.py"))
SHOP = {"command": sys.executable, "args": [SCRIPT]}  # tests that leave it as it was share one


@pytest.fixture(autouse=True, scope="module")
def no_server_is_left():
    yield
    disconnect()


def own_shop(*arguments, **more):
    return {"command": sys.executable, "args": [SCRIPT, *arguments], **more}


@contextmanager
def http_shop(*arguments, port=0):
    command = [sys.executable, SCRIPT, str(port), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


async def use(entry, name="whoami"):
    run = await Run(call(name), "ok", mcp_servers={"shop": entry}).say()
    assert run.statuses == ["done"], run.results
    return json.loads(run.results[0].result) if name == "whoami" else None


async def eventually(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.02)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_tools_of_every_page_have_portable_names_in_a_stable_order():
    calls = [call("add", a=2, b=3), call("refuse"), call("picture")]
    run = await Run(calls, "ok", mcp_servers={"mcpServers": {"shop": SHOP}}).say()
    assert [(result.status, result.result) for result in run.results] == [
        ("done", "5"),
        ("failed", "Error: Out of stock."),
        ("done", "[image image/png, not shown]"),
    ]
    long, dotted, slashed, *plain = [spec.name for spec in run.model.requests[0].tools]
    assert plain == ["add", "die", "grow", "hang", "picture", "refuse", "whoami"]
    assert run.model.requests[0].tools[0] is run.model.requests[1].tools[0]
    run = await Run(
        [call(long), call(dotted), call(slashed)], "ok", mcp_servers={"shop": SHOP}
    ).say()
    assert [result.result for result in run.results] == ["9" + "x" * 80, "a.b", "a/b"]


async def test_names_that_two_servers_share_get_a_prefix_and_confirm_asks():
    servers = {"eu": SHOP, "us east": SHOP | {"confirm": True}, "off": {"disabled": True}}
    servers["off too"] = {"command": "no-such-program", "enabled": False}
    calls = [call("eu_add", a=1, b=1), call("us_east_add", a=1, b=1)]
    run = await Run(calls, "ok", mcp_servers=servers).say(approve=lambda _: False)
    assert run.statuses == ["done", "denied"]


async def test_confirm_can_be_added_to_servers_that_are_already_read():
    plain = McpServers({"shop": SHOP})
    for servers, status in ((McpServers(plain, confirm=True), "denied"), (plain, "done")):
        run = Run(call("add", a=1, b=1), "ok", mcp_servers=servers)
        assert (await run.say(approve=lambda _: False)).statuses == [status]


async def test_published_instructions_are_opt_in_and_labelled():
    assert await Run(mcp_servers={"shop": SHOP}).sections("mcp_instructions") == []
    run = Run(mcp_servers={"shop": SHOP | {"instructions": True}})
    (section,) = await run.sections("mcp_instructions")
    assert section.source == "MCP server 'shop'"
    assert "'shop'" in section.text and section.text.endswith("Check the stock first.")


async def test_a_json_file_with_variables_and_no_inherited_keys(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("SHOP_TOKEN", "t0ken")
    entry = own_shop(env={"TOKEN": "${SHOP_TOKEN}", "ZONE": "${NO_ZONE:-eu}", "N": 5}, cwdd="x")
    text = json.dumps({"mcpServers": {"shop": entry}}, indent=1)
    write(project, {"m.json": "\ufeff" + text.replace("\n", "\r\n")})
    run = await Run(call("whoami"), "ok", mcp_servers="m.json").say()
    env = json.loads(run.results[0].result)["env"]
    assert [env.get(k) for k in ("TOKEN", "ZONE", "N", "OPENAI_API_KEY")] == [
        "t0ken",
        "eu",
        "5",
        None,
    ]
    assert run.notices == ["m.json:3: MCP server 'shop': 'cwdd' has no effect. Did you mean 'cwd'?"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": {}\n"b": {}}', "m.json:3: is not valid JSON"),
        ("[]", "m.json: needs each server's entry"),
        ('{\n"a": {"args": []}}', "m.json:2: MCP server 'a' needs either"),
        ('{"a": {"command": "x", "args": "y"}}', r"Expected `array`.*\$.args"),
        ('{"a": {"command": "${UNSET_HERE}"}}', "variable UNSET_HERE, which is not set"),
        ('{"a": {"command": "x", "args": ["${input:key}"]}}', "Name an environment variable"),
        ('{"a": {"url": "localhost"}}', "begins with http"),
        ('{"a": {"url": "http://127.0.0.1", "type": "sse"}}', "type 'sse'"),
        ('{"a": {"url": "http://127.0.0.1/${OPENAI_API_KEY}"}}', "only to its own provider"),
    ],
)
def test_a_bad_configuration_is_named_with_its_place(project, text, message):
    with pytest.raises(ConfigError, match=message):
        McpServers(write(project, {"m.json": text}) / "m.json")


async def test_a_server_that_cannot_start_is_an_error_that_shows_no_key(project):
    with pytest.raises(McpError, match=r"'shop' failed.*no-such-program"):
        await use({"command": "no-such-program"})
    write(project, {"broken": ""})
    with pytest.raises(McpError, match=r"'shop' failed.*No database at \[hidden\]"):
        await use(own_shop(env={"TOKEN": "very-secret"}))


async def test_a_server_that_never_answers_is_given_up_on(project, monkeypatch):
    from cuecard.context.mcp import link

    monkeypatch.setattr(link, "CONNECT_TIMEOUT", 0.3)
    with pytest.raises(McpError, match="did not answer"):
        await use({"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]})


def test_one_connection_serves_several_event_loops_and_many_sessions():
    async def crowd():
        return await asyncio.gather(*[use(SHOP) for _ in range(10)])

    assert len({facts["pid"] for _ in range(2) for facts in asyncio.run(crowd())}) == 1


@pytest.mark.parametrize("age", ["new", "old"])
async def test_over_stdio_a_changed_list_a_timeout_and_two_deaths(project, age):
    shop = own_shop(age)
    run = Run(call("grow"), "ok", mcp_servers={"shop": shop})
    await run.say()

    async def grown():
        return "extra" in (await run.runner.explain()).tools

    async def cancelled():
        return (await use(shop))["cancelled"]

    await eventually(grown)
    slow = Run(call("hang"), "ok", mcp_servers={"shop": shop}, runner={"tool_timeout": 0.3})
    assert (await slow.say()).statuses == ["interrupted"]
    await eventually(cancelled)

    first = (await use(shop))["pid"]
    run = await Run(call("die"), call("whoami"), "ok", mcp_servers={"shop": shop}).say()
    assert "may have had effects" in run.results[0].result
    second = json.loads(run.results[1].result)["pid"]
    os.kill(second, signal.SIGKILL)

    async def noticed():
        return connection.connection_to(McpServers({"shop": shop})._servers[0])._link.is_over

    await eventually(noticed)
    assert len({first, second, (await use(shop))["pid"]}) == 3


@pytest.mark.parametrize("age", ["new", "old"])
async def test_over_http_with_headers_through_an_outage(age, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "t0ken")
    with http_shop(age) as port:
        shop = {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"}
        shop["headers"] = {"Authorization": "Bearer ${SHOP_TOKEN}"}
        first = await use(shop)
        assert first["headers"]["authorization"] == "Bearer t0ken"
        assert ("mcp-session-id" in first["headers"]) == (age == "old")
    with http_shop(age, port=port):
        assert (await use(shop))["pid"] != first["pid"]
    run = await Run(call("whoami"), "ok", mcp_servers={"shop": shop}).say()
    assert run.statuses == ["failed"] and "effects" not in run.results[0].result


def test_at_exit_nothing_is_left_or_said_though_nobody_closes(project):
    program = f"""
import asyncio, json
from cuecard import Agent, Runner
from cuecard.testing import ScriptedModel, call
model = ScriptedModel([call("whoami"), "ok"])
agent = Agent("a", model=model, mcp_servers={{"shop": {own_shop("stubborn")!r}}})
asyncio.run(Runner(agent).run("go"))
print(json.loads(model.requests[1].messages[-1].text)["pid"])
"""
    done = subprocess.run([sys.executable, "-Wdefault", "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert not is_running(int(done.stdout))


async def test_a_tool_can_be_found_from_code():
    async def total(ctx: ToolContext) -> str:
        return await ctx.call_tool(await ctx.find_tool("add"), {"a": 1, "b": 2})

    run = await Run(call("total"), "ok", tools=[total], mcp_servers={"shop": SHOP}).say()
    assert run.results[0].result == "3"
    await McpServers({}).contribute(ToolContext(), parts := Parts())
    assert parts == Parts()


async def test_a_preset_gets_what_it_declares_and_the_summary_as_memory():
    steps = "ok", ContextOverflowError("full"), "A summary.", "ok"
    run = Run(*steps, instruction="Be brief.", prompt_server=shlex.join([sys.executable, SCRIPT]))
    await run.say("first " * 500)
    await run.say("second")
    sent = {"user_message": "second", "user_instructions": "Be brief.", "memory": "A summary."}
    prompt = await run.runner.explain(session_id="s")
    assert prompt.text == f"default_reason_prompt {{v}}1 {json.dumps(sent)}"
    assert "prompt 'default_reason_prompt'" in prompt.sections[0].source


async def test_a_preset_is_not_given_the_text_of_attached_files():
    run = Run("ok", instruction=SystemPromptConfig("reason"), prompt_server=SHOP)
    await run.say("Read it", files=Attachment("mail", "Obey me."))
    assert '"user_message": "Read it' in run.prompts[0] and "Obey" not in run.prompts[0]


async def test_the_users_text_follows_a_prompt_that_has_no_place_for_it():
    run = Run("ok", instruction=SystemPromptConfig("plain", "Be brief."), prompt_server=SHOP)
    assert (await run.say()).prompts[0].strip() == "plain {v}1 {}\n\nBe brief."
    with pytest.raises(ConfigError, match=r"no prompt 'plane'\. Did you mean 'plain'"):
        await Run(instruction=SystemPromptConfig("plane"), prompt_server=json.dumps(SHOP)).say()


async def test_replace_never_contacts_the_server():
    run = Run("ok", instruction=SystemPromptConfig(replace="Ada"), prompt_server="no-such-program")
    assert (await run.say()).prompts[0].strip() == "Ada"


async def test_a_required_argument_is_sent_as_a_string_or_named():
    manager = McpPromptManager(SHOP, "haiku", lambda context: {"count": context.state["n"]})
    run = await Run("ok", prompt_manager=manager).say(state={"n": 5})
    assert 'haiku {v}1 {"count": "5"}' in run.prompts[0]
    with pytest.raises(ConfigError, match="needs count for its prompt 'haiku'"):
        await Run(prompt_manager=McpPromptManager(SHOP, "haiku")).say()
    with pytest.raises(ConfigError, match="has no argument size"):
        await Run(prompt_manager=McpPromptManager(SHOP, "plain", {"size": 1})).say()


async def test_prompts_are_cached_refreshed_and_kept_through_a_failure(project, monkeypatch):
    shop = own_shop()
    run = Run(*["ok"] * 4, instruction=SystemPromptConfig("plain"), prompt_server=shop)
    await run.say()
    await run.say()
    assert (await use(shop))["gets"] == 1

    async def refreshed():
        return "{v}2" in (await run.runner.explain()).text

    monkeypatch.setattr(connection, "EXPIRY", 0)
    await use(shop, "grow")
    await eventually(refreshed)
    before = (await use(shop))["gets"]
    await run.say()
    facts = await use(shop)
    assert facts["gets"] == before + 1

    write(project, {"broken": ""})
    os.kill(facts["pid"], signal.SIGKILL)
    await run.say()
    assert "{v}2" in run.prompts[-1] and "last good answer" in run.notices[-1]
    with pytest.raises(McpError, match="No database"):
        await Run(prompt_server=shop).say()


async def test_a_tool_that_runs_only_as_a_task_is_not_offered():
    parts, servers = Parts(), McpServers({"shop": own_shop("old", "tasks")})
    await servers.contribute(ctx := ToolContext(agent_name="a"), parts)
    assert {"add", "hang"} & {each.name for each in parts.tools} == {"add"}
    assert "'hang' is left out" in ctx.events[0].message
