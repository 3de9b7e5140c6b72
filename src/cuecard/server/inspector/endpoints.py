"""The inspector's files, and the endpoints that only it needs. All of those are the owner's."""

from collections.abc import Callable
from functools import partial, update_wrapper
from importlib.resources import files
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from starlette.responses import Response

from cuecard.extensions import planning
from cuecard.server.endpoints import Endpoint
from cuecard.server.inspector import browsing, previews, trials
from cuecard.server.refusals import Refusal
from cuecard.server.reloading import Reloader
from cuecard.server.sessions import NAMES, ONE, of_session, stored
from cuecard.server.visits import Json, Visit

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "referrer-policy": "no-referrer",
}


class CaseRequest(Struct, forbid_unknown_fields=True):
    turn: int
    state: Json = {}  # over that turn's


async def _page(visit: Visit) -> Response:
    name = visit.request.path_params.get("name", "index.html")
    for file in (files(__package__) / "page").iterdir():
        if file.name == name:
            return Response(file.read_bytes(), 200, _HEADERS, _TYPES.get(name.rpartition(".")[2]))
    raise Refusal(404, "The page has no such file.")


PAGE = [Endpoint("GET", path, "public", _page) for path in ("/", "/page/{name}")]


async def get_agent(source: Reloader, visit: Visit) -> Json:
    """The agent's topics and branches, and what is wrong with the latest edit."""
    runner, agents = visit.runner, visit.runner.agents.values()
    return {
        "name": runner.agent.name,
        "file": source.file,
        "version": source.version,
        "prompt_version": runner.version,
        "problems": source.problems,
        "warnings": source.warnings,
        "topics": [
            {"name": a.name, "description": a.description, "entry": a.entry} for a in agents
        ],
        "branches": [asdict(b) | {"source": str(b.source)} for b in runner.branches],
        "state": {key: v.default for agent in agents for key, v in agent.variables.items()},
        "quiet_tools": [planning.TOOL_NAME, *sorted(runner.routing_tools)],
    }


async def make_scenario(source: Reloader, visit: Visit) -> dict[str, str]:
    """A session as the YAML `text` of a test scenario, with a `warning` if it is incomplete."""
    return await _export(source, visit)


async def make_case(source: Reloader, visit: Visit, body: CaseRequest) -> dict[str, str]:
    """One turn as a scenario for `cuecard compare`, with the turns before it as its history."""
    return await _export(source, visit, **asdict(body))


async def _export(source: Reloader, visit: Visit, **which: Any) -> dict[str, str]:
    from cuecard.testing import export_scenario

    if not source.file:
        raise Refusal(409, "A scenario names its agent's file, and this agent has none.")
    store, session, agent = visit.runner.session_service, await stored(visit), visit.runner.agent
    export = await export_scenario(
        store, session, source.file, actions=source.actions, agent=agent, **which
    )
    return export._asdict()


def endpoints(source: Reloader) -> list[Endpoint]:
    def bound(handle: Callable[..., Any]) -> Callable[..., Any]:
        return update_wrapper(partial(handle, source), handle)

    agent, scenario, preview = bound(get_agent), bound(make_scenario), bound(previews.preview)
    own = partial(Endpoint, query=NAMES, gives=Json)
    return [
        Endpoint("GET", "/agent", "owner", agent, gives=Json),
        of_session("POST", f"{ONE}/scenario", "owner", scenario, gives=dict[str, str]),
        own(
            *("GET", "/inspector/sessions", "owner", browsing.find_sessions),
            query=["search", "waiting", "after"],
        ),
        own(
            *("GET", "/inspector/session", "owner", browsing.read_session),
            query=[*NAMES, "since", "before", "seen", "settled"],
        ),
        own("GET", "/inspector/advice", "owner", browsing.get_advice, gives=list[Json]),
        own("POST", "/inspector/preview", "owner", preview, takes=previews.PreviewRequest),
        own("POST", "/inspector/moment", "owner", trials.get_moment, takes=trials.Edit),
        own("POST", "/inspector/try", "owner", trials.try_edit, takes=trials.Edit),
        own("POST", "/inspector/diff", "owner", trials.make_diff, takes=trials.Edit),
        own("POST", "/inspector/case", "owner", bound(make_case), takes=CaseRequest),
    ]
