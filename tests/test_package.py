"""The built wheel works by itself, outside the checkout and without any extra."""

import os
import subprocess
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.loopback import Loopback

ROOT = Path(__file__).parents[1]


def dependencies(requirements):
    """The installed distributions that these need, with theirs, and with no extra."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (found := metadata.distribution(requirement.name))
            yield from dependencies(found.requires)


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
CORE = {found.name: found for found in dependencies(PROJECT["dependencies"])}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The packages folder of a new environment with the wheel and what the core declares."""
    folder = tmp_path_factory.mktemp("core")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    for found in CORE.values():
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(found.locate_file(name))
    return packages


@pytest.fixture
def core(installed, tmp_path):
    with Loopback(default="An answer.") as server:
        yield lambda *arguments: subprocess.run(
            [installed.parents[2] / "bin/python", "-m", "cuecard", *arguments],
            cwd=tmp_path,
            env=os.environ | server.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )


def test_the_wheel_holds_every_file_of_the_package(installed):
    def files(root):
        found = (root / "cuecard").rglob("*")
        return {f.relative_to(root) for f in found if f.is_file() and f.suffix != ".pyc"}

    assert files(installed) == files(ROOT / "src")
    assert Path("cuecard/py.typed") in files(installed)


def test_the_core_alone_does_the_main_job(core):
    assert core("init").returncode == 0
    assert core("test").returncode == 0
    assert core("run", "Hi", "--agent", ROOT / "examples/team.yaml").stdout == "An answer.\n"


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("local", ["run", "Hi", "--model", "local"]),
        ("postgres", ["run", "Hi", "--store", "postgresql://127.0.0.1/unused"]),
        ("mcp", ["mcp"]),
        ("server", ["serve", ROOT / "examples/team.yaml"]),
    ],
)
def test_a_missing_extra_says_how_to_install_it(core, extra, arguments):
    done = core(*arguments)
    assert done.returncode == 1
    assert f"pip install '.[{extra}]'" in done.stderr
    assert "Traceback" not in done.stderr
