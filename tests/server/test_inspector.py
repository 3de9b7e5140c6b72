"""The page, in one Chromium. A test waits for what the page shows, and never for a time."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from cuecard import Agent, Runner, ToolContext, tool
from cuecard.cli.options import Options
from cuecard.core.errors import ModelError
from cuecard.runtime.variables import Variable
from cuecard.server import Server
from cuecard.server.inspector import browsing
from cuecard.server.reloading import Reloader
from cuecard.testing import ScriptedModel, call
from cuecard.testing.files import load_cases
from tests.loopback import cuecard
from tests.server.helpers import EXAMPLES, TOKEN, remember, serving, shop, shop_server, until

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = '<img src=x onerror="document.title=1"><b id="made">bold</b>'
LOOK_UP = [call("orders"), call("find", order_id="A-1001"), "It is being packed."]
pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab():
    """One for all tests, since a new one costs a second. Each server is an origin of its own."""
    if not (chromium := shutil.which("chromium")):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("Chromium is not installed (on Debian: apt-get install chromium)")
    async with async_playwright() as playwright:
        args = [*OFFLINE, "--disable-gpu"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=args)
        tab = await browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        tab.on("pageerror", lambda error: tab.errors.append(error))
        tab.on("console", lambda said: "Policy" in said.text and tab.errors.append(said.text))
        tab.on("request", lambda request: tab.seen.append(request))
        yield tab
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(tab):
    """Fails its test on any script error, or anything that the page's policy had to block."""
    tab.errors, tab.seen = [], []
    await tab.set_viewport_size({"width": 1280, "height": 720})
    async with AsyncExitStack() as tab.servers:
        yield tab
        await tab.context.set_offline(False)
        await tab.evaluate("sessionStorage.clear()")  # a later server may get the same port
        await tab.goto("about:blank")
    assert not tab.errors


async def visit(page, server):
    """Serves, and opens the page. Gives the owner's client."""
    owner = await page.servers.enter_async_context(serving(server))
    await page.goto(f"{owner.url}/#token={TOKEN}")
    await expect(page.locator("#call h2")).to_contain_text("Next call")
    return owner


