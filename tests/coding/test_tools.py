import asyncio
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import Runner
from cuecard.coding import coding_agent, editing, project
from cuecard.core.errors import ToolError
from cuecard.testing import ScriptedModel, call
from tests.context.helpers import write
from tests.programs import program

PLAN = call(
    "manage_todo_list",
    operation="write",
    todoList=[{"id": 1, "title": "Work", "status": "in-progress"}],
)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "my app").mkdir()
    return tmp_path / "my app"


async def act(root, name, approve=lambda approval: True, **arguments):
    """The result of one planned call by the coding agent."""
    model = ScriptedModel([PLAN, call(name, **arguments), PLAN, "ok"])
    await Runner(coding_agent(root), model=model, approve=approve).run("go")
    return model.requests[2].messages[-1]


def is_alive(pid):
    state = subprocess.run(
        [program("ps"), "-o", "stat=", "-p", str(int(pid))], capture_output=True
    ).stdout
    return state[:1] not in (b"", b"Z")


@pytest.mark.parametrize("path", ["../secret", "{outside}/secret", "link", "up/secret", "up/new"])
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("read_file", {}),
        ("list_files", {}),
        ("search", {"regex": "."}),
        ("write_file", {"content": "x"}),
        ("edit_file", {"old_text": "SECRET", "new_text": "x"}),
    ],
)
async def test_paths_stay_inside_the_project(root, path, name, more):
    write(root.parent, {"secret": "SECRET"})
    (root / "link").symlink_to("../secret")
    (root / "up").symlink_to("..")
    result = await act(root, name, path=path.format(outside=root.parent), **more)
    assert result.status == "failed" and "leads outside the project" in result.text
    assert (root.parent / "secret").read_text() == "SECRET" and not (root.parent / "new").exists()


async def test_listing_agrees_with_git_and_follows_no_link_out(root):
    names = (
        "a.py a.log keep.log build/x src/build/y src/gen/z src/top top docs/a/b.tmp .env.example"
    )
    write(root, dict.fromkeys([*names.split(), "src/dist", "dist/x", "src/a.log"], "needle\n"))
    ignore = "# built\r\n*.log\r\n!keep.log\r\nbuild/\r\n/top\r\ndocs/**/*.tmp\r\ndist/\r\n"
    write(root, {".gitignore": ignore, "src/.gitignore": "gen\n!a.log\n"})
    subprocess.run([program("git"), "init", "-q"], cwd=root, check=True)
    git = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=root)
    write(root.parent, {"secret": "needle"})
    (root / "link").symlink_to("../secret")
    (root / "up").symlink_to("..")
    assert sorted((await act(root, "list_files")).text.split()) == git.decode().split()
    assert (await act(root, "list_files", path="src", pattern="*.{log,x}")).text == "src/a.log"
    found = (await act(root, "search", regex="(?i)NEEDLE$")).text.split()
    assert "a.py:1:needle" in found and len(found) == len(git.split()) - 2


async def test_long_results_are_cut_and_say_so(root):
    write(root, {f"many/{n}": "x\n" for n in range(600)} | {"long": "line\n" * 5000})
    assert (await act(root, "read_file", path="long")).text.endswith("\n[lines 1-2000 of 5000]")
    assert (await act(root, "read_file", path="long", start_line=5000)).text == "line\n"
    assert (await act(root, "list_files")).text.endswith("or a folder of many/]")
    assert (await act(root, "search", regex="x")).text.endswith("[more: narrow the search]")


async def test_a_bad_or_endless_expression_is_an_error(root, monkeypatch):
    write(root, {"a": "a" * 60 + "b"})
    assert "not a regular expression" in (await act(root, "search", regex="(")).text
    monkeypatch.setattr(project, "SEARCH_TIMEOUT", 0.3)
    assert "Narrow the search" in (await act(root, "search", regex="(a+)+$")).text


async def test_an_edit_shows_a_diff_and_keeps_line_ends_mark_mode_and_link(root):
    write(root, {"run.sh": "\ufeffone\r\ntwo\r\nthree\nfour"})
    (root / "run.sh").chmod(0o750)
    (root / "alias").symlink_to("run.sh")
    shown = []
    edit = {"path": "alias", "old_text": "one\ntwo", "new_text": "1\n\\2"}
    await act(root, "edit_file", lambda approval: not shown.append(approval.preview), **edit)
    assert (root / "run.sh").read_bytes().decode() == "\ufeff1\r\n\\2\r\nthree\nfour"
    assert shown[0].startswith("--- a/run.sh\n+++ b/run.sh\n@@") and "\n-two\r\n" in shown[0]
    await act(root, "write_file", path="run.sh", content="a\nb\n")
    assert (root / "run.sh").read_bytes().decode() == "\ufeffa\r\nb\r\n"
    assert (root / "run.sh").stat().st_mode & 0o777 == 0o750 and (root / "alias").is_symlink()


async def test_a_rewrite_keeps_each_end_of_a_mixed_file_and_its_owner(root):
    write(root, {"a": "one\r\n\ntwo\n\r\nthree\n"})
    if os.geteuid() == 0:
        os.chown(root / "a", 1234, 1234)
    os.utime(root / "a", (0, 0))
    before = (root / "a").stat()
    await act(root, "write_file", path="a", content="new\none\n\ntwo\n\n3\n")
    assert (root / "a").read_bytes() == b"new\none\r\n\ntwo\n\r\n3\n"
    after = (root / "a").stat()
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid) and after.st_mtime


