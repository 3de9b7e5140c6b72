import logging

import pytest
from click.testing import CliRunner

from cuecard.cli.commands import cuecard
from tests.loaders.conftest import write  # noqa: F401
from tests.loopback import Loopback


@pytest.fixture
def server():
    with Loopback(default="Fine.") as running:
        yield running


@pytest.fixture
def cli(server, monkeypatch):
    """The command in this process, which is quicker where no real process is needed."""
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return lambda *words, **options: CliRunner().invoke(cuecard, list(map(str, words)), **options)


@pytest.fixture(autouse=True)
def restore_logging():
    log = logging.getLogger("cuecard")
    level, handlers = log.level, list(log.handlers)
    yield
    log.setLevel(level)
    log.handlers = handlers
