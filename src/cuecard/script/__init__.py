"""Agent Script: parse, check and compile to ordinary agents."""
