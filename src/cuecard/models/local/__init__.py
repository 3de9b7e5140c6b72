"""`local`: a model on this machine, with no key and no server to start."""

from cuecard.models.local.model import LocalModel

__all__ = ["LocalModel"]
