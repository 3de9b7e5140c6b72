"""The agent of `server_load.py --shared`, whose tool counts its calls in state that all share."""

from workload import INSTRUCTION, MODEL, TOOLS

from cuecard import Agent, ToolContext


async def find_order(key: str, limit: int, ctx: ToolContext) -> str:
    """Look up order records in the shop database."""
    await ctx.update(f"app:{key.partition('-')[0]}", lambda count: count + 1, default=0)
    return await TOOLS[0](key, limit)


agent = Agent("support", INSTRUCTION, tools=[find_order, *TOOLS[1:]], model=f"openai-chat:{MODEL}")
