"""The user's Python files: running one, finding a name in it, and placing its exceptions."""

import os
import sys
from importlib.util import find_spec, module_from_spec, spec_from_loader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from cuecard.core.errors import ConfigError, CuecardError, did_you_mean
from cuecard.core.files import Diagnostic, FileError, place, read_text
from cuecard.loaders.paths import split_reference as split_reference

_loaded: dict[str, tuple[str, ModuleType]] = {}  # by path, with the source that was run


def import_file(path: str) -> ModuleType:
    """Run a file once, and again if it is edited. It can import the files beside it."""
    source, file = read_text(path), Path(path).resolve()
    if (known := _loaded.get(str(file))) and known[0] == source:
        return known[1]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a file called mcp.py hides nothing
    package = list(takewhile(lambda up: (up / "__init__.py").is_file(), file.parents))
    if package and str(package[-1].parent) not in sys.path:
        sys.path.append(str(package[-1].parent))
    name = _module_name(file)
    if not known and name in sys.modules:  # a file beside it has imported it
        _loaded[str(file)] = source, sys.modules[name]
        return sys.modules[name]
    spec = spec_from_loader(name, None, origin=str(file))
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    module.__file__ = str(file)
    if package:  # for its relative imports
        module.__spec__, module.__package__ = None, ".".join([up.name for up in package[::-1]])
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, FileError) or not isinstance(error, Exception | SystemExit):
            raise
        culprit, line, message = blame(error)
        message = message.removeprefix(f"{culprit}:{line}: ")
        raise FileError([Diagnostic(culprit or path, line or 1, 1, "error", message)]) from error
    _loaded[str(file)] = source, module
    return module


def _module_name(file: Path) -> str:
    """Its own name if `import` would find this very file by it, so that there is one copy."""
    if file.stem.isidentifier() and not file.stem.startswith("__"):
        module = sys.modules.get(file.stem)
        spec = None if module else find_spec(file.stem)
        origin = spec.origin if spec else getattr(module, "__file__", None)
        if origin and Path(origin).resolve() == file:
            return file.stem
    return f"cuecard_file_{crc32(os.fsencode(file)):08x}"


def find_object(path: str, name: str) -> Any:
    found: Any = import_file(path)
    for part in name.split("."):
        if not hasattr(found, part):
            hint = did_you_mean(part, [known for known in dir(found) if not known.startswith("_")])
            raise ConfigError(f"{path} has no '{name}'.{hint}")
        found = getattr(found, part)
    return found


def blame(error: BaseException) -> tuple[str, int, str]:
    """The file and line of the user's code that `error` last passed, if any, and its message."""
    import sysconfig
    from traceback import walk_tb

    if isinstance(error, SyntaxError) and error.lineno and os.path.isfile(error.filename or ""):
        return place(error.filename or ""), error.lineno, f"SyntaxError: {error.msg}"
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    theirs = (
        "<",
        *[os.path.join(folder, "") for folder in (*folders, str(Path(__file__).parents[1]))],
    )
    frames = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    file, line = next((f for f in reversed(frames) if not f[0].startswith(theirs)), ("", 0))
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    return place(file), line, str(error) if isinstance(error, CuecardError) else message
