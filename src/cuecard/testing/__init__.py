"""Test a prompt change like a code change. Names load on first use: pytest imports this package."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
_HOMES = {
    "export_scenario": "export",
    "scenario_schema": "files",
    "Report": "results",
    "Suite": "suite",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'scripted')}"), name)
