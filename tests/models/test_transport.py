"""Connections: kept, dropped, stalled, proxied and cleaned up."""

import asyncio
import socket
import ssl
import subprocess
import sys

import pytest
from aiohttp import web

from cuecard import Agent, Runner
from cuecard.core.errors import ConfigError, ModelError, ModelUnavailableError
from cuecard.core.messages import UserMessage
from cuecard.models import ChatModel, ModelSettings, Request, transport
from tests.models.helpers import KEY, ONE_PER_API, answering, ask, model_at, serving
from tests.models.strict import ANSWER, StrictProvider, sse

CHAT = ONE_PER_API[0]
WORD = sse([{"choices": [{"delta": {"content": "word"}}]}])
END = sse([{"choices": [{"finish_reason": "stop"}]}, "[DONE]"])
IMPATIENT = ModelSettings(timeout=0.2)


def streaming(script):
    async def handler(request):
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await script(lambda text: response.write(text.encode()), request)
        return response

    return serving(handler)


def stalling(sent, dropped=None):
    async def script(write, request):
        await write(sent)
        try:
            await asyncio.Event().wait()
        finally:
            dropped and dropped.set()

    return streaming(script)


async def test_a_connection_is_kept_even_if_its_end_comes_late():
    peers = set()

    async def script(write, request):
        peers.add(request.transport.get_extra_info("peername"))
        await write(WORD + END)
        await asyncio.sleep(0.01)

    async with streaming(script) as url:
        for _ in range(3):
            await ask(model_at(url, CHAT))
    assert len(peers) == 1


async def test_a_kept_connection_that_was_closed_is_replaced_at_once():
    peers = []

    async def handler(request):
        peers.append(request.transport.get_extra_info("peername"))
        if len(peers) in (2, 4, 5):
            request.transport.abort()
        return web.Response(text=WORD + END, content_type="text/event-stream")

    async with serving(handler) as url:
        model = model_at(url, CHAT)
        assert [(await ask(model))[0] for _ in range(2)] == ["word", "word"]
        assert peers[0] == peers[1] != peers[2]
        with pytest.raises(ModelUnavailableError, match="broke"):
            await ask(model)
    assert len(peers) == 5


async def test_there_is_no_cap_on_connections():
    everyone = asyncio.Barrier(150)

    async def script(write, request):
        await everyone.wait()
        await write(WORD + END)

    async with streaming(script) as url:
        model = model_at(url, CHAT)
        assert {text for text, _ in await asyncio.gather(*[ask(model) for _ in range(150)])} == {
            "word"
        }


async def test_a_server_that_never_hangs_up_does_not_hold_the_reply():
    async with stalling(WORD + END) as url:
        assert (await ask(model_at(url, CHAT)))[0] == "word"


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_giving_up_drops_the_connection(how):
    dropped = asyncio.Event()
    async with stalling(WORD, dropped) as url:
        stream = model_at(url, CHAT).stream(Request(system="", messages=[UserMessage("Hi")]))
        assert await anext(stream) == "word"
        if how == "close":
            await stream.aclose()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
        await asyncio.wait_for(dropped.wait(), 20)


async def test_silence_is_a_stall_before_and_after_the_headers():
    for server in (stalling(WORD), serving(lambda request: asyncio.Event().wait())):
        async with server as url:
            with pytest.raises(ModelUnavailableError, match=r"sent nothing for 0\.2 seconds"):
                await ask(model_at(url, CHAT), settings=IMPATIENT)


async def test_a_slow_reader_is_no_stall():
    resumed = asyncio.Event()

    async def script(write, request):
        await write(WORD)
        await resumed.wait()
        await write(WORD + END)

    async with streaming(script) as url:
        request = Request(
            system="", messages=[UserMessage("Hi")], settings=ModelSettings(timeout=1)
        )
        stream = model_at(url, CHAT).stream(request)
        await anext(stream)
        await asyncio.sleep(1.1)
        resumed.set()
        assert len([item async for item in stream]) == 2


@pytest.mark.parametrize("flood", [WORD, "garbage", ": ping\n\n"])
@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 2**18), ("MAX_SECONDS", -299.9)])
async def test_a_stream_that_never_stops_is_stopped(monkeypatch, flood, limit, value):
    monkeypatch.setattr(transport, limit, value)

    async def script(write, request):
        while True:
            await write(flood * 100)
            await asyncio.sleep(0)

    async with streaming(script) as url:
        with pytest.raises(ModelError, match="without ending"):
            await ask(model_at(url, CHAT))


async def test_a_reset_is_worth_a_retry():
    async def script(write, request):
        await write(WORD)
        request.transport.abort()

    async with streaming(script) as url:
        with pytest.raises(ModelUnavailableError, match="broke"):
            await ask(model_at(url, CHAT))


async def test_a_refused_connection_names_the_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelUnavailableError, match=f"cannot connect to {url}"):
            await ask(model_at(url, CHAT))


async def test_a_local_server_that_was_never_up_is_not_waited_for(provider):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        model = model_at(f"http://127.0.0.1:{unused.getsockname()[1]}", CHAT)
        runner = Runner(Agent(name="a", model=model, fallback_model=provider.model(CHAT)))
        events = [event async for event in runner.stream("Hi")]
    assert [event.code for event in events if event.type == "notice"] == ["fallback"]
    assert "".join([event.content for event in events]) == ANSWER


