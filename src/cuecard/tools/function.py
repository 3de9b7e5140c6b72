"""Plain functions as tools, with schemas from their types and docstrings."""

import asyncio
import contextvars
import inspect
import io
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from cuecard.core.errors import ConfigError, ToolError, did_you_mean
from cuecard.core.functions import MaybeAwaitable, locate, settle
from cuecard.core.messages import ToolSpec
from cuecard.prompt.config import noting_missed_deps
from cuecard.tools.base import Arguments, Confirm, Guard, Tool, ToolContext
from cuecard.tools.results import MAX_ITEMS, drained
from cuecard.tools.signature import Signature, layers

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")


class ToolOptions(TypedDict, total=False):
    """See `Tool` for what each means."""

    name: str
    description: str
    when: Guard
    confirm: Confirm | Callable[[Arguments], MaybeAwaitable[Confirm]]
    preview: Callable[[Arguments], MaybeAwaitable[str]]
    timeout: float
    sequential: bool
    paths: tuple[str, ...]
    read_only: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called, and used as a method, like the function that it was."""

    signature: Signature

    def __call__(self, /, *arguments: P.args, **named: P.kwargs) -> R:
        assert self.function
        return self.function(*arguments, **named)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[Owner, Rest], R]", instance: Owner, owner: type
    ) -> "FunctionTool[Rest, R]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method: Any = self.function
        if not self._is_unbound or (instance is None and not isinstance(method, classmethod)):
            return self
        bound = method.__get__(instance, owner)
        return replace(self, function=bound, run=partial(_run, bound, self.signature))

    @property
    def __wrapped__(self) -> Any:
        return self.function

    @property
    def _is_unbound(self) -> bool:
        return self.signature.is_method and not inspect.ismethod(self.function)

    @cached_property
    def spec(self) -> ToolSpec:
        if self._is_unbound:
            raise ConfigError(
                f"{self.source}: '{self.name}' is a method. Take it from an object of its class."
            )
        return super().spec


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a sync or async function or method. It is a decorator too."""
    for name in options.keys() - ToolOptions.__annotations__.keys():
        hint = did_you_mean(name, ToolOptions.__annotations__)
        raise ConfigError(f"tool() has no option '{name}'.{hint}")
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):
        return replace(function, **options)
    if isinstance(function, staticmethod):
        function = function.__func__

    chain = list(layers(function))
    source = locate(chain[-1])
    names = [getattr(layer, "__name__", "") for layer in chain]
    name = next(filter(None, names), type(chain[-1]).__name__)
    try:
        signature = Signature(function)
    except (TypeError, NameError, AttributeError, SyntaxError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{source}: '{name}' cannot be a tool: {error}") from None

    settings: Any = {"name": name, "description": signature.description}
    for layer in reversed(chain):
        if isinstance(layer, Tool):  # under another decorator, and its `confirm` must still hold
            settings |= {option: getattr(layer, option) for option in ToolOptions.__annotations__}
    return FunctionTool(
        parameters=signature.schema,
        run=partial(_run, function, signature),
        parse=signature.parse,
        source=source,
        function=function,
        signature=signature,
        **settings | options,
    )


async def _run(function: Any, signature: Signature, arguments: Arguments, ctx: ToolContext) -> Any:
    call = signature.bind(function, arguments, ctx)
    try:
        with noting_missed_deps(ctx):
            if inspect.iscoroutinefunction(function):
                result = _finished(await call())
            else:
                result = await settle(await in_thread(lambda: _finished(call())))
    except SystemExit as error:
        raise ToolError(repr(error)) from None
    if not isinstance(result, AsyncIterator):
        return result
    items = []
    async for item in result:
        items.append(item)
        if len(items) > MAX_ITEMS:
            break
    return drained(items)


def _finished(result: Any) -> Any:
    """A generator or a cursor does its work when it is read: on this thread, within the timeout."""
    lazy = isinstance(result, Iterator) and not isinstance(result, io.IOBase)
    return drained(result) if lazy else result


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
