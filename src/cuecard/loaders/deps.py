"""The `deps` of a run, from what a flag or a scenario says."""

import inspect
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from cuecard.core.errors import ConfigError
from cuecard.core.files import read_text
from cuecard.core.functions import settle
from cuecard.loaders.python import find_object, split_reference

if TYPE_CHECKING:
    from cuecard.runtime.runner import Runner


async def load_deps(
    given: str | Mapping[str, Any] | None, runner: "Runner", folder: str | os.PathLike[str] = ""
) -> Any:
    """From a mapping, JSON text, a JSON or YAML file, or `file.py:name`, relative to `folder`.

    A function or a class at `file.py:name` is a factory. It is called with no arguments, and may
    be `async`, so call this in the event loop that will use the result.
    """
    if given is None:
        return None
    if not isinstance(given, str):
        return runner.deps_from(given)
    if given.lstrip().startswith("{"):
        return runner.deps_from(_from_json(given, "deps"))
    file, name = split_reference(given)
    path, suffix = os.path.join(folder, file), os.path.splitext(file)[1].lower()
    if name:
        return await _from_python(path, name)
    if suffix == ".json":
        return runner.deps_from(_from_json(read_text(path), path))
    if suffix in (".yaml", ".yml"):
        from cuecard.core.yaml_reader import Document

        return runner.deps_from(Document.open(path).read(dict[str, Any]))
    # Without what was given, which may hold a password.
    raise ConfigError("deps must be a JSON object, a .json or .yaml file, or file.py:name.")


def _from_json(text: str, source: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{source}: is not a JSON object: {error}.") from None


async def _from_python(path: str, name: str) -> Any:
    found = find_object(path, name)
    if not (inspect.isroutine(found) or isinstance(found, type | partial)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise ConfigError(
            f"{path}: '{name}' is called with no arguments, but is {error}."
        ) from None
    return await settle(found())
