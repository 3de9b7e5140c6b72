"""A small project on disk, and scenarios run against it."""

import asyncio
import shutil
from pathlib import Path
from textwrap import dedent

import yaml

from cuecard.testing import Suite

EXAMPLES = Path(__file__).parents[2] / "examples"
AGENT = """\
name: desk
instruction: |
  You sell tea to {customer?}.
  Never give discounts.
tools:
  - tools.py:price
  - tools.py:verify
  - tools.py:leave
  - tools.py:fetch_person
  - {function: "tools.py:refund", when: "tools.py:verified", confirm: true}
sub_agents:
  - {name: billing, instruction: You explain invoices., description: Invoices}
"""
TOOLS = '''\
from pathlib import Path

def ran(name):
    with Path(__file__).with_name("ran.txt").open("a") as log:
        log.write(name + "\\n")

def price(tea: str, grams: int = 100) -> dict:
    """The price of a tea."""
    ran("price")
    return {"price": grams / 20}

def verify(ctx) -> str:
    ran("verify")
    ctx.state["verified"] = True
    return "verified"

def verified(ctx):
    return ctx.state.get("verified")

def refund(amount: float) -> str:
    ran("refund")
    return "refunded"

def leave(ctx):
    ctx.end_session()

def fetch_person(ctx):
    ctx.escalate()
'''


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.write("agent.yaml", AGENT)
        self.write("tools.py", TOOLS)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text), encoding="utf-8")
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text(encoding="utf-8")
        assert old in text
        self.write(name, text.replace(old, new))

    def copy(self, *examples):
        for name in examples:
            shutil.copy(EXAMPLES / name, self.folder)

    def scenario(self, *turns, **keys):
        keys = {"agent": "agent.yaml", **keys} | ({"turns": list(turns)} if turns else {})
        self.write("a.scenario.yaml", yaml.safe_dump(keys, sort_keys=False))

    def run(self, **settings):
        return asyncio.run(Suite(**settings).run(self.folder))

    def result(self, *turns, **keys):
        self.scenario(*turns, **keys)
        (result,) = self.run().results
        return result

    @property
    def ran(self):
        """The real tools that ran."""
        log = self.folder / "ran.txt"
        return log.read_text().split() if log.exists() else []


def turn(*model, user="Hi", expect=None, **keys):
    return {"user": user, "model": list(model), **keys} | ({"expect": expect} if expect else {})


def calls(name, **arguments):
    return {"call": name, "with": arguments}


GATE = """\
system:
    instructions: "You guard a club."
config:
    developer_name: "gate"
variables:
    who: mutable string = "nobody"
    is_member: mutable boolean = False
start_agent door:
    description: "The door"
    actions:
        look_up:
            description: "Is this a member?"
            inputs:
                who: string
            outputs:
                found: boolean
            target: "flow://LookUp"
    reasoning:
        instructions: ->
            run @actions.look_up
                with who = @variables.who
                set @variables.is_member = @outputs.found
            if @variables.is_member:
                transition to @topic.members
            | Turn them away.
topic members:
    description: "Inside"
    reasoning:
        instructions: ->
            | Welcome {!@variables.who}.
"""
