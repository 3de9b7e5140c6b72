"""An agent over HTTP: an ASGI app with three APIs and the inspector page."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cuecard.core.errors import needs_extra

if TYPE_CHECKING:
    from cuecard.server.access import Customer, Limits
    from cuecard.server.app import Server

__all__ = ["Customer", "Limits", "Server"]


def __getattr__(name: str) -> Any:
    """Late, because `--attach` imports `discovery` and must work without the extra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("server", "The server"):
        module = import_module(f"{__name__}.{'app' if name == 'Server' else 'access'}")
    return getattr(module, name)
