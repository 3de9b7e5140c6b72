"""The coding agent, built from public parts."""
