"""What MCP servers offer, in a form that a scenario can keep for a run that cannot reach them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from msgspec import Struct


class ListedTool(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    read_only: bool = False


class Listing(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one MCP server offers."""

    tools: list[ListedTool] = []
    instructions: str = ""


class Listings(NamedTuple):
    """Both are by the server's name."""

    saved: dict[str, Listing]  # each stands in for its server, unless that starts on this machine
    seen: dict[str, Listing]  # what the servers have offered since


current_listings: ContextVar[Listings | None] = ContextVar("listings", default=None)


def saved_listing(server: str) -> Listing | None:
    return listings.saved.get(server) if (listings := current_listings.get()) else None


@contextmanager
def using_listings(saved: dict[str, Listing]) -> Iterator[Listings]:
    token = current_listings.set(listings := Listings(saved, {}))
    try:
        yield listings
    finally:
        current_listings.reset(token)
