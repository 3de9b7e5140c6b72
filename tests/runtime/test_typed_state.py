"""State as an object: what is changed in it is stored like any other write, and checked."""

import asyncio
import math
import threading
import uuid
from dataclasses import dataclass, field, replace
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, Field, SecretStr, field_validator, model_validator

from cuecard import Agent, ApprovalRequiredError, Runner, ToolContext, tool
from cuecard.core.errors import ConfigError, StateError
from cuecard.core.facts import StateChange
from cuecard.sessions import open_store
from cuecard.testing import call
from tests.runtime.helpers import Puppet, collect, facts, of_type, results, scripted, stored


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


@dataclass
class Fare:
    price: float | None = None
    ticket: Path = Path("ticket.pdf")


@dataclass
class Limited:
    bags: Annotated[int, Field(le=2)] = 0
    seats: int = field(default=0, metadata={"le": 2})


@pydantic.dataclasses.dataclass
class Checked:
    code: str = ""

    @field_validator("code")
    @classmethod
    def short(cls, code):
        assert len(code) < 4, "it is too long"
        return code


@pytest.mark.parametrize(
    ("kind", "key", "value", "said"),
    [
        (Limited, "bags", 3, "less than or equal to 2"),
        (Limited, "seats", 3, "less than or equal to 2"),
        (Checked, "code", "long", "it is too long"),
        (Trip, "sete", "1A", "Trip has no field 'sete'. Did you mean 'seat'?"),
        (Fare, "price", math.inf, "JSON has no inf"),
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


async def test_calls_that_are_valid_alone_cannot_make_it_invalid_together():
    barrier = asyncio.Barrier(2)

    async def later(ctx):
        stay = ctx.state_as(Stay)
        await barrier.wait()
        stay.first = 2

    async def earlier(ctx):
        stay = ctx.state_as(Stay)
        await barrier.wait()
        stay.last = 1

    runner = acting(later, earlier, kind=Stay)
    await collect(runner)
    session = await stored(runner)
    assert sorted(status for _, status in results(session.messages)) == ["done", "failed"]
    assert session.state["first"] == session.state["last"]


@pytest.mark.parametrize(
    ("kind", "write"),
    [(Stay, lambda state: state.update(first=5)), (Trip, lambda state: state["notes"].append(1))],
)
async def test_a_write_by_key_is_validated_too(kind, write):
    def act(ctx):
        write(ctx.state)

    runner = acting(act, kind=kind)
    [result] = of_type(await collect(runner), "tool_result")
    assert result.status == "failed"
    assert ToolContext(state=(await stored(runner)).state).state_as(kind) == kind()


async def test_validators_hold_for_state_from_outside():
    runner = Runner(Agent("a", guidance="{code}", state_type=Stay), model=Puppet())
    assert (await runner.explain(state={"code": "ab"})).text.endswith("AB")
    for run in (runner.run, runner.explain):
        with pytest.raises(StateError, match="it ends before it begins"):
            await run("Hi", state={"first": 5})


async def test_a_session_that_an_edit_made_invalid_goes_on_and_can_be_mended():
    @dataclass
    class Before:
        first: int = 5

    def note(ctx):
        ctx.state["code"] = "x"

    def read(ctx):
        return str(ctx.state_as(Stay).last)

    old = Runner(Agent("a", state_type=Before), model=Puppet())
    await old.run("Hi", session_id="s")
    agent = Agent("a", tools=[note, read], state_type=Stay)
    new = Runner(agent, model=Puppet(), session_service=old.session_service)
    await new.run("/note", session_id="s")
    assert "it ends before it begins" in await new.run("/read", session_id="s")
    assert await new.run("/read", session_id="s", state={"last": 6}) == "6"
    assert (await stored(new)).state["code"] == "X"


class Basket(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    link: str = Field(default_factory=lambda given: f"/baskets/{given['id']}")
    prices: list[int] = []
    total: int = 0

    @model_validator(mode="after")
    def add_up(self):
        self.total = sum(self.prices)
        return self


async def test_fields_that_follow_from_others_are_stored_with_them():
    def add(ctx):
        ctx.state_as(Basket).prices.append(3)

    agent = Agent("a", tools=[add], guidance="Total: {total}", state_type=Basket)
    runner, model = scripted(agent, call("add"), "Done.")
    await collect(runner, state={"prices": [4]})
    assert [request.system[-8:] for request in model.requests] == ["Total: 4", "Total: 7"]
    state = (await stored(runner)).state
    assert state["link"] == f"/baskets/{state['id']}"
    recorded = {k: v for fact in await facts(runner, StateChange) for k, v in fact.changed.items()}
    assert recorded == state  # or an exported scenario would begin with another id


async def test_validators_have_the_last_word_on_what_was_written_before_a_pause():
    @tool(confirm=True)
    def pay(): ...

    async def add(ctx):
        ctx.state_as(Basket).prices.append(3)
        await ctx.call_tool(pay)

    runner = Runner(Agent("a", tools=[add], state_type=Basket), model=Puppet())
    with pytest.raises(ApprovalRequiredError) as paused:
        await runner.run("/add", session_id="s")
    await runner.run(session_id="s", approvals={paused.value.approval.call_id: True})
    assert (await stored(runner)).state["total"] == 3


async def test_nothing_that_follows_from_a_grant_is_stored():
    def act(ctx):
        basket = ctx.state_as(Basket)
        basket.link = "/mine"
        return basket.total

    runner = acting(act, kind=Basket)
    [result] = of_type(await collect(runner, grants={"prices": [9]}), "tool_result")
    state = (await stored(runner)).state
    assert (result.result, state["link"], state["total"]) == ("9", "/mine", 0)


async def test_a_model_that_validates_assignments_and_takes_other_forms():
    class Watched(Stay, validate_assignment=True):
        tags: list[str] = []

        @field_validator("tags", mode="before")
        @classmethod
        def split(cls, tags):
            return tags.split(",") if isinstance(tags, str) else tags

    def act(ctx):
        stay = ctx.state_as(Watched)
        ctx.state.update(first=5, last=6)
        ctx.state.update(last=-1, first=-2)
        return [stay.first, stay.last, *stay.tags]

    events = await collect(acting(act, kind=Watched), state={"tags": "a,b"})
    assert of_type(events, "tool_result")[0].result == '[-2,-1,"a","b"]'


class Diet(Enum):
    VEGAN = "vegan"


class Address(BaseModel, serialize_by_alias=True, extra="forbid"):
    post_code: str = Field("", alias="postCode")
    city: str = ""

    @pydantic.computed_field
    def label(self) -> str:
        return f"{self.post_code} {self.city}"


@dataclass
class Guest:
    tags: set[str] = field(default_factory=lambda: {"m", "n"})
    diet: Diet | None = None
    home: Address = field(default_factory=Address)
    visits: dict[date, list[str]] = field(default_factory=dict)


async def test_sets_enums_and_inner_models_come_back_whole_from_calls_on_threads():
    def one(ctx):
        guest = ctx.state_as(Guest)
        both.wait()
        guest.tags |= {"a", "z"}
        guest.diet, guest.home.post_code = Diet.VEGAN, "N1"

    def two(ctx):
        guest = ctx.state_as(Guest)
        both.wait()
        guest.tags |= {*"bcdxy"}
        guest.visits[date(2030, 1, 2)], guest.home.city = ["tea"], "Leeds"

    both, runner = threading.Barrier(2, timeout=60), acting(one, two, kind=Guest)
    await collect(runner)
    home, visits = Address(postCode="N1", city="Leeds"), {date(2030, 1, 2): ["tea"]}
    guest = ToolContext(state=(await stored(runner)).state).state_as(Guest)
    assert guest == Guest({*"abcdmnxyz"}, Diet.VEGAN, home, visits)


async def test_parts_that_a_function_holds_stay_live_across_its_calls():
    @tool
    def inner(ctx):
        guest = ctx.state_as(Guest)
        guest.tags.add("inner")
        guest.visits[date(2030, 1, 3)] = []
        ctx.state["orders"].append({"id": 2})

    async def act(ctx):
        guest = ctx.state_as(Guest)
        home, tags, order = guest.home, guest.tags, ctx.state["orders"][0]
        home.city, visit = "Leeds", guest.visits.setdefault(date(2030, 1, 2), [])
        await ctx.call_tool(inner)
        home.post_code, order["paid"] = "N1", True
        tags.add("outer")
        visit.append("tea")

    runner = acting(act, kind=Guest)
    await collect(runner, state={"orders": [{"id": 1}]})
    assert (await stored(runner)).state == {
        "orders": [{"id": 1, "paid": True}, {"id": 2}],
        "tags": ["m", "n", "inner", "outer"],
        "diet": None,
        "home": {"post_code": "N1", "city": "Leeds"},
        "visits": {"2030-01-02": ["tea"], "2030-01-03": []},
    }


async def test_a_child_turn_has_its_own_type_after_a_pause():
    @tool(confirm=True)
    def pack(ctx):
        ctx.state_as(Trip).bags += 1

    porter = Agent("porter", tools=[pack], state_type=Trip)

    async def ask(ctx):
        return await ctx.run(porter, "/pack")

    runner = Runner(Agent("a", tools=[ask], state_type=Stay), model=Puppet())
    with pytest.raises(ApprovalRequiredError) as paused:
        await runner.run("/ask", session_id="s")
    await runner.run(session_id="s", approvals={paused.value.approval.call_id: True})
    assert (await stored(runner)).state["bags"] == 1


async def test_two_types_share_a_field_only_if_it_has_one_type():
    @dataclass
    class Alike:
        bags: int = 7

    @dataclass
    class Other:
        bags: list[str] = field(default_factory=list)

    root = Agent("a", guidance="{bags}", state_type=Trip)
    alike = replace(root, sub_agents=[Agent("b", state_type=Alike)])
    assert (await Runner(alike).explain()).text.endswith("\n0")
    other = Agent("b", state_type=Other)
    said = "'bags' has one type in Trip and another in Other"
    with pytest.raises(ConfigError, match=said):
        await Runner(replace(root, sub_agents=[other])).explain()
    with pytest.raises(ConfigError, match=said):
        asking = replace(root, before_reasoning=lambda ctx: ctx.run(other, "Hi"))
        await Runner(asking, model=Puppet()).run("Hi")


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


class Card(BaseModel):
    number: str = Field("", exclude=True)


@dataclass
class Wallet:
    cards: list[Card] = field(default_factory=list)


@dataclass
class Binary:
    photo: bytes = b""


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (dict, "is not a dataclass"),
        (Trip(), "cannot use its state_type"),
        (Required, "give a default to name"),
        (Frozen, "'name' is frozen"),
        (Secret, "'token' is a secret"),
        (Wallet, "'cards' holds Card.number, which is excluded"),
        (Binary, "'photo' holds bytes"),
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


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("then", ["writes", "reads", "puts it back"])
async def test_a_write_to_a_part_that_a_step_replaced_is_never_lost_silently(typed, then):
    @tool
    def inner(ctx):
        ctx.state_as(Guest).home.city = ctx.state["orders"][0]["city"] = "Leeds"

    async def act(ctx):
        home, order = ctx.state_as(Guest).home, ctx.state["orders"][0]
        await ctx.call_tool(inner)
        if then != "reads" and typed:
            home.post_code = "N1"
        elif then != "reads":
            order["paid"] = True
        if then == "puts it back" and typed:
            ctx.state_as(Guest).home = home
        elif then == "puts it back":
            ctx.state["orders"][0] = order

    runner = acting(act, kind=Guest)
    await collect(runner, state={"orders": [{"id": 1}]})
    session = await stored(runner)
    result, is_kept = session.messages[2], then == "puts it back"
    assert ("Take it from the state again" in result.text) == (then == "writes")
    assert (result.status == "done") == (then != "writes")
    assert (session.state["home"]["post_code"] == "N1") == (is_kept and typed)
    assert ("paid" in session.state["orders"][0]) == (is_kept and not typed)


@dataclass
class Scores:
    best: list[float] = field(default_factory=list)


class ModelScores(pydantic.BaseModel):
    best: list[float] = []


@pytest.mark.parametrize("number", [float("inf"), float("nan")])
@pytest.mark.parametrize("kind", [Scores, ModelScores])
@pytest.mark.parametrize("way", ["key", "in place", "field"])
async def test_a_number_that_json_lacks_is_refused_at_any_depth(kind, number, way):
    def act(ctx):
        if way == "key":
            ctx.state["other"] = {"a": [None, number]}
        elif way == "in place":
            ctx.state["other"].append(number)
        else:
            ctx.state_as(kind).best.append(number)

    runner = acting(act, kind=kind)
    await collect(runner, state={"other": [None]})
    session = await stored(runner)
    assert "cannot be stored" in session.messages[2].text
    assert session.state == {"other": [None], "best": []}
