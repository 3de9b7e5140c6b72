"""Keeps API keys out of what is stored or shown."""

import os
import re
from typing import Any

HIDDEN = "[key]"
_VARIABLE = re.compile("(KEY|TOKEN|SECRET)$", re.IGNORECASE)
_SETTING = re.compile("(key|token|secret|password|authorization|headers)$", re.IGNORECASE)
# These two are compiled when first used, since most runs never need them.
SECRET_NAME = (
    r"(?i)SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|CONNECTION_?STRING|WEBHOOK"
    r"|(TOKEN|(API|ACCESS|PRIVATE|ACCOUNT|APP|MASTER|SIGNING|ENCRYPTION)KEY|SERVICE_ROLE)(_|$)"
    r"|(DB|PG|SQL|SMTP|ADMIN|ROOT|USER)(PASS|PWD?)(_|$)"
    r"|(^|_)(KEYS?|PASS|PW|PAT|SAS|AUTH|AUTHORIZATION|DSN|JWT|COOKIE|CREDS|CONN|CONNSTR)(_|$)|_PWD$"
    r"|^(BW_SESSION|OP_SESSION_\w+|KUBECONFIG|PGPASSFILE|PGSSLKEY)$|(_|GIT|SSH)ASKPASS$"
    r"|(DATABASE|DB|POSTGRES|POSTGRESQL|PG|MYSQL|MONGO|REDIS|AMQP|BROKER|JDBC)(_\w+)?_UR[IL](_|$)"
)
SECRET_VALUE = (
    r"://[^/\s@]*(:[^/\s@]|[^/\s@]{20})[^\s@]*@"  # an address with a password or a token
    r"|(?i:\b(password|pwd|accountkey|api[-_]?key|token|secret|sig)=|\bbearer )|PRIVATE KEY"
    r"|^(sk-|[sr]k_live_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|hf_|eyJ)[\w.-]{12}"
)


def keys_in_environment() -> list[str]:
    """The longest first."""
    values = [os.environ[name] for name in os.environ if _VARIABLE.search(name)]
    return sorted([value for value in values if len(value) >= 8], key=len, reverse=True)


def without_keys(value: Any, *, by_name: bool = True) -> Any:
    """Plain data with a marker for each key of the environment.

    With `by_name`, also for text that has the name or the look of a credential.
    """
    keys = keys_in_environment()

    def hide(item: Any, is_key: bool) -> Any:
        if isinstance(item, str):
            for key in keys:
                item = item.replace(key, HIDDEN)
            return HIDDEN if is_key or (by_name and re.search(SECRET_VALUE, item)) else item
        if isinstance(item, list | tuple):
            items = [hide(inner, is_key) for inner in item]
            return items if isinstance(item, list) else tuple(items)
        if not isinstance(item, dict):
            return item
        return {
            name: hide(inner, is_key or (by_name and _is_secret_name(str(name))))
            for name, inner in item.items()
        }

    return hide(value, False)


def _is_secret_name(name: str) -> bool:
    return bool(_SETTING.search(name) or re.search(SECRET_NAME, name.replace("-", "_")))
