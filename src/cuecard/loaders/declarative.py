"""Builds the agents that a YAML or Markdown file declares, and finds all its errors in one pass."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from cuecard.core.errors import ConfigError, StateError
from cuecard.core.files import Diagnostic, FileError, place, read_text
from cuecard.loaders.document import Document, Node
from cuecard.loaders.format import AgentFile, Instruction, ServerEntry, ToolEntry, VariableEntry
from cuecard.loaders.loading import DECLARATIVE, Loader, kind_of, require
from cuecard.loaders.python import find_object, split_reference
from cuecard.models import resolve_model
from cuecard.prompt.config import SystemPromptConfig
from cuecard.runtime.agent import Agent, Variable
from cuecard.tools.base import Tool
from cuecard.tools.function import tool
from cuecard.tools.shapes import shape_of

MAX_NESTING = 32  # of agents below the root, inline or in other files

_FUNCTIONS = ("memory", "guidance", "before_reasoning", "check_answer", "after_reasoning")
_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "list": list,
    "object": dict,
    "any": Any,
}


def build(path: str, loader: Loader) -> Agent:
    document, body = _read(path)
    builder = _Builder(os.path.dirname(path), loader)
    spec = document.root.read(AgentFile)
    agent = builder.agent(spec, document.root, Path(path).stem, body) if spec else None
    loader.partial = agent
    loader.warnings += [found for found in document.diagnostics if found.severity == "warning"]
    if errors := document.errors + builder.elsewhere:
        raise FileError(list(dict.fromkeys(errors)))
    assert agent is not None
    return agent


def _read(path: str) -> tuple[Document, Node | None]:
    """The keys of a file, and the body of a Markdown one."""
    text, file = read_text(path), place(path)
    if not text.strip():
        raise FileError([Diagnostic(file, 1, 1, "error", "It is empty. Give it an instruction.")])
    if kind_of(path) in (".yaml", ".yml"):
        return Document(text, file), None
    from cuecard.core.front_matter import split_front_matter

    head, body, line = split_front_matter(text, file)
    document = Document(head, file)
    return document, Node(document, line, 1, body) if body.strip() else None


class _Builder:
    def __init__(self, folder: str, loader: Loader) -> None:
        self.folder, self.loader = folder, loader
        self.elsewhere: list[Diagnostic] = []  # errors in the files that this one names

    @contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        """An error in the block is reported, at `node` if it has no place of its own."""
        try:
            yield
        except FileError as error:
            self.elsewhere += error.diagnostics
        except (ConfigError, StateError) as error:
            node.error(str(error).removeprefix(f"{node.where}: "))

    def agent(
        self, spec: AgentFile, node: Node, name: str = "", body: Node | None = None
    ) -> Agent | None:
        given: dict[str, Any] = asdict(spec) | {"name": spec.name or name, "source": node.where}
        singles: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(_FUNCTIONS, self._function),
            **dict.fromkeys(("model", "fallback_model"), self._model),
            **dict.fromkeys(("welcome", "error_message"), self._text),
            "prompt_manager": self._manager,
            "output_type": self._output_type,
            "mcp_servers": self._servers,
            "prompt_server": self._server,
        }
        for key, make in singles.items():
            if value := given.pop(key):
                with self._at(node[key]):
                    given[key] = make(value)
        lists: dict[str, Callable[[Any, Node], Any]] = {
            "tools": self._tool,
            "sub_agents": self._sub_agent,
            "skills": lambda path, _: require(self._path(path)),
            "rules": lambda path, _: require(self._path(path)),
        }
        for key, make_item in lists.items():
            listed, given[key] = [given[key]] if isinstance(given[key], str) else given[key], []
            for index, item in enumerate(listed):
                with self._at(node[key][index]):
                    if item is not None and (made := make_item(item, node[key][index])):
                        given[key].append(made)
        given["variables"] = {}
        for key, entry in spec.variables.items():
            with self._at(node["variables"][key]["default"]):
                given["variables"][key] = _variable(key, entry, node["variables"][key]["default"])
        given["instruction"] = None
        with self._at(node["instruction"]):
            given["instruction"] = self._instruction(spec.instruction, node["instruction"], body)
        if len(given["sub_agents"]) < len(spec.sub_agents):
            given["entry"] = None  # it may name the one that failed
        with self._at(node):
            return Agent(**given)
        return None

    def _instruction(
        self, given: str | Instruction | None, node: Node, body: Node | None
    ) -> SystemPromptConfig | None:
        if not isinstance(given, Instruction):
            given = Instruction(append=given or "")
        if body and (given.append or given.replace is not None):
            raise ConfigError("The body of this file is its instruction, so keep one or the other.")
        if given.replace is not None:
            if given.append or given.preset:
                node.warning("'replace' is the whole prompt, so 'append' and 'preset' are ignored.")
            return SystemPromptConfig(replace=given.replace, source=node["replace"].where)
        append = str(body.value).rstrip() if body else self._text(given.append.rstrip())
        if not (append or given.preset):
            return None
        source = (body or node["append"]).where
        return SystemPromptConfig(given.preset or None, append or None, source=source)

    def _path(self, text: str) -> str:
        if "\0" in text:
            raise ConfigError("A path cannot hold a NUL character.")
        return os.path.abspath(os.path.join(self.folder, os.path.expanduser(text)))

    def _object(self, text: str) -> Any:
        file, name = split_reference(text)
        if not name:
            raise ConfigError(f"Expected file.py:name, not {text[:60]!r}.")
        return find_object(require(place(self._path(file))), name)

    def _function(self, text: str) -> Any:
        if not callable(found := self._object(text)):
            raise ConfigError(f"{text} is a {type(found).__name__}, not a function.")
        return found

    def _text(self, text: str) -> Any:
        """Text, unless all of it is `file.py:name`."""
        file, name = split_reference(text)
        named = name and (" " not in file or os.path.isfile(self._path(file)))
        return self._function(text) if named else text

    def _model(self, name: str) -> Any:
        if split_reference(name)[1]:
            return resolve_model(self._object(name))
        provider, _, rest = name.partition(":")
        if provider == "local" and rest and os.path.isfile(self._path(rest)):
            return f"local:{self._path(rest)}"
        return name

    def _manager(self, text: str) -> Any:
        found = self._object(text)
        if not hasattr(found, "get_prompt") or isinstance(found, type):
            raise ConfigError(f"{text} is not an instance of a BasePromptManager.")
        return found

    def _output_type(self, given: str | dict[str, Any]) -> Any:
        kind = self._object(given) if isinstance(given, str) else given
        try:
            shape_of(kind)
        except (TypeError, NameError) as error:
            raise ConfigError(f"JSON cannot express this output_type: {error}") from None
        return kind

    def _servers(self, given: str | dict[str, str | ServerEntry]) -> Any:
        if isinstance(given, str):
            return require(self._path(given))
        return {name: self._server(entry) for name, entry in given.items() if entry is not None}

    def _server(self, given: str | ServerEntry) -> Any:
        """A URL, a JSON file, or a command that starts in this file's folder."""
        if isinstance(given, ServerEntry):
            entry = {key: value for key, value in asdict(given).items() if value}
        elif given.lower().startswith(("http://", "https://")):
            return given
        elif given.lower().endswith(".json") and os.path.isfile(self._path(given)):
            return self._path(given)
        else:
            from cuecard.context.mcp.config import command_entry

            entry = command_entry(given)
        if "command" in entry and not (cwd := entry.get("cwd", "")).startswith("$"):
            entry["cwd"] = self._path(cwd)
        return entry

    def _sub_agent(self, given: str | AgentFile, node: Node) -> Agent | None:
        if self.loader.depth >= MAX_NESTING:
            raise ConfigError(f"Agents are nested over {MAX_NESTING} deep here. Flatten the tree.")
        self.loader.depth += 1
        try:
            if isinstance(given, str):
                return self.loader.load(place(self._path(given)))
            if not given.name:
                node.error("A sub-agent needs a name.")
            return self.agent(given, node, "unnamed")
        finally:
            self.loader.depth -= 1

    def _tool(self, given: str | ToolEntry, node: Node) -> Tool | Agent | None:
        if isinstance(given, str) and kind_of(given) in (*DECLARATIVE, ".agent"):
            return self._sub_agent(given, node)
        entry = ToolEntry(function=given) if isinstance(given, str) else given
        options = {key: value for key, value in asdict(entry).items() if value is not None}
        found = self._object(options.pop("function"))
        for key in options.keys() & {"when", "preview"}:
            options[key] = self._function(options[key])
        if isinstance(found, Agent):
            from cuecard.runtime.routing import delegate_to

            return delegate_to(found, **options)
        if isinstance(found, Tool):
            return replace(found, **options)
        return tool(self._function(entry.function), **options)


def _variable(key: str, entry: VariableEntry | None, node: Node) -> Variable:
    if entry is None:
        return Variable()
    kind = _TYPES[entry.type]
    default = node.read(str) if kind is str and entry.default is not None else entry.default
    return Variable(kind, Variable(kind).convert(key, default))
