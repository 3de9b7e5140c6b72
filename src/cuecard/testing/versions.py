"""Reads one version of an agent, from a file or from git, in a process of its own.

In one process, the two versions' Python files would import each other's neighbours.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.offline import PREVIEW, offline
from cuecard.loaders import load_agent
from cuecard.loaders.paths import split_reference
from cuecard.prompt.contents import TopicPrompt
from cuecard.testing.format import Values


class Version(NamedTuple):
    file: str
    revision: str = ""


class Checkout(NamedTuple):
    file: str  # the agent's reference, from `folder`
    folder: Path | None = None  # to work in: for a revision, in a temporary copy
    copies: dict[str, str] = {}  # noqa: RUF012  # the repository's root, and that of the copy


class _Job(Struct):
    file: str
    state: Values
    deps: str | None
    deps_folder: str
    copies: dict[str, str]


def locate(given: str, like: Version | None = None) -> Version:
    file, _ = split_reference(given)
    revision, colon, rest = given.partition(":")
    if os.path.isfile(file):
        return Version(given)
    if colon and revision and file != revision and not os.path.splitdrive(given)[0]:
        return Version(rest, revision)
    if like and Path(file).suffix.lower() not in (".yaml", ".yml", ".md", ".agent", ".py", ".txt"):
        return Version(like.file, given)
    return Version(given)  # the loader says that it is missing


@contextmanager
def checked_out(version: Version) -> Iterator[Checkout]:
    if not version.revision:
        yield Checkout(version.file)
        return
    file, name = split_reference(version.file)
    path = Path(file).resolve()
    with TemporaryDirectory() as scratch:
        copy = Path(scratch).resolve() / "tree"
        root = _check_out(version.revision, path.parent, copy)
        inside = Path.cwd().resolve().is_relative_to(root)
        folder = copy / Path.cwd().resolve().relative_to(root) if inside else copy
        folder.mkdir(parents=True, exist_ok=True)
        if not (then := copy / path.relative_to(root)).exists():
            raise ConfigError(f"{file}: is not in the revision '{version.revision}'.")
        reference = os.path.relpath(then, folder) + f":{name}" * bool(name)
        yield Checkout(reference, folder, {str(root): str(copy)})


def import_from(copies: dict[str, str]) -> None:
    """Take a project that is installed for editing, or on PYTHONPATH, from its revision's copy."""
    for root, copy in copies.items():
        for index, entry in enumerate(sys.path):
            path = Path(entry).resolve()
            if path.is_relative_to(root) and (then := Path(copy, path.relative_to(root))).exists():
                sys.path[index] = str(then)
        sys.path.append(copy)  # it is searched before the import hook that setuptools installs


def read_version(version: Version, state: Values, deps: str | None) -> list[TopicPrompt]:
    with checked_out(version) as (file, folder, copies):
        # A revision has its own deps in Python, if it had that file. Data is the same for both.
        python, name = split_reference(deps or "")
        own = folder and name and (folder / python).exists()
        try:
            return _in_process(_Job(file, state, deps, "" if own else os.getcwd(), copies), folder)
        except ConfigError as error:
            if not version.revision:
                raise
            raise ConfigError(f"In the revision '{version.revision}': {error}") from None


def _check_out(revision: str, within: Path, copy: Path) -> Path:
    """Copy a revision's files, leaving the repository and its index alone. Gives its root."""
    own = {"GIT_INDEX_FILE": str(copy.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}

    def git(folder: Path, *arguments: str) -> str:
        try:
            command = ["git", "-C", str(folder), *arguments]
            done = subprocess.run(command, env=os.environ | own, capture_output=True, check=False)
        except OSError as error:
            raise ConfigError(f"To read '{revision}', git is needed: {error.strerror}.") from None
        if done.returncode:
            said = os.fsdecode(done.stderr).strip().removeprefix("fatal: ")
            raise ConfigError(f"'{revision}' is not a file, and git cannot read it either: {said}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    root = Path(git(within, "rev-parse", "--show-toplevel")).resolve()
    git(root, "read-tree", "--end-of-options", revision)
    git(root, "checkout-index", "--all", f"--prefix={copy.as_posix()}/")
    return root


def _in_process(job: _Job, folder: Path | None) -> list[TopicPrompt]:
    with TemporaryDirectory() as scratch:  # not standard output, where an agent's Python may print
        answer = Path(scratch, "answer.json")
        command = [sys.executable, "-B", "-P", "-m", __name__, str(answer)]
        given = msgspec.json.encode(job)
        done = subprocess.run(command, input=given, cwd=folder, capture_output=True, check=False)
        if not answer.exists():
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(f"{job.file}: cannot be loaded: {last}")
        topics: str | list[TopicPrompt] = msgspec.json.decode(
            answer.read_bytes(), type=str | list[TopicPrompt]
        )
    if isinstance(topics, str):
        raise ConfigError(topics)
    return topics


def _main() -> None:
    import asyncio

    from cuecard.testing.topics import topic_prompts  # the parent has no use for the runtime

    job = msgspec.json.decode(sys.stdin.buffer.read(), type=_Job)
    import_from(job.copies)
    try:
        with offline(PREVIEW, whole_process=True):
            agent = load_agent(job.file)
            found: object = asyncio.run(
                topic_prompts(agent, job.file, job.state, job.deps, job.deps_folder)
            )
    except CuecardError as failure:
        found = str(failure)
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(found))


if __name__ == "__main__":
    _main()
