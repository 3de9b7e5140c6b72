"""The agents of a runner and the ways between them, as data and as a Mermaid chart."""

import re
from typing import Literal

from msgspec import Struct

from cuecard.runtime.runner import Runner
from cuecard.runtime.team import route_branch
from cuecard.tools.base import Tool


class GraphNode(Struct, frozen=True):
    name: str
    description: str
    source: str


class GraphEdge(Struct, frozen=True):
    agent: str
    to: str
    kind: Literal["entry", "transition", "delegation"]
    guarded: bool  # every way along it is a tool that a guard can hide


class Graph(Struct, frozen=True):
    nodes: list[GraphNode]  # the root first
    edges: list[GraphEdge]

    def mermaid(self) -> str:
        ids = {node.name: f"a{index}" for index, node in enumerate(self.nodes)}
        lines = ["flowchart LR"]
        for index, node in enumerate(self.nodes):
            label = re.sub(r"[^\w .-]", lambda found: f"#{ord(found[0])};", node.name)
            lines.append(f'    a{index}["{label}"]' if index else f'    a0(["{label}"])')
        for edge in self.edges:
            words = ["asks"] * (edge.kind == "delegation") + ["if available"] * edge.guarded
            arrow = {"entry": "==>", "transition": "-->", "delegation": "-.->"}[edge.kind]
            label = f"|{' '.join(words)}|" if words else ""
            lines.append(f"    {ids[edge.agent]} {arrow}{label} {ids[edge.to]}")
        return "\n".join(lines)


def graph_of(runner: Runner) -> Graph:
    agents, branches = runner.agents, runner.branches
    guarded = {
        route_branch(name, tool)
        for name, agent in agents.items()
        for tool in agent.tools
        if isinstance(tool, Tool) and tool.when
    }
    ways: dict[tuple[str, str, Literal["entry", "transition", "delegation"]], bool] = {
        (name, agent.entry, "entry"): False for name, agent in agents.items() if agent.entry
    }
    for branch in branches:
        if branch.kind in ("transition", "delegation") and branch.label in agents:
            way = branch.agent, branch.label, branch.kind
            ways[way] = ways.get(way, True) and branch in guarded
    return Graph(
        [GraphNode(name, agent.description, str(agent.source)) for name, agent in agents.items()],
        [GraphEdge(*way, always_guarded) for way, always_guarded in ways.items()],
    )