async def test_a_server_that_went_away_is_waited_for():
    async with answering(WORD + END) as url:
        await ask(model := model_at(url, CHAT))
    with pytest.raises(ModelUnavailableError, match="cannot connect") as raised:
        await ask(model)
    assert raised.value.retry_after is None


async def test_https_to_a_plain_server_is_not_retried():
    async with answering("") as url:
        with pytest.raises(ModelError, match="no secure connection") as raised:
            await ask(model_at(url.replace("http", "https"), CHAT))
    assert raised.type is ModelError


def recording(requests):
    async def handler(request):
        requests.append(request)
        return web.Response(text=WORD + END, content_type="text/event-stream")

    return serving(handler)


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_a_key_follows_no_redirect(name):
    reached = []
    async with recording(reached) as other, answering("", 307, headers={"location": other}) as url:
        with pytest.raises(ModelError, match="redirects"):
            await ask(model_at(url, name))
    assert not reached


async def test_azure_by_address_and_headers(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    requests = []
    async with recording(requests) as url:
        base = f"{url}/openai/deployments/d/?api-version=2026"
        await ask(ChatModel("gpt-4o", base_url=base, headers={"api-key": "azure"}))
    assert requests[0].path_qs == "/openai/deployments/d/chat/completions?api-version=2026"
    assert requests[0].headers["api-key"] == "azure"
    assert "authorization" not in requests[0].headers


@pytest.fixture
def proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


async def test_a_proxy_from_the_environment_is_used_but_not_for_this_machine(proxies):
    proxied, direct = [], []
    async with recording(proxied) as proxy, recording(direct) as url:
        proxies("HTTP_PROXY", proxy.replace("//", "//me:pass@"))
        await ask(model_at("http://provider.invalid", CHAT))
        await ask(model_at(url, CHAT))
    assert [request.host for request in proxied] == ["provider.invalid"]
    assert proxied[0].headers["proxy-authorization"] == "Basic bWU6cGFzcw=="
    assert len(direct) == 1


def test_no_proxy_and_a_proxy_that_cannot_be_used(proxies):
    proxies("ALL_PROXY", "socks5://me:pass@proxy.invalid")
    proxies("NO_PROXY", ".inside.invalid")
    assert transport.Endpoint("https://a.inside.invalid", {}).proxy is None
    with pytest.raises(ConfigError, match="HTTPS_PROXY"):
        transport.Endpoint("https://outside.invalid", {})


PROGRAM = """
import asyncio, gc, sys, threading
from cuecard.core.messages import UserMessage
from cuecard.models import ChatModel, Request

model = ChatModel("m", base_url=sys.argv[1])

async def call():
    print([x async for x in model.stream(Request(system="", messages=[UserMessage("Hi")]))][0])

asyncio.run(call())
asyncio.run(call())
thread = threading.Thread(target=lambda: asyncio.run(call()))
thread.start()
thread.join()
from cuecard.models import transport
assert not transport._clients

closed = asyncio.new_event_loop()
closed.run_until_complete(call())
closed.close()
asyncio.new_event_loop().run_until_complete(call())
assert closed not in transport._clients
gc.collect()
background = asyncio.new_event_loop()
threading.Thread(target=background.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(call(), background).result()
"""


async def test_many_loops_and_threads_and_a_quiet_exit():
    async with answering(WORD + END) as url:
        command = [sys.executable, "-c", PROGRAM, url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["word"] * 6, "")


async def test_a_connection_that_another_model_kept_may_have_been_closed():
    strict, peers = StrictProvider(), []

    async def handler(request):
        if (peer := request.transport.get_extra_info("peername")) in peers:
            request.transport.abort()
        peers.append(peer)
        return await strict.handle(request)

    async with serving(handler) as url:
        for _ in range(2):
            assert (await ask(model_at(url, CHAT)))[0]


@pytest.mark.skipif(sys.platform in ("darwin", "win32"), reason="the system has them loaded")
async def test_authorities_are_loaded_once_and_names_are_still_checked(monkeypatch, tmp_path):
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "own.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
    loads, load = [], ssl.SSLContext.set_default_verify_paths
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda c: loads.append(load(c)))
    async with serving(StrictProvider().handle, context) as url:
        answers = await asyncio.gather(*[ask(model_at(url, CHAT)) for _ in range(5)])
        assert all(text for text, *_ in answers)
        with pytest.raises(ModelError, match=r"no secure connection.*localhost"):
            await ask(model_at(url.replace("127.0.0.1", "localhost"), CHAT))
    assert len(loads) == 1


async def test_a_private_certificate_authority_can_be_trusted(monkeypatch, tmp_path):
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "own.pem")
    async with serving(StrictProvider().handle, context) as url:
        with pytest.raises(ModelError, match="no secure connection"):
            await ask(model_at(url, CHAT))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
        assert (await ask(model_at(url, CHAT)))[0]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
        with pytest.raises(ConfigError, match=r"missing\.pem"):
            await ask(model_at(url, CHAT))
