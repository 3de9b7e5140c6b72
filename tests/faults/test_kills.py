"""A small run of `benchmarks/kills.py`."""

import sqlite3
from contextlib import closing

from benchmarks.kills import STEPS, check_store, storm


def test_the_promises_hold_and_a_breach_would_be_seen(tmp_path):
    outcome = storm(tmp_path, kills=15, processes=3, sessions=2, seed=1)
    assert outcome.broken == []
    assert outcome.landed.total() == 15
    assert len(outcome.landed.keys() & list(STEPS)[2:-1]) >= 3

    with (tmp_path / "ledger").open("a") as ledger:
        ledger.write("began s0-last-a\nbegan unknown\n")
    with closing(sqlite3.connect(tmp_path / "home/sessions.db")) as db, db:
        lose = "CAST(replace(CAST(body AS TEXT), 'Answer s1-last', 'Lost it') AS BLOB)"
        db.execute(f"UPDATE cuecard_messages SET body = {lose}")
    assert sorted(check_store(tmp_path, outcome, [])) == [
        "7: 'began unknown' has no stored call",
        "7: s0-last-a is done, but its effects are (2, 1)",
        "7: s1-last is stored (1, 0) times",
    ]
