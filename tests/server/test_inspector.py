"""The page, in Chromium."""

import asyncio
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from cuecard import Agent, Runner, load_agent, tool
from cuecard.server import Server
from cuecard.server.reloading import Reloader
from cuecard.sessions import InMemorySessionService
from cuecard.testing import ScriptedModel, call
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
expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    """Fails its test on any script error, or anything that the page's policy had to block."""
    if not (chromium := shutil.which("chromium")):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("Chromium is not installed (on Debian: apt-get install chromium)")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        errors, page.requests = [], []
        page.on("pageerror", errors.append)
        page.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
        page.on("request", lambda request: page.requests.append(request))
        yield page
        await browser.close()
    assert not errors


async def visit(page, client):
    await page.goto(f"{client.url}/#token={TOKEN}")
    await expect(page.locator("#call h2")).to_contain_text("Next call")


async def say(page, text, *, wait=True):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    if wait:
        await expect(page.locator("#send")).to_have_text("Send")


def from_file(folder, name, model, actions=None):
    shutil.copytree(EXAMPLES, folder / "my agents")
    file, actions = (n and str(folder / "my agents" / n) for n in (name, actions))
    store = InMemorySessionService()

    def load():
        return Runner(load_agent(file, actions=actions), model=model, session_service=store)

    return Server(Reloader(load, file, actions), token=TOKEN), Path(file)


async def test_an_order_is_cancelled_and_saved_as_a_scenario(page, tmp_path):
    steps = [call("orders"), call("find", order_id="A-1001"), "It is being packed."]
    model = ScriptedModel([*steps, call("orders"), call("cancel"), "It is cancelled."])
    server, _ = from_file(tmp_path, "orders.agent", model, "orders_actions.py")
    active = page.locator(".topic[aria-current=true]")
    async with serving(server) as owner:
        await visit(page, owner)
        await expect(page.get_by_role("log")).to_contain_text("Welcome to Fernleaf")
        await expect(active).to_have_text("router")

        await say(page, "Where is A-1001?")
        await expect(active).to_have_text("orders")
        await expect(page.locator("#state .changed").first).to_contain_text("A-1001")
        await expect(page.locator(".diff .added").first).to_contain_text("A-1001 is packing")
        await expect(page.locator(".diff .removed").first).to_contain_text("Ask for the order")
        await expect(page.locator("article h4").first).to_contain_text("orders.agent:5")
        shown = await page.locator("article pre").all_text_contents()
        assert "\n\n".join(shown) == model.requests[-1].system

        await page.locator(".chip[aria-pressed=true]").press("Home")
        await expect(page.locator("#call h2")).to_have_text("Call 1 · router")
        await page.keyboard.press("ArrowRight")
        await expect(page.locator(".chip:focus")).to_contain_text("2 · turn 1")

        await say(page, "Cancel it.")
        await page.reload()  # the question, like the session, is the server's to remember
        await page.get_by_role("button", name="Approve").press("Enter")
        await expect(page.locator(".said").last).to_have_text("It is cancelled.")
        await expect(active).to_have_text("cancelled")

        async with page.expect_download() as download:
            await page.get_by_role("button", name="Save as scenario").click()
        saved = await download.value
        await saved.save_as(scenario := tmp_path / saved.suggested_filename)
    assert "Cancel it." in scenario.read_text()
    done = await asyncio.to_thread(cuecard, "test", scenario)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_an_edit_reloads_and_a_broken_one_keeps_the_last_good_version(page, tmp_path, model):
    server, file = from_file(tmp_path, "personas.agent", model)
    good = file.read_text().replace("friendly companion", "ship's cook")
    async with serving(server) as owner:
        await visit(page, owner)
        await page.get_by_role("button", name="general").click()
        file.write_text(good)
        await expect(page.locator("#call")).to_contain_text("ship's cook")
        file.write_text(good.replace("@subagent.creative", "@subagent.creativ"))
        await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"agent:\d+.*creativ"))
        await say(page, "CALL general {}")
        assert "ship's cook" in model.requests[-1].system
        file.write_text(good)
        await expect(page.get_by_role("alert")).to_be_hidden()


async def test_streaming_stopping_denying_failing_and_past_sessions(page, owner, model, effects):
    await owner.customer("ada").turn("s", "Ada's question")
    await visit(page, owner)
    await say(page, "HOLD", wait=False)
    await expect(page.locator(".said").last).to_have_text("You said")
    await page.get_by_role("button", name="Stop").click()
    await until(lambda: not model.open)
    await expect(page.locator(".said").last).to_have_text("You said [interrupted]")

    await say(page, 'CALL refund {"amount": 5}')
    await page.get_by_role("button", name="Deny").click()
    await expect(page.locator(".tool .tag")).to_have_text("denied")
    await expect(page.locator("#send")).to_have_text("Send")
    await expect(page.locator(".cache")).to_contain_text("60%")
    assert effects == []

    await say(page, "FAIL")
    await expect(page.locator("#log .error")).to_contain_text("key was refused")
    await expect(page.get_by_label("Message")).to_have_value("FAIL")

    await page.get_by_role("button", name="Sessions").click()
    await page.get_by_role("button", name="Ada's question").click()
    await expect(page.locator(".said").last).to_have_text("You said: Ada's question")


