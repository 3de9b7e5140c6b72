"""The ways to name an MCP server: the usual `mcpServers` JSON, a URL or a command line."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import place, read_text
from cuecard.core.listings import saved_listing
from cuecard.core.state import to_text
from cuecard.models.providers import KEY_VARIABLES

_VARIABLE = re.compile(r"\$\{(?:env:)?((?:input:)?[^}:]+)(?::-([^}]*))?\}")
MAX_COMMAND = 32_000  # characters; splitting one into words takes quadratic time
_URL = re.compile(r"https?://(?:[^/?#]*@)?(?P<host>[^/?#]+)", re.IGNORECASE)
_TRANSPORTS = ("", "stdio", "http", "streamablehttp")


class OAuthEntry(Struct, frozen=True, forbid_unknown_fields=True):
    """How to sign in, where the defaults will not do."""

    client_id: str = ""
    client_secret: str = ""
    scope: Annotated[str, Meta(description="By default, what the server asks for.")] = ""
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    issuer: Annotated[str, Meta(description="The only server that may have the secret.")] = ""
    callback_port: Annotated[int, Meta(ge=0, le=65535)] = 0

    def __post_init__(self) -> None:
        if self.grant == "client_credentials" and not (self.client_id and self.client_secret):
            raise ValueError("client_credentials needs a client_id and a client_secret")
        if self.client_id and not self.issuer:
            raise ValueError("a client_id needs its issuer: the authorization server's URL")


class ServerEntry(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An MCP server: a command or a URL."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    oauth: OAuthEntry | None = None
    type: Annotated[str, Meta(description="stdio or http; the other keys imply it.")] = ""
    description: str = ""
    disabled: bool = False
    enabled: bool = True
    instructions: Annotated[bool, Meta(description="Add its own to the prompt.")] = False
    confirm: Annotated[bool, Meta(description="Each call of its tools needs approval.")] = False
    prefix: Annotated[bool, Meta(description="Begin its tools' names with its own.")] = False


class Address(Struct, frozen=True):
    """How to reach a server. Agents that give the same address share one connection."""

    url: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    argv: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    cwd: str = ""
    oauth: OAuthEntry | None = None


class Server(Struct):
    name: str
    address: Address
    instructions: bool  # whether those that it publishes join the prompt
    confirm: bool  # whether each call of its tools needs approval
    prefix: bool  # whether their names begin with its own
    problems: tuple[str, ...]
    secrets: tuple[str, ...]
    unset: str = ""  # the error for a variable that it lacks, held back for a saved listing

    def __repr__(self) -> str:  # the rest may hold keys
        return f"Server({self.name!r})"

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]")
        return text


def read_servers(config: Any) -> list[Server]:
    """From an `mcpServers` mapping, with or without that key, or from a JSON file with one."""
    file = text = ""
    if isinstance(config, str) and config.lstrip().startswith("{"):
        config = _decode(config, "mcp_servers")
    elif isinstance(config, str | os.PathLike):
        file, text = place(config), read_text(os.path.expanduser(config))
        config = _decode(text, file)
    if isinstance(config, Mapping):
        config = config.get("mcpServers", config.get("servers", config))
    if not isinstance(config, Mapping):
        raise ConfigError(f"{file or 'mcp_servers'}: needs each server's entry under its name.")

    def where(name: str) -> str:
        key = re.search(rf'"{re.escape(name)}"\s*:\s*[{{"]', text)
        line = text.count("\n", 0, key.start()) + 1 if key else 1
        return f"{file}:{line}: " * bool(file) + f"MCP server '{name}'"

    servers = (_server(str(name), entry, where(str(name))) for name, entry in config.items())
    return [server for server in servers if server]


def read_server(spec: Any) -> Server:
    """From a URL, a command line, a JSON entry, or whatever `read_servers` takes that has one."""
    if isinstance(spec, str) and spec.lstrip().startswith("{"):
        spec = _decode(spec, "prompt_server")
    if isinstance(spec, Mapping):
        several = not {"command", "url"} & spec.keys()
    else:
        several = str(spec).lower().endswith(".json") and os.path.isfile(spec)
    servers = read_servers(spec) if several else [_server("", spec, "The prompt server")]
    if len(servers) != 1 or not servers[0]:
        raise ConfigError("Name exactly one MCP server for prompts, and do not disable it.")
    return servers[0]


def _decode(text: str, file: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}:{error.lineno}: is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise ConfigError(f"{file}: is nested too deeply.") from None


def command_entry(line: str) -> dict[str, Any]:
    if len(line) > MAX_COMMAND:
        raise ConfigError(f"This command is over the limit of {MAX_COMMAND:,} characters.")
    try:
        command, *args = [word.strip('"') for word in shlex.split(line, posix=os.name != "nt")]
    except ValueError:
        raise ConfigError(f"{line[:60]!r} is neither a URL nor a command.") from None
    return {"command": command, "args": args}


def _entry(given: Any) -> Any:
    """A URL or a command line, as the entry that it stands for."""
    if isinstance(given, str):
        return {"url": given.strip()} if _URL.match(given.strip()) else command_entry(given)
    if isinstance(given, list | tuple) and given:
        return {"command": given[0], "args": given[1:]}
    return given


def _known_keys(given: Any) -> Any:
    """Other programs' keys are left out, and a number stands for its text where text is due."""
    if not isinstance(given, dict):
        return given
    entry = {key: value for key, value in given.items() if key in ServerEntry.__struct_fields__}
    if isinstance(args := entry.get("args"), list | tuple):
        entry["args"] = [to_text(v) if isinstance(v, int | float) else v for v in args]
    if isinstance(env := entry.get("env"), dict):
        entry["env"] = {k: to_text(v) if isinstance(v, int | float) else v for k, v in env.items()}
    if isinstance(oauth := entry.get("oauth"), dict):  # as Claude Code spells its keys
        entry["oauth"] = {re.sub("(?=[A-Z])", "_", key).lower(): v for key, v in oauth.items()}
    elif isinstance(oauth, bool):  # signing in needs no switch
        del entry["oauth"]
    return entry


