"""The inspector page, and the endpoints that only it needs."""

from importlib.resources import files

from starlette.responses import Response

from cuecard.runtime import planning
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.reloading import Reloader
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
        return {
            "name": visit.runner.agent.name,
            "app_name": visit.runner.app_name,
            "version": source.version,
            "problems": source.problems,
            "topics": [
                {"name": name, "description": a.description, "source": a.source, "entry": a.entry}
                for name, a in visit.runner.agents.items()
            ],
            "branches": visit.runner.branches,
            "state": {
                k: v.default for a in visit.runner.agents.values() for k, v in a.variables.items()
            },
            "quiet_tools": [planning.TOOL_NAME, *sorted(visit.runner.routing_tools)],
        }

    return [
        Endpoint("GET", "/agent", "owner", get_agent, gives=Json),
    ]
