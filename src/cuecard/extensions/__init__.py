"""The one way to extend an agent, and the features that are built on it."""
