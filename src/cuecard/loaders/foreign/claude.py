"""Claude Code's sub-agents: Markdown files, like Cuecard's, whose bodies are plain text."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cuecard.core.errors import ConfigError
from cuecard.core.files import FileError, place
from cuecard.core.front_matter import Field, loose_fields
from cuecard.core.yaml_reader import Document, Node
from cuecard.loaders.foreign.common import Translation, items_at, model_name, text_at
from cuecard.loaders.format import AgentFile
from cuecard.loaders.paths import is_own_reference
from cuecard.runtime.agent import Agent

PRODUCT = "Claude Code"
_MODELS = {
    "inherit": None,
    "default": None,
    "haiku": "anthropic:claude-haiku-5-5",
    "sonnet": "anthropic:claude-sonnet-5-6",
    "opus": "anthropic:claude-opus-5-6",
    "fable": "anthropic:claude-fable-5-2",
}
_TOOLS = {
    "read": "read_file",
    "glob": "list_files",
    "ls": "list_files",
    "grep": "search",
    "write": "write_file",
    "edit": "edit_file",
    "multiedit": "edit_file",
    "bash": "shell",
}
_CHANGING = {"write_file", "edit_file", "shell"}
_SHARED_KEYS = {"name", "description", "model", "tools", "skills", "memory"}
_OWN_KEYS = set(AgentFile.__struct_fields__) - _SHARED_KEYS
_TRANSLATED = {"disallowedTools", "permissionMode", "mcpServers", "effort"}
_THEIR_KEYS = _TRANSLATED | {"color", "hooks", "maxTurns", "background", "isolation"}
_TOOL = re.compile(r"(?:[^,\[\]()'\"]|\([^()]*\))+")  # a comma in `Task(a, b)` parts nothing


def translate(head: str, path: Path) -> Translation | None:
    """`None` if nothing about the file says that it is Claude Code's."""
    try:
        fields = loose_fields(head, "", _runs_on)
    except ConfigError:
        return None
    if "description" not in fields:
        return None
    root, is_yaml = _read(head, fields, place(path))
    in_place = path.absolute().parts[:-1]
    is_marked = (
        (".claude", "agents") in zip(in_place, in_place[1:], strict=False)  # noqa: RUF007
        or (path.absolute().parent.parent / ".claude-plugin").is_dir()
        or not _THEIR_KEYS.isdisjoint(fields)
        or (not is_yaml and _OWN_KEYS.isdisjoint(fields))
        or re.fullmatch(rf"(?i){'|'.join(_MODELS)}|claude[- ][^:]*", text_at(root, "model"))
        or (root.get("tools") and _names(root, "tools") and not _own_tools(root))
    )
    if not is_marked:
        return None
    assert isinstance(root.value, dict)
    keys: dict[str, Any] = {"template": "variables" in fields}
    for key, node in root.value.items():
        is_function = key == "memory" and is_own_reference(text_at(root, key))
        if key in _OWN_KEYS or key in ("name", "description") or is_function:
            keys[key] = node
        elif key not in (*_TRANSLATED, "model", "tools", "skills"):
            root.keys[key].warning(f"{PRODUCT}'s '{key}' has no effect here.")
    keys |= {"model": _model(root), "skills": _skills(root, path), "tools": _own_tools(root)}
    if effort := root.get("effort"):
        keys.setdefault("settings", {"reasoning": effort})
    if servers := _servers(root):
        keys.setdefault("mcp_servers", servers)
    return Translation(root.like(keys), PRODUCT, partial(_with_tools, _tools(root)))


def _runs_on(last: str, key: str) -> bool:
    """Its own generator writes examples of dialogue into a description, with no indent."""
    return last == "description" and key.lower() in ("", "context", "user", "assistant", "examples")