@pytest.mark.parametrize("meanwhile", [{}, {"a": "mine, edited"}])
async def test_a_yes_after_a_pause_holds_only_for_the_diff_that_was_shown(root, meanwhile):
    model = ScriptedModel([PLAN, call("write_file", path="a", content="x"), PLAN, "ok"])
    first = Runner(coding_agent(write(root, {"a": "mine"})), model=model)
    *_, asked = [event async for event in first.stream("go", session_id="s")]
    write(root, meanwhile)
    later = Runner(coding_agent(root), model=model, session_service=first.session_service)
    events = [e async for e in later.stream(None, session_id="s", approvals={asked.call_id: True})]
    assert (root / "a").read_text() == meanwhile.get("a", "x")
    assert ["-mine, edited" in e.preview for e in events if e.type == "approval"] == [True] * len(
        meanwhile
    )


@given(st.text("ab\n", min_size=1), st.text("ab\n", min_size=1), st.text("ab\n"), st.booleans())
def test_an_edit_of_a_crlf_file_is_that_of_its_lf_twin(text, old, new, everywhere):
    def edited(before):
        try:
            return editing.edit_file(before, "f", old, new, everywhere)
        except ToolError as error:
            return str(error)

    text += "\n"
    assert edited(text.replace("\n", "\r\n")) == edited(text).replace("\n", "\r\n")
    if old in text and (everywhere or text.find(old) == text.rfind(old)):
        assert edited(text) == text.replace(old, new)


@pytest.mark.parametrize(
    ("path", "old", "message"),
    [
        ("a", "x", "more than once"),
        ("a", "z", "is not in"),
        ("a", "y", "change nothing"),
        ("none", "x", "no file 'none'"),
        ("latin", "x", "not UTF-8"),
        (".", "x", "not a file"),
    ],
)
async def test_an_edit_that_cannot_work_asks_nobody(root, path, old, message):
    write(root, {"a": "x x y", "latin": b"x\xe9"})
    result = await act(root, "edit_file", pytest.fail, path=path, old_text=old, new_text="y")
    assert result.status == "failed" and message in result.text


async def test_a_denied_a_stale_and_a_failed_write_change_nothing(root, monkeypatch):
    write(root, {"a": "mine"})
    assert (
        await act(root, "write_file", lambda _: False, path="a", content="x")
    ).status == "denied"

    def edit_meanwhile(approval):
        return bool(write(root, {"a": "mine, edited"}))

    result = await act(root, "write_file", edit_meanwhile, path="a", content="x")
    assert "changed after its diff" in result.text

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in (await act(root, "write_file", path="a", content="x")).text
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("a", "mine, edited")]


async def test_a_command_runs_in_the_root_without_keys_or_input(root, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.setenv(name, "sk-secret")
    monkeypatch.setenv("CUECARD_TOKEN", "sk-secret")
    monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "sk-secret")
    monkeypatch.setenv("PLAIN", "kept")
    text = (await act(root, "shell", command="cat; pwd; env; echo oops >&2; exit 3")).text
    assert text.startswith(f"{root}\n") and text.endswith("oops\n[exit code 3]")
    assert "PLAIN=kept" in text and "sk-secret" not in text
    assert (await act(root, "shell", lambda _: False, command="touch ran")).status == "denied"
    assert not (root / "ran").exists()


async def test_a_commands_output_keeps_both_ends(root):
    text = (await act(root, "shell", command="seq 1000000")).text
    assert text.startswith("1\n2\n") and text.endswith("1000000\n[exit code 0]")
    assert "6,858,896 bytes were cut" in text and len(text) < 31_000


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    "command",
    [
        "timeout 100 {child}; true",
        "timeout 100 {child} & until [ -e pid ]; do sleep 0.01; done",
        "setsid -w {child}; true",
    ],
)
async def test_a_child_that_left_the_process_group_ends_too(root, command):
    program(command.split()[0])
    child = "sh -c 'echo $$ > p; mv p pid; exec sleep 100'"
    await act(root, "shell", command=command.format(child=child), timeout=1)
    assert not is_alive((root / "pid").read_text())


async def test_a_cancelled_search_leaves_no_process(root, monkeypatch):
    started, start = [], asyncio.create_subprocess_exec

    async def spy(*program, **options):
        started.append(await start(*program, **options))
        work.cancel()
        return started[0]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", spy)
    work = asyncio.create_task(act(write(root, {"a": "a" * 60 + "b"}), "search", regex="(a+)+$"))
    await asyncio.wait([work])
    assert not is_alive(started[0].pid)


@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel"])
async def test_a_command_ends_with_its_children(root, ending):
    command = "sleep 100 & echo $! > p; mv p pid; echo begun" + "; wait" * (ending != "exit")
    seconds = 1 if ending == "timeout" else 100
    work = asyncio.create_task(act(root, "shell", command=command, timeout=seconds))
    if ending == "cancel":
        while not (root / "pid").exists():
            await asyncio.sleep(0.01)
        work.cancel()
        await asyncio.wait([work])
    else:
        text = (await work).text
        assert "begun" in text and ("stopped after 1 seconds" in text) == (ending == "timeout")
    assert not is_alive((root / "pid").read_text())
