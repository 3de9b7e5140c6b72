"""Test a prompt change like a code change. Names load on first use: pytest imports this package."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.testing.case import Case
    from cuecard.testing.checks import PlayedTurn
    from cuecard.testing.export import export_scenario
    from cuecard.testing.files import load_cases, scenario_schema
    from cuecard.testing.player import Player
    from cuecard.testing.results import Outcome, Report
    from cuecard.testing.scoring import Score
    from cuecard.testing.scripted import ScriptedModel, ScriptError, call
    from cuecard.testing.suite import Suite

ENDINGS = (".scenario.yaml", ".scenario.yml")  # of the names of scenario files

__all__ = [
    "Case",
    "Outcome",
    "PlayedTurn",
    "Player",
    "Report",
    "Score",
    "ScriptError",
    "ScriptedModel",
    "Suite",
    "call",
    "export_scenario",
    "load_cases",
    "scenario_schema",
]
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "case": "Case",
            "checks": "PlayedTurn",
            "export": "export_scenario",
            "files": "load_cases scenario_schema",
            "player": "Player",
            "results": "Outcome Report",
            "scoring": "Score",
            "scripted": "ScriptError ScriptedModel call",
            "suite": "Suite",
        },
    )
