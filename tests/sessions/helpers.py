"""Small conversations for the tests of the stores."""

import random
import sqlite3
from contextlib import closing

import psycopg

from cuecard.core.messages import AssistantMessage, UserMessage
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import SessionKey

KEY = SessionKey("app", "ada", "s1")
IDS = KEY._asdict()


def record(turn, text="Be brief.", late=""):
    prompt = Prompt((Section("instruction", "agent.md:1", text),), ("search",), "helper")
    return CallRecord(turn, prompt, "openai:m", 1.5, late)


def lines(count, seed=0):
    """Lines of about 100 bytes that do not repeat."""
    chance = random.Random(seed)
    return [f"Rule {n}: {chance.getrandbits(360):x}" for n in range(count)]


async def say(store, text="Hello", key=KEY, state=None, prompt="Be brief.", late=""):
    """One turn, in two saves."""
    async with store.lease(key) as lease:
        turn = len(lease.messages) // 2 + 1
        await lease.save([UserMessage(text, turn=turn)], state or {}, [], b"")
        await lease.save([AssistantMessage(f"re: {text}")], {}, [record(turn, prompt, late)], b"{}")


async def texts(store, key=KEY):
    return [message.text for message in (await store.get_session(**key._asdict())).messages]


def sql(location, statement):
    """Runs a statement behind the store's back."""
    if str(location).startswith("postgresql:"):
        connection = psycopg.connect(location, autocommit=True)
    else:
        connection = sqlite3.connect(location, isolation_level=None)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


async def share(store, changes, app_name="app", user_id=None):
    """Writes `app:` and `user:` keys as another session would."""
    async with store.lease(SessionKey(app_name, user_id, "other"), keep=False) as lease:
        await lease.save([], changes, [], b"")
