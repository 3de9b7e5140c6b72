"""Prompts kept as a folder of files, which can be edited while an agent runs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cuecard.context.scanning import Scan, Watched, absolute
from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import place
from cuecard.core.prompts import Section
from cuecard.prompt.config import BasePromptManager, ReadonlyContext
from cuecard.prompt.template import Template


def prompt_files(scan: Scan, folder: Path) -> dict[str, Path]:
    """A folder's prompt files by name, in lower case."""
    if not os.path.isdir(folder):
        raise ConfigError(f"{place(folder)}: there is no such folder of prompts.")
    return {
        file.stem.casefold(): file
        for file in scan.children(folder)
        if file.suffix.lower() in (".md", ".txt") and not file.name.startswith(".")
    }


class FolderPromptManager(BasePromptManager):
    """The instruction is the file `name`.md, with its placeholders filled from the state.

    `name` may be a function of the context. Without one it is the agent's name, or "default".
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        name: str | Callable[[ReadonlyContext], str] | None = None,
    ) -> None:
        self._folder, self._name = absolute(folder), name
        self._files = Watched(self._watch_each)

    def _watch_each(self, scan: Scan) -> dict[str, Watched[Template]]:
        files = prompt_files(scan, self._folder)
        return {name: Watched(partial(_template, file)) for name, file in files.items()}

    def get_prompt(self, context: ReadonlyContext) -> Section:
        files, _ = self._files.get()
        chosen = self._name(context) if callable(self._name) else self._name
        name = str(chosen or context.agent_name)
        key = name.casefold().removesuffix(".md").removesuffix(".txt")
        if not (file := files.get(key) or (None if chosen else files.get("default"))):
            raise ConfigError(
                f"{place(self._folder)}: has no prompt '{name}'. Add {key}.md."
                f"{did_you_mean(name, files)}"
            )
        return file.get()[0].render(context.state)


def _template(file: Path, scan: Scan) -> Template:
    document = scan.named(file)
    return Template(document.body, document.at(), lines=document.lines)
