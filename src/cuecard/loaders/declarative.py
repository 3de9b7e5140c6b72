"""Builds the agents that a YAML or Markdown file declares, and finds all its errors in one pass."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec

from cuecard.context.mcp.config import ServerEntry, command_entry
from cuecard.core.errors import ConfigError, StateError
from cuecard.core.files import Diagnostic, FileError, Location, place, read_text
from cuecard.core.prompts import Section
from cuecard.core.yaml_reader import Document, Node
from cuecard.extensions.base import Extension
from cuecard.loaders.foreign import adk as from_adk
from cuecard.loaders.foreign import praison
from cuecard.loaders.foreign.common import Translation
from cuecard.loaders.format import AgentFile, Instruction, ToolEntry, VariableEntry
from cuecard.loaders.paths import YAML, is_own_reference, kind_of, require, split_reference
from cuecard.loaders.python import find_object
from cuecard.loaders.unrun import Unrun, object_in
from cuecard.models import resolve_model
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.routing import delegate_to
from cuecard.runtime.variables import Variable
from cuecard.tools.base import Tool
from cuecard.tools.function import tool
from cuecard.tools.shapes import shape_of

MAX_NESTING = 32  # of agents below the root, inline or in other files

_FUNCTIONS = ("memory", "check_input", "before_reasoning", "check_answer", "after_reasoning")
_TEXT_FILE = re.compile(r"@(.+\.(?:md|markdown|txt|prompt))", re.IGNORECASE)
_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "list": list,
    "object": dict,
    "any": Any,
}


class Loading(Protocol):
    """The load that a file is a part of."""

    runs_python: bool
    depth: int
    partial: Agent | None
    warnings: list[Diagnostic]

    def load(self, path: str, *, adk: bool = False) -> Agent: ...


def build(path: str, loader: Loading, *, adk: bool = False) -> Agent:
    """`adk` says that the file was named by one of ADK's, and so is one too."""
    keys, body = _read(path, adk)
    document = keys.root.document
    builder = _Builder(os.path.dirname(path), loader, adk=keys.product == from_adk.PRODUCT)
    spec = keys.root.read(AgentFile)
    agent = builder.agent(spec, keys.root, Path(path).stem, body) if spec else None
    if agent and not (document.errors or builder.elsewhere):
        with builder.at(keys.root):
            agent = keys.finish(agent)
    loader.partial = agent
    loader.warnings += [found for found in document.diagnostics if found.severity == "warning"]
    if errors := [keys.naming_product(found) for found in document.errors] + builder.elsewhere:
        raise FileError(list(dict.fromkeys(errors)))
    assert agent is not None
    return agent


def _read(path: str, adk: bool) -> tuple[Translation, Node | None]:
    """The keys of a file as Cuecard's own, and its body if it has one."""
    text, file = read_text(path), place(path)
    if not text.strip():
        raise FileError([Diagnostic(file, 1, 1, "error", "It is empty. Give it an instruction.")])
    if kind_of(path) in YAML:
        root = Document(text, file).root
        if praison.recognises(root):
            return praison.translate(root, Path(path)), None
        if adk or from_adk.recognises(root, Path(path)):
            return from_adk.translate(root, Path(path)), None
        return Translation(root), None
    keys, body, line = None, text, 1
    if kind_of(path) != ".txt":
        from cuecard.core.front_matter import split_front_matter
        from cuecard.loaders.foreign import claude

        head, body, line = split_front_matter(text, file)
        keys = claude.translate(head, Path(path)) or Translation(Document(head, file).root)
    keys = keys or Translation(Document("", file).root)
    return keys, _text_node(keys.root.document, body, line) if body.strip() else None


def _text_node(document: Document, text: str, line: int) -> Node:
    lines = tuple(range(line, line + text.count("\n") + 1))
    return Node(document, line, 1, text, known_lines=lines)


