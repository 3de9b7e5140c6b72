"""Real `cuecard serve` processes."""

import asyncio
import os
from asyncio.subprocess import PIPE
from contextlib import suppress

from tests.loopback import CUECARD

SHOP = '''
from cuecard import Agent, ToolContext, tool

def count(key: str, ctx: ToolContext) -> int:
    """Count a visit."""
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    ctx.state[f"app:{key}"] = True
    return ctx.state["count"]

def refund(amount: int, ctx: ToolContext) -> str:
    """Pay money back."""
    ctx.state["refunded"] = ctx.state.get("refunded", 0) + amount
    return "paid"

def get_help(ctx: ToolContext) -> None:
    """Ask for a person."""
    ctx.escalate()

tools = [count, get_help, tool(refund, confirm=True)]
agent = Agent("shop", "Serve {name?}.", tools=tools, welcome="Hi!")
'''


class Servers:
    """Kills whatever it started, on the way out."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.agent = folder / "shop.py"
        self.agent.write_text(SHOP)

    async def start(self, *arguments, env):
        """The process, with its `link`, its `url`, and its standard error's file as `log`."""
        log = self.folder / f"server-{len(self.started)}.log"
        command = [*CUECARD, "serve", "--port", "0", *map(str, arguments or [self.agent])]
        with log.open("wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *command, env=os.environ | env, stdout=PIPE, stderr=errors
            )
        self.started.append(process)
        process.link, process.log = (await process.stdout.readline()).decode().strip(), log
        assert process.link, log.read_text()
        process.url = process.link.partition("#")[0].rstrip("/")
        return process

    async def close(self):
        for process in self.started:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
