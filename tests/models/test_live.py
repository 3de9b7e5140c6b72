"""A smoke test against each real provider whose key is set. It costs a few cents."""

import json

import pytest

from cuecard.core.messages import ToolResult, ToolSpec
from cuecard.models import resolve_model
from cuecard.models.names import DEFAULTS
from tests.models.helpers import PARAMETERS, ask, turn

SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}


@pytest.mark.parametrize(
    ("variable", "name"), [*DEFAULTS.items(), ("OPENAI_API_KEY", "openai-chat:gpt-4o-mini")]
)
async def test_live(outer_environment, monkeypatch, variable, name):
    if not (key := outer_environment.get(variable)):
        pytest.skip(f"{variable} is not set")
    model, history = resolve_model(name), []
    if outer_environment.get(model.url_variable):
        pytest.skip(f"the key is meant for the address in {model.url_variable}")
    monkeypatch.setenv(variable, key)
    tools = [ToolSpec(tool, f"{tool} a ticket.", PARAMETERS) for tool in ("close", "erase")]
    for ticket in ("T-17", "T-42"):
        line = f"The open ticket is {ticket}."
        layout = {"late": line} if await model.takes_late_system() else {"system": line}
        text = "Close the open ticket, then tell me its number."
        hidden = frozenset(["erase"])
        assert ticket in await turn(model, history, text, tools=tools, hidden=hidden, **layout)
    assert {message.name for message in history if isinstance(message, ToolResult)} == {"close"}

    system = model.describe_tools((), SCHEMA)
    text, reply = await ask(model, "Add 2 and 3.", system=system, output_schema=SCHEMA)
    assert json.loads(text) == {"sum": 5} and reply.usage.output > 0
