"""Plain functions as tools, with schemas from their types and docstrings."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    TypedDict,
    Unpack,
    get_args,
    get_type_hints,
    overload,
)

from cuecard.core.errors import ConfigError, ToolError
from cuecard.core.functions import MaybeAwaitable, settle, source_of
from cuecard.prompt.config import ReadonlyContext
from cuecard.tools.base import Arguments, Guard, Tool, ToolContext
from cuecard.tools.shapes import shape_of_fields

if TYPE_CHECKING:
    from docstring_parser import Docstring

Function = Callable[..., Any]


class ToolOptions(TypedDict, total=False):
    """See `Tool` for what each means."""

    name: str
    description: str
    when: Guard
    confirm: bool | Literal["user", "operator"]
    preview: Callable[[Arguments], MaybeAwaitable[str]]
    timeout: float
    sequential: bool
    paths: tuple[str, ...]
    read_only: bool


@overload
def tool(function: Function, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Function], Tool]:
    """Make a tool of a sync or async function. It is a decorator too."""
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):
        return replace(function, **options)

    source = source_of(function)
    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    try:
        fields, context_names = _parameters(function, inner)
        schema, parse = shape_of_fields(fields)
    except (TypeError, NameError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{source}: '{name}' cannot be a tool: {error}") from None

    doc = _read_docstring(inspect.getdoc(inner) or "")
    for parameter in doc.params:
        if parameter.description and parameter.arg_name in schema["properties"]:
            schema["properties"][parameter.arg_name].setdefault(
                "description", parameter.description
            )
    is_async = inspect.iscoroutinefunction(function)

    async def run(arguments: Arguments, context: ToolContext) -> Any:
        arguments = arguments | dict.fromkeys(context_names, context)
        try:
            if is_async:
                return await function(**arguments)
            return await settle(await in_thread(partial(function, **arguments)))
        except SystemExit as error:
            raise ToolError(repr(error)) from None

    settings: Any = {"name": name, "description": (doc.description or "").strip(), **options}
    return Tool(
        parameters=schema, run=run, parse=parse, source=source, function=function, **settings
    )


def _read_docstring(text: str) -> "Docstring":
    from docstring_parser import ParseError, google, parse

    if "\nArgs:\n" in text:  # the usual style, and trying all four triples the cost of a tool
        with suppress(ParseError):
            return google.parse(text)
    return parse(text)


def _parameters(function: Function, inner: Any) -> tuple[list[tuple[str, Any, Any]], list[str]]:
    """The parameters that the model fills, and those that take the context."""
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError("it yields. A tool returns one result.")
    annotated = inner if inspect.isroutine(inner) or inspect.isclass(inner) else inner.__call__
    hints = get_type_hints(annotated, include_extras=True)
    bound = function.keywords if isinstance(function, partial) else {}
    fields, context_names = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"its parameter '{name}' cannot be passed by name.")
        kind = hints.get(name, ToolContext if name == "ctx" else Any)
        if any(k is ToolContext or k is ReadonlyContext for k in (kind, *get_args(kind))):
            context_names.append(name)
        else:
            fields.append((name, kind, parameter.default))
    return fields, context_names


async def in_thread(function: Callable[[], Any]) -> Any:
    """Like `asyncio.to_thread`, but a function that hangs holds up no pool and no exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except (SystemExit, StopIteration) as error:  # neither can pass through a future
            future.set_exception(ToolError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)