@pytest_asyncio.fixture(loop_scope="module")
async def owner(page, model, effects):
    return await visit(page, shop_server(model, effects))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a copy of the examples."""
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "my agents"))
    return tmp_path / "my agents"


def from_file(name, model, **flags):
    """As `cuecard serve --handover` has it."""
    actions = "orders_actions.py" if name == "orders.agent" else None
    options = Options(agent=name, actions=actions, store="memory", **flags)

    def load():
        return options.runner(model=model, on_escalate=lambda *_: True)

    return Server(Reloader(load, name, actions), token=TOKEN)


def edit(file, old, new):
    assert old in file.read_text()
    file.with_suffix(".new").write_text(file.read_text().replace(old, new))
    file.with_suffix(".new").replace(file)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def idle(page):
    await expect(page.locator("#send")).to_be_enabled()


async def say(page, text, *, wait=True):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    if wait:
        await idle(page)


async def set_state(page, key, value):
    await page.get_by_label("State key").fill(key)
    await page.get_by_label("State value").fill(value)
    await page.keyboard.press("Enter")


async def open_session(page, words):
    await button(page, "Sessions").click()
    await page.locator("#list button", has_text=words).click()
    await idle(page)


async def saved(page, name, folder):
    async with page.expect_download() as download:
        await button(page, name).click()
    file = await download.value
    await file.save_as(path := folder / file.suggested_filename)
    return path


async def passes(scenario):
    done = await asyncio.to_thread(cuecard, "test", scenario)
    assert done.returncode == 0, scenario.read_text() + done.stdout + done.stderr


def last_said(page):
    return page.locator("#log .said > p").last


# Prompts and edits


async def test_an_order_is_cancelled_and_saved_as_a_scenario(page, folder):
    model = ScriptedModel([*LOOK_UP, call("orders"), call("cancel"), "It is cancelled."])
    active = page.locator(".topic[aria-current=true]")
    await visit(page, from_file("orders.agent", model))
    await expect(page.get_by_role("log")).to_contain_text("Welcome to Fernleaf")
    await expect(active).to_have_text("router")

    await say(page, "Where is A-1001?")
    await expect(active).to_have_text("orders")
    await expect(page.locator("#state .changed").first).to_contain_text("A-1001")
    await expect(page.locator(".diff .added").first).to_contain_text("A-1001 is packing")
    shown = await page.locator(".numbered span").all_text_contents()
    assert shown == [line for line in model.requests[-1].system.split("\n") if line]

    await page.locator(".chip[aria-pressed=true]").press("Home")
    await expect(page.locator("#call h2")).to_have_text("Call 1 · router")
    await page.keyboard.press("ArrowRight")
    await expect(page.locator(".chip:focus")).to_contain_text("2 · turn 1")

    await say(page, "Cancel it.")
    await page.reload()  # the question, like the session, is the server's to remember
    await button(page, "Approve").press("Enter")
    await expect(last_said(page)).to_have_text("It is cancelled.")
    await expect(active).to_have_text("cancelled")
    await passes(await saved(page, "Save as scenario", folder))


async def test_each_change_cites_its_own_line_and_tools_count(page, folder):
    again = [call("orders"), "Yes."]
    model = ScriptedModel([call("orders"), call("find", order_id="A-1003"), "Packing.", *again])
    await visit(page, from_file("orders.agent", model))
    await say(page, "Where is A-1003?")
    places = [f"orders.agent:{line}" for line in (64, 66, 68)]
    await expect(page.locator(".diff .place")).to_have_text(places)
    await expect(page.locator(".numbered .new").last).to_have_attribute("data-line", "68")
    await page.locator(".spec", has_text="Look up an order by its number").click()
    await expect(page.get_by_text("The order number, such as A-1001")).to_be_visible()

    await page.locator(".chip", has_text="2 · turn 1").click()  # the topic's first call
    await expect(page.locator(".diff .added", has_text="find: Look up")).to_be_visible()
    await expect(page.locator(".diff .removed", has_text="orders: Where is")).to_be_visible()

    edit(folder / "orders.agent", "Look up an order", "Fetch an order")
    await say(page, "Sure?")
    await expect(page.locator("#call h2")).to_have_text("Call 5 · orders")
    await expect(page.locator(".diff mark")).to_have_text(["Look up", "Fetch"])


async def test_the_schema_the_settings_and_the_cache_show(page, folder, model):
    (file := folder / "a.yaml").write_text("name: a\ninstruction: It is {now}. " + "Rule. " * 2000)
    await visit(page, from_file("a.yaml", model))
    for now in ("noon", "night"):
        await set_state(page, "now", now)
        await say(page, "Hello")
    await expect(page.locator(".cache")).to_contain_text("60%")
    await expect(page.locator(".why")).to_contain_text(re.compile(r"\{now\}.*a\.yaml:2.*guidance"))
    await page.locator(".chip", has_text="cache").click()
    await expect(page.locator(".advice").first).to_contain_text(re.compile(r"tokens.*\{now\}"))

    (folder / "shape.py").write_text("import msgspec\nclass Answer(msgspec.Struct):\n    n: int\n")
    more = "settings: {temperature: 0.5}\noutput_type: shape.py:Answer"
    edit(file, "name: a", f"name: a\n{more}")
    await expect(page.locator(".diff .tag")).to_have_text(["schema", "schema", "setting"])
    await expect(page.locator(".diff")).to_contain_text("temperature: 0.5")


async def test_an_edit_shows_its_topics_and_warnings_and_may_be_broken(page, folder):
    model, file = ScriptedModel(LOOK_UP), folder / "orders.agent"
    await visit(page, from_file("orders.agent", model))
    await say(page, "Where is A-1001?")
    edit(file, "cancel_limit: number = 200", "cancel_limit: number = 20")
    await expect(page.locator("#state div", has_text="cancel_limit")).to_have_text("cancel_limit20")
    await expect(page.locator(".topic.affected")).to_have_text(["orders"])
    await expect(page.locator(".diff .added")).to_contain_text("Only a person can cancel")

    edit(file, "Only a person", "Only {!@variables.status} or @variables.total or a person")
    await expect(page.locator("#warnings p").first).to_contain_text("orders.agent:68")
    edit(file, "@subagent.cancelled", "@subagent.canceled")
    await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"agent:\d+.*canceled"))
    assert "Where is A-1001?" in (await saved(page, "Save as scenario", folder)).read_text()
    edit(file, "@subagent.canceled", "@subagent.cancelled")
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_an_error_clears_when_the_missing_file_is_made(page, folder, model):
    (file := folder / "a.yaml").write_text("name: a\n")
    await visit(page, from_file("a.yaml", model))
    edit(file, "name: a", "name: a\nsub_agents: [team/b.yaml]")
    await expect(page.get_by_role("alert")).to_contain_text("b.yaml")
    (folder / "team").mkdir()
    (folder / "team/b.yaml").write_text("name: b\ndescription: Helps.\n")
    await expect(page.locator(".topic")).to_have_text(["a", "b"])
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_preview_names_what_it_skipped_and_only_ways_taken_are_coloured(page, folder):
    file = folder / "orders.agent"
    run = 'run @actions.find_order\n                with order_id = "A-1002"\n            '
    edit(file, "if @variables.customer_name:", f"{run}if @variables.customer_name:")
    back = "back: @utils.transition to @subagent.router\n            "
    edit(file, "find: @actions", f"{back}find: @actions")
    await visit(page, from_file("orders.agent", ScriptedModel([call("orders"), "Yes."] * 2)))
    await button(page, "orders").click()
    await expect(page.locator("#call .warning")).to_contain_text("left out: find_order")
    for text in ("one", "two"):  # the second begins at the router again, without taking a way
        await say(page, text)
    await expect(page.locator("[data-way='orders router']")).to_be_attached()
    await expect(page.locator(".taken[data-way]")).to_have_attribute("data-way", "router orders")
    await page.reload()
    await expect(page.locator(".tool summary")).to_contain_text(["find_orderby code"] * 2)


async def test_a_planned_session_with_a_failed_turn_is_saved(page, folder):
    (folder / "a.yaml").write_text("name: a\ninstruction: Help.\n")
    items = [{"id": 1, "title": "Look", "status": "completed", "evidence": "Seen."}]
    plan = call("manage_todo_list", operation="write", todoList=items)
    model = ScriptedModel([plan, "Done.", ModelError("")])
    await visit(page, from_file("a.yaml", model, planning=True))
    await say(page, "Go")
    await expect(page.locator("#plan .completed")).to_contain_text("Look")
    await say(page, "Again")
    await expect(page.locator("#log .error").first).to_contain_text("The turn failed: ModelError")
    await passes(await saved(page, "Save as scenario", folder))


# Operators


async def test_a_handover_appears_and_a_message_goes_only_as_whose_it_is(page, owner):
    ada, message, whose = owner.customer("ada"), page.get_by_label("Message"), "#whose"
    await ada.turn("s", "Ada's question")
    await open_session(page, "Ada's question")
    await expect(page.locator(whose)).to_have_text("You write as the user ada")
    await message.fill("I am here.")
    await ada.turn("s", "CALL escalate {}")
    await expect(page.get_by_role("group", name="Handover")).to_be_visible()
    await message.press("Enter")  # it was begun as the user's
    await expect(page.locator("#log .error")).to_contain_text("now with a person")
    await expect(message).to_have_value("I am here.")
    await expect(page.locator(whose)).to_have_text("You reply as a person, to the user ada")
    await message.press("Enter")
    await expect(page.locator(".said.person:not(.unsure) p")).to_have_text("I am here.")
    await ada.turn("s", "Good.")
    await expect(last_said(page)).to_have_text("Good.")

    await message.fill("One more thing.")
    await owner.send("POST", "/sessions/s/human?user_id=ada", {"hand_back": True})
    await message.press("Enter")
    await expect(page.locator("#log .error")).to_contain_text("not been handed to a person")
    await expect(message).to_have_value("One more thing.")
    await expect(page.get_by_role("group", name="Handover")).to_be_hidden()
    assert (await ada.get("/sessions/s"))["messages"][3:] == [
        {"role": "assistant", "text": "I am here."},
        {"role": "user", "text": "Good."},
    ]

    await owner.customer("bo").turn("s", "Bo's question")
    await open_session(page, "Bo's question")
    await expect(message).to_have_value("")
    await open_session(page, "Ada's question")
    await expect(message).to_have_value("One more thing.")


async def test_after_a_hand_back_the_agent_starts_at_the_top(page, folder):
    model = ScriptedModel([call("person"), call("hand_over"), *LOOK_UP])
    await visit(page, from_file("orders.agent", model))
    await say(page, "A person, please.")
    await button(page, "Hand back to the agent").click()
    await expect(page.locator(".topic[aria-current=true]")).to_have_text("router")
    await say(page, "Where is A-1001?")
    assert model.requests[2].agent == "router"
    assert "person'" not in model.requests[2].system + model.requests[2].late


async def test_sessions_have_ids_users_marks_search_and_pages(page, owner, monkeypatch):
    monkeypatch.setattr(browsing, "SESSIONS", 2)
    await owner.customer("ada").turn("first", "CALL escalate {}")
    await owner.customer("bo").turn("second", 'CALL refund {"amount": 5}')
    await owner.customer("cy").turn("third", "My teapot")
    ids = page.locator("#list code")
    await button(page, "Sessions").click()
    await expect(ids).to_have_text(["third", "second"])
    await button(page, "Show older sessions").click()
    await expect(page.locator("#list bdi")).to_have_text(["cy", "bo", "ada"])
    marks = ["waits for your approval", "waits for a person"]
    await expect(page.locator("#list .tag")).to_have_text(marks)
    for search, found in (("TEAPOT", "third"), ("bo", "second"), ("third", "third")):
        await page.get_by_label("Search").fill(search)
        await expect(ids).to_have_text([found])
    await page.get_by_label("Search").fill("")
    await page.get_by_label("Only those that wait").check()
    await expect(ids).to_have_text(["second", "first"])

    await ids.last.click()
    await expect(page.locator("#which")).to_have_text("first · ada")
    await page.goto(f"{owner.url}/#token={TOKEN}")
    await expect(page).to_have_url(f"{owner.url}/#session=first&user=ada")
    await expect(page.get_by_role("group", name="Handover")).to_be_visible()


# What is pending, and what fails


async def test_with_the_server_gone_the_text_and_the_card_come_back(page, owner, effects):
    await say(page, 'CALL refund {"amount": 5}')
    await page.context.set_offline(True)
    await button(page, "Approve").click()
    await expect(page.locator("#log .error")).to_have_text("Not sent. The server does not answer.")
    await expect(page.locator(".tool .tag")).to_have_text("waiting")
    await set_state(page, "name", "Ada")
    await say(page, "Hello?")
    await expect(page.get_by_label("Message")).to_have_value("Hello?")
    await expect(page.locator(".said.user")).to_have_count(1)
    await expect(page.locator("#state .pending")).to_contain_text("Ada")
    await page.context.set_offline(False)
    await button(page, "Approve").click()
    await expect(page.locator(".tool .tag")).to_have_text("done")
    assert effects == ["refund 5"]


async def test_stopped_failed_and_empty_turns_outlast_a_reload(page, folder):
    async def wait() -> None:
        """Never ends."""
        await asyncio.Event().wait()

    model = ScriptedModel(["Hello.", ModelError("No credit."), "", call("wait")])
    await visit(page, Server(Agent("a", tools=[wait], model=model), token=TOKEN))
    await say(page, "Hi")
    await say(page, "Hi")
    await expect(page.get_by_label("Message")).to_have_value("Hi")
    await say(page, "Anything?")
    await say(page, "Wait", wait=False)
    await expect(page.locator(".tool .tag")).to_have_text("running")
    await page.get_by_label("State key").press("Escape")
    await expect(page.locator(".tool .tag")).to_have_text("interrupted")
    await page.reload()
    await expect(page.locator("#log .note")).to_have_text(
        [
            "The turn failed: No credit.",
            "The model gave an empty reply.",
            "The turn was stopped.",
        ]
    )
    await expect(page.locator(".said.unsure")).to_have_text("Hinot kept")


async def test_a_double_click_neither_approves_twice_nor_stops(page, model, effects):
    two = ScriptedModel([[call("refund", amount=1), call("refund", amount=2)], "Done."])
    await visit(page, shop_server(two, effects))
    await say(page, "Both")
    await page.evaluate("""() => {
        const approve = () => document.querySelector(".approval .primary");
        new MutationObserver((_, observer) => {  // the second click, as the second card comes
            if (!document.querySelector(".approval pre")?.textContent.includes("2")) return;
            observer.disconnect();
            approve().click();
        }).observe(document.body, { childList: true, subtree: true });
        approve().click();
    }""")
    await expect(page.locator(".approval pre")).to_contain_text("2")
    await button(page, "Deny").click()
    await expect(page.locator(".tool .tag")).to_have_text(["done", "denied"])
    assert effects == ["refund 1"]

    await visit(page, shop_server(model, effects))
    await page.get_by_label("Message").fill("HOLD")
    await page.locator("#send").dblclick()
    await expect(last_said(page)).to_have_text("You said")
    model.release.set()
    await expect(last_said(page)).to_have_text("You said: HOLD")


async def test_pending_state_waits_can_be_removed_and_blocks_nothing(page, model):
    child = Agent("greeter", "Greet {name?}.", "Greets.")
    agent = Agent("a", "Count {count}", variables={"count": Variable(int, 0)}, sub_agents=[child])
    await visit(page, Server(Runner(agent, model=model), token=TOKEN))
    await set_state(page, "name", "Bo")
    await expect(page.locator(".topic.affected")).to_have_text(["greeter"])
    await expect(page.locator(".diff ins")).to_have_text("Greet Bo.")
    await button(page, "Remove name").click()
    await expect(page.locator(".pending, .affected")).to_have_count(0)

    await set_state(page, "count", "many")
    await expect(page.locator(".pending.error")).to_contain_text("Will not be sent")
    await say(page, "HOLD", wait=False)
    await expect(last_said(page)).to_have_text("You said")
    await set_state(page, "count", "7")
    model.release.set()
    await idle(page)
    await expect(page.locator(".pending")).to_contain_text("goes with the next message")
    await say(page, "Next")
    await expect(page.locator(".pending")).to_have_count(0)
    assert [re.findall(r"Count (\d)", r.system) for r in model.requests] == [["0"], ["7"]]


async def test_streaming_takes_neither_the_view_nor_the_selection(page, owner, model):
    await say(page, "First " + "word " * 400)
    await say(page, "HOLD", wait=False)
    await expect(page.locator(".chip.running")).to_contain_text("2 · turn 2")
    await expect(last_said(page)).to_have_text("You said")
    await expect(page.locator("#call")).to_contain_text("SECRET rules")
    select = "(p) => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 8)"
    await last_said(page).evaluate(select)
    await page.evaluate("document.getElementById('log').scrollTop = 0")
    chip = page.locator(".chip", has_text="1 · turn 1")
    await chip.dispatch_event("click")
    await chip.focus()
    held = await page.locator(".byline").first.element_handle()
    model.release.set()
    await idle(page)
    await expect(page.locator(".chip.running")).to_have_count(0)
    await expect(page.locator("#call h2")).to_have_text("Call 1 · shop")
    await expect(chip).to_be_focused()
    assert await held.evaluate("node => node.isConnected")
    assert await page.evaluate("getSelection().toString().trim()") == "You said"
    assert await page.evaluate("document.getElementById('log').scrollTop") == 0

    model.release.clear()
    await say(page, "HOLD", wait=False)
    await expect(page.locator(".said.agent").last).to_have_text("You said")
    await button(page, "Stop").click()
    await until(lambda: not model.open)
    await expect(last_said(page)).to_have_text("You said [interrupted]")


# Text, and size


async def test_markdown_is_rendered_and_no_text_is_markup(page, model, effects):
    owner = await visit(page, shop_server(model, effects, agent=shop(effects, welcome=MARKUP)))
    links = "[a](https://a.example) [b](javascript:alert(1)) ![c](https://c.example/x.png)"
    await say(page, f"**Bold** {links}\n\n- one\n- two\n\n|x|\n|-|\n|1|\n\nשלום, Ada!")
    answer = page.locator(".said.agent")
    await expect(answer.locator("strong, li, td")).to_have_text(["Bold", "one", "two", "1"])
    await expect(answer.locator("a")).to_have_text(["a", "[image: c]"])
    await expect(answer.locator("p").last).to_have_css("direction", "rtl")
    await expect(answer.locator("p").first).to_have_css("direction", "ltr")

    for text in (MARKUP, remember("cart", MARKUP), remember(MARKUP, "1")):
        await say(page, text)
    await owner.turn("other", MARKUP)
    await button(page, "Sessions").click()
    for place in ("#log", "#call", "#state", "#list"):
        await expect(page.locator(place)).to_contain_text("<img src=x")
    await expect(page.locator("#made, main img")).to_have_count(0)
    assert TOKEN not in page.url
    for request in page.seen:
        assert request.url.startswith(owner.url)
        assert TOKEN not in request.url.partition("#")[0]
        assert not request.headers.get("referer")


async def test_twenty_topics_and_fifty_variables_fit_a_laptop(page, model):
    topics = [Agent(f"topic_{n}", "Help.", "A topic.") for n in range(20)]
    variables = {f"key_{n}": Variable(str, "") for n in range(50)}

    def store(ctx: ToolContext) -> None:
        """Set the last key."""
        ctx.state["key_49"] = "set"
        ctx.transfer("topic_19")

    agent = Agent("a", sub_agents=topics, variables=variables, tools=[tool(store)], model=model)
    await visit(page, Server(agent, token=TOKEN))
    await say(page, "CALL store {}")
    for wanted in (".topic[aria-current=true]", "#state .changed", "#set", "#composer"):
        await expect(page.locator(wanted)).to_be_in_viewport(ratio=0.9)
    await page.get_by_label("Filter the state").fill("Y_37")
    await expect(page.locator("#state dt")).to_have_text(["key_37"])


async def test_a_long_session_is_read_from_its_end(page, model, effects):
    runner = Runner(shop(effects), model=model)
    for number in range(1, 151):
        await runner.run(f"Question {number}", session_id="long")
    await visit(page, Server(runner, token=TOKEN))
    await open_session(page, "Question 1")
    await expect(page.locator("#stored .chip").last).to_contain_text("150 · turn 150")
    await expect(page.locator(".turn")).to_have_count(browsing.TURNS)
    page.seen.clear()
    await say(page, "Yes")
    await expect(page.locator("#call .heading button")).to_be_visible()  # call 151 is stored
    await expect(page.locator("#call h2")).to_contain_text("Call 151")
    bodies = [await (await r.response()).body() for r in page.seen if r.method == "GET"]
    assert b"Question 149" not in b"".join(bodies)
    assert sum(map(len, bodies)) < 50_000

    await button(page, "Show earlier turns").click()
    await expect(page.locator(".said.user").first).to_have_text("Question 111")
    await page.locator(".byline").first.click()
    await expect(page.locator("#call h2")).to_contain_text("Call 111")


async def test_without_the_token_it_asks_and_a_narrow_window_shows_one_pane(page, model, effects):
    owner = await page.servers.enter_async_context(serving(shop_server(model, effects)))
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto(owner.url)
    for token, shown in (("wrong", "That token was not accepted"), (TOKEN, "Say something")):
        await page.get_by_label("Token", exact=True).fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
    await say(page, "word" * 100)
    panes = {"Chat": "#chat", "Prompt": "#prompt", "Topics and state": "#agent"}
    for name, pane in panes.items():
        await button(page, name).click()
        assert [p for p in panes.values() if await page.locator(p).is_visible()] == [pane]
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


# Try an edit


async def test_an_edit_is_tried_copied_as_a_diff_and_saved_as_a_case(page, folder):
    tried = [call("cancel"), "Soon!", "Ask a person."]
    model = ScriptedModel(["Hello.", *LOOK_UP, *tried])
    owner = await visit(page, from_file("orders.agent", model))
    await say(page, "Hi")
    await say(page, "Where is A-1001?")
    address = f"/sessions/{await page.locator('#which').text_content()}"
    before = await owner.get(address)
    await expect(page.locator("#call h2")).to_have_text("Call 4 · orders")
    await button(page, "Try an edit").click()
    await page.get_by_label("Text of topic").fill("Order A-1001 is packing today.\nBe cheerful.")
    await page.get_by_label("Times").fill("2")
    await button(page, "Ask again").click()
    replies = [r"Original\d+ in.*being packed", r"New 1\d+ in.*cancel \{\}", "New 2.*Soon!"]
    await expect(page.locator(".reply")).to_have_text([*map(re.compile, replies)])
    original, *again = model.requests[3:]
    assert [request.messages for request in again] == [original.messages] * 2
    assert again[0].system == original.system.replace("packing.", "packing today.\nBe cheerful.")

    await button(page, "Copy as diff").click()
    await expect(page.locator("#call .note")).to_contain_text("Copied")
    diff = await page.evaluate("navigator.clipboard.readText()")

    await page.get_by_label("Text of topic").fill("Order A-1001 is packing.")
    await page.locator("summary", has_text="State").click()
    await page.get_by_label("total").fill("900")
    await page.get_by_label("Times").fill("1")
    await button(page, "Ask again").click()
    await expect(page.locator(".reply").nth(1)).to_contain_text("Ask a person.")
    assert (
        model.requests[-1].system
        == f"{original.system}\nOnly a person can cancel an order this large."
    )
    assert [spec.name for spec in model.requests[-1].offered] == ["find", "person"]
    assert await owner.get(address) == before

    case = await saved(page, "Save as case", folder)
    assert re.search(r"history:.*Hi.*Hello\..*user: Where is A-1001", case.read_text(), re.DOTALL)
    [loaded] = load_cases([case])
    assert (loaded.scenario.state, loaded.scenario.turns[0].expect.topic) == (
        {"total": 900},
        "orders",
    )
    subprocess.run(["git", "apply"], input=diff.encode(), check=True)
    lines = "is {!@variables.status} today.\n                | Be cheerful.\n"
    assert lines in (folder / "orders.agent").read_text()
