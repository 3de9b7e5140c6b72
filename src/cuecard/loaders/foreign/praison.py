"""PraisonAI's agents.yaml: one agent, or roles whose tasks run one after another."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuecard.core.yaml_reader import Node
from cuecard.loaders.foreign.common import (
    AfterAnswer,
    Translation,
    in_sequence,
    items_at,
    model_name,
    text_at,
)
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.variables import Variable

PRODUCT = "PraisonAI"
_OF_FILE = {"framework", "topic", "input", "roles", "agents", "name", "description", "process"}
_OF_FILE |= {"steps", "variables"}
_OF_ROLE = {"name", "role", "goal", "backstory", "instructions", "tasks", "tools", "llm", "model"}
# `context` needs nothing, since each step sees all earlier answers.
_OF_TASK = {"name", "agent", "action", "description", "expected_output", "context"}
_CHANGE_THE_RUN = {
    "tasks",
    "toolsets",
    "guardrail",
    "guardrails",
    "approval",
    "handoffs",
    "knowledge",
}
_CHANGE_THE_RUN |= {"tools", "loop", "repeat", "route", "parallel", "condition", "when", "if"}
_CHANGE_THE_RUN |= {"next_tasks", "task_type", "output_json", "output_pydantic", "output_variable"}
_PREVIOUS = "previous_output"
_BRACES = re.compile(r"\{\{ ?(?P<double>[\w.]+) ?\}\}|(?<![$])\{(?P<single>[\w.:?]+)\}")


def recognises(root: Node) -> bool:
    return bool(root.get("roles") or root.get("agents"))


def translate(root: Node, path: Path) -> Translation:
    _report_others(root, _OF_FILE)
    if (process := text_at(root, "process")) not in ("", "sequential", "workflow"):
        root["process"].error(f"Write {PRODUCT}'s {process} process in Python, with ctx.run.")
    given = dict(_named(root["variables"])) if root.get("variables") else {}
    if topic := root.get("input") or root.get("topic"):
        given |= {"topic": topic, "input": topic}
    known = {*given, "topic", _PREVIOUS}
    roles = dict(_named(root.get("roles") or root["agents"]))
    agents = {name: _role(name, role, path, known) for name, role in roles.items()}
    steps: list[Node] = []
    for name, title, task in _tasks(root, roles):
        _report_others(task, _OF_TASK)
        labels = {"action": "Your task: ", "description": "Your task: "}
        asked = _joined(task, known, **labels, expected_output="Expected output: ")
        taken = {step["name"].value for step in steps}
        unique = next(n for n in (name, title, f"{title}_{len(steps) + 1}") if n not in taken)
        steps.append(roles[name].like(agents[name] | {"name": unique, "guidance": asked}))
    variables = {key: {"default": value} for key, value in given.items()} or None
    if len(roles) == 1 and not steps:
        steps = [role.like(agents[name]) for name, role in roles.items()]
    if len(steps) == 1:
        assert isinstance(steps[0].value, dict)
        return Translation(steps[0].like(steps[0].value | {"variables": variables}), PRODUCT)
    own = {"name": root.get("name"), "description": root.get("description"), "sub_agents": steps}
    return Translation(root.like(own | {"variables": variables}), PRODUCT, _chained)


def _tasks(root: Node, roles: dict[str, Node]) -> Iterator[tuple[str, str, Node]]:
    """The role, the name and the keys of each task, in the order in which they run."""
    if root.get("steps"):
        for title, step in _named(root["steps"]):
            if (name := text_at(step, "agent")) in roles:
                yield name, title, step
            else:
                step.error(
                    f"Only a step that names one of the agents can be loaded. Write {PRODUCT}'s "
                    "routes, loops and parallel steps in Python, with ctx.run."
                )
        return
    for name, role in roles.items():
        if role.get("tasks"):
            yield from ((name, title, task) for title, task in _named(role["tasks"]))
        elif len(roles) > 1:
            role.error(f"'{name}' has no task, so nothing says when it runs. Use sub_agents.")


def _chained(agent: Agent) -> Agent:
    steps = [replace(step, after_reasoning=AfterAnswer(_PREVIOUS)) for step in agent.sub_agents]
    variables = {**agent.variables, _PREVIOUS: Variable(str, "")}
    return in_sequence(replace(agent, sub_agents=steps, variables=variables))


def _named(node: Node) -> list[tuple[str, Node]]:
    if isinstance(node.value, dict):
        return list(node.value.items())
    if isinstance(node.value, str):
        node.error("Expected a mapping or a list.")
        return []
    return [(text_at(item, "name") or f"step_{n}", item) for n, item in enumerate(node.value, 1)]


def _report_others(node: Node, known: set[str]) -> None:
    for key, at in node.keys.items():
        if key in known or not node.get(key) or not node[key].value:
            continue
        if key in _CHANGE_THE_RUN:
            at.error(f"{PRODUCT}'s '{key}' cannot be loaded here. Write that part in Python.")
        else:
            at.warning(f"{PRODUCT}'s '{key}' has no effect here.")


def _role(name: str, role: Node, path: Path, known: set[str]) -> dict[str, Any]:
    _report_others(role, _OF_ROLE)
    told = _joined(
        role, known, backstory="", instructions="", role="Your Role: ", goal="Your Goal: "
    )
    if not told:
        role.error("Expected a role, a goal, a backstory or instructions.")
    model = (role.get("llm") or role)["model"]
    tools = []
    for item in items_at(role, "tools"):
        if not isinstance(item.value, str):
            item.error("Expected the name of a function in a tools.py beside this file.")
        elif item.value and (path.parent / "tools.py").is_file():
            tools.append(item.like(f"tools.py:{item.value}"))
        elif item.value:
            item.error(f"This tool is {PRODUCT}'s own. Define it in a tools.py beside this file.")
    return {
        "name": name,
        "description": role.get("role") or name,
        "instruction": told,
        "model": model.like(model_name(model.value)) if isinstance(model.value, str) else None,
        "tools": tools,
    }


def _joined(node: Node, known: set[str], **labels: str) -> Node | None:
    """Some of its texts as one template, in which only the `known` keys are placeholders."""

    def restate(braces: re.Match[str]) -> str:
        if (key := braces["double"] or braces["single"]) in known:
            return f"{{{key}}}"
        if braces["double"]:
            node.error(f"{braces[0]} has no value here. Declare it under 'variables'.")
        return f"{{{braces[0]}}}" if Template(braces[0]).placeholders else braces[0]

    texts, lines = [], list[int]()
    for key, label in labels.items():
        if text := text_at(node, key).rstrip():
            texts.append(label + _BRACES.sub(restate, text))
            lines += node[key].lines[: text.count("\n") + 1]
    if not texts:
        return None
    joined = node.like("\n".join(texts))
    joined.known_lines = tuple(lines)
    return joined
