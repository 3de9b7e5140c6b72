"""Digests of one-off text that are safe to store.

A plain hash of a short secret can be guessed back, with or without a stored salt. A seal is keyed
with a secret that never leaves this process, and no two seals of one text are alike.
"""

import os
from hashlib import blake2b

_KEY = os.urandom(32)
_PROCESS = os.urandom(4).hex()


def seal(text: str, salt: str = "") -> str:
    salt = salt or os.urandom(8).hex()
    digest = blake2b(f"{salt}{text}".encode(errors="replace"), key=_KEY, digest_size=16)
    return f"{_PROCESS}.{salt}.{digest.hexdigest()}"


def is_seal_of(sealed: str, text: str) -> bool | None:
    """`None` if another process made the seal, so that there is no telling."""
    process, _, rest = sealed.partition(".")
    return seal(text, rest.partition(".")[0]) == sealed if process == _PROCESS else None
