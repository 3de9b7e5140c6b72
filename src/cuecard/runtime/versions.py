"""The version of a prompt: a hash of what its authors wrote, before any value is filled in."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from types import CodeType, FunctionType
from typing import Any

from cuecard.core.prompts import Section
from cuecard.prompt.template import Template


@lru_cache(maxsize=64)
def version_of(texts: tuple[str, ...]) -> str:
    return sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:12]


def written(texts: Iterable[Any]) -> Iterator[str]:
    """Templates and plain text as they are, and of a function the words that it can return."""
    for text in texts:
        if isinstance(text, str | Template | Section):
            yield text if isinstance(text, str) else text.text
            continue
        while isinstance(text, partial):
            text = text.func
        if isinstance(function := getattr(text, "__func__", text), FunctionType):
            yield from _words(function.__code__, function.__globals__)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is not set yet
                    yield from [cell.cell_contents] * isinstance(cell.cell_contents, str)


def _words(code: CodeType, scope: dict[str, Any]) -> Iterator[str]:
    """Its constants and its module's strings. Bytecode would differ between versions of Python."""
    for value in (*code.co_consts, *[scope.get(name) for name in code.co_names]):
        if isinstance(value, CodeType):
            yield from _words(value, scope)
        elif isinstance(value, str):
            yield value
