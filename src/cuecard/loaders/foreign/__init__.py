"""Other products' agent files, restated with Cuecard's keys. Each value keeps its place."""
