"""Test a prompt change like a code change. Names load on first use: pytest imports this package."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.testing.export import export_scenario
    from cuecard.testing.files import scenario_schema
    from cuecard.testing.results import Report
    from cuecard.testing.scripted import ScriptedModel, ScriptError, call
    from cuecard.testing.suite import Suite

__all__ = [
    "Report",
    "ScriptError",
    "ScriptedModel",
    "Suite",
    "call",
    "export_scenario",
    "scenario_schema",
]
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "export": "export_scenario",
            "files": "scenario_schema",
            "results": "Report",
            "scripted": "ScriptError ScriptedModel call",
            "suite": "Suite",
        },
    )
