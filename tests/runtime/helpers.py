import asyncio

from cuecard import Runner
from cuecard.core.messages import AssistantMessage, ToolCall, ToolResult, Usage, UserMessage
from cuecard.models import Model, Reply
from cuecard.testing import ScriptedModel


def scripted(agent, *steps, late_system=False, **options):
    model = ScriptedModel(steps, late_system=late_system)
    return Runner(agent, model=model, **options), model


async def collect(runner, messages="Hi", **options):
    return [event async for event in runner.stream(messages, **{"session_id": "s", **options})]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def answer(events):
    return "".join(event.content for event in events)


def told(request):
    return f"{request.system}\n\n{request.late}".strip()


def results(messages):
    return [(m.name, m.status) for m in messages if isinstance(m, ToolResult)]


async def stored(runner, session_id="s"):
    return await runner.session_service.get_session(
        app_name=runner.app_name, user_id=runner.user_id, session_id=session_id
    )


def assert_well_formed(messages):
    """Each call has one result, before anything else is said."""
    waiting = set()
    for message in messages:
        if isinstance(message, ToolResult):
            waiting.remove(message.call_id)
        else:
            assert not waiting
            waiting = (
                {c.id for c in message.calls} if isinstance(message, AssistantMessage) else set()
            )
    assert not waiting


class Puppet(Model):
    """'/name {json}' calls that tool. Anything else, a result too, is echoed."""

    name = "puppet"

    async def stream(self, request):
        await asyncio.sleep(0)
        last = request.messages[-1]
        if isinstance(last, UserMessage) and last.text.startswith("/"):
            name, _, arguments = last.text[1:].partition(" ")
            yield Reply(calls=(ToolCall("", name, arguments or "{}"),), usage=Usage(10, 1))
        else:
            yield last.text or "nothing"
            yield Reply(usage=Usage(10, 1))


async def facts(runner, kind=object, session_id="s"):
    ids = {"app_name": runner.app_name, "user_id": runner.user_id, "session_id": session_id}
    return [f for f in await runner.session_service.get_facts(**ids) if isinstance(f, kind)]
