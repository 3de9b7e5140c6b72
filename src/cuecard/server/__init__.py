"""An agent as an ASGI app, with the inspector page."""
