"""How long the inspector takes to show a one-word answer, against the API, as a session grows.

    python benchmarks/inspector.py [--turns 10 150 1000]

It needs Playwright and Chromium. The server is a process of its own, on SQLite, and its model
answers at once. Times in the browser are from Enter to the next frame that has the answer, and to
the moment when the stored turn is on the page and Send works again.
"""

import argparse
import asyncio
import multiprocessing
import shutil
import tempfile
import time
from statistics import median

import aiohttp
from playwright.async_api import async_playwright

from cuecard import Agent, Runner
from cuecard.server import Server
from cuecard.server.process import run
from cuecard.sessions import SqliteSessionService
from cuecard.testing import ScriptedModel

TOKEN = "the-benchmarks-own-token"
SAMPLES = 9
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
TIMED = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    const [box, send] = ["message", "send"].map((id) => document.getElementById(id));
    const answers = () => document.querySelectorAll(".said.agent").length;
    const [before, start] = [answers(), performance.now()];
    box.value = "Go on";
    box.dispatchEvent(new Event("input"));
    box.form.requestSubmit();
    while (answers() === before) await frame();
    const shown = performance.now() - start;
    while (send.disabled) await frame();
    return [shown, performance.now() - start];
}"""


def serve(folder, sizes, ready):
    policy = "\n".join(f"Rule {number}: be exact about the order." for number in range(100))
    model = ScriptedModel(["Yes."] * 100_000)
    agent = Agent("desk", policy, guidance="The ticket is {ticket}.", model=model)
    runner = Runner(agent, session_service=SqliteSessionService(f"{folder}/sessions.db"))

    async def fill():
        for size in sizes:
            for turn in range(size):
                await runner.run(f"Question {turn}", session_id=f"s{size}", state={"ticket": turn})
                model.requests.clear()

    asyncio.run(fill())
    run(Server(runner, token=TOKEN), "127.0.0.1", 0, 1, ready.put)


async def measure(url, sizes):
    headers = {"authorization": f"Bearer {TOKEN}"}
    async with async_playwright() as playwright, aiohttp.ClientSession(headers=headers) as http:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[*OFFLINE, "--disable-gpu"]
        )
        print("turns  API ms  shown ms  stored ms  opened ms")
        for size in sizes:
            api, in_page = [], []
            for _ in range(SAMPLES):
                start = time.perf_counter()
                reply = await http.post(f"{url}/sessions/s{size}/turns", json={"messages": "Go on"})
                await reply.read()
                api.append(1000 * (time.perf_counter() - start))
            page = await browser.new_page()
            await page.goto(f"{url}/#token={TOKEN}&session=s{size}")
            await page.wait_for_selector("#stored .chip")
            opened = await page.evaluate("performance.now()")
            for _ in range(SAMPLES):
                await asyncio.sleep(0.5)
                in_page.append(await page.evaluate(TIMED))
            shown, stored = map(median, zip(*in_page, strict=True))
            print(f"{size:5}  {median(api):6.0f}  {shown:8.0f}  {stored:9.0f}  {opened:9.0f}")
            await page.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 150, 1000])
    turns, addresses = parser.parse_args().turns, multiprocessing.Queue()
    with tempfile.TemporaryDirectory() as temporary:
        server = multiprocessing.Process(target=serve, args=(temporary, turns, addresses))
        server.start()
        try:
            asyncio.run(measure(addresses.get(timeout=600), turns))
        finally:
            server.terminate()
            server.join()
