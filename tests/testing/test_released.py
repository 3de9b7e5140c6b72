"""What the first release wrote still opens. It really wrote the recordings and the store here."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from cuecard.sessions import open_store
from cuecard.testing import export_scenario


@pytest.fixture
def released(project):
    shutil.copytree(Path(__file__).with_name("released"), project.folder, dirs_exist_ok=True)
    return project


def test_its_recordings_replay(released):
    results = released.run().results
    assert [(result.mode, result.explanation()) for result in results] == [("replay", "")] * 3


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shop.py", "Never give", "Always give"),
        ("shop.py", "They like", "They hate"),
        ("shop.py", "The price of", "The cost of"),
        ("shop.py", "grams: int = 100", "grams: int = 100, kilos: int = 0"),
        ("shop.py", "total: float", "total: str"),
        ("shop.py", "temperature=0.2", "temperature=0.9"),
        ("shop.py", "grams / 20", "grams / 10"),
        ("orders.agent", "Ask for the order number", "Guess the order number"),
    ],
)
def test_its_recordings_still_notice_an_edit(released, file, old, new):
    released.edit(file, old, new)
    (failed,) = [result for result in released.run().results if result.status != "passed"]
    assert failed.failure.problems[0].key == "replay"


def test_its_sessions_export_with_a_word_on_what_they_lack(released):
    with closing(sqlite3.connect("old.db")) as database:
        database.executescript((released.folder / "sessions.sql").read_text())

    async def export():
        (info,) = await (store := open_store("old.db")).list_sessions(session_id="orders")
        return await export_scenario(store, info, "orders.agent", folder=released.folder)

    text, warning = asyncio.run(export())
    assert "without its starting state" in warning
    saved = yaml.safe_load(text)
    assert "state" not in saved
    assert saved["turns"][1]["model"] == ["", {"call": "cancel"}, "Cancelled."]
    released.write("a.scenario.yaml", text + "state: {customer_name: Ada}")
    (result,) = released.run(only="Where is").results
    assert result.status == "passed", result.explanation()
