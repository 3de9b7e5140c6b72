"""The built wheel works by itself, outside the checkout and without any extra."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.loopback import Loopback

ROOT = Path(__file__).parents[1]
EXTRAS = "xllamacpp huggingface_hub gguf numpy filelock mcp starlette uvicorn ag_ui psycopg "
EXTRAS += "opentelemetry genai_prices jsonschema pydantic pytest"
# `None` in `sys.modules` makes an import fail, as if the package were not installed.
LAUNCH = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS.split()}))
sys.path.insert(0, sys.argv.pop(1))
import cuecard.cli
assert cuecard.cli.__file__.startswith(sys.path[0])
cuecard.cli.main()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def core(installed, tmp_path):
    with Loopback(default="An answer.") as server:
        yield lambda *arguments: subprocess.run(
            [sys.executable, "-c", LAUNCH, installed, *arguments],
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
