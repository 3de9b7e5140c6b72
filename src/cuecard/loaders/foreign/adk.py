"""The YAML configuration of Google's Agent Development Kit."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cuecard.core.prompts import Section
from cuecard.core.yaml_reader import Node
from cuecard.loaders.foreign.common import (
    AfterAnswer,
    Translation,
    in_sequence,
    items_at,
    model_name,
    text_at,
)
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent

PRODUCT = "Google's ADK"
_TRANSFERS = ("disallow_transfer_to_parent", "disallow_transfer_to_peers")
_TRANSLATED = {"agent_class", "static_instruction", "output_key", "output_schema", *_TRANSFERS}
_TRANSLATED |= {"generate_content_config", "include_contents"}
_INSTEAD = {
    "model_code": "Name the model as PROVIDER:NAME under 'model'.",
    "input_schema": "A delegate takes a request in words.",
    "before_agent_callbacks": "Use before_reasoning.",
    "after_agent_callbacks": "Use after_reasoning.",
    **{
        f"{when}_{what}_callbacks": f"Use an extension's wrap_{what}."
        for when in ("before", "after")
        for what in ("model", "tool")
    },
}
_SETTINGS = {"temperature": "temperature", "topp": "top_p", "seed": "seed"} | {
    "maxoutputtokens": "max_tokens",
    "stopsequences": "stop",
}


def recognises(root: Node, path: Path) -> bool:
    return (
        not root.keys.keys().isdisjoint({*_TRANSLATED, *_INSTEAD} - {"output_schema"})
        or bool(root.get("output_schema") and root["output_schema"].get("name"))
        or any(each.get("config_path") or each.get("code") for each in items_at(root, "sub_agents"))
        or any(each.get("name") and not each.get("function") for each in _tools_of_adk(root))
        or (path.stem.lower() == "root_agent" and text_at(root, "model").startswith("gemini-"))
    )


def _tools_of_adk(root: Node) -> list[Node]:
    return [each for each in items_at(root, "tools") if each.keys.keys() <= {"name", "args"}]


def translate(root: Node, path: Path) -> Translation:
    if not isinstance(root.value, dict):
        return Translation(root, PRODUCT)
    kind = text_at(root, "agent_class").rpartition(".")[2] or "LlmAgent"
    keys: dict[str, Any] = {}
    for key, node in root.value.items():
        if key in _INSTEAD and root.get(key) and node.value != []:
            root.keys[key].error(f"'{key}' is written for {PRODUCT} itself. {_INSTEAD[key]}")
        elif key not in {*_TRANSLATED, *_INSTEAD, "max_iterations"}:
            keys[key] = node
    if kind not in ("LlmAgent", "Agent", "SequentialAgent"):
        root["agent_class"].error(
            f"A {kind} of {PRODUCT} cannot be loaded, though its sub-agents can. Write its loop or "
            "fan-out in Python, with ctx.run."
        )
    if text_at(root, "include_contents") == "none":
        root["include_contents"].error("An agent here always sees the conversation.")
    _check_braces(root["instruction"], text_at(root, "instruction"))
    if static := root.get("static_instruction"):
        keys["instruction"], keys["guidance"] = static, root.get("instruction")
    if model := text_at(root, "model"):
        keys["model"] = root["model"].like(model_name(model))
    if schema := root.get("output_schema"):
        keys["output_type"] = _reference(schema["name"], path)
    keys["settings"] = keys.get("settings") or _settings(root)
    keys["sub_agents"] = [*filter(None, (_agent(a, path) for a in items_at(root, "sub_agents")))]
    keys["tools"] = [*filter(None, (_tool(each, path, keys) for each in items_at(root, "tools")))]
    denied = [key for key in _TRANSFERS if root.get(key) and root[key].read(bool)]
    if len(denied) == 2 and not keys["sub_agents"]:
        keys |= {"auto_transfer": False, "sticky": False}
    elif denied:
        root[denied[0]].error(
            "One kind of transfer cannot be forbidden alone. Forbid all with auto_transfer: false."
        )
    finish = partial(_finish, kind, text_at(root, "output_key"), bool(static))
    return Translation(root.like(keys), PRODUCT, finish)


def _finish(kind: str, output_key: str, is_static: bool, agent: Agent) -> Agent:
    config = agent.instruction
    if is_static and isinstance(config, SystemPromptConfig) and isinstance(config.append, Template):
        written = config.append
        plain = Section(written.name, written.source, written.text, lines=written.lines)
        agent = replace(agent, instruction=replace(config, append=plain))
    if output_key:
        agent = replace(agent, after_reasoning=AfterAnswer(output_key))
    return in_sequence(agent) if kind == "SequentialAgent" else agent


def _check_braces(node: Node, text: str) -> None:
    if found := re.search(r"\{artifact\.[^{}]*\}", text):
        node.error(f"{found[0]} names an artifact of {PRODUCT}. Put its text in the state.")
    if found := re.search(r"\{\{ *((?:app:|user:|temp:)?[^\W\d]\w*\??) *\}\}", text):
        node.warning(f"{PRODUCT} may fill in {found[0]}. Here, only {{{found[1]}}} is filled in.")


def _settings(root: Node) -> dict[str, Any] | None:
    config, settings = root.get("generate_content_config"), {}
    for key in config.keys if config else ():
        assert config
        if ours := _SETTINGS.get(key.replace("_", "").lower()):
            settings[ours] = config[key]
        else:
            config.keys[key].warning(f"'{key}' has no effect here. Use settings.extra for it.")
    return settings or None


def _agent(node: Node, path: Path) -> Node | None:
    if code := node.get("code"):
        code.error(
            f"This agent is Python code for {PRODUCT}. Name a cuecard.Agent as file.py:name."
        )
        return None
    return node.get("config_path") or node


def _tool(node: Node, path: Path, keys: dict[str, Any]) -> Node | None:
    """A tool, or `None` for one that is said by other `keys`."""
    if node.get("function") or not (name := text_at(node, "name")):
        return node
    arguments = node["args"]
    if name == "google_search" and isinstance(keys["settings"], dict | None):
        keys["settings"] = (keys["settings"] or {}) | {"web_search": True}
    elif name == "AgentTool":
        return _agent(arguments["agent"], path)
    elif name.lower() == "mcptoolset" and (server := _server(arguments)):
        servers = keys.setdefault("mcp_servers", {})
        servers[f"mcp{len(servers) + 1}"] = server
    elif "." in name and not name.startswith("google.") and not node.get("args"):
        return _reference(node["name"], path)
    else:
        node.error(f"This tool, {name}, is built by {PRODUCT}. Name a function as file.py:name.")
    return None


def _server(arguments: Node) -> Node | None:
    """`None` if it has settings that would be lost, such as a filter of its tools."""
    if len(arguments.keys) != 1:
        return None
    key = next(iter(arguments.keys))
    if key not in (
        "stdio_server_params",
        "stdio_connection_params",
        "streamable_http_connection_params",
    ):
        return None
    found = arguments[key]["server_params"]
    known = ("command", "args", "env", "cwd", "url", "headers")
    return found.like({name: found.get(name) for name in known})


def _reference(node: Node, path: Path) -> Node | None:
    """`package.module.name` as file.py:name. ADK imports from the folder above its agent's."""
    if not isinstance(node.value, str):
        node.error("Expected 'name: package.module.Name'. A JSON Schema goes under 'output_type'.")
        return None
    module, _, name = node.value.rpartition(".")
    for folder in list(path.absolute().parents)[:4] if module else ():
        base = os.path.join(folder, *module.split("."))
        for file in (f"{base}.py", os.path.join(base, "__init__.py")):
            if os.path.isfile(file):
                return node.like(f"{file}:{name}")
    node.error(f"There is no module '{module}' in or above this folder.")
    return None
