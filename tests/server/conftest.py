from contextlib import AsyncExitStack

import pytest

from tests.server.helpers import Puppet, serving, shop_server


@pytest.fixture
def model():
    return Puppet()


@pytest.fixture
def effects():
    return []


@pytest.fixture
async def start(model, effects):
    """Starts the shop's server with these options, and gives the owner's client."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(
            serving(shop_server(model, effects, **options))
        )


@pytest.fixture
async def owner(start):
    return await start()


@pytest.fixture
def ada(owner):
    return owner.customer("ada")
