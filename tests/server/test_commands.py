"""`cuecard serve`, and `--attach` to it."""

import asyncio
import json
import os
import signal
import socket
from subprocess import DEVNULL, PIPE

import aiohttp
import openai
import pytest

from cuecard.core.errors import ConfigError
from cuecard.server.client import connect
from cuecard.server.discovery import Note, announced, notes
from cuecard.server.remote import RemoteConversation
from cuecard.sessions import SqliteSessionService, home
from tests.loopback import CUECARD, Call, Fail, Loopback, Stall, cuecard
from tests.server.helpers import EXAMPLES, TOKEN, client_of, text_of, until

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and file modes")


@pytest.fixture
def provider():
    with Loopback(default="Hello there.") as server:
        yield server


async def run(*arguments, **options):
    return await asyncio.to_thread(cuecard, *arguments, **options)


async def test_run_attaches_with_no_address_and_no_token(servers, provider, tmp_path):
    server = await servers.start(env=provider.env)
    (tmp_path / "note.txt").write_text("A one-off note.")
    (tmp_path / "menu.txt").write_text("Green tea")
    flags = "--append-system-prompt", "@note.txt", "--state", "name=Ada", "--file", "menu.txt"
    done = await run("run", "--attach", "Say", "hello", *flags, "--user", "ü/1", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Hello there.\n", "")
    assert "Serve Ada." in provider.said("system")[0]
    assert provider.said("system")[0].endswith("A one-off note.")
    assert provider.said("user")[0].startswith("Say hello")
    assert "Green tea" in provider.said("user")[0]

    provider.replies = [["One moment.", Call("refund", amount=5)], "Paid."]
    done = await run(
        "run", "--attach", server.url, "Refund", "--continue", "--user", "ü/1", "--yes"
    )
    assert done.stdout == "One moment.\n\nPaid.\n"
    assert (provider.said("tool"), len(provider.said("user"))) == (["paid"], 2)
    assert "one-off" not in json.dumps(provider.requests[1:])

    provider.replies = [Fail(400, "No such model.")]
    done = await run("run", "--attach", server.link, "Fail", env={"CUECARD_HOME": str(tmp_path)})
    assert done.returncode == 1
    assert "No such model (HTTP 400)" in done.stderr
    token = server.link.partition("#token=")[2]
    assert token not in server.log.read_text()
    assert not any(b"one-off note" in f.read_bytes() for f in home().rglob("*") if f.is_file())


async def test_chat_attaches_without_the_server_extra(servers, provider, tmp_path):
    await servers.start(env=provider.env)
    for package in ("starlette", "uvicorn", "ag_ui"):
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    bare = {"PYTHONPATH": str(tmp_path)}
    provider.replies = [Call("refund", amount=5), "Not paid."]
    lines = "/state name=Ada\nRefund\n/prompt\n/state\nThanks\n"
    done = await run("chat", "--attach", input=lines, env=bare)
    assert done.returncode == 0, done.stderr
    assert provider.said("tool")[0].startswith("Denied")  # nobody is there to ask
    assert provider.said("user") == ["Refund", "Thanks"]
    assert "Serve Ada." in done.stdout + done.stderr
    assert "'server' extra" in (await run("serve", env=bare)).stderr


async def test_a_turn_is_taken_again_through_attach(servers, provider, tmp_path):
    await servers.start(env=provider.env)
    (tmp_path / "menu.txt").write_text("Green tea")
    lines = "One\n/attach menu.txt\nTwo\n/retry\n/clear\nThree\n"
    done = await run("chat", "--attach", input=lines, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert provider.said("user", 2) == provider.said("user", 1)
    assert "Green tea" in provider.said("user", 2)[-1]
    assert provider.said("user") == ["Three"]


async def test_the_prompt_of_a_named_topic_through_attach(servers, provider):
    server = await servers.start(EXAMPLES / "personas.agent", env=provider.env)
    conversation = await asyncio.to_thread(lambda: RemoteConversation(connect(server.link)))
    assert (await conversation.explain(agent="creative")).agent == "creative"
    assert (await conversation.explain()).agent != "creative"


@pytest.mark.parametrize("flags", [[], ["--handover"]])
async def test_a_session_is_handed_over_only_if_someone_is_there(servers, provider, flags):
    server = await servers.start(servers.agent, *flags, env=provider.env | {"CUECARD_TOKEN": TOKEN})
    provider.replies = [Call("get_help")]
    async with client_of(server.url) as owner:
        await owner.turn("s", "A person, please.")
        assert (await owner.get("/sessions/s"))["status"] == ("human" if flags else "open")
    assert ("Session 's' waits for a person" in server.log.read_text()) == bool(flags)


async def test_a_failure_is_logged_each_time(servers, provider):
    server = await servers.start(env=provider.env | {"CUECARD_TOKEN": TOKEN})
    provider.default = Fail()
    async with client_of(server.url) as owner:
        for _ in range(3):
            await owner.send("POST", "/sessions/s/turns", {"messages": "hello"})
    assert server.log.read_text().count("A request failed") == 3


async def test_the_noted_token_goes_to_its_own_server_only(provider):
    url = provider.url.removesuffix("/v1")
    seen = []
    provider.RequestHandlerClass = type(
        "Stranger",
        (provider.RequestHandlerClass,),
        {"do_GET": lambda self: (seen.append(str(self.headers)), self._fail(Fail(401)))},
    )
    with announced(Note(url, TOKEN, "of a server that was killed")):
        assert "No server is running" in (await run("run", "--attach", "Hi")).stderr
        assert "CUECARD_TOKEN" in (await run("run", "--attach", url, "Hi")).stderr
    assert seen
    assert TOKEN not in "".join(seen)


@pytest.mark.parametrize(
    "url", ["http://[bad", "http://127.0.0.1:99999", "ftp://localhost", "http://:1"]
)
def test_a_wrong_address_is_refused_before_any_connection(url):
    with pytest.raises(ConfigError, match="not a server's address"):
        connect(url)


async def test_mistakes_are_named(servers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in (await run("serve", servers.agent, "--port", port)).stderr
    assert "No answer from" in (await run("run", "--attach", f"127.0.0.1:{port}", "Hi")).stderr
    done = await run("run", "--attach", "Hi", "--model", "local")
    assert (done.returncode, "give --model to `cuecard serve`" in done.stderr) == (2, True)


@posix_only
async def test_sigterm_finishes_the_turns_under_way(servers, provider):
    provider.replies = [lambda _: provider.closing.wait() and "Finished."]
    server = await servers.start(env=provider.env | {"CUECARD_TOKEN": TOKEN})
    assert TOKEN not in server.link
    [note] = (home() / "servers").iterdir()
    assert note.stat().st_mode & 0o777 == 0o600
    async with client_of(server.url) as client:
        turn = asyncio.create_task(client.turn("s", "hello"))
        await until(lambda: provider.requests)
        server.send_signal(signal.SIGTERM)
        with pytest.raises(aiohttp.ClientConnectionError):
            while await client.get("/health"):
                await asyncio.sleep(0.01)
        provider.closing.set()
        assert text_of(await turn) == "Finished."
    assert (await server.wait(), list(notes())) == (0, [])


@posix_only
async def test_a_turn_that_outlasts_the_drain_is_stored_as_far_as_it_got(servers, provider):
    provider.replies = [Stall("So far")]
    env = provider.env | {"CUECARD_TOKEN": TOKEN}
    server = await servers.start(servers.agent, "--drain", 0, env=env)
    async with (
        client_of(server.url) as client,
        client.request("POST", "/sessions/s/turns", {"messages": "hello"}) as response,
    ):
        await response.content.readuntil(b"far")
        server.send_signal(signal.SIGTERM)
        last = json.loads((await response.read()).rpartition(b"data: ")[2])
        assert (last["type"], last["error"]["code"], await server.wait()) == ("error", 503, 0)
    session = await SqliteSessionService().get_session(app_name="shop", session_id="s")
    assert session.messages[-1].text == "So far [interrupted]"
    assert "Traceback" not in server.log.read_text()


@posix_only
async def test_a_reply_that_outlasts_the_drain_tells_its_client_not_to_retry(servers, provider):
    provider.replies = [Call("count", key="a"), Stall("So far")]
    env = provider.env | {"CUECARD_TOKEN": TOKEN}
    server = await servers.start(servers.agent, "--drain", 0, env=env)
    async with client_of(server.url) as client:
        hello = [{"role": "user", "content": "hello"}]
        reply = asyncio.create_task(
            client.openai().chat.completions.create(model="shop", messages=hello)
        )
        await until(lambda: len(provider.requests) == 2)
        server.send_signal(signal.SIGTERM)
        with pytest.raises(openai.InternalServerError, match="may have had effects"):
            await reply  # a retry would end in a connection error
    assert await server.wait() == 0


async def test_deps_from_the_command_line(servers, provider):
    servers.agent.write_text(
        "from cuecard import Agent\nagent = Agent('a', lambda ctx: f'The shop is {ctx.deps.shop}.')"
    )
    env = provider.env | {"CUECARD_TOKEN": TOKEN}
    server = await servers.start(servers.agent, "--deps", '{"shop": "Leaf"}', env=env)
    async with client_of(server.url) as client:
        await client.turn("s", "hello")
    assert "The shop is Leaf." in provider.said("system")[0]
    done = await run("serve", servers.agent, "--port", 0, "--deps", "missing.json")
    assert (done.returncode, done.stdout, "missing.json" in done.stderr) == (1, "", True)


@posix_only
async def test_ctrl_c_in_an_attached_run_cancels_its_turn(servers, provider):
    provider.replies = [Stall("So far")]
    server = await servers.start(env=provider.env | {"CUECARD_TOKEN": TOKEN})
    command = *CUECARD, "run", "--attach", "--session", "s", "hello"
    attached = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE)
    servers.started.append(attached)
    await attached.stdout.readuntil(b"far")
    attached.send_signal(signal.SIGINT)
    assert await attached.wait() == 130
    async with client_of(server.url) as client:
        await client.turn("s", "next")
        assert (await client.said("s"))[:3] == ["hello", "So far [interrupted]", "next"]


async def test_customers_and_reloading_from_the_command_line(servers, provider, tmp_path):
    (tmp_path / "auth.py").write_text(
        "from cuecard.server import Customer\n"
        "async def admit(request):\n"
        "    if name := request.cookies.get('user'):\n"
        "        return Customer(name, {'name': name})"
    )
    (child := tmp_path / "child.md").write_text("---\nname: child\n---\nOld text for {name}.")
    (root := tmp_path / "root.yaml").write_text("name: root\nentry: child\nsub_agents: [child.md]")
    server = await servers.start(
        root, "--authenticate", f"{tmp_path}/auth.py:admit", env=provider.env
    )
    async with client_of(server.url) as stranger:
        assert (await stranger.send("GET", "/sessions"))[0] == 401
        await stranger.customer("ada").turn("s", "one")
        child.write_text(child.read_text().replace("Old", "Newer"))
        await stranger.customer("ada").turn("s", "two")
    assert "Old text for ada." in provider.said("system", 0)[0]
    assert "Newer text for ada." in "".join(provider.said("system"))
