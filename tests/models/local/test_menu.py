import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard.core.messages import ToolSpec
from cuecard.models.local import menu

WORDS = st.sampled_from(["get", "set", "go", "Volume", "volume", "follow-up", "other", "2", "_"])


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("transfer_to_billing", "billing"),
        ("return_to_general", "general"),
        ("order_return", "order return"),
        ("getHTTPStatus", "http status"),
    ],
)
def test_a_label_is_the_telling_part_of_a_name(name, label):
    assert menu.label_of(name) == label


@given(st.sets(st.lists(WORDS, min_size=1, max_size=3).map("_".join), max_size=8))
def test_every_tool_has_a_label_of_its_own(names):
    labelled = menu.labelled([ToolSpec(name, "", {}) for name in names])
    assert {tool.name for tool in labelled.values()} == names
    assert not {menu.FOLLOW_UP, menu.OTHER} & labelled.keys()


@given(st.text(), st.integers(1, 500))
def test_a_message_stays_on_one_short_line(text, times):
    line, _ = menu.question(text * times).strip().splitlines()
    assert len(line) < menu.MAX_MESSAGE_CHARACTERS + 20


def test_functions_are_shown_whole_and_routes_only_as_topics():
    parameters = {"properties": {"host": {"description": "Its name."}, "any": True}}
    tools = [ToolSpec("ping", "Check a host.", parameters), ToolSpec("shop", "", {}, routes=True)]
    text = menu.describe(tools)
    [shown] = json.loads(re.search("<tools>(.*)</tools>", text)[1])
    assert shown == {"name": "ping", "description": "Check a host.", "parameters": parameters}
    assert "Topic: shop" in text


def test_the_order_of_tools_does_not_change_their_list():
    assert menu.topics({"a": "One", "b": "Two"}) == menu.topics({"b": "Two", "a": "One"})
