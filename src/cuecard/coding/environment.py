"""Which environment variables a command gets: all but the credentials that nobody approved."""

import os
import re
from collections.abc import Collection

_OWN = re.compile(r"CUECARD_(STORE|TOKEN|APPEND_SYSTEM_PROMPT)", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|CONNECTION_?STRING|WEBHOOK"
    r"|(TOKEN|(API|ACCESS|PRIVATE)KEY)(_|$)"
    r"|(^|_)(KEYS?|PASS|PW|PAT|AUTH|AUTHORIZATION|DSN|JWT|COOKIE|CREDS|CONN|CONNSTR)(_|$)|_PWD$"
    r"|^(AWS|AZURE|ARM|GCP|GCLOUD|CLOUDSDK|OCI|VAULT|TF_VAR|OP_SESSION)_|^(BW_SESSION|KUBECONFIG)$"
    r"|^PG(HOST|HOSTADDR|USER|PASSFILE|SERVICE|SERVICEFILE|SSLKEY)$|(_|GIT|SSH)ASKPASS$"
    r"|(DATABASE|DB|POSTGRES|POSTGRESQL|PG|MYSQL|MONGO|REDIS|AMQP|BROKER|JDBC)(_\w+)?_UR[IL](_|$)",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"AWS_(DEFAULT_)?REGION|GIT_CONFIG_KEY_\d+")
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
    return {k: v for k, v in os.environ.items() if k not in hidden and not _OWN.fullmatch(k)}