async def test_missing_state_can_be_set_and_the_plan_is_live(page):
    items = [{"id": 1, "title": "Look it up", "status": "in-progress"}]
    model = ScriptedModel(
        [call("manage_todo_list", operation="write", todoList=items), call("wait")]
    )

    async def wait() -> None:
        """Never ends."""
        await asyncio.Event().wait()

    agent = Agent("planner", "Help {name}.", planning=True, tools=[wait], model=model)
    async with serving(Server(agent, token=TOKEN)) as owner:
        await visit(page, owner)
        await expect(page.locator("#call .error")).to_contain_text("name")
        await page.get_by_label("State key").fill("name")
        await page.get_by_label("State value").fill("Ada")
        await page.keyboard.press("Enter")
        await expect(page.locator("#call")).to_contain_text("Help Ada.")
        await say(page, "Go", wait=False)
        await expect(page.locator("#plan .in-progress")).to_have_text("Look it up")
        await expect(page.locator(".tool .tag")).to_have_text("running")
        await page.keyboard.press("Escape")
        await expect(page.locator(".tool .tag")).to_have_text("interrupted")


async def test_a_tool_that_a_hook_calls_stays_in_the_chat(page, model):
    def look_up() -> str:
        """Find the customer."""
        return "gold"

    def note() -> str:
        """Note the visit."""
        return "noted"

    agent = Agent(
        "a",
        model=model,
        before_reasoning=lambda ctx: ctx.call_tool(tool(look_up)),
        after_reasoning=lambda ctx: ctx.call_tool(tool(note)),
    )
    async with serving(Server(agent, token=TOKEN)) as owner:
        await visit(page, owner)
        rows = []
        for text in ("one", "two"):
            await say(page, text)
            rows += [text, "gold", f"You said: {text}", "noted"]
        await page.get_by_role("button", name="New session", exact=True).click()
        await expect(page.locator(".tool")).to_have_count(0)
        await page.get_by_role("button", name="Sessions").click()
        await page.get_by_role("button", name="one").click()
        await expect(page.locator(".said, .tool pre:last-child")).to_have_text(rows)


async def test_a_person_answers_a_customer_and_hands_back(page, owner, ada):
    await ada.turn("s", "CALL escalate {}")
    await visit(page, owner)
    await page.get_by_role("button", name="Sessions").click()
    await page.get_by_role("button", name="CALL escalate").click()
    await expect(page.get_by_role("group", name="Handover")).to_be_visible()
    await ada.turn("s", "anyone?")
    await expect(page.locator(".said").last).to_have_text("anyone?")
    await say(page, "I am here.")
    await expect(page.locator(".said:not(.user)")).to_have_text("I am here.")
    await page.get_by_role("button", name="Hand back").press("Enter")
    await expect(page.get_by_role("group", name="Handover")).to_be_hidden()
    await ada.turn("s", "thanks")
    assert (await ada.said("s"))[1:] == ["anyone?", "I am here.", "thanks", "You said: thanks"]


async def test_text_is_never_markup_and_the_token_is_in_no_address(page, model, effects):
    agent = shop(effects, welcome=MARKUP)
    async with serving(shop_server(model, effects, agent=agent)) as owner:
        await visit(page, owner)
        for text in (MARKUP, remember("cart", MARKUP), remember(MARKUP, "1")):
            await say(page, text)
        await page.get_by_role("button", name="Sessions").click()
        for place in ("#log", "#call", "#state", "#list"):
            await expect(page.locator(place)).to_contain_text("<img src=x")
        await expect(page.locator("#made")).to_have_count(0)
        assert TOKEN not in page.url
        for request in page.requests:
            assert request.url.startswith(owner.url)
            assert TOKEN not in request.url.partition("#")[0]
            assert not request.headers.get("referer")


async def test_without_the_token_it_asks_and_a_narrow_window_shows_one_pane(page, owner):
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto(owner.url)
    for token, shown in (("wrong", "That token was not accepted"), (TOKEN, "Say something")):
        await page.get_by_label("Token", exact=True).fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
    await say(page, "word" * 100)
    panes = {"Chat": "#chat", "Prompt": "#prompt", "Topics and state": "#agent"}
    for name, pane in panes.items():
        await page.get_by_role("button", name=name, exact=True).click()
        assert [p for p in panes.values() if await page.locator(p).is_visible()] == [pane]
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