def _read(head: str, fields: dict[str, Field], file: str) -> tuple[Node, bool]:
    with suppress(FileError):
        if not (document := Document(head, file)).errors and document.root.keys.keys() == set(
            fields
        ):
            return document.root, True
    document, values = Document("", file), {}
    for key, field in fields.items():
        node = field.node(file)
        if node is None or (key == "description" and not isinstance(node.value, str)):
            node = Node(document, field.line, 1, "").like(field.raw)
        node.document.diagnostics = document.diagnostics
        values[key] = node
    root = document.root.like(values)
    root.keys = {key: Node(document, field.line, 1, key) for key, field in fields.items()}
    return root, False


def _model(root: Node) -> Node | None:
    if not (written := text_at(root, "model")):
        return None
    written = written.removesuffix("[1m]")  # asks for the long context
    if written.lower() in _MODELS:
        name = _MODELS[written.lower()]
    elif shown := re.match(r"(?i)claude \w+ [\d.]*\d", written):  # as an editor's menu shows it
        name = "anthropic:" + re.sub(r"[ .]", "-", shown[0].lower())
    elif ":" not in (name := model_name(written)) or " " in name:
        root["model"].warning(f"The model '{written}' is not known here, so the default is used.")
        name = None
    return root["model"].like(name) if name else None


def _own_tools(root: Node) -> list[Node]:
    return [
        item
        for item in items_at(root, "tools")
        if item.get("function") or (isinstance(item.value, str) and is_own_reference(item.value))
    ]


def _names(root: Node, key: str) -> list[str]:
    own = _own_tools(root)
    texts = [str(i.value) for i in items_at(root, key) if isinstance(i.value, str) and i not in own]
    names = [name.strip() for text in texts for name in _TOOL.findall(text) if name.strip()]
    return [word for name in names for word in _words(name)]


def _words(name: str) -> list[str]:
    """`Read Grep` is two tools, but `All tools` and `Bash(git log)` are one thing each."""
    if name.lower() in ("all", "all tools"):
        return ["*"]
    return name.split() if "(" not in name and name.split()[0].lower() in _TOOLS else [name]


def _ours(names: list[str]) -> set[str]:
    if "*" in names:
        return set(_TOOLS.values())
    return {_TOOLS[word] for name in names if (word := name.partition("(")[0].lower()) in _TOOLS}


def _tools(root: Node) -> set[str]:
    """The names of the coding agent's tools that stand for those that the file allows."""
    named, denied = _names(root, "tools"), _ours(_names(root, "disallowedTools"))
    if (mode := text_at(root, "permissionMode")) == "plan":
        denied |= _CHANGING
    elif mode not in ("", "default"):
        root["permissionMode"].warning("Edits and commands need approval here all the same.")
    if not root.get("tools"):
        return set(_TOOLS.values()) - denied if denied else set()
    if missing := [name for name in named if not _ours([name])]:
        root["tools"].warning(f"These tools of {PRODUCT} are left out: {', '.join(missing)}.")
    if limited := [name for name in named if "(" in name and _ours([name])]:
        root["tools"].warning(
            f"Patterns cannot limit a tool here, so this is left out: {', '.join(limited)}."
        )
    return _ours([name for name in named if name not in limited]) - denied


def _with_tools(names: set[str], agent: Agent) -> Agent:
    if not names:
        return agent
    from cuecard.coding import coding_agent

    chosen = [each for each in coding_agent().tools if getattr(each, "name", "") in names]
    return replace(agent, tools=[*chosen, *agent.tools])


def _skills(root: Node, path: Path) -> list[Node]:
    found = []
    for name in _names(root, "skills"):
        above = path.absolute().parents
        places = [above[0] / name, *[up / "skills" / name for up in list(above)[:3]]]
        if folder := next((each for each in places if each.exists()), None):
            found.append(root["skills"].like(str(folder)))
        else:
            root["skills"].warning(f"The skill '{name}' is left out: it is in no skills/ nearby.")
    return found


def _servers(root: Node) -> dict[str, Node]:
    servers: dict[str, Node] = {}
    for item in items_at(root, "mcpServers"):
        if isinstance(item.value, dict):
            servers |= item.value
        else:
            item.warning(f"This server is left out: only {PRODUCT}'s settings say how to reach it.")
    return servers
