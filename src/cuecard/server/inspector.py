"""The inspector page, and the endpoints that only it needs."""

from importlib.resources import files

from msgspec.structs import asdict, replace
from starlette.responses import Response

from cuecard.prompt.changes import compare, review
from cuecard.runtime import planning
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.reloading import Reloader
from cuecard.server.sessions import ONE, of_user, stored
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


async def get_calls(visit: Visit) -> list[Json]:
    """Each model call of a session: its prompt, what changed in it, and what was cached."""
    calls = await visit.runner.session_service.get_calls(**visit.key()._asdict())
    listed = []
    for before, call, found in zip([None, *calls], calls, review(calls), strict=False):
        if before and not found.against:  # an agent's first call, against the one it follows
            changes = compare(before.prompt, call.prompt)
            found = replace(found, against=found.call - 1, changes=changes)
        listed.append(
            asdict(found)
            | asdict(call)
            | {"prompt": call.prompt.to_json(), "late_lines": found.late}
        )
    return listed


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
            "branches": runner.branches,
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
        of_user("GET", f"{ONE}/calls", "owner", get_calls, gives=list[Json]),
        of_user("POST", f"{ONE}/scenario", "owner", make_scenario, gives=dict[str, str]),
    ]
