"""State as an object: what is changed in it is stored like any other write, and checked."""

import asyncio
import uuid
from dataclasses import dataclass, field, replace
from datetime import date

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, Field, SecretStr, field_validator, model_validator

from cuecard import Agent, ApprovalRequiredError, Runner, ToolContext, tool
from cuecard.core.errors import ConfigError, StateError
from cuecard.sessions import open_store
from cuecard.testing import call
from tests.runtime.helpers import Puppet, collect, of_type, results, scripted, stored


class Leg(BaseModel):
    day: date = Field(alias="Day")


class AsModel(BaseModel):
    seat: str | None = Field(None, alias="Seat")
    bags: int = 0
    notes: list[str] = []
    legs: list[Leg] = []


@dataclass
class Trip:
    seat: str | None = None
    bags: int = 0
    notes: list[str] = field(default_factory=list)
    legs: list[Leg] = field(default_factory=list)


class AsStruct(msgspec.Struct, rename="pascal", omit_defaults=True):
    seat: str | None = None
    bags: int = 0
    notes: list[str] = []
    legs: list[Leg] = []


def acting(*tools, kind=Trip, **options):
    """A runner whose model calls all these tools in one reply."""
    agent = Agent("a", tools=tools, state_type=kind, **options)
    return scripted(agent, [call(each.__name__) for each in tools], "Done.")[0]


@pytest.mark.parametrize("kind", [Trip, AsModel, AsStruct])
async def test_changes_outlast_the_process_and_keep_their_types(kind, tmp_path):
    def book(ctx):
        trip = ctx.state_as(kind)
        trip.seat, trip.bags = "1A", trip.bags + 1
        trip.legs.append(Leg(Day=date(2030, 1, 2)))

    def instruction(ctx):
        return f"Years: {[leg.day.year for leg in ctx.state_as(kind).legs]}"

    agent = Agent("a", instruction, tools=[book], guidance="{seat} {bags}", state_type=kind)
    for _ in range(2):
        store = open_store(str(tmp_path / "s.db"))
        runner, model = scripted(agent, call("book"), "Done.", session_service=store)
        events = await collect(runner)
        state = (await stored(runner)).state
        await store.close()
    assert "Years: [2030, 2030]" in model.requests[-1].system
    assert model.requests[-1].system.endswith("1A 2")
    assert state == {"seat": "1A", "bags": 2, "notes": [], "legs": [{"day": "2030-01-02"}] * 2}
    assert [set(event.changed) for event in of_type(events, "state")] == [{"bags", "legs"}]


async def test_each_session_keeps_defaults_of_its_own():
    @dataclass
    class Case:
        number: uuid.UUID = field(default_factory=uuid.uuid4)

    def number(ctx):
        return ctx.state_as(Case).number.hex

    runner = Runner(Agent("a", tools=[number], state_type=Case), model=Puppet())
    first, again, other = [await runner.run("/number", session_id=name) for name in "sst"]
    assert first == again != other


async def test_calls_side_by_side_lose_no_write():
    barrier = asyncio.Barrier(4)

    def changing(name, change):
        async def act(ctx):
            trip = ctx.state_as(Trip)
            await barrier.wait()
            change(trip)

        act.__name__ = name
        return act

    runner = acting(
        changing("a", lambda trip: (trip.notes.append("a"), setattr(trip, "seat", "1A"))),
        changing("b", lambda trip: trip.notes.append("b")),
        changing("c", lambda trip: setattr(trip, "bags", trip.bags + 1)),
        changing("d", lambda trip: (trip.notes.append("d"), setattr(trip, "bags", trip.bags + 1))),
    )
    await collect(runner)
    session = await stored(runner)
    status = dict(results(session.messages))
    assert (status["a"], status["b"]) == ("done", "done")
    assert {status["c"], status["d"]} == {"done", "failed"}
    assert (session.state["seat"], session.state["bags"]) == ("1A", 1)
    assert sorted(session.state["notes"]) == ["a", "b", *["d"] * (status["d"] == "done")]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["field", "key", "inner", "update", "pause"]), max_size=7))
async def test_every_way_to_write_sees_the_others(ways):
    @tool
    def inner(note: str, ctx):
        ctx.state_as(Trip).bags += 1
        ctx.state_as(Trip).notes.append(note)

    @tool(confirm=True)
    def pause(): ...

    async def act(ctx):
        trip = ctx.state_as(Trip)
        for note, way in zip("abcdefg", ways, strict=False):
            if way == "key":
                ctx.state["bags"] += 1
                ctx.state["notes"].append(note)
            elif way == "inner":
                await ctx.call_tool(inner, {"note": note})
            elif way == "update":
                await ctx.update("bags", lambda bags: bags + 1)
                await ctx.update("notes", lambda notes, note=note: [*notes, note])
            else:
                trip.bags += 1
                ctx.state_as(Trip).notes.append(note)
                if way == "pause":
                    await ctx.call_tool(pause)
        return str(trip.bags)

    runner = Runner(Agent("a", tools=[act], state_type=Trip), model=Puppet())
    turn = runner.run("/act", session_id="s")
    while True:
        try:
            assert await turn == str(len(ways))
            break
        except ApprovalRequiredError as paused:
            turn = runner.run(session_id="s", approvals={paused.approval.call_id: True})
    state = (await stored(runner)).state
    assert (state["bags"], state["notes"]) == (len(ways), [*"abcdefg"[: len(ways)]])


