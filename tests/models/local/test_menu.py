import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard.core.messages import ToolSpec
from cuecard.models.local import menu

WORDS = st.sampled_from(["get", "set", "go", "Volume", "volume", "follow-up", "music", "2", "_"])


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
    assert menu.FOLLOW_UP not in labelled


@given(st.text(), st.integers(1, 500))
def test_a_message_stays_on_one_short_line(text, times):
    line, _ = menu.question(text * times).splitlines()
    assert len(line) < menu.MAX_MESSAGE_CHARACTERS + 20


def test_signatures_describe_parameters_and_leave_routes_out():
    parameters = {"properties": {"host": {"description": "Its name."}, "any": True}}
    tools = [ToolSpec("ping", "Check a host.", parameters), ToolSpec("go", "", {}, routes=True)]
    assert menu.signatures(tools) == "Tools:\nping(host, any): Check a host.\n  host: Its name."
