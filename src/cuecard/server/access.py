"""Who is calling, how much they may ask for, and what a customer may see."""

import hmac
import os
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from starlette.requests import Request

from cuecard.core.errors import ConfigError
from cuecard.core.events import (
    ApprovalEvent,
    CitationEvent,
    EndEvent,
    Event,
    HandoverEvent,
    NoticeEvent,
    OutputEvent,
    PartialEvent,
    ProgressEvent,
    TextEvent,
)
from cuecard.core.functions import MaybeAwaitable, locate, settle
from cuecard.server.discovery import TOKEN_VARIABLE, checked_token
from cuecard.server.refusals import Refusal


@dataclass(frozen=True)
class Customer:
    """A signed-in user, as the host's `authenticate` function knows them."""

    user_id: str
    state: Mapping[str, Any] = field(
        default_factory=dict
    )  # holds for this request, and is never stored
    deps: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.user_id, str) or not self.user_id:  # no user means the owner
            raise ConfigError(f"A Customer's user_id must be text, not {self.user_id!r}.")


Authenticate = Callable[[Request], MaybeAwaitable[Customer | None]]
LookUp = Callable[[str], MaybeAwaitable[Customer | None]]  # by user id


async def find_customer(function: Callable[[Any], Any], argument: object) -> Customer | None:
    found = await settle(function(argument))
    if found and not isinstance(found, Customer):
        raise ConfigError(f"{locate(function)}: must return a Customer or None, not {type(found)}.")
    return found or None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one process takes on. Anything more is refused at once."""

    body_bytes: int = 8 * 2**20
    requests: int = 2000  # under way at one time
    requests_per_customer: int = 16
    queue: int = 8  # turns waiting behind the one that a session is taking
    stall_seconds: float = 60.0  # for a body to arrive, and for a client to read on


class Quota:
    """Counts what is under way for each key."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what = limit, what
        self._held: Counter[Hashable] = Counter()

    @contextmanager
    def hold(self, key: Hashable = None) -> Iterator[None]:
        if self._held[key] >= self._limit:
            raise Refusal(429, f"The limit of {self._limit} {self._what} is reached. Try again.")
        self._held[key] += 1
        try:
            yield
        finally:
            self._held[key] -= 1
            if not self._held[key]:
                del self._held[key]


class Gate:
    def __init__(
        self,
        token: str | None,
        authenticate: Authenticate | None,
        origins: Collection[str],
        hosts: Collection[str],
    ) -> None:
        given = token or os.environ.get(TOKEN_VARIABLE, "")
        self.token = checked_token(given) or secrets.token_urlsafe(32)
        self.origins = {_origin(origin) for origin in origins}
        self._hosts = {"localhost", *map(_host_name, hosts)}
        self._authenticate = authenticate

    def check_address(self, request: Request) -> None:
        """Keep out other sites' pages, and names that were rebound to this machine."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if (name := _host_name(host)) not in self._hosts and not _is_ip(name):
            raise Refusal(403, f"The host {name!r:.80} is not allowed. Name it with --allow-host.")
        own = origin is None or origin.lower().partition("://")[2] == host
        if not own and origin not in self.origins:
            raise Refusal(
                403, f"The origin {origin!r:.80} is not allowed. Name it with --allow-origin."
            )

    async def identify(self, request: Request) -> Customer | None:
        """The customer who is calling, or `None` for the owner."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode(), self.token.encode()
        ):
            return None
        if self._authenticate and (customer := await find_customer(self._authenticate, request)):
            return customer
        raise Refusal(401, "The token is missing or wrong. Send 'Authorization: Bearer TOKEN'.")


def _host_name(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def _is_ip(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def _origin(given: str) -> str:
    scheme, _, host = (origin := given.lower().rstrip("/")).partition("://")
    if not host or "/" in host or "*" in host:
        raise ConfigError(f"'{given}' is not an origin. Name each one, as https://shop.example.")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def for_customer(event: Event) -> Event | None:
    """What a customer sees of an event. A kind that is not listed here stays hidden."""
    match event:
        case TextEvent() | PartialEvent() | OutputEvent() | CitationEvent() | EndEvent():
            return replace(event, agent="")
        case ApprovalEvent(approver="user"):
            return replace(event, agent="", parent_call_id="")
        case ProgressEvent():
            return ProgressEvent("", "", event.text)
        case NoticeEvent(code="truncated"):
            return NoticeEvent("", event.code, "The answer stopped at the limit on its length.")
        case ApprovalEvent():
            return HandoverEvent("", "waiting")
        case HandoverEvent():
            return HandoverEvent("", event.status)
    return None
