"""The ASGI app: its routes, and what every request passes on the way to one."""

import asyncio
import re
import secrets
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from cuecard.core.state import to_json
from cuecard.runtime.agent import Agent
from cuecard.runtime.runner import Runner
from cuecard.server import agui, calls, chat, sessions
from cuecard.server.access import Authenticate, Customer, Gate, Limits, LookUp, Quota
from cuecard.server.discovery import proof
from cuecard.server.endpoints import Endpoint, describe, read_body, until_disconnect
from cuecard.server.inspector import endpoints as inspector
from cuecard.server.refusals import Refusal, refusal_for, stopped
from cuecard.server.reloading import Reloader
from cuecard.server.streaming import EventStream
from cuecard.server.visits import Json, Visit


class Server:
    """An ASGI app, to run or to mount. It needs no lifespan events.

    The owner sends `token` (else `CUECARD_TOKEN`, else one made here). Anyone else gets in only
    as the `Customer` that `authenticate` returns for their request. `look_up` gives the same by
    user id, so that a turn which the owner takes for them has their state and `deps`. The
    server's own `deps` go to every turn whose customer has none.
    """

    def __init__(
        self,
        runner: Runner | Agent | Reloader,
        *,
        token: str | None = None,
        authenticate: Authenticate | None = None,
        look_up: LookUp | None = None,
        allowed_origins: Collection[str] = (),
        allowed_hosts: Collection[str] = (),  # besides localhost and IP addresses
        limits: Limits | None = None,
        deps: Any = None,
        allow_system_message: bool = False,  # the owner's then replaces the agent's whole prompt
    ) -> None:
        given = Runner(runner) if isinstance(runner, Agent) else runner
        self._source = given if isinstance(given, Reloader) else Reloader(lambda: given)
        self._gate = Gate(token, authenticate, allowed_origins, allowed_hosts)
        self._look_up, self._deps = look_up, deps
        self._allow_system_message = allow_system_message
        self.token = self._gate.token
        self.secret = secrets.token_hex(16)
        self._limits = limits = limits or Limits()
        self._requests = Quota(limits.requests, "requests at one time")
        self._customers = Quota(limits.requests_per_customer, "requests at one time for one user")
        self._queues = Quota(limits.queue + 1, "turns at one time for one session")
        self._endpoints = [
            *chat.ENDPOINTS,
            *calls.ENDPOINTS,
            *agui.ENDPOINTS,
            *inspector.endpoints(self._source),
            *sessions.ENDPOINTS,
            Endpoint("GET", "/health", "public", self.health, gives=dict[str, str]),
            Endpoint("GET", "/openapi.json", "public", self.openapi, gives=Json),
        ]
        self._routes = [(_route(each), each) for each in (*self._endpoints, *inspector.PAGE)]
        self._with_cors = CORSMiddleware(
            self._answer,
            self._gate.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["x-should-retry", "retry-after"],  # or a page's client retries a turn
        )

    async def prepare(self) -> None:
        """Build what the first request would have to, in the loop that will serve it."""
        await self._source.refresh()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await (self._with_cors if self._gate.origins else self._answer)(scope, receive, send)

    async def health(self, visit: Visit) -> dict[str, str]:
        """Whether this process answers. It does not ask the store or the model."""
        challenge = visit.request.query_params.get("challenge")
        return {"status": "ok"} | ({"proof": proof(self.secret, challenge)} if challenge else {})

    async def openapi(self, visit: Visit) -> Json:
        """This description."""
        return describe(self._endpoints, visit.request.scope.get("root_path", ""))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        refuse = partial(refusal_for, owner=False)
        answer = None
        with ExitStack() as held:
            try:
                self._gate.check_address(Request(scope))
                endpoint, request = self._match(scope, receive)
                customer = None
                if endpoint.access != "public":
                    customer = await self._gate.identify(request)
                    refuse = partial(refusal_for, owner=not customer)
                    held.enter_context(self._requests.hold())
                    await self._source.refresh()
                visit = self._visit(request, customer)
                if customer:
                    held.enter_context(self._customers.hold(customer.user_id))
                if endpoint.access == "owner":
                    visit.owner_only("use this endpoint")
                kind = endpoint.takes
                body = [await read_body(request, kind, self._limits)] if kind else []
                held.enter_context(until_disconnect(receive))
                answer = await endpoint.handle(visit, *body)
                if isinstance(answer, EventStream):
                    return await answer.send(send, refuse, self._limits.stall_seconds)
                if not isinstance(answer, Response):
                    answer = Response(to_json(answer), media_type="application/json")
            except ClientDisconnect:
                return None
            except asyncio.CancelledError:
                # A bare 500 would make clients take the turn again, on another server.
                with suppress(OSError, TimeoutError):
                    async with asyncio.timeout(1):
                        if isinstance(answer, EventStream) and answer.started:
                            await answer.break_off(send, stopped())
                        else:
                            await stopped().response()(scope, receive, send)
                raise
            except Exception as error:
                answer = refuse(error).response()
            answer.headers.update(
                {"cache-control": "no-store", "x-content-type-options": "nosniff"}
            )
            return await answer(scope, receive, send)

    def _visit(self, request: Request, customer: Customer | None) -> Visit:
        source = self._source
        deps = source.deps if self._deps is None else self._deps
        settings = self._queues, self._look_up, deps, self._allow_system_message
        return Visit(request, source.runner, customer, *settings)

    def _match(self, scope: Scope, receive: Receive) -> tuple[Endpoint, Request]:
        # The path arrives decoded. Only its raw form tells "a%2Fcalls" from the calls of "a".
        raw = (scope.get("raw_path") or b"").lower()
        ends_in_id = b"%2f" in raw.rpartition(b"/")[2]
        refusal = Refusal(404, "There is no such endpoint. /openapi.json lists them.")
        for route, endpoint in self._routes:
            match, found = route.matches(scope)
            if match is Match.NONE or (ends_in_id and not endpoint.path.endswith("}")):
                continue
            if match is Match.PARTIAL:
                refusal = Refusal(405, f"This endpoint does not take {scope['method']}.")
            elif found["path_params"].get("id", "").endswith("/calls") and b"%2fcalls" not in raw:
                raise Refusal(400, "This id could not be read back. Write each / in it as %2F.")
            else:
                return endpoint, Request({**scope, **found}, receive)
        raise refusal


def _route(endpoint: Endpoint) -> Route:
    route = Route(endpoint.path, endpoint.handle, methods=[endpoint.method])
    # An id may hold a line break, at which `.` and `$` would stop.
    route.path_regex = re.compile(route.path_regex.pattern.removesuffix("$") + r"\Z", re.DOTALL)
    return route
