"""The engine's process: fetches a model, serves it on loopback, and ends when its parent does.

It writes one line to standard output, `Serving` or `Failed`, for `engine.py` to read.
"""

import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgspec

from cuecard.core.errors import ConfigError, CuecardError, needs_extra
from cuecard.models.local import catalog
from cuecard.models.local.engine import Failed, Serving

CONTEXT_TOKENS = 16384
PROMPT_CACHE_MIB = 2048
TINY_BYTES = 10**9


def main(spec: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C in a chat cancels a turn, not the engine
    signal.signal(signal.SIGTERM, _unwind)
    answer = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    try:
        llama = _import_engine()  # first: nobody should download 2 GB to learn that it cannot run
        params = _settings(llama)
        with needs_extra("local", "The local model"):
            from cuecard.models.local.download import find_weights
        watch = threading.Thread(target=_end_with_parent, daemon=True)
        watch.start()
        weights = find_weights(spec)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # no Python handler runs during a load
        server = _load(llama, params, weights)
        serving = _describe(server.listening_address, params.api_keys[0], weights.repo)
    except (CuecardError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            message = f"The local model could not start: {error}. Fix that and run again."
        answer.write(msgspec.json.encode(Failed(message, isinstance(error, ConfigError))) + b"\n")
        return
    with suppress(OSError):  # a read-only cache still serves
        catalog.remember(spec, msgspec.structs.replace(weights, takes_tools=serving.takes_tools))
    answer.write(msgspec.json.encode(serving) + b"\n")
    watch.join()


def _unwind(*_: object) -> None:
    """Exit by an exception, so that a partial download is removed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent closes the pipe or dies, however it dies
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)
    os._exit(1)


def _import_engine() -> Any:
    try:
        with needs_extra("local", "The local model"):
            import xllamacpp
    except ImportError as error:
        fix = "Reinstall the xllamacpp package."
        if "libgomp" in str(error):
            fix = "Install OpenMP: 'apt install libgomp1' or 'dnf install libgomp'."
        raise ConfigError(f"The local engine cannot be loaded: {error}. {fix}") from None
    return xllamacpp


def _settings(llama: Any) -> Any:
    params = llama.CommonParams()
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [secrets.token_urlsafe()]
    params.ui = params.endpoint_slots = False
    params.verbosity = 1  # errors only
    params.n_ctx = _number("CUECARD_LOCAL_CONTEXT", CONTEXT_TOKENS)
    # One call at a time has the whole window. Other prompts wait, evaluated, in the cache.
    params.n_parallel = 1
    params.cache_ram_mib = PROMPT_CACHE_MIB
    # Its threads spin while they wait for each other, so a single busy core stalls them all.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = _number("CUECARD_LOCAL_THREADS", max(1, min(cores // 2, 8)))
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    return params


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ConfigError(f"{variable} is '{text}'. Set it to a whole number above 0, or unset it.")
    return int(text)


def _load(llama: Any, params: Any, weights: catalog.Weights) -> Any:
    params.model.path = weights.path
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            return llama.Server(params)
        except RuntimeError:
            time.sleep(0.1)  # the engine logs from a thread of its own
            log.seek(0)
            cause = log.readline().decode(errors="replace").strip().partition(" E ")[2]
    fix = "Check that it is a whole GGUF file of a chat model, and that it fits in memory."
    if weights.repo:
        fix = "If it is damaged, delete it and run again to fetch a new copy."
    raise ConfigError(f"{Path(weights.path).resolve()}: cannot be loaded ({cause}). {fix}")


def _describe(address: str, key: str, repo: str) -> Serving:
    connection = HTTPConnection(address.removeprefix("http://"))
    connection.request("GET", "/props", headers={"Authorization": f"Bearer {key}"})
    props = msgspec.json.decode(connection.getresponse().read())
    connection.close()
    takes_tools = props["chat_template_caps"]["supports_tools"]
    return Serving(
        address=address,
        key=key,
        context_window=props["default_generation_settings"]["n_ctx"],
        takes_tools=takes_tools,
        repo=repo,
        is_tiny=not takes_tools and os.path.getsize(props["model_path"]) < TINY_BYTES,
    )


if __name__ == "__main__":
    main(sys.argv[1])
