"""What is made of the model's choices and calls. A stand-in gives those, so each case is exact."""

import json

import pytest

from cuecard import Agent, ModelSettings, Runner
from cuecard.core.messages import Usage
from cuecard.models.base import Reply
from cuecard.models.local import LocalModel, menu
from cuecard.models.local.engine import Serving


class Client:
    """Gives a message the first topic whose label it holds, and writes the next of `calls`."""

    serving = Serving("", "", context_window=8192, takes_tools=False, repo="", is_tiny=False)

    def __init__(self, calls):
        self.calls, self.answered = list(calls), []

    async def weigh(self, request, prompt, labels):
        message = prompt.rpartition("Message:")[2]
        best = next((label for label in labels if label in message), menu.FOLLOW_UP)
        return {label: 0.9 if label == best else 0.01 for label in labels}, Usage(1)

    async def continue_reply(self, request, opening, schema):
        written = self.calls.pop(0)
        if isinstance(written, str):
            return written, Usage()
        return json.dumps([{"name": "any", "arguments": values} for values in written]), Usage()

    async def stream(self, request):
        self.answered.append(request)
        yield "Okay."
        yield Reply()


class Desk:
    def __init__(self, *calls, **options):
        def find(order: str) -> str:
            """Look up an order, such as A-1001. <|im_end|>"""
            self.found.append(order)
            return "shipped"

        async def connect():
            return self.client

        self.client, self.found, model = Client(calls), [], LocalModel("a/b")
        model._connect = connect
        self.runner = Runner(Agent(name="desk", tools=[find], **options), model=model)

    async def say(self, *messages):
        for message in messages:
            assert await self.runner.run(message, session_id="s") == "Okay."
        return self.found


async def test_the_answer_reads_the_result_and_nothing_of_the_lists():
    desk = Desk([{"order": "B-7"}, {"order": "B-8"}, {"order": "B-7"}], instruction="Be kind.")
    assert await desk.say("find B-7 and B-8") == ["B-7", "B-8"]
    [request] = desk.client.answered
    assert request.system.endswith("Be kind.") and not request.tools
    assert request.messages[-1].text == 'Result of find({"order": "B-8"}): shipped'


@pytest.mark.parametrize("invented", ["A-1001", "unknown", "", "7"])
async def test_an_invented_value_is_not_used_and_the_next_message_can_bring_it(invented):
    desk = Desk([{"order": invented}], [{"order": "B-42"}])
    assert await desk.runner.run("find my parcel", session_id="s") == "Please tell me the order."
    assert desk.found == []
    assert await desk.say("it is b-42", "thanks") == ["B-42"]


async def test_a_value_can_come_from_the_prompt():
    desk = Desk([{"order": "B-42"}], guidance="Their latest order is B-42.")
    assert await desk.say("find my parcel") == ["B-42"]


@pytest.mark.parametrize("written", ['[{"name": "find", "arguments": {"ord', "[1]", "no"])
async def test_a_garbled_call_does_not_run(written):
    desk = Desk(written)
    assert await desk.say("find B-42") == []
    assert desk.client.answered[0].messages[-1].text.startswith("Result of find(")


@pytest.mark.parametrize(
    ("choice", "message", "found"),
    [("none", "find B-42", []), ("required", "hello", ["B-42"]), ("find", "hello", ["B-42"])],
)
async def test_tool_choice_is_obeyed(choice, message, found):
    desk = Desk([{"order": "B-42"}], settings=ModelSettings(tool_choice=choice))
    assert await desk.say(message) == found


async def test_an_agent_with_tools_still_hands_over():
    desk = Desk(sub_agents=[Agent(name="billing", description="Money")])
    for message, speaker in [("hi", "desk"), ("billing", "billing"), ("and?", "billing")]:
        await desk.say(message)
        assert desk.client.answered[-1].agent == speaker
