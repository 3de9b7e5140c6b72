"""Which environment variables a command gets: all but the credentials that nobody approved."""

import os
import re
from collections.abc import Collection

_OWN = re.compile(r"CUECARD_(STORE|TOKEN|APPEND_SYSTEM_PROMPT)", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|CONNECTION_?STRING|WEBHOOK"
    r"|(TOKEN|(API|ACCESS|PRIVATE|ACCOUNT|APP|MASTER|SIGNING|ENCRYPTION)KEY|SERVICE_ROLE)(_|$)"
    r"|(DB|PG|SQL|SMTP|ADMIN|ROOT|USER)(PASS|PWD?)(_|$)"
    r"|(^|_)(KEYS?|PASS|PW|PAT|SAS|AUTH|AUTHORIZATION|DSN|JWT|COOKIE|CREDS|CONN|CONNSTR)(_|$)|_PWD$"
    r"|^(BW_SESSION|OP_SESSION_\w+|KUBECONFIG|PGPASSFILE|PGSSLKEY)$|(_|GIT|SSH)ASKPASS$"
    r"|(DATABASE|DB|POSTGRES|POSTGRESQL|PG|MYSQL|MONGO|REDIS|AMQP|BROKER|JDBC)(_\w+)?_UR[IL](_|$)",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"GIT_CONFIG_KEY_\d+")
# Unset, these would send a command to the default cluster or account, which may be the wrong one.
_POINTERS = ("KUBECONFIG", "AWS_SHARED_CREDENTIALS_FILE")
_SECRET_VALUE = re.compile(
    r"://[^/\s@]*(:[^/\s@]|[^/\s@]{20})[^\s@]*@"  # an address with a password or a token
    r"|(?i:\b(password|pwd|accountkey|api[-_]?key|token|secret|sig)=|\bbearer )|PRIVATE KEY"
    r"|^(sk-|[sr]k_live_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|hf_|eyJ)[\w.-]{12}"
)


def withheld() -> list[str]:
    """The names of the variables that look like credentials, by name or by value."""
    return [
        name
        for name, value in sorted(os.environ.items())
        if (_SECRET_NAME.search(name) and not _HARMLESS_NAME.fullmatch(name))
        or _SECRET_VALUE.search(value)
    ]


def child_environment(approved: Collection[str] = ()) -> dict[str, str]:
    """Cuecard's own secrets are never passed on."""
    hidden = set(withheld()).difference(approved)
    kept = {k: v for k, v in os.environ.items() if k not in hidden and not _OWN.fullmatch(k)}
    return kept | dict.fromkeys(hidden.intersection(_POINTERS), os.devnull)
