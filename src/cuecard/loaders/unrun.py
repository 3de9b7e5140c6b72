"""What a Python file defines, as far as reading it tells. `check` runs none of it."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import Diagnostic, FileError, Location, place, read_text
from cuecard.runtime.agent import Agent

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_LITERALS = ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict


class Unrun:
    """Stands for a function, a class or an object, which only running the file would give."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self) -> None:
        raise ConfigError(f"'{self.__name__}' was only checked, and cannot be run.")

    get_prompt = __call__


def object_in(path: str, name: str) -> Any:
    """Raises `ConfigError` if the file surely lacks the name."""
    defined = dict(_definitions(_parsed(path)))
    first, dot, _ = name.partition(".")
    if first not in defined and defined.keys().isdisjoint(("*", "__getattr__")):
        raise ConfigError(f"{path} has no '{first}'.{did_you_mean(first, defined)}")
    node = None if dot else defined.get(first)
    if isinstance(node, _LITERALS):
        with suppress(ValueError, TypeError):
            if (value := ast.literal_eval(node)) is not None:  # None is set to something later
                return value
    calls = [node, *getattr(node, "decorator_list", ())]
    return Unrun(next(filter(None, map(_name_given, calls)), name.rpartition(".")[2]))


def agent_in(path: str, name: str) -> Agent:
    _parsed(path)
    found = object_in(path, name) if name else Unrun(path)
    if not isinstance(found, Unrun):
        raise ConfigError(f"{path}: '{name}' is a {type(found).__name__}, not an Agent.")
    return Agent(found.__name__, description="Not known.", source=Location.of(path, 1))


def _parsed(path: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(read_text(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = f"SyntaxError: {getattr(error, 'msg', error)}"
        line = getattr(error, "lineno", 1) or 1
        raise FileError([Diagnostic(place(path), line, 1, "error", problem)]) from None


def _definitions(parent: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Each name that is bound at the top of a module, with its value where that is plain."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _SCOPES):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0], None
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple | ast.List):
            yield from _definitions(node)


def _name_given(node: ast.AST | None) -> str | None:
    """The name in `Agent("name")`, `Agent(name="name")` or `tool(name="name")`."""
    if not isinstance(node, ast.Call):
        return None
    given = [keyword.value for keyword in node.keywords if keyword.arg == "name"]
    given += node.args[:1] if "Agent" in ast.unparse(node.func) else []
    return str(given[0].value) if given and isinstance(given[0], ast.Constant) else None
