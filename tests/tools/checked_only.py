"""Tools whose annotations name what is imported only for type checkers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Optional

if TYPE_CHECKING:
    from decimal import Decimal

    from not_installed import Deps, Receipt

    from cuecard import ToolContext


@dataclass
class Line:
    price: Decimal
    """Before tax."""


def pay(line: Line, tip: Decimal, c: Annotated[Optional[ToolContext[Deps]], ""]) -> Receipt:  # noqa: UP045
    return line.price + tip


def file(receipt: Receipt): ...


def with_a_local_type(tool):
    @dataclass
    class Local:
        size: int

    def measure(it: Local): ...

    return tool(measure)
