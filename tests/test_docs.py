"""Runs the examples of the README and of each page under docs/."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.loopback import Loopback

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(`{3,})(\w*)(.*?)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)

# Blocks run in order, in one namespace, and may use `await`.
DRIVER = """
import ast, asyncio, inspect, pathlib, subprocess, sys

async def main(steps):
    namespace = sys.modules["__main__"].__dict__
    for kind, where, text in steps:
        if kind == "file":
            pathlib.Path(where).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(where).write_text(text, encoding="utf-8")
        elif kind == "command":
            subprocess.run(text, shell=True, check=True, stdin=subprocess.DEVNULL)
        else:
            code = compile(text, where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, namespace)):
                await result

asyncio.run(main(ast.literal_eval(sys.stdin.read())))
"""


def steps_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        _, language, rest, body = match.groups()
        if title := re.search(r'title="(.+?)"', rest):
            yield "file", title[1], body
        elif language == "python":
            yield "python", page.name, "\n" * text.count("\n", 0, match.start(4)) + body
        elif language == "console":
            for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", body, re.MULTILINE):
                yield "command", page.name, command


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p))], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with Loopback(default="A plain answer.") as model:
        done = subprocess.run(
            [sys.executable, "-c", DRIVER],
            input=repr(list(steps_of(page))),
            cwd=tmp_path,
            env=os.environ | model.env | {"PATH": path},
            capture_output=True,
            encoding="utf-8",
        )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def anchors(page):
    headings = re.findall(
        r"^#+ (.+)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
