"""An SFDX project: its Agent Script bundles, and the Flows and Apex classes that they call."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from cuecard.core.errors import ConfigError
from cuecard.core.files import place, read_text
from cuecard.script import signatures
from cuecard.script.signatures import Parameter, Signature
from cuecard.script.source import Source, quote
from cuecard.script.tree import Action, Declaration, Script
from cuecard.script.values import fits

MANIFEST = "sfdx-project.json"
_ENDINGS = {
    ".agent": "agent",
    ".cls": "apex",
    ".flow-meta.xml": "flow",
    ".genaiprompttemplate-meta.xml": "prompt",
}
_KINDS = {"apex": "Apex class", "flow": "Flow", "prompt": "prompt template"}


class _Package(msgspec.Struct):
    path: str


class _Manifest(msgspec.Struct, rename="camel"):
    package_directories: list[_Package]


def files_below(folder: Path) -> Iterator[Path]:
    """In order, without hidden folders and installed packages."""
    for parent, folders, names in os.walk(folder):
        own = [name for name in folders if name[0] != "." and name != "node_modules"]
        folders[:] = [] if "pyvenv.cfg" in names else sorted(own)
        yield from (Path(parent, name) for name in sorted(names))


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._signatures: dict[Path, Signature] = {}

    @classmethod
    def around(cls, path: str | os.PathLike[str]) -> "Project | None":
        """The one that holds this file or folder."""
        whole = Path(os.path.abspath(path))
        roots = (folder for folder in (whole, *whole.parents) if os.path.isfile(folder / MANIFEST))
        return next(map(cls, roots), None)

    @cached_property
    def packages(self) -> list[Path]:
        """The folders that are deployed."""
        manifest = self.root / MANIFEST
        try:
            read = msgspec.json.decode(read_text(manifest), type=_Manifest)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{place(manifest)}: {error}.") from None
        folders = [package.path.replace("\\", "/") for package in read.package_directories]
        return [Path(os.path.normpath(self.root / folder)) for folder in folders]

    def deploys(self, path: str | os.PathLike[str]) -> bool:
        return any(map(Path(os.path.abspath(path)).is_relative_to, self.packages))

    def files(self, kind: str) -> Mapping[str, Path]:
        """Those of a kind, by their names in lower case, as Salesforce matches them."""
        return self._files[kind]

    @cached_property
    def _files(self) -> dict[str, dict[str, Path]]:
        found: dict[str, dict[str, Path]] = {kind: {} for kind in _ENDINGS.values()}
        for path in [path for folder in self.packages for path in files_below(folder)]:
            name, dot, ending = path.name.lower().partition(".")
            if kind := _ENDINGS.get(dot + ending):
                found[kind].setdefault(name, path)
        return found

    def compare(self, script: Script) -> None:
        """Reports where an action is not declared as its implementation is written."""
        for action in [each for topic in script.topics.values() for each in topic.actions.values()]:
            scheme, _, name = action.target.partition("://")
            kind = {"generatepromptresponse": "prompt"}.get(scheme.lower(), scheme.lower())
            if kind in _KINDS and name and "__" not in name and "." not in name:  # else packaged
                self._compare(script.source, action, kind, name)

    def _compare(self, source: Source, action: Action, kind: str, name: str) -> None:
        if not (path := self.files(kind).get(name.lower())):
            names = [path.name.partition(".")[0] for path in self.files(kind).values()]
            hint = source.suggest(name, names) or " If the org has it, retrieve it to compare them."
            message = f"This project has no {_KINDS[kind]} {quote(name)}.{hint}"
            source.warning(action.target_at, "missing-implementation", message)
            return
        try:
            signature = self._signature(kind, path)
        except (ConfigError, SyntaxError) as error:  # as XML's errors are
            message = f"{place(path)} cannot be read, so it was not compared: {error}"
            source.warning(action.target_at, "missing-implementation", message)
            return
        if signature.problem:
            source.rejected(action.target_at, "signature", f"{place(path)} {signature.problem}.")
        if signature.inputs is not None:
            _compare_side(source, action.inputs, signature.inputs, "input", path)
            for wanted, parameter in signature.inputs.items():
                if parameter.required and wanted.lower() not in map(str.lower, action.inputs):
                    message = f"{place(path)} requires the input '{wanted}'. Declare it."
                    source.rejected(action.at, "signature", message)
        if signature.outputs is not None:
            _compare_side(source, action.outputs, signature.outputs, "output", path)

    def _signature(self, kind: str, path: Path) -> Signature:
        if path not in self._signatures:
            text = read_text(path)
            if kind == "apex":
                self._signatures[path] = signatures.of_apex(text, self._read_class)
            else:
                read = signatures.of_flow if kind == "flow" else signatures.of_prompt
                self._signatures[path] = read(text)
        return self._signatures[path]

    def _read_class(self, name: str) -> str | None:
        path = self.files("apex").get(name.lower())
        return read_text(path) if path else None


def _compare_side(
    source: Source,
    declared: Mapping[str, Declaration],
    real: Mapping[str, Parameter],
    side: str,
    path: Path,
) -> None:
    for name, each in declared.items():
        if name not in real:
            hint = source.suggest(name, real) or f" It has: {', '.join(real) or 'none'}."
            source.rejected(
                each.at, "signature", f"{place(path)} has no {side} {quote(name)}.{hint}"
            )
        elif not fits(each.type, real[name].type, exactly=False):
            message = f"{quote(name)} is {each.type} here, but {real[name].type} in {place(path)}."
            source.rejected(each.at, "signature", message)
