"""Claude's thinking is signed together with its prefix. The strict server checks each signature."""

import json

import msgspec

from cuecard.core.messages import Message, UserMessage
from tests.models.helpers import TOOLS, turn

CLAUDE = "anthropic:claude-opus-5-6"


async def test_old_late_messages_go_back_cleared_and_keep_the_thinking(provider):
    history = []
    for number in range(3):
        await turn(provider.model(CLAUDE), history, "CALL a", late=f"Ticket {number}")
        assert provider.seen[-1].instructions == ["Be brief.", f"Ticket {number}"]
    assert [seen.reasoning for seen in provider.seen] == list(range(6))


async def test_a_one_off_text_is_not_stored_and_ends_with_its_run(provider):
    model, history = provider.model(CLAUDE), []
    await turn(model, history, "Hi", late="Ticket 1")
    await turn(model, history, "CALL a", late="Ticket 1\nSECRET", late_is_one_off=True)
    assert provider.seen[-1].reasoning == 2
    assert b"SECRET" not in msgspec.json.encode(history)

    await turn(model, history, "CALL a", late="Ticket 2")
    assert "SECRET" not in json.dumps([seen.body for seen in provider.seen[3:]])
    assert [seen.reasoning for seen in provider.seen[3:]] == [1, 2]


async def test_a_changed_prefix_drops_the_thinking_that_came_before(provider):
    model, history = provider.model(CLAUDE), []
    await turn(model, history, "CALL a", late="Ticket 1")
    await turn(model, history.copy(), "CALL a", system="Rewritten.")
    await turn(model, history.copy(), "CALL a", tools=TOOLS[:2])
    await turn(model, [UserMessage("A summary"), *history[1:]], "CALL a")
    assert [seen.reasoning for seen in provider.seen] == [0, 1] * 4
    assert "Ticket 1" not in json.dumps([seen.body for seen in provider.seen[2:]])


async def test_unbound_thinking_outlives_a_rewrite_and_needs_no_replay(provider):
    model, history = provider.model("anthropic:claude-opus-4-8"), []
    await turn(model, history, "Hi", late="Ticket 1")
    await turn(model, history, "Hi", system="Rewritten.", late="Ticket 2")
    assert provider.seen[-1].reasoning == 1
    assert "Ticket 1" not in json.dumps(provider.seen[-1].body) + str(history)


async def test_the_user_s_betas_are_kept(provider):
    await turn(provider.model(CLAUDE, headers={"Anthropic-Beta": "mine"}), [], "Hi", late="Late")
    assert provider.seen[0].headers["anthropic-beta"].endswith(",mine")


async def test_what_a_message_remembers_never_changes_a_request(provider):
    """A history fresh from the store is sent just as the same one that has been sent before."""
    model, history = provider.model(CLAUDE), []
    one_off = {"late": "SECRET", "late_is_one_off": True}
    changes = [{}, {"late": "Late"}, one_off, {"hidden": frozenset("b")}, {"agent": "other"}]
    for change in [*changes, {"system": "Rewritten."}, *changes]:
        await turn(model, history, "CALL a", **change)
        stored = msgspec.json.decode(msgspec.json.encode(history), type=list[Message])
        for messages in (history, stored):
            await turn(model, messages.copy(), "Hi")
        assert provider.seen[-1].body == provider.seen[-2].body
        assert "SECRET" not in json.dumps(provider.seen[-1].body)
