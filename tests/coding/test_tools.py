import asyncio
import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import Agent, Runner
from cuecard.coding import approval_scope, coding_agent, editing, project
from cuecard.core.errors import ToolError
from cuecard.core.events import ApprovalEvent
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

    async def lines(name, **arguments):
        text = (await act(root, name, pytest.fail, **arguments)).text
        return [line for line in text.split("\n") if not line.startswith("[")]

    assert sorted(await lines("list_files")) == git.decode().split()
    assert await lines("list_files", path="src", pattern="*.{log,x}") == ["src/a.log"]
    found = await lines("search", regex="(?i)NEEDLE$")
    assert "a.py:1:needle" in found and len(found) == len(git.split()) - 2


SECRETS = {
    ".gitignore": "local/\n",
    ".env": "KEY=FAKE_1\nMODE=dev\n",
    ".git/config": "FAKE_2",
    "local/notes.txt": "FAKE_3",
    "local/id_rsa": "FAKE_4",
    ".ssh/config": "FAKE_5",
}


@pytest.mark.parametrize("path", [*list(SECRETS)[1:], "link", "folder/notes.txt", "a/../.env"])
@pytest.mark.parametrize(("name", "more"), [("read_file", {}), ("search", {"regex": "FAKE"})])
async def test_a_private_file_needs_a_yes_by_any_path(root, path, name, more):
    write(root, SECRETS)
    (root / "link").symlink_to(".env")
    (root / "folder").symlink_to("local")
    asked = []
    assert (await act(root, name, asked.append, path=path, **more)).status == "denied"
    assert "goes to the model" in asked[0].preview and "FAKE_" not in asked[0].preview
    assert "FAKE_" in (await act(root, name, path=path, **more)).text


async def test_a_search_reads_no_secret_and_says_what_it_left_out(root, monkeypatch):
    write(root, SECRETS | {"a.py": "FAKE_0", "wide.txt": "FAKE".encode("utf-16"), "shut/a": "FAKE"})
    (root / "link").symlink_to(".env")
    scandir = os.scandir

    def refusing(folder):  # a mode would not stop root
        if folder == root / "shut":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    text = (await act(root, "search", pytest.fail, regex="FAKE")).text
    assert text.replace(", so it must be named and approved", "").split("\n") == [
        "a.py:1:FAKE_0",
        "[not searched (a usual place for credentials): .env, link, .ssh/]",
        "[not searched (ignored by git): local/]",
        "[not searched (Permission denied): shut/]",
        "[not searched (not UTF-8 text): wide.txt]",
    ]
    approved = (await act(root, "search", regex="FAKE", path="local")).text
    assert "FAKE_3" in approved and "FAKE_4" not in approved and "local/id_rsa" in approved


async def test_an_edit_tells_nothing_of_a_private_file_before_the_yes(root):
    write(root, SECRETS)
    asked = []
    for guess in ("KEY=F", "KEY=G"):
        edit = {"path": ".env", "old_text": guess, "new_text": guess}
        assert (await act(root, "edit_file", asked.append, **edit)).status == "denied"
    assert (await act(root, "write_file", asked.append, path=".env", content="")).status == "denied"
    assert len(asked) == 3 and "FAKE_1" not in repr(asked)
    await act(root, "edit_file", path=".env", old_text="dev", new_text="prod")
    assert (root / ".env").read_text() == "KEY=FAKE_1\nMODE=prod\n"


async def test_no_rule_or_skill_brings_in_a_secret(root):
    skill = "---\nname: s\ndescription: S.\n---\nB"
    write(root, SECRETS | {"AGENTS.md": "Tabs. @.env @.git/config @local/notes.txt"})
    write(root, {".claude/skills/s/SKILL.md": skill, ".claude/skills/s/credentials.json": "FAKE_6"})
    (root / "CLAUDE.md").symlink_to(".env")
    text = (await Runner(coding_agent(root)).explain()).text
    assert "Tabs." in text and "FAKE_" not in text
    model = ScriptedModel([call("read_skill_file", name="s", path="credentials.json"), PLAN, "ok"])
    await Runner(coding_agent(root), model=model).run("go")
    assert "has no file" in model.requests[1].messages[-1].text


async def test_it_may_read_before_it_plans_but_not_write(root):
    write(root, {"a": "Read me."})
    replies = [call("read_file", path="a"), call("write_file", path="b", content=""), PLAN, "ok"]
    model = ScriptedModel(replies)
    await Runner(coding_agent(root), model=model, approve=pytest.fail).run("go")
    assert [request.messages[-1].status for request in model.requests[1:3]] == [
        "done",
        "not_started",
    ]


async def test_a_question_needs_no_plan(root):
    write(root, {"a": "Read me."})
    with ScriptedModel([call("read_file", path="a"), "It says: Read me."]) as model:
        assert await Runner(coding_agent(root), model=model).run("?") == "It says: Read me."


def test_an_agent_that_lists_some_of_the_tools_gets_no_others(root):
    reviewer = Agent("reviewer", tools=coding_agent(root).tools[:1])
    assert [tool.name for tool in coding_agent(root, base=reviewer).tools] == ["read_file"]


def test_what_an_always_covers(root):
    def scope(name, **arguments):
        return approval_scope(ApprovalEvent("", "", name, json.dumps(arguments), "user"), root)

    assert scope("edit_file", path="a.py") == scope("write_file", path="b/c.py")
    apart = [
        scope("edit_file", path="a.py"),
        scope("edit_file", path=".env"),
        scope("write_file", path=".git/hooks/pre-commit"),
        scope("edit_file", path="b/.gitignore"),
        scope("read_file", path=".env"),
        scope("read_file", path=".npmrc"),
        scope("shell", command="make"),
        scope("shell", command="make; cat .env"),
        scope("shell", command="make", credentials=["PGPASSWORD"]),
    ]
    assert len(set(apart)) == len(apart)


async def test_a_command_gets_a_credential_only_when_the_yes_names_it(root, monkeypatch):
    names = """AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN PGPASSWORD
        GOOGLE_APPLICATION_CREDENTIALS AZURE_CLIENT_SECRET DATABASE_URL MYSQL_PWD MONGODB_URI
        GITHUB_TOKEN npm_config__authToken STRIPE_KEY SENTRY_DSN KUBECONFIG SSH_AUTH_SOCK DB_PASS
        DBPASS MYSQLPWD MASTERKEY AZURE_STORAGE_SAS SUPABASE_SERVICE_ROLE"""
    secrets = dict.fromkeys(names.split(), "FAKE") | {"CACHE": "redis://:FAKE@127.0.0.1"}
    kept = {"TOKENIZERS_PARALLELISM": "1", "AWS_PROFILE": "x", "GIT_AUTHOR_NAME": "A", "PWD_X": "1"}
    for name, value in (secrets | kept).items():
        monkeypatch.setenv(name, value)
    text = (await act(root, "shell", command="env; echo $DATABASE_URL")).text
    assert "FAKE" not in text and all(f"{name}={value}" in text for name, value in kept.items())
    assert f"KUBECONFIG={os.devnull}" in text and "not named in credentials: DATABASE_URL" in text
    asked = []
    named = {"command": "env", "credentials": ["PGPASSWORD"]}
    text = (await act(root, "shell", lambda one: not asked.append(one), **named)).text
    assert (
        "PGPASSWORD=FAKE" in text and text.count("FAKE") == 1 and "PGPASSWORD" in asked[0].preview
    )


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
