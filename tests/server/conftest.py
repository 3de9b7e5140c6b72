from contextlib import AsyncExitStack

import pytest

from tests.server.helpers import Puppet, serving, shop_server
from tests.server.processes import Servers
from tests.sessions.postgres import postgres  # noqa: F401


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


@pytest.fixture
async def servers(tmp_path):
    started = Servers(tmp_path)
    yield started
    await started.close()
