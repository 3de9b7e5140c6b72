"""Two servers on one PostgreSQL database. For a longer run, set CUECARD_TEST_KILLS=40."""

import asyncio
import itertools
import json
import random

import aiohttp
import pytest

from benchmarks.model_server import ModelServer, reply_text
from tests.server.helpers import TOKEN, client_of, text_of, until

SESSIONS, WRITERS = 8, 2  # writers in each session, so that the servers compete for it
ANSWER = reply_text(5)


@pytest.fixture
async def start(servers, postgres):
    async with ModelServer(chunks=5, chunk_delay=0.003) as model:
        env = {
            "CUECARD_STORE": postgres.database(),
            "CUECARD_TOKEN": TOKEN,
            "CUECARD_MODEL": "openai-chat:loopback",
            "OPENAI_BASE_URL": model.base_url,
            "OPENAI_API_KEY": "unused",
        }
        yield lambda: servers.start(env=env)


def message(key):
    return f"CALL count {json.dumps({'key': key})}"


async def test_kills_and_a_restart_lose_and_double_nothing(start, postgres, outer_environment):
    kills, chance = int(outer_environment.get("CUECARD_TEST_KILLS", 3)), random.Random(7)
    pair = list(await asyncio.gather(start(), start()))
    acknowledged, cut, stop = [], [], asyncio.Event()

    async def attempt(session, key):
        try:
            async with client_of(chance.choice(pair).url) as client:
                status, events = await client.send(
                    "POST",
                    f"/sessions/{session}/turns",
                    {"messages": message(key)},
                    {"idempotency-key": key},
                )
            if status == 200 and events[-1] == {"type": "done"}:
                assert text_of(events) == ANSWER
                acknowledged.append(key)
                return True
            if status == 409:  # cut short, and the session's other writer came before the retry
                assert key in cut
                return True
        except aiohttp.ClientConnectorError:
            return False
        except aiohttp.ClientError:
            pass
        cut.append(key)
        return False

    async def write(session, writer):
        for number in itertools.count():
            last = stop.is_set()  # one more after the trouble: every session continues
            while not await attempt(session, key := f"{session}-{writer}-{number}"):
                await asyncio.sleep(0.02)
            if last and key in acknowledged:
                return

    async def progress():
        goal = len(acknowledged) + chance.randint(10, 30)
        await until(lambda: len(acknowledged) >= goal)

    async with asyncio.TaskGroup() as writers:
        for session, writer in itertools.product(range(SESSIONS), range(WRITERS)):
            writers.create_task(write(session, writer))
        for number in range(kills):
            await progress()
            pair[0].kill()
            pair[0] = await start()
            if number % 5 == 1:
                await progress()
                await asyncio.to_thread(postgres.restart, "immediate")
        stop.set()

    assert cut, "no turn was under way at any kill"
    print(f"{kills} kills, {len(acknowledged)} acknowledged turns, {len(cut)} attempts cut short")
    async with client_of(pair[1].url) as client:
        for number in range(SESSIONS):
            session = await client.get(f"/sessions/{number}")
            check_history(session, [key for key in acknowledged if key.startswith(f"{number}-")])


def check_history(session, keys):
    turns = []
    for said in session["messages"]:
        if said["role"] == "user" and said["origin"] == "user":
            turns.append([])
        turns[-1].append(said)
    answered = [turn[0]["text"] for turn in turns if turn[-1]["text"] == ANSWER]
    assert sorted(answered) == sorted(map(message, keys))
    counted = []
    for asked, *rest in turns:
        calls = [call for said in rest for call in said.get("calls", ())]
        results = [said for said in rest if said["role"] == "tool"]
        assert [call["id"] for call in calls] == [result["call_id"] for result in results]
        assert sum(result["status"] == "done" for result in results) <= 1
        if done := [result["text"] for result in results if result["status"] == "done"]:
            counted += done
            assert session["state"]["app:" + json.loads(asked["text"][11:])["key"]] is True
    assert len({turn[0]["text"] for turn in turns}) == len(turns)
    assert counted == [str(number + 1) for number in range(session["state"]["count"])]


async def test_a_pending_approval_survives_and_is_used_once(start, postgres):
    first, *others = await asyncio.gather(start(), start(), start())
    async with client_of(first.url) as client:
        *_, approval, _ = await client.turn("s", 'CALL refund {"amount": 5}')
    first.kill()
    await asyncio.to_thread(postgres.restart)

    async def approve(server):
        async with client_of(server.url) as client:
            yes = {"approvals": {approval["call_id"]: True}}
            return (await client.send("POST", "/sessions/s/turns", yes))[0]

    assert (await asyncio.gather(*map(approve, others * 2))).count(200) == 1
    async with client_of(others[0].url) as client:
        assert (await client.get("/sessions/s"))["state"] == {"refunded": 5}
