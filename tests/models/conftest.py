import pytest

from tests.models.helpers import strict_provider


@pytest.fixture
async def provider():
    async with strict_provider() as provider:
        yield provider
