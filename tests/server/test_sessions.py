import asyncio
from urllib.parse import quote

import jsonschema
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from cuecard.server import calls
from cuecard.sessions import SqliteSessionService
from tests.server.helpers import remember, serving, shop, shop_server, text_of


async def test_a_session_from_first_turn_to_deletion(owner):
    events = await owner.turn("a b/ü", remember("cart", "tea"))
    kinds = [event["type"] for event in events if event["type"] != "usage"]
    assert kinds == ["tool_call", "state", "tool_result", "text", "done"]
    [info] = await owner.get("/sessions")
    assert (info["id"], info["turns"]) == ("a b/ü", 1)
    assert (await owner.get("/sessions/a b%2Fü"))["state"] == {"cart": "tea"}
    assert await owner.send("DELETE", "/sessions/a b/ü") == (200, {"deleted": True})
    assert (await owner.send("GET", "/sessions/a b/ü"))[0] == 404


@pytest.mark.parametrize("name", ["team/calls", "a/turns", "a\n", "a\nb", "%2F?#", "café", ".."])
async def test_any_id_can_be_read_back(owner, name):
    escaped = quote(name, safe="")
    path = f"/sessions/-{{}}?session_id={escaped}" if name == ".." else f"/sessions/{escaped}{{}}"
    await owner.turn("team", "another's")
    await owner.turn("a", "another's")
    await owner.send("POST", path.format("/turns"), {"messages": "mine"})
    _, session = await owner.send("GET", path.format(""))
    assert (session["id"], session["title"]) == (name, "mine")
    assert len((await owner.send("GET", path.format("/calls")))[1]) == 1


async def test_ids_that_could_be_taken_for_another(owner):
    status, body = await owner.send("POST", "/sessions/team/calls/turns", {"messages": "hello"})
    assert (status, "%2F" in body["error"]["message"]) == (400, True)
    hello = {"messages": [{"role": "user", "content": "hello"}]}
    await owner.send("POST", "/v1/chat/completions", hello, {"x-session-id": "café"})
    assert (await owner.said("café"))[0] == "hello"


async def test_lists_come_in_pages(owner, ada, monkeypatch):
    for n in range(30):
        await owner.turn("long", f"turn {n}", state={"name": f"N{n}"})
    for name in "abc":
        await ada.turn(name, f"about {name * 3}")
    first = await ada.get("/sessions?limit=2")
    rest = await ada.get(f"/sessions?limit=2&after={first[-1]['cursor']}")
    assert [info["id"] for info in first + rest] == ["c", "b", "a"]
    assert [info["id"] for info in await owner.get("/sessions?text=BBB")] == ["b"]
    assert await owner.get("/sessions?until=2001-01-01") == []
    assert (await ada.send("GET", "/sessions?text=rules"))[0] == 403
    assert await owner.said("long?last=2") == ["turn 29", "You said: turn 29"]

    whole = await owner.get("/sessions/long/calls")
    assert [call["call"] for call in whole] == list(range(1, 31))
    assert "{name?}" in whole[-1]["advice"][0]["problem"]
    assert await owner.get("/sessions/long/calls?limit=3") == whole[-3:]
    assert await owner.get("/sessions/long/calls?limit=3&before=28") == whole[24:27]
    assert await owner.get("/sessions/long/calls?before=1") == []
    monkeypatch.setattr(calls, "PAGE_BYTES", 1)
    assert await owner.get("/sessions/long/calls") == whole[-1:]


async def test_a_message_for_another_status_is_refused(owner):
    await owner.turn("s", "CALL escalate {}")
    asked = {"messages": "hello", "expect_status": "open"}
    assert (await owner.send("POST", "/sessions/s/turns", asked))[0] == 409
    assert "hello" not in await owner.said("s")


async def test_explain_gives_what_the_next_call_is_sent(owner, model):
    await owner.turn("s", remember("cart", "tea"))
    asked = {"state": {"name": "Ada"}, "suffix": "Be brief."}
    _, prompt = await owner.send("POST", "/explain", asked | {"session_id": "s"})
    await owner.turn("s", "hello", **asked)
    assert prompt["text"] == model.requests[-1].system
    assert "Name: Ada. Cart: tea." in prompt["text"]


async def test_welcome(start, effects):
    owner = await start(agent=shop(effects, welcome=lambda ctx: f"Hello {ctx.state['name']}"))
    assert await owner.customer("ada").send("POST", "/welcome", {}) == (200, {"text": "Hello Ada"})


