"""Which environment variables a command gets: all but the credentials that nobody approved."""

import os
import re
from collections.abc import Collection

from cuecard.core.keys import SECRET_NAME, SECRET_VALUE

_OWN = re.compile(r"CUECARD_(STORE|TOKEN|APPEND_SYSTEM_PROMPT)", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"GIT_CONFIG_KEY_\d+")
# Unset, these would send a command to the default cluster or account, which may be the wrong one.
_POINTERS = ("KUBECONFIG", "AWS_SHARED_CREDENTIALS_FILE")


def withheld() -> list[str]:
    """The names of the variables that look like credentials, by name or by value."""
    return [
        name
        for name, value in sorted(os.environ.items())
        if (re.search(SECRET_NAME, name) and not _HARMLESS_NAME.fullmatch(name))
        or re.search(SECRET_VALUE, value)
    ]


def child_environment(approved: Collection[str] = ()) -> dict[str, str]:
    """Cuecard's own secrets are never passed on."""
    hidden = set(withheld()).difference(approved)
    kept = {k: v for k, v in os.environ.items() if k not in hidden and not _OWN.fullmatch(k)}
    return kept | dict.fromkeys(hidden.intersection(_POINTERS), os.devnull)