class _Builder:
    def __init__(self, folder: str, loader: Loading, *, adk: bool) -> None:
        self.folder, self.loader, self.adk = folder, loader, adk
        self.elsewhere: list[Diagnostic] = []  # errors in the files that this one names

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """An error in the block is reported, at `node` if it has no place of its own."""
        try:
            yield
        except FileError as error:
            self.elsewhere += error.diagnostics
        except (ConfigError, StateError) as error:
            node.error(str(error).removeprefix(f"{node.location}: "))

    def agent(
        self, spec: AgentFile, node: Node, name: str = "", body: Node | None = None
    ) -> Agent | None:
        given: dict[str, Any] = msgspec.structs.asdict(spec)
        given |= {"name": spec.name or name, "source": node.location}
        prose = partial(self._prose, is_template=given.pop("template"))
        singles: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(_FUNCTIONS, self._function),
            **dict.fromkeys(("model", "fallback_model"), self._model),
            **dict.fromkeys(("welcome", "error_message"), self._text),
            "prompt_manager": self._manager,
            "output_type": self._output_type,
            "deps_type": self._class,
            "state_type": self._class,
            "mcp_servers": self._servers,
            "prompt_server": self._server,
        }
        for key, make in singles.items():
            if value := given.pop(key):
                with self.at(node[key]):
                    given[key] = make(value)
        lists: dict[str, Callable[[Any, Node], Any]] = {
            "tools": self._tool,
            "sub_agents": self._sub_agent,
            "guidance": lambda _, item: prose(item, "guidance"),
            "extensions": lambda text, _: self._extension(text),
            "skills": lambda path, _: require(self._path(path)),
            "rules": lambda path, _: require(self._path(path)),
        }
        for key, make_item in lists.items():
            listed = given.pop(key)
            for index, item in enumerate([listed] if isinstance(listed, str) else listed):
                with self.at(node[key][index]):
                    if item is not None and (made := make_item(item, node[key][index])):
                        given.setdefault(key, []).append(made)
        given["variables"] = {}
        for key, entry in spec.variables.items():
            with self.at(node["variables"][key]["default"]):
                given["variables"][key] = _variable(key, entry, node["variables"][key]["default"])
        given["instruction"] = None
        with self.at(node["instruction"]):
            given["instruction"] = self._instruction(spec, node["instruction"], body)
        names = [child.name for child in given.get("sub_agents", ())]
        unread = not self.loader.runs_python and any(".py" in str(s) for s in spec.sub_agents)
        if spec.entry not in names and (unread or len(names) < len(spec.sub_agents)):
            given["entry"] = None  # it may name one that failed, or that was not run
        with self.at(node):
            return Agent(**given)
        return None

    def _instruction(
        self, spec: AgentFile, node: Node, body: Node | None
    ) -> SystemPromptConfig | None:
        given = spec.instruction
        if not isinstance(given, Instruction):
            given = Instruction(append=given or "")
        if body and (given.append or given.replace is not None):
            raise ConfigError("The body of this file is its instruction, so keep one or the other.")
        if given.replace is not None:
            if given.append or given.preset:
                node.warning("'replace' is the whole prompt, so 'append' and 'preset' are ignored.")
            whole = self._in_file(node["replace"])
            return SystemPromptConfig(
                replace=str(whole.value), source=whole.location, lines=whole.lines
            )
        append = None
        if body:
            append = _section(body, "instruction", spec.template)
        elif given.append:
            append = self._prose(node["append"], "instruction", is_template=spec.template)
        if not (append or given.preset):
            return None
        source = getattr(append, "source", node["append"].location)
        return SystemPromptConfig(given.preset or None, append, source=source)

    def _prose(self, node: Node, name: str, *, is_template: bool) -> Any:
        """A function, or text that is written here or in the file that `@file` names."""
        if callable(found := self._text(str(node.value).strip())):
            return found
        return _section(self._in_file(node), name, is_template)

    def _in_file(self, node: Node) -> Node:
        if not (named := _TEXT_FILE.fullmatch(str(node.value).strip())):
            return node
        from cuecard.core.private_files import IGNORED, why_private

        path = require(place(self._path(named[1])))
        if (reason := why_private(path, self.folder or ".")) not in (None, IGNORED):
            raise ConfigError(f"{path} is not put in a prompt, since it is {reason}.")
        if not os.path.isfile(path):
            raise ConfigError(f"{path} is not a regular file.")
        return _text_node(Document("", path), read_text(path), 1)

    def _path(self, text: str) -> str:
        if "\0" in text:
            raise ConfigError("A path cannot hold a NUL character.")
        return os.path.abspath(os.path.join(self.folder, os.path.expanduser(text)))

    def _object(self, text: str) -> Any:
        file, name = split_reference(text)
        if not name:
            raise ConfigError(f"Expected file.py:name, not {text[:60]!r}.")
        find = find_object if self.loader.runs_python else object_in
        return find(require(place(self._path(file))), name)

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
            return None if isinstance(found := self._object(name), Unrun) else resolve_model(found)
        provider, _, rest = name.partition(":")
        if provider == "local" and rest and os.path.isfile(self._path(rest)):
            return f"local:{self._path(rest)}"
        return name

    def _manager(self, text: str) -> Any:
        found = self._object(text)
        if not hasattr(found, "get_prompt") or isinstance(found, type):
            raise ConfigError(f"{text} is not an instance of a BasePromptManager.")
        return found

    def _extension(self, text: str) -> Extension:
        if isinstance(found := self._object(text), Unrun):
            return Extension()
        if isinstance(found, type) and issubclass(found, Extension):
            try:
                return found()
            except TypeError as error:
                raise ConfigError(f"Name an instance of {text}: {error}.") from None
        if not isinstance(found, Extension):
            raise ConfigError(f"{text} is a {type(found).__name__}, not an Extension.")
        return found

    def _class(self, text: str) -> Any:
        return None if isinstance(found := self._function(text), Unrun) else found

    def _output_type(self, given: str | dict[str, Any]) -> Any:
        if isinstance(kind := self._object(given) if isinstance(given, str) else given, Unrun):
            return None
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
            entry = msgspec.to_builtins(given)
        elif given.lower().startswith(("http://", "https://")):
            return given
        elif given.lower().endswith(".json") and os.path.isfile(self._path(given)):
            return self._path(given)
        else:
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
                return self.loader.load(place(self._path(given)), adk=self.adk)
            if not given.name:
                node.error("A sub-agent needs a name.")
            return self.agent(given, node, "unnamed")
        finally:
            self.loader.depth -= 1

    def _tool(self, given: str | ToolEntry, node: Node) -> Tool | Agent | None:
        if isinstance(given, str) and is_own_reference(given) and kind_of(given) != ".py":
            return self._sub_agent(given, node)
        entry = ToolEntry(function=given) if isinstance(given, str) else given
        options = {
            k: value for k, value in msgspec.structs.asdict(entry).items() if value is not None
        }
        found = self._object(options.pop("function"))
        for key in options.keys() & {"when", "preview"}:
            options[key] = self._function(options[key])
        if isinstance(found, Agent):
            return delegate_to(found, **options)
        if isinstance(found, Tool):
            return replace(found, **options)
        if isinstance(found, Unrun):  # it may be an agent, whose name need not be a tool's
            options.setdefault("name", re.sub(r"(?a)[^\w-]|^(?=[\d-])", "_", found.__name__)[:64])
        return tool(self._function(entry.function), **options)


def _section(node: Node, name: str, is_template: bool) -> Template | Section | None:
    whole = str(node.value)
    text = whole.lstrip("\n").rstrip()
    if not text:
        return None
    skipped = len(whole) - len(whole.lstrip("\n"))
    lines = node.lines[skipped : skipped + text.count("\n") + 1]
    source = Location(node.document.file, lines[0])
    if is_template:
        return Template(text, source, name, lines=lines)
    return Section(name, source, text, lines=lines)


def _variable(key: str, entry: VariableEntry | None, node: Node) -> Variable:
    if entry is None:
        return Variable()
    kind = _TYPES[entry.type]
    default = node.read(str) if kind is str and entry.default is not None else entry.default
    return Variable(kind, Variable(kind).convert(key, default))
