"""A provider, a tool or an MCP server goes wrong under the real command."""

import json
import random
import sys

import pytest

from tests.faults.helpers import continues, failed
from tests.faults.provider import HEAD, chunk, forever, hang_up, provider, reset, stall
from tests.loopback import Call

NOISE = random.Random(1).randbytes(5000)
FAULTS = {
    "silent": (b"", stall, "sent nothing for"),
    "stalls": (HEAD + chunk("Half"), stall, "sent nothing for"),
    "resets": (b"", reset, "broke"),
    "hangs up": (HEAD + chunk("Half"), hang_up, "cut short"),
    "no HTTP": (NOISE, hang_up, "broke"),
    "no JSON": (HEAD + b"data: \x1b[2J\xff{\n\n", hang_up, "makes no sense"),
    "never stops": (HEAD, forever(b"x" * 2**20), "past 128 MiB"),
}
TOOLS = """
    import time

    def flood():
        return "x" * 10**8

    def hang():
        time.sleep(3600)
"""
MORTAL = """
    import os
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("mortal")

    @server.tool()
    def act(die: bool) -> str:
        return os._exit(3) if die else "Alive."

    server.run()
"""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_provider_fails_the_turn_and_leaves_the_session_as_it_was(
    cli, server, write, fault
):
    start, end, cause = FAULTS[fault]
    agent = write("a.yaml", f"settings: {{retries: 0, timeout: {0.2 if end is stall else 60}}}")
    cli("run", "First", "--session", "s")
    with provider(start, end) as env:
        failed(server.cuecard("run", "Lost", "-a", agent, "--session", "s", env=env), cause)
    cli("run", "Next", "--session", "s")
    assert (server.said("user"), server.said("assistant")) == (["First", "Next"], ["Fine."])


def test_a_tool_that_hangs_and_one_that_returns_100_mb(server, write):
    write("tools.py", TOOLS)
    agent = write("a.yaml", "tools: [tools.py:flood, {function: tools.py:hang, timeout: 0.2}]")
    server.replies.append([Call("flood"), Call("hang")])
    done = server.cuecard("run", "Go", "-a", agent, "--session", "s")
    assert (done.returncode, done.stdout) == (0, "Fine.\n")
    assert continues(server) == ["Go", "Next"]
    flood, hang = server.said("tool")
    assert flood == "x" * 200_000 + "\n[99,800,000 more characters were cut]"
    assert "may have had effects" in hang


def test_an_mcp_server_that_dies_is_started_again(server, write):
    entry = {"command": sys.executable, "args": [write("mortal.py", MORTAL)]}
    agent = write("a.yaml", json.dumps({"mcp_servers": {"mortal": entry}}))
    server.replies += Call("act", die=True), Call("act", die=False)
    done = server.cuecard("run", "Go", "-a", agent)
    assert (done.returncode, done.stdout) == (0, "Fine.\n")
    died, lived = server.said("tool")
    assert ("may have had effects" in died, lived) == (True, "Alive.")