def _server(name: str, given: Any, where: str) -> Server | None:
    try:
        given = msgspec.to_builtins(_entry(given), enc_hook=os.fspath)
        entry = msgspec.convert(_known_keys(given), ServerEntry)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{where} cannot be used: {error}.") from None
    if entry.disabled or not entry.enabled:
        return None
    if bool(entry.command) == bool(entry.url):
        raise ConfigError(f'{where} needs either a "command" or a "url".')
    if re.sub("[-_]", "", entry.type.lower()) not in _TRANSPORTS:
        raise ConfigError(f"{where} has the type '{entry.type}'. Use stdio or streamable http.")
    options = entry.instructions, entry.confirm, entry.prefix
    problems = [
        f"{where}: '{key}' has no effect.{did_you_mean(key, ServerEntry.__struct_fields__)}"
        for key, value in given.items()
        if key not in ServerEntry.__struct_fields__ and value
    ]
    try:
        own_name, address, secrets = _address(entry, where)
    except KeyError as error:
        unset = f"{where} needs the environment variable {error.args[0]}, which is not set."
        if not saved_listing(name):
            raise ConfigError(unset) from None
        return Server(name, Address(), *options, tuple(problems), (), unset)
    hidden = sorted({secret for secret in secrets if len(secret) >= 8}, key=len, reverse=True)
    return Server(name or own_name, address, *options, tuple(problems), tuple(hidden))


def _address(entry: ServerEntry, where: str) -> tuple[str, Address, list[str]]:
    """A name for the server, its address, and the secrets in that. `KeyError` names a variable."""
    secrets: list[str] = []

    def variable(match: re.Match[str]) -> str:
        key, default = match.groups()
        if key == "workspaceFolder":
            return os.getcwd()
        if key.startswith("input:"):
            raise ConfigError(f"{where} cannot ask for ${{{key}}}. Name an environment variable.")
        if entry.url and key in KEY_VARIABLES:
            raise ConfigError(f"{where} cannot have ${{{key}}}: it goes only to its own provider.")
        if default is None and key not in os.environ:
            raise KeyError(key)
        secrets.append(os.environ.get(key, ""))
        return os.environ.get(key) or default or ""

    def expand(value: object) -> str:
        return _VARIABLE.sub(variable, to_text(value))

    if entry.url:
        headers = tuple([(key, expand(value).strip()) for key, value in entry.headers.items()])
        if oauth := entry.oauth:
            texts = ("client_id", "client_secret", "issuer")
            oauth = msgspec.structs.replace(oauth, **{k: expand(getattr(oauth, k)) for k in texts})
            secrets.append(oauth.client_secret)
        address = Address(expand(entry.url), headers, oauth=oauth)
        if not (url := _URL.match(address.url)):
            raise ConfigError(f"{where} needs a url that begins with http:// or https://.")
        secrets += [address.url, *[value.rpartition(" ")[2] for _, value in headers]]
        return url["host"], address, secrets
    argv = os.path.expanduser(expand(entry.command)), *map(expand, entry.args)
    env = tuple([(key, expand(value)) for key, value in entry.env.items()])
    address = Address(argv=argv, env=env, cwd=os.path.abspath(expand(entry.cwd)))
    return os.path.basename(argv[0]), address, [*secrets, *[value for _, value in env]]
