"""Finds a model's weights: on this machine if they are here, or else on the Hugging Face hub."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import silent_tqdm

from cuecard.core.errors import ConfigError, ModelError
from cuecard.models.local import catalog, convert
from cuecard.models.local.catalog import (
    DEFAULT_FILE,
    DEFAULT_REPO,
    DEMO_REPO,
    FALLBACK_REPO,
    Weights,
)

USUAL_QUANT = "Q4_K_M"
NO_GGUF = "{} has no GGUF file. Name a repository that has one; theirs often end in -GGUF."
PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


class RefusedError(ConfigError):
    """The hub answered, and its answer was no."""


def find_weights(spec: str) -> Weights:
    if catalog.is_file(spec):
        if not Path(spec).is_file():
            raise ConfigError(f"{spec}: there is no such file. Check the path after 'local:'.")
        return Weights(spec)
    weights = catalog.recall(spec)
    if weights is None:
        with _alone(spec):
            weights = catalog.recall(spec) or (_fetch(spec) if spec else _fetch_default())
            catalog.remember(spec, weights)
    if not spec and weights.repo != DEFAULT_REPO:
        warning = ", which is only good for a demo" if weights.repo == DEMO_REPO else ""
        _say(
            f"The hub refused the default model, so this is {weights.repo.partition('/')[2]}"
            f"{warning} (to ask again: --model local:{DEFAULT_REPO})."
        )
    return weights


def choose_files(repo: str, files: list[str], wanted: str) -> list[str]:
    """The GGUF file with that name or quantisation: all of its parts, the first one first."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file.lower():
            models.setdefault(PART.sub("", file), []).append(file)
    ending = PART.sub("", wanted or USUAL_QUANT).lower().removesuffix(".gguf")
    pattern = re.compile(rf"(^|[-./]){re.escape(ending)}\.gguf$")
    if matches := [name for name in models if pattern.search(name.lower())]:
        return models[min(matches, key=len)]
    if not models:
        raise ConfigError(NO_GGUF.format(repo))
    if len(models) == 1 and not wanted:
        return models.popitem()[1]
    raise ConfigError(
        f"{repo} has no '{wanted or USUAL_QUANT}' file. "
        f"Use local:{repo}:FILE with one of: {', '.join(models)}."
    )


def _fetch_default() -> Weights:
    with suppress(RefusedError):
        return Weights(str(_download(DEFAULT_REPO, DEFAULT_FILE)), DEFAULT_REPO)
    with suppress(RefusedError):
        return _fetch(FALLBACK_REPO)
    return _fetch(DEMO_REPO)


def _fetch(spec: str) -> Weights:
    repo, _, wanted = spec.partition(":")
    with _hub_errors(repo):
        files = hub.list_repo_files(repo)
    get = cache(partial(_download, repo))
    has_gguf = any(file.endswith(".gguf") for file in files)
    if wanted or has_gguf or not convert.SOURCE_FILES.issubset(files):
        parts = [get(file) for file in choose_files(repo, files, wanted)]
        return Weights(str(parts[0]), repo)
    target = catalog.cache_path(repo, ".gguf")
    with _alone(str(target)):
        if not target.exists():
            _convert(repo, get, target)
    return Weights(str(target), repo)


def _convert(repo: str, get: convert.Files, target: Path) -> None:
    unfinished = target.with_suffix(".part")
    try:
        if not convert.is_convertible(get):
            raise ConfigError(NO_GGUF.format(repo))
        get("model.safetensors")
        _say(f"Converting {repo} for the engine (only this once).")
        convert.convert(get, unfinished)
        unfinished.replace(target)
    except (ValueError, KeyError) as error:
        raise ConfigError(
            f"The download of {repo} is damaged ({error}). "
            f"Delete {get('config.json').parents[2]} and run again."
        ) from None
    finally:
        unfinished.unlink(missing_ok=True)


def _download(repo: str, file: str) -> Path:
    with _hub_errors(repo):
        if isinstance(cached := hub.try_to_load_from_cache(repo, file), str):
            return Path(cached)
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file)).size or 0
        if large := file.endswith((".gguf", ".safetensors")):
            _say(f"Downloading {file} from {repo} ({size / 1e6:,.0f} MB, only this once).")
        bar = None if large else silent_tqdm
        return Path(hub.hf_hub_download(repo, file, tqdm_class=bar))


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise ConfigError(
            f"'{repo}' is neither a hub repository (OWNER/NAME) nor the path of a .gguf file."
        ) from None
    except Exception as error:  # the hub's two transports share no narrower class
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403, 404, 410, 451):
            raise RefusedError(
                f"The hub refused {repo} (HTTP {status}). Check the name; for a private or "
                "gated model, set HF_TOKEN."
            ) from None
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Could not download {repo} from {hub.constants.ENDPOINT}: {cause}. Check the "
            "connection and free disk space and run again, or use --model local:FILE.gguf."
        ) from None


@contextmanager
def _alone(name: str) -> Iterator[None]:
    lock = FileLock(catalog.cache_path(name, ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say("Waiting for another process that is fetching the model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
