"""Cuecard on its own stores. Its history is filled by real turns."""

from peers import cuecard_sdk
from workload import STORE, prompt_for, state_at

from cuecard import Runner
from cuecard.sessions import open_store

store = open_store(STORE)
close = store.close


class Chat(cuecard_sdk.Chat):
    runner = Runner(agent=cuecard_sdk.agent, session_service=store)

    async def fill(self, keys: list[str]) -> None:
        for number, key in enumerate(keys):
            await self.turn(prompt_for(key), state_at(number), len)
