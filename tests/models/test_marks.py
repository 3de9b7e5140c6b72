"""Real requests, billed by each provider's cache rules as the bill benchmark states them."""

import msgspec
import pytest

from benchmarks.billing import play, with_cuecard
from benchmarks.billing.rules import Cache, read_request
from benchmarks.billing.workloads import WORKLOADS
from cuecard import Agent, ModelSettings, Runner
from cuecard.core.caching import HOUR, MINUTE

SOL, SONNET, OLD_SONNET = (
    "openai:gpt-6.1-sol",
    "anthropic:claude-sonnet-5-6",
    "anthropic:claude-sonnet-4-6",
)
POLICY = "".join(f"Rule {number}: be kind to customer {number}.\n" for number in range(160))
marking = pytest.mark.parametrize("name", [SOL, SONNET, OLD_SONNET])


def lookup(key: str) -> str:
    """Look something up."""
    return "row " * 100


def billed(tokens):
    """In tokens at the full price."""
    extra = {"write": 0.25, "long_write": 1, "read": -0.9}
    return tokens["input"] + sum(rate * tokens.get(kind, 0) for kind, rate in extra.items())


class Account:
    """Runs an agent, and keeps the tokens of each call: input, read, write and long_write."""

    def __init__(self, provider, monkeypatch):
        self.provider, self.now, self.calls = provider, 1e9, []
        monkeypatch.setattr("time.time", lambda: self.now)

    def open(self, name, *arguments, **options):
        self.runner = Runner(Agent("a", *arguments, **options), model=self.provider.model(name))
        self.cache = Cache(name.partition(":")[0])

    async def turn(self, value="", session="s", wait=10, calls=(), **options):
        self.now += wait
        self.provider.seen.clear()
        self.provider.script[:] = [[("lookup", {"key": "k"})] * count for count in (*calls, 0)]
        text = f"Question {len(self.calls)}. " + "word " * 100
        await self.runner.run(text, session_id=str(session), state={"x": value}, **options)
        for seen in self.provider.seen:
            before = self.cache.tokens.copy()
            self.cache.bill(read_request(self.cache.provider, seen.body), self.now)
            self.calls.append(self.cache.tokens - before)

    @property
    def share(self):
        """The bill, as a share of what no caching would cost."""
        return billed(self.cache.tokens) / self.cache.tokens["input"]


@pytest.fixture
def account(provider, monkeypatch):
    return Account(provider, monkeypatch)


