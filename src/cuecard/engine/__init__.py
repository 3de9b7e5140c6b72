"""The prompt engine, for a program that has its own loop and its own history."""

from cuecard.engine.requests import PromptEngine

__all__ = ["PromptEngine"]
