from pathlib import Path

from cuecard.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLES = {"string": "x", "number": 1, "integer": 1, "boolean": True, "object": {}, "array": []}


def call_with_samples(tool):
    properties = tool.parameters["properties"]
    return call(tool.name, **{name: SAMPLES[each["type"]] for name, each in properties.items()})


def offered(request):
    return [tool.name for tool in request.offered]


async def state_of(runner, session_id="s"):
    session = await runner.session_service.get_session(
        app_name=runner.app_name, user_id=None, session_id=session_id
    )
    return dict(session.state)
