"""Keeps API keys out of what is stored or shown."""

import os
import re
from typing import Any

HIDDEN = "[key]"
_VARIABLE = re.compile("(KEY|TOKEN|SECRET)$", re.IGNORECASE)
_SETTING = re.compile("(key|token|secret|password|authorization|headers)$", re.IGNORECASE)


def keys_in_environment() -> list[str]:
    """The longest first."""
    values = [os.environ[name] for name in os.environ if _VARIABLE.search(name)]
    return sorted([value for value in values if len(value) >= 8], key=len, reverse=True)


def without_keys(value: Any, *, by_name: bool = True) -> Any:
    """Plain data with a marker for each key of the environment, and for text under a key's name."""
    keys = keys_in_environment()

    def hide(item: Any, is_key: bool) -> Any:
        if isinstance(item, str):
            for key in keys:
                item = item.replace(key, HIDDEN)
            return HIDDEN if is_key else item
        if isinstance(item, list | tuple):
            items = [hide(inner, is_key) for inner in item]
            return items if isinstance(item, list) else tuple(items)
        if not isinstance(item, dict):
            return item
        return {
            name: hide(inner, is_key or (by_name and bool(_SETTING.search(str(name)))))
            for name, inner in item.items()
        }

    return hide(value, False)
