"""Functions that a model can call, and what they can see and do."""
