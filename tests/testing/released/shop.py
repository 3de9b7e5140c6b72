from dataclasses import dataclass

from cuecard import Agent, tool
from cuecard.models import ModelSettings


def price(tea: str, grams: int = 100) -> dict:
    """The price of a tea.

    Args:
        tea: Its name.
    """
    return {"price": grams / 20}


def stock(tea: str) -> int:
    raise RuntimeError("The warehouse is offline.")


@tool
def tier(customer: str) -> str:
    return "gold"


async def look_up(ctx):
    ctx.state["tier"] = await ctx.call_tool(tier, {"customer": ctx.state["customer"]})


@dataclass
class Invoice:
    total: float
    note: str | None = None


billing = Agent("billing", "You write invoices.", "Invoices", output_type=Invoice)
agent = Agent(
    "desk",
    "You sell tea to {customer}.\nNever give discounts.\nThe pin is {temp:pin}.",
    tools=[price, stock],
    sub_agents=[billing],
    before_reasoning=look_up,
    guidance=lambda ctx: f"They are a {ctx.state['tier']} member.",
    memory=lambda ctx: "They like sencha.",
    settings=ModelSettings(temperature=0.2),
)
planner = Agent("planner", "You make tea.", planning=True)
