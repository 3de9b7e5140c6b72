"""Another process on a store, which it never closes: `python -m ... JOB LOCATION [TURNS]`."""

import asyncio
import os
import sys

from cuecard.core.errors import StaleStateError
from cuecard.core.messages import UserMessage
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import SessionKey, open_store

KEY = SessionKey("app", "ada", "s1")


async def count(store, turns):
    """Prints each turn once it is acknowledged."""
    for _ in range(int(turns)):
        async with store.lease(KEY) as lease:
            number = int(lease.state.get("count", b"0")) + 1
            assert number == len(lease.messages) + 1
            text = f"{number} by {os.getpid()}"
            state = {"count": b"%d" % number, f"app:{os.getpid()}": b"true"}
            call = CallRecord(number, Prompt((Section("s", "test", text),)), "m", 0.0)
            await lease.save([UserMessage(text)], state, [call], b"")
        os.write(1, f"{text}\n".encode())


async def add(store, times):
    """Adds one to two shared keys, from a session of its own."""
    async with store.lease(KEY._replace(session_id=str(os.getpid()))) as lease:
        seen, done = {"app:count": None, "user:count": None}, 0
        while done < int(times):
            more = {name: b"%d" % (int(value or 0) + 1) for name, value in seen.items()}
            try:
                await lease.save([], more, [], b"", expected=seen)
                seen, done = more, done + 1
            except StaleStateError as error:
                seen = error.current


async def hold(store):
    async with store.lease(KEY) as lease:
        await lease.save([UserMessage("held")], {}, [], b"")
        print("holding", flush=True)
        await asyncio.sleep(120)


if __name__ == "__main__":
    job, location, *rest = sys.argv[1:]
    asyncio.run({"count": count, "add": add, "hold": hold}[job](open_store(location), *rest))
