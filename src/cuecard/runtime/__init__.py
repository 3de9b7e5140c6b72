"""Agents, the runner and the one loop."""
