import asyncio
from contextlib import AsyncExitStack

import pytest

from cuecard.server import Limits, streaming
from tests.server.helpers import text_of, until

HOLD = [{"role": "user", "content": "HOLD", "id": "m"}]


async def test_a_large_body_is_refused_with_or_without_a_length(start):
    owner = await start(limits=Limits(body_bytes=1000))

    async def pieces():
        for _ in range(20):
            yield b" " * 100

    for data in (b" " * 2000, pieces()):
        status, body = await owner.send("POST", "/sessions/s/turns", data=data)
        assert (status, "1,000 bytes" in body["error"]["message"]) == (413, True)


async def test_a_body_that_never_ends_is_refused(start):
    owner = await start(limits=Limits(stall_seconds=0.1))

    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    assert (await owner.send("POST", "/sessions/s/turns", data=stalled()))[0] == 408


@pytest.mark.parametrize(
    ("limits", "sessions"),
    [
        (Limits(requests=2), "abc"),
        (Limits(requests_per_customer=2), "abc"),
        (Limits(queue=1), "aaa"),
    ],
)
async def test_one_request_too_many_is_refused_at_once(start, model, limits, sessions):
    ada = (await start(limits=limits)).customer("ada")
    turns = [
        asyncio.create_task(ada.send("POST", f"/sessions/{name}/turns", {"messages": "HOLD"}))
        for name in sessions
    ]
    status, body = await next(asyncio.as_completed(turns))
    assert (status, "limit of 2" in body["error"]["message"]) == (429, True)
    assert await ada.get("/health") == {"status": "ok"}
    model.release.set()
    assert sorted(status for status, _ in await asyncio.gather(*turns)) == [200, 200, 429]
    assert text_of(await ada.turn("a", "room again")) == "You said: room again"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/sessions/s/turns", {}),
        ("/v1/chat/completions", {"stream": True}),
        ("/v1/chat/completions", {"stream": False}),
        ("/agui", {"threadId": "s", "runId": "r"}),
    ],
)
async def test_a_disconnect_cancels_the_model_call(owner, model, path, body):
    body, session = body | {"messages": HOLD}, {"x-session-id": "s"}
    request = asyncio.create_task(owner.send("POST", path, body, session))
    await until(lambda: model.open)
    request.cancel()
    await until(lambda: not model.open)
    resent = {"messages": [*HOLD, {"role": "user", "content": "next"}]}
    await owner.send("POST", "/v1/chat/completions", resent, session)
    assert await owner.said("s") == ["HOLD", "You said [interrupted]", "next", "You said: next"]


async def test_a_retry_finishes_a_cut_turn_unless_another_came_between(owner, model):
    hold, key = {"messages": "HOLD"}, {"idempotency-key": "k"}
    for session in ("alone", "overtaken"):
        async with owner.request("POST", f"/sessions/{session}/turns", hold, key):
            await until(lambda: model.open)
        await until(lambda: not model.open)
    await owner.turn("overtaken", "next")
    assert (await owner.send("POST", "/sessions/overtaken/turns", hold, key))[0] == 409
    assert text_of(await owner.turn("alone", "HOLD", key))
    assert (await owner.said("alone")).count("HOLD") == 1


async def test_a_client_that_stops_reading_stops_the_model_and_frees_its_session(start, model):
    owner = await start(limits=Limits(stall_seconds=0.5))
    async with AsyncExitStack() as unread:
        flood = owner.request("POST", "/sessions/s/turns", {"messages": "FLOOD"})
        await unread.enter_async_context(flood)
        await until(lambda: not model.open)
        assert model.flooded < 32 * 2**20  # what the sockets themselves hold
        assert (await owner.turn("s", "next"))[-1] == {"type": "done"}


async def test_a_silent_turn_keeps_its_connection_alive(owner, model, monkeypatch):
    monkeypatch.setattr(streaming, "PING_SECONDS", 0.01)
    async with owner.request("POST", "/sessions/s/turns", {"messages": "HOLD"}) as response:
        await response.content.readuntil(b": waiting\n\n")
        model.release.set()
        assert (await response.read()).endswith(b'data: {"type":"done"}\n\n')
