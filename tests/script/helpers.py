from pathlib import Path
from textwrap import indent

from cuecard.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLES = {"string": "x", "number": 1, "integer": 1, "boolean": True, "object": {}, "array": []}


def call_with_samples(tool):
    properties = tool.parameters["properties"]
    return call(tool.name, **{name: SAMPLES[each["type"]] for name, each in properties.items()})


def offered(request):
    return [tool.name for tool in request.offered]


async def state_of(runner, session_id="s"):
    session = await runner.session_service.get_session(
        app_name=runner.app_name, user_id=None, session_id=session_id
    )
    return dict(session.state)


def agentforce(instructions="| Help.", tools="", other="| Other.", variables=""):
    """A script that Salesforce accepts, with these parts."""
    offered = "        actions:\n" + indent(tools, " " * 12) if tools else ""
    return f"""\
system:
    instructions: "Help."
config:
    developer_name: "Desk"
variables:
    a: mutable boolean = True
        visibility: "External"
    b: mutable boolean = False
        visibility: "External"
    n: mutable number = 0
        visibility: "External"
{indent(variables, "    ")}
start_agent main:
    description: "Main"
    actions:
        act:
            description: "Act"
            target: "flow://Act"
            inputs:
                size: number
                    is_required: False
            outputs:
                ok: boolean
    reasoning:
        instructions: ->
{indent(instructions, " " * 12)}
{offered}
subagent other:
    description: "Other"
    reasoning:
        instructions: ->
{indent(other, " " * 12)}
"""
