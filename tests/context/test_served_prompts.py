import re
import subprocess

import pytest
from mcp import Client, MCPError, StdioServerParameters

from cuecard import SystemPromptConfig, SystemPromptPreset
from cuecard.context import FolderPromptManager
from cuecard.context.mcp import disconnect
from cuecard.core.errors import ConfigError, MissingStateError
from tests.context.helpers import Run, write
from tests.context.test_mcp import eventually
from tests.loopback import CUECARD, cuecard


@pytest.fixture(autouse=True)
def no_server_is_left():
    yield
    disconnect()


async def test_served_presets_read_like_the_built_in_ones(project):
    def ping() -> None: ...

    for preset in SystemPromptPreset:
        for append in (None, "Keep {{{{tools}}}}."):
            agent = {"instruction": SystemPromptConfig(preset, append), "tools": [ping]}
            served = await Run(**agent, prompt_server=[*CUECARD, "mcp"]).runner.explain()
            built_in = await Run(**agent).runner.explain()
            assert re.findall(".+", served.text) == re.findall(".+", built_in.text)


async def test_templates_for_a_client_of_the_older_protocol(project):
    text = "---\ndescription: Greets\n---\nHi {{who}}{{mark?}}\n\n"
    text += "## Notes\n{{memory}}\n\nBye.\n{{tools}}"
    write(project, {"p/greet.md": text, "p/minimal_prompt.md": b"\xff"})
    program = StdioServerParameters(command=CUECARD[0], args=[*CUECARD[1:], "mcp", "p"])
    async with Client(program, mode="legacy") as client:
        *built_in, greet = (await client.list_prompts()).prompts
        assert (len(built_in), greet.description) == (6, "Greets")
        assert [a.name for a in greet.arguments if a.required] == ["who"]
        (message,) = (await client.get_prompt("greet", {"who": "{{memory}}"})).messages
        assert message.content.text == "Hi {{memory}}\n\nBye.\n"
        with pytest.raises(MCPError, match="'greet' needs who"):
            await client.get_prompt("greet")
        with pytest.raises(MCPError, match=r"minimal_prompt\.md: is not UTF-8"):
            await client.get_prompt("minimal_prompt")


async def test_over_http_an_edit_reaches_a_running_agent(project):
    write(project, {"p/default_reason_prompt.md": "Old. {{user_instructions}}"})
    command = [*CUECARD, "mcp", "p", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, port = re.search(r"http://.*:(\d+)/mcp", server.stderr.readline()).group(0, 1)
            runner = Run(instruction="Mine.", prompt_server=url).runner
            assert (await runner.explain()).text == "Old. Mine."
            write(project, {"p/default_reason_prompt.md": "Newer. {{user_instructions}}"})

            async def edited():
                return (await runner.explain()).text == "Newer. Mine."

            await eventually(edited)
            assert f"Port {port} is taken" in cuecard("mcp", "--port", port).stderr
        finally:
            server.kill()


async def test_a_folder_manager_picks_up_edits_and_new_files(project):
    write(project, {"p/default.md": "---\nowner: me\n---\nHello {name}."})
    run = Run("ok", "ok", "ok", instruction="Overridden.", prompt_manager=FolderPromptManager("p"))
    with pytest.raises(MissingStateError, match=r"p/default\.md:4 needs state"):
        await run.say()
    await run.say(state={"name": "Ada"})
    write(project, {"p/default.md": "Goodbye {name}."})
    await run.say()
    write(project, {"p/A.txt": "Just for agent a."})
    await run.say()
    last_lines = [prompt.strip().rpartition("\n")[2] for prompt in run.prompts]
    assert last_lines == ["Hello Ada.", "Goodbye Ada.", "Just for agent a."]


async def test_a_name_from_the_state_cannot_leave_the_folder(project):
    write(project, {"p/gold.md": "Gold.", "p/default.md": "Plain.", "secret.md": "SECRET"})
    run = Run("ok", prompt_manager=FolderPromptManager("p", lambda context: context.state["tier"]))
    assert "Gold." in (await run.say(state={"tier": "gold"})).prompts[0]
    with pytest.raises(ConfigError, match=r"has no prompt '\.\./secret'"):
        await run.say(state={"tier": "../secret"})