class Stay(BaseModel):
    first: int = 1
    last: int = 2
    code: str = ""
    link: AnyUrl | None = None

    @field_validator("code")
    @classmethod
    def capitals(cls, code):
        return code.upper()

    @model_validator(mode="after")
    def in_order(self):
        if self.first > self.last:
            raise ValueError("it ends before it begins")
        return self


@pytest.mark.parametrize(
    ("kind", "key", "value", "said"),
    [
        (Trip, "bags", "many", "$.bags"),
        (Trip, "bags", None, "$.bags"),
        (Trip, "seat", object(), "'seat' cannot be stored"),
        (Stay, "code", object(), "'code' cannot be stored"),
        (Stay, "first", 5, "it ends before it begins"),
    ],
)
async def test_a_call_that_leaves_it_invalid_fails_and_keeps_nothing(kind, key, value, said):
    def act(ctx):
        ctx.state["other"] = 1
        setattr(ctx.state_as(kind), key, value)

    runner = acting(act, kind=kind)
    [result] = of_type(await collect(runner), "tool_result")
    assert result.status == "failed" and said in result.result
    state = (await stored(runner)).state
    assert "other" not in state and ToolContext(state=state).state_as(kind) == kind()


async def test_it_need_only_be_valid_at_the_end_and_validators_have_the_last_word():
    def act(ctx):
        stay = ctx.state_as(Stay)
        ctx.state["first"] = 5
        ctx.state["last"] = 6
        stay.code, stay.link = f"d{stay.first}-{stay.last}", AnyUrl("https://example.com/a")

    runner = acting(act, kind=Stay)
    await collect(runner)
    kept = {"first": 5, "last": 6, "code": "D5-6", "link": "https://example.com/a"}
    assert (await stored(runner)).state == kept


async def test_state_from_outside_is_converted_or_refused():
    runner = Runner(Agent("a", lambda ctx: repr(ctx.state_as(Trip).bags), state_type=Trip))
    assert (await runner.explain(state={"bags": "3"})).text.endswith("\n3")
    for value in ("many", None):
        with pytest.raises(StateError, match="'bags' cannot take"):
            await runner.explain(state={"bags": value})


async def test_a_granted_field_is_read_and_never_stored():
    def act(ctx):
        ctx.state_as(Trip).seat += "!"

    agent = Agent("a", tools=[act], guidance="{seat}", state_type=Trip)
    runner, model = scripted(agent, call("act"), "Done.")
    await collect(runner, grants={"seat": "1A"})
    assert model.requests[-1].system.endswith("1A!")
    assert not (await stored(runner)).state.get("seat")


async def test_hooks_and_sub_agents_share_it_and_an_instruction_cannot_change_it():
    def count(ctx):
        ctx.state_as(Trip).bags += 1

    below = Agent("below", lambda ctx: count(ctx), before_reasoning=count, after_reasoning=count)
    runner, _ = scripted(Agent("a", sub_agents=[below], entry="below", state_type=Trip), "Hi")
    await runner.explain(session_id="s")
    await collect(runner)
    assert (await stored(runner)).state["bags"] == 2


async def test_it_must_be_declared():
    runner, _ = scripted(Agent("a", before_reasoning=lambda ctx: ctx.state_as(Trip)))
    with pytest.raises(ConfigError, match="needs an Agent with state_type=Trip"):
        await collect(runner)


@dataclass
class Required:
    name: str


@dataclass(frozen=True)
class Frozen:
    name: str = ""


class Secret(BaseModel):
    token: SecretStr | None = None


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (dict, "is not a dataclass"),
        (Trip(), "cannot use its state_type"),
        (Required, "give a default to name"),
        (Frozen, "'name' is frozen"),
        (Secret, "'token' is a secret"),
    ],
)
def test_a_type_that_cannot_hold_state_is_refused(kind, said):
    with pytest.raises(ConfigError, match=f"test_typed_state.py.*{said}"):
        Agent("a", state_type=kind)


def test_another_type_replaces_the_keys_of_the_first():
    agent = replace(Agent("a", state_type=Trip), state_type=Stay)
    assert [*agent.variables] == ["first", "last", "code", "link"]


def test_a_tool_can_be_tested_alone():
    ctx = ToolContext(state={"bags": 1})
    ctx.state_as(Trip).bags += 1
    assert ctx.state_as(Trip) == Trip(bags=2)
