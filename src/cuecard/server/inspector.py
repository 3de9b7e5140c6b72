"""The inspector page, and the endpoints that only it needs."""

from importlib.resources import files

from msgspec.structs import asdict
from starlette.responses import Response

from cuecard.extensions import planning
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.reloading import Reloader
from cuecard.server.sessions import ONE, of_session, stored
from cuecard.server.visits import Json, Visit

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "referrer-policy": "no-referrer",
}


async def _page(visit: Visit) -> Response:
    name = visit.request.path_params.get("name", "index.html")
    for file in (files(__package__) / "page").iterdir():
        if file.name == name:
            return Response(file.read_bytes(), 200, _HEADERS, _TYPES.get(name.rpartition(".")[2]))
    raise Refusal(404, "The page has no such file.")


PAGE = [Endpoint("GET", path, "public", _page) for path in ("/", "/page/{name}")]


def endpoints(source: Reloader) -> list[Endpoint]:
    async def get_agent(visit: Visit) -> Json:
        """The agent's topics and branches, and what is wrong with the latest edit."""
        runner, agents = visit.runner, visit.runner.agents.values()
        return {
            "name": runner.agent.name,
            "file": source.file,
            "version": source.version,
            "problems": source.problems,
            "topics": [
                {"name": a.name, "description": a.description, "entry": a.entry} for a in agents
            ],
            "branches": [asdict(b) | {"source": str(b.source)} for b in runner.branches],
            "state": {key: v.default for agent in agents for key, v in agent.variables.items()},
            "quiet_tools": [planning.TOOL_NAME, *sorted(runner.routing_tools)],
        }

    async def make_scenario(visit: Visit) -> dict[str, str]:
        """A session as the YAML `text` of a test scenario, with a `warning` if it is incomplete."""
        from cuecard.testing import export_scenario

        if not source.file:
            raise Refusal(409, "A scenario names its agent's file, and this agent has none.")
        store, session = visit.runner.session_service, await stored(visit)
        return (
            await export_scenario(store, session, source.file, actions=source.actions)
        )._asdict()

    return [
        Endpoint("GET", "/agent", "owner", get_agent, gives=Json),
        of_session("POST", f"{ONE}/scenario", "owner", make_scenario, gives=dict[str, str]),
    ]