@marking
@pytest.mark.parametrize(
    "prompt",
    [
        {"instruction": POLICY},
        {"instruction": POLICY + "The customer is {x}."},
        {"instruction": POLICY.replace("\n", " ") + "{x}"},
        {"instruction": "You work for {shop?}.\n" + POLICY + "The customer is {x}."},
        {"instruction": POLICY, "guidance": "The customer is {x}."},
        {"instruction": lambda ctx: POLICY, "guidance": "The customer is {x}."},
        {"guidance": POLICY + "The customer is {x}."},
    ],
)
async def test_sessions_share_what_they_have_in_common(account, name, prompt):
    account.open(name, **prompt)
    for number in range(8):
        await account.turn(f"customer-{number}", session=number)
    assert all(call["read"] >= len(POLICY) // 4 for call in account.calls[1:])


@marking
async def test_a_prompt_that_always_changes_is_not_written_to_the_cache(account, name):
    account.open(name, "It is {x}.\n" + POLICY)
    for number in range(6):
        await account.turn(number)
    assert [bool(call["write"]) for call in account.calls] == [True] + [False] * 5


@pytest.mark.parametrize("period", [1, 2, 3, 4, 6])
async def test_tool_calls_between_changes_are_cached_only_where_that_pays(account, period):
    account.open(OLD_SONNET, "It is {x}.\n" + POLICY, tools=[lookup])
    for number in range(1, 19):
        await account.turn(number, calls=(1,) * (number % period == 0))
    assert account.share < (1.01 if period > 1 else 0.75)


@marking
async def test_caching_starts_again_when_the_prompt_settles(account, name):
    account.open(name, "It is {x}.\n" + POLICY)
    for value in "abcccc":
        await account.turn(value)
    assert account.calls[-1]["read"] == account.calls[-2]["input"]


@marking
async def test_one_question_sessions_stop_paying_for_a_second(account, name):
    account.open(name, POLICY)
    for number in range(6):
        await account.turn(session=number)
    assert [bool(call["write"]) for call in account.calls] == [True] * 3 + [False] * 3
    await account.turn(session=5)
    await account.turn(session=6)
    assert account.calls[-1]["write"]


@marking
@pytest.mark.parametrize("calls", [(30,), (1,) * 12])
async def test_the_last_entry_is_found_after_a_long_tool_turn(account, name, calls):
    account.open(name, POLICY, tools=[lookup])
    for _ in range(2):
        await account.turn(calls=calls)
    assert [call["read"] for call in account.calls[1:]] == [c["input"] for c in account.calls[:-1]]


async def test_a_suffix_costs_at_most_the_turn_that_had_it(account):
    """Claude's thinking is bound to the suffix, so the next turn leaves it out."""
    account.open(SONNET, POLICY, tools=[lookup])
    for _ in range(3):
        await account.turn(calls=(1,) * 8, suffix="In French.")
    first_calls = account.calls[::9]
    assert first_calls[2]["read"] >= first_calls[1]["input"] - 10


@marking
async def test_a_block_in_the_user_s_message_costs_only_itself(account, name):
    account.open(name, POLICY, guidance="It is {x}.", placement="user", tools=[lookup])
    for number in range(3):
        await account.turn(number, calls=(1, 2))
    for last, call in zip(account.calls, account.calls[1:], strict=False):
        assert last["input"] - call["read"] < 25


@pytest.mark.parametrize(("name", "wait"), [(SOL, HOUR), (OLD_SONNET, 10 * MINUTE)])
async def test_a_slow_chat_gets_the_longer_lifetime(account, name, wait):
    account.open(name, POLICY)
    for _ in range(10):
        await account.turn(wait=wait)
    assert [bool(call["long_write"]) for call in account.calls] == [False] * 2 + [True] * 8
    assert account.share < 0.6


@marking
async def test_nothing_is_written_that_would_expire_unread(account, name):
    account.open(name, POLICY)
    for _ in range(5):
        await account.turn(wait=24 * HOUR)
    assert [call["write"] + call["long_write"] for call in account.calls[1:]] == [0] * 4


@marking
@pytest.mark.parametrize(
    ("cache", "kinds"), [("long", {"long_write"}), ("short", {"write"}), ("off", set())]
)
async def test_the_lifetime_can_be_chosen(account, name, cache, kinds):
    account.open(name, POLICY, settings=ModelSettings(cache=cache), tools=[lookup])
    for _ in range(4):
        await account.turn(wait=40 * MINUTE, calls=(1,))
    assert {kind for call in account.calls for kind in call} - {"input", "read"} == kinds


@pytest.mark.parametrize("where", ["instruction", "guidance", "suffix"])
async def test_no_stored_digest_gives_one_off_text_away(provider, where):
    """Yet the thinking that follows it goes back for as long as the text is sent."""

    async def prefixes(pin):
        prompt = {} if where == "suffix" else {where: "The PIN is {temp:pin}."}
        agent = Agent("a", tools=[lookup], placement="late", **prompt)
        runner, suffix = Runner(agent, model=model), pin if where == "suffix" else None
        provider.script[:] = [[("lookup", {"key": "k"})], []]
        provider._numbers = iter(range(9))  # so that nothing but the PIN differs
        await runner.run("Hi", session_id="s", state={"temp:pin": pin}, suffix=suffix)
        assert provider.seen[-1].reasoning == 1
        session = await runner.session_service.get_session(app_name="a", session_id="s")
        assert pin not in msgspec.json.encode(session.messages).decode()
        return [m.native.data["prefix"] for m in session.messages if getattr(m, "native", None)]

    model = provider.model(SONNET)
    first, again, other = await prefixes("PIN-1"), await prefixes("PIN-1"), await prefixes("PIN-2")
    assert len(first) == 2
    assert all(a != b or a == c for a, b, c in zip(first, again, other, strict=True))


@pytest.mark.parametrize(
    ("model", "form", "workload"),
    [
        ("claude-sonnet-5-6", "guidance", "plan"),
        ("claude-sonnet-4-6", "guidance", "sessions"),
        ("gpt-6.1-sol", "user", "plan"),
        ("gemini-3.8-flash", "user", "clock"),
    ],
)
async def test_the_benchmark_s_workloads_cost_little_more_than_they_must(model, form, workload):
    sessions = WORKLOADS[workload]
    ours = await play.play(with_cuecard, form, model, sessions)
    least = min(billed(play.ideal(way, model, sessions, False)) for way in ("appended", "dropped"))
    assert not ours["stale"] and least <= billed(ours) <= 1.1 * least
