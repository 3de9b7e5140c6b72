"""The page that `cuecard serve` links to, and what it asks of the server."""
