"""Users' functions, which may be sync or async."""

import inspect
from collections.abc import Awaitable
from typing import TypeAlias, TypeVar

from cuecard.core.files import Location, Source

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]


async def settle(value: MaybeAwaitable[T]) -> T:
    return await value if isinstance(value, Awaitable) else value


def locate(function: object) -> Source:
    """Where a function was written."""
    inner = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
    if code := getattr(inner, "__code__", None):
        return Location.of(code.co_filename, code.co_firstlineno)
    return type(function).__qualname__
