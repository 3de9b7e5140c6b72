"""What a `local:` name means, and what earlier runs learned of it. All offline."""

import hashlib
import os
from pathlib import Path

import msgspec

DEFAULT_REPO = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
DEFAULT_FILE = "Qwen3-4B-Instruct-2507-Q4_K_M.gguf"
FALLBACK_REPO = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEMO_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHOICES = (DEFAULT_REPO, FALLBACK_REPO, DEMO_REPO)  # for plain `local`, the best first


class Weights(msgspec.Struct, frozen=True):
    """A complete GGUF file on this machine."""

    path: str
    repo: str = ""  # empty for a file that the user named
    takes_tools: bool | None = None  # its chat template shows tools; unknown until it is loaded


def is_file(spec: str) -> bool:
    """Whether the name is a path, rather than `REPO` or `REPO:FILE_OR_QUANT`."""
    is_path = ":" not in os.path.splitdrive(spec)[1] or os.path.isfile(spec)
    return is_path and spec.lower().endswith(".gguf")


def cache_path(spec: str, suffix: str) -> Path:
    from platformdirs import user_cache_path

    name = spec or " ".join(CHOICES)  # so that a release with other choices chooses again
    stem = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return user_cache_path("cuecard") / "models" / f"{stem}{suffix}"


def recall(spec: str) -> Weights | None:
    """The weights that this name led to before, if they are still there."""
    if spec:
        return _noted(spec)
    weights = _noted(DEFAULT_REPO) or _noted("")  # naming a better model is the way out of a worse
    if weights and weights.repo == DEMO_REPO:
        return _noted(FALLBACK_REPO) or weights
    return weights


def _noted(spec: str) -> Weights | None:
    try:
        weights = msgspec.json.decode(cache_path(spec, ".json").read_bytes(), type=Weights)
    except (OSError, msgspec.DecodeError):
        return None
    return weights if os.path.isfile(weights.path) else None


def remember(spec: str, weights: Weights) -> None:
    if recall(spec) != weights:
        path = cache_path(spec, ".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # other processes read it with no lock
        draft.write_bytes(msgspec.json.encode(weights))
        draft.replace(path)