async def test_a_suffix_is_literal_stays_with_its_request_and_is_not_stored(start, model, tmp_path):
    (file := tmp_path / "private.txt").write_text("FROM THE FILE")
    owner = await start(store=SqliteSessionService(tmp_path / "store" / "sessions.db"))
    suffixes = [f"one-off-{n}" if n % 2 else None for n in range(10)]
    await asyncio.gather(*[owner.turn(n, str(n), suffix=s) for n, s in enumerate(suffixes)])
    for request in model.requests:
        suffix = suffixes[int(request.messages[-1].text)]
        assert request.system.endswith(suffix) if suffix else "one-off" not in request.system
    await owner.turn(1, "again", suffix=f"@{file}")
    assert model.requests[-1].system.endswith(f"\n\n@{file}")
    assert "one-off-" not in str(await owner.get("/sessions/1/calls"))
    assert not any(
        b"one-off-" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


async def test_a_person_takes_over_and_hands_back(owner, ada):
    human = "/sessions/s/human?user_id=ada"
    assert (await owner.send("POST", human, {"text": "early"}))[0] == 409
    await ada.turn("s", "CALL escalate {}")
    assert (await ada.turn("s", "anyone?"))[0]["status"] == "waiting"
    await owner.send("POST", human, {"text": "I am here.", "hand_back": True})
    assert text_of(await ada.turn("s", "thanks")) == "You said: thanks"
    assert (await ada.said("s"))[1:3] == ["anyone?", "I am here."]


async def test_a_customer_is_told_that_a_session_has_ended(ada):
    await ada.turn("s", "CALL leave {}")
    status, body = await ada.send("POST", "/sessions/s/turns", {"messages": "hello"})
    assert (status, body["error"]["message"]) == (409, "Session 's' has ended. Start a new one.")


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "JSON"),
        (b"\xff\xfe", "JSON"),
        (b'{"messages": "\xff"}', "JSON"),
        (b'{"messages": "\\ud800"}', "JSON"),
        (b'{"state": {"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}", "JSON"),
        (b'{"mesages": "hello"}', "mesages"),
        (b'{"messages": 5}', "$.messages"),
        (b"{}", "either messages"),
        (b'{"messages": "a", "approvals": {"1": true}}', "either messages"),
        (b'{"messages": "a", "files": ["notes.txt"]}', "$.files[0]"),
    ],
    ids=range(10),
)
async def test_a_bad_body_is_named(owner, data, complaint):
    status, body = await owner.send("POST", "/sessions/s/turns", data=data)
    assert status == 400
    assert complaint in body["error"]["message"]


async def test_wrong_addresses(owner):
    wrong = {"/nothing": 404, "/explain": 405, "/sessions?limit=-1": 400, "/sessions/a%00": 400}
    wrong |= {f"/sessions/{'x' * 600}": 400, "/page/..%2Fapp.py": 404}
    wrong |= {f"/sessions?{query}": 400 for query in ("after=s", "since=soon")}
    assert {path: (await owner.send("GET", path))[0] for path in wrong} == wrong


@pytest.mark.parametrize("name", ["", "a\0", "x" * 513], ids=["empty", "NUL", "long"])
async def test_an_id_or_state_key_that_cannot_be_stored_is_the_callers_mistake(owner, model, name):
    hello, escaped = {"messages": [{"role": "user", "content": "hello"}]}, quote(name)
    requests = [
        ("POST", f"/sessions/{escaped}/turns", hello),
        ("POST", f"/sessions/s/turns?user_id={escaped}", hello),
        ("POST", "/sessions/s/turns", hello | {"state": {name: 1}}),
        ("GET", f"/sessions?user_id={escaped}"),
        ("DELETE", f"/sessions/s?user_id={escaped}"),
        ("POST", "/explain", {"session_id": name}),
        ("POST", "/welcome", {"session_id": name}),
        ("POST", "/v1/chat/completions", hello | {"user": name}),
        ("POST", "/v1/chat/completions", hello, {"x-session-id": name.replace("a\0", "")}),
        ("POST", "/agui", {"threadId": name, "runId": "1", "messages": []}),
    ]
    for request in requests:
        status, body = await owner.send(*request)
        assert (status, "cannot be used" in body["error"]["message"]) == (400, True), request
    assert not model.requests


async def test_the_description_matches_the_api(owner):
    description = await owner.get("/openapi.json")
    assert {"/v1/chat/completions", "/agui", "/health", "/explain"} < description["paths"].keys()
    operations = [o for methods in description["paths"].values() for o in methods.values()]
    assert all(operation["summary"] for operation in operations)
    assert len({operation["operationId"] for operation in operations}) == len(operations)

    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": description["components"]})

    await owner.turn("s", "hello")
    for path, methods in description["paths"].items():
        if "get" in methods:
            check(await owner.get(path.replace("{id}", "s")), methods["get"]["responses"]["200"])
    with pytest.raises(jsonschema.ValidationError):
        check({"mesages": "a"}, description["paths"]["/sessions/{id}/turns"]["post"]["requestBody"])


async def test_it_can_be_mounted(model, effects):
    app = Starlette(routes=[Mount("/help/desk", shop_server(model, effects))])
    async with serving(app) as owner:
        owner.url += "/help/desk"
        assert text_of(await owner.turn("s", "hello")) == "You said: hello"
        assert (await owner.get("/openapi.json"))["servers"] == [{"url": "/help/desk"}]
