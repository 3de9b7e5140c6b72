"""Test a prompt change like a code change."""

from cuecard.testing.scripted import ScriptedModel, ScriptError, call

__all__ = ["ScriptError", "ScriptedModel", "call"]
