"""Checks that are written as Python functions, and give a score with a reason."""

import asyncio
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from cuecard.core.errors import ConfigError
from cuecard.core.functions import locate, settle
from cuecard.loaders.paths import split_reference
from cuecard.loaders.python import blame, find_object
from cuecard.testing.checks import PlayedTurn
from cuecard.testing.format import Expect, FunctionCheck, listed


class Score(NamedTuple):
    """What a check function gives: from 0 to 1, and why."""

    value: float
    reason: str = ""


def function_checks(expect: Expect) -> list[FunctionCheck]:
    return [FunctionCheck(one) if isinstance(one, str) else one for one in listed(expect.checks)]


def find_function(reference: str, folder: Path) -> Callable[..., Any]:
    file, name = split_reference(reference)
    if not name:
        raise ConfigError(f"Write a check as file.py:function, not '{reference}'.")
    function: Callable[..., Any] = find_object(str(folder / file), name)
    if not callable(function):
        raise ConfigError(f"'{name}' in {file} is not a function.")
    return function


async def score(function: Callable[..., Any], check: FunctionCheck, turn: PlayedTurn) -> Score:
    """An exception scores 0, since an odd reply is what most often causes one."""
    try:
        if inspect.iscoroutinefunction(function):
            given = await function(turn, **check.arguments)
        else:  # a slow one must not add to the latency of other cases
            given = await settle(await asyncio.to_thread(function, turn, **check.arguments))
    except Exception as error:
        file, line, message = blame(error)
        return Score(0.0, f"{message} ({file}:{line})" if line else message)
    value, reason = given if isinstance(given, tuple) and len(given) == 2 else (given, "")
    if not (isinstance(value, SupportsFloat) and 0 <= float(value) <= 1):
        raise ConfigError(
            f"{locate(function)}: a check must return True, False, a number from 0 to 1, or "
            f"Score(value, reason). This one returned {given!r:.80}."
        )
    return Score(float(value), str(reason))
