import pytest

from cuecard import sessions
from tests.sessions.postgres import postgres  # noqa: F401


@pytest.fixture
async def connect():
    """Opens stores, as separate processes would, and closes them after the test."""
    opened = []

    def connect(location, **options):
        if location == "memory":
            opened.append(sessions.InMemorySessionService(**options))
        elif str(location).startswith("postgresql:"):
            opened.append(sessions.PostgresSessionService(location, **options))
        else:
            opened.append(sessions.SqliteSessionService(location, **options))
        return opened[-1]

    yield connect
    for store in opened:
        await store.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my data #1?" / "сессии 100%.db"


@pytest.fixture
def url(postgres):  # noqa: F811
    yield (url := postgres.database())
    postgres.drop(url)


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, path):
    if request.param == "postgres":
        return request.getfixturevalue("url")
    return str(path) if request.param == "sqlite" else "memory"


@pytest.fixture
def store(location, connect):
    return connect(location)
