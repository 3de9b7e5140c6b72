"""Agent files, turned into ordinary agents."""
