import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuecard import Agent, Runner, Tool, tool
from cuecard.context import Rules, globs, scanning
from cuecard.core import watching
from cuecard.core.errors import ConfigError, ContextOverflowError
from cuecard.testing import ScriptedModel, call
from tests.context.helpers import Run, told, write

MARKDOWN = {".claude/rules/docs.md": '---\npaths: ["**/*.md"]\n---\nWrap at 80.'}


def save(path: str) -> str:
    return "saved"


@tool(read_only=True, paths=("name",))
def look(name: str) -> str:
    return "seen"


def in_project(*steps, tools=(save, look), **options):
    return Run(*steps, tools=tools, rules=[Rules.of_project()], **options)


async def test_each_usual_place_is_read_with_its_source(project):
    write(project, {
        "AGENTS.md": "\n\nOne {braces}.",
        "CLAUDE.md": "Two.",
        ".cuecard/rules/a.md": "Three.",
        ".claude/rules/deep/b.md": "---\ndescription: Always, for Claude Code\n---\n\nFour.",
        ".cursor/rules/c.mdc": "---\ndescription:\nglobs: *.ts\nalwaysApply: true\n---\nFive.",
        "README.md": "No rule.",
    })  # fmt: skip
    assert [(str(s.source), s.text) for s in await in_project().sections("rule")] == [
        ("AGENTS.md:3", "One {braces}."),
        ("CLAUDE.md:1", "Two."),
        (".cuecard/rules/a.md:1", "Three."),
        (".claude/rules/deep/b.md:5", "Four."),
        (".cursor/rules/c.mdc:6", "Five."),
    ]
    assert await Run(rules=[project]).sections("rule") == await in_project().sections("rule")


async def test_a_rule_is_seen_before_the_write_and_before_the_suffix(project):
    write(project, MARKDOWN)
    saved = []

    def create(path: str) -> None:
        saved.append("Wrap at 80." in run.prompts[-1])

    run = in_project(call("create", path="a.md"), call("create", path="a.md"), "ok", tools=[create])
    await run.say(suffix="Last.")
    assert (run.statuses, saved) == (["not_started", "done"], [True])
    assert ".claude/rules/docs.md:4" in run.results[0].result
    assert "Wrap" not in run.prompts[0]
    assert run.prompts[1].strip().endswith("matching **/*.md\n\nWrap at 80.\n\nLast.")


@pytest.mark.parametrize(
    ("batch", "statuses"),
    [
        ([call("save", path="a.md"), call("save", path="b.md")], ["not_started"] * 2),
        ([call("look", name="a.md"), call("save", path="a.md")], ["done", "not_started"]),
        ([call("save", path="a.py"), call("save", path="a.md")], ["done", "not_started"]),
    ],
)
async def test_no_write_of_a_batch_gets_ahead_of_its_rule(project, batch, statuses):
    write(project, MARKDOWN)
    run = await in_project(batch, call("save", path="c.md"), "ok").say()
    assert run.statuses == [*statuses, "done"]


async def test_a_pause_for_approval_does_not_count_as_having_seen_the_rule(project):
    write(project, MARKDOWN)
    batch = [call("look", name="a.md"), call("ask", path="x.py"), call("save", path="a.md")]
    run = in_project(batch, "ok", tools=[look, save, tool(save, name="ask", confirm=True)])
    await run.say()
    await run.say(None, approvals={run.events[-1].call_id: True})
    assert run.statuses == ["done", "done", "not_started"]


async def test_a_joined_rule_stays_in_its_own_session(project):
    write(project, MARKDOWN)
    run = in_project(call("look", name="a.md"), "ok", "ok", "ok")
    await run.say()
    await run.say()
    await run.say(session_id="other")
    assert ["Wrap" in prompt for prompt in run.prompts] == [False, True, True, False]


@pytest.mark.parametrize(
    "front",
    [
        "globs: *.ts,*.tsx\nalwaysApply: false",
        "description: Use when: typing\nglobs: **/*.ts, **/*.tsx",
        'globs: "lib/**,**/*.tsx"',
        "globs: [*.ts, *.tsx]",
        "globs: ['*.ts', \"*.tsx\"]  # typed",
        "globs: [\n  '*.ts',\n  '*.tsx',\n]",
        "globs:\n- **/*.tsx",
        "globs: {src,lib}/**/*.{ts,tsx}",
        'paths:\n  # the app\n  - "src/**/*.{ts,tsx}"\n  - lib/',
        "paths: src/ui",
        "paths: ./src/",
        "paths: src\\ui\\*.tsx",
        "paths: >-\n  *.tsx",
        "paths:\n  - '**/*'\n  - !**/*.py",
        "Paths : '*.TSX'",
        'applyTo: "**/*.tsx"',
    ],
)
async def test_patterns_as_people_write_them(project, front):
    text = f"\ufeff---\n{front}\n---\nType it.\n".replace("\n", "\r\n")
    write(project, {".cursor/rules/ts.mdc": text})
    run = in_project(call("save", path="main.py"), call("save", path="src/ui/A.tsx"), "ok")
    await run.say()
    assert (run.statuses, run.notices) == (["done", "not_started"], [])


@pytest.mark.parametrize(
    "arguments",
    [
        {"filePath": "./docs/../docs/a.md"},
        {"target_file": "{root}/docs/a.md"},
        {"paths": ["x.py", "docs/a.md"]},
        {"edits": [{"path": "docs/a.md"}]},
        {"path": "shortcut/a.md"},
        {"command": "echo hi >docs/a.md"},
    ],
)
async def test_a_path_is_known_however_it_is_given(project, arguments):
    write(project, {"rules/d.md": "---\npaths: docs/*.md\n---\nWrap.", "docs/x": ""})
    (project / "shortcut").symlink_to("docs")
    if "target_file" in arguments:
        arguments = {"target_file": f"{project}/docs/a.md"}

    async def anything(arguments, context):
        return "done"

    steps = call("act", title="docs/a.md"), call("act", **arguments), "ok"
    run = await Run(*steps, rules="rules", tools=[Tool(name="act", run=anything)]).say()
    assert run.statuses == ["done", "not_started"]


async def test_a_long_root_file_and_a_nested_one_both_load_nearest_last(project):
    root = "Keep to the house style.\n" * 1400
    write(project, {"AGENTS.md": root, "a/AGENTS.md": "Near.", "a/b/agents.md": "Nearest."})
    write(project, {"c/AGENTS.md": "Elsewhere."})
    run = await in_project(call("save", path="a/b/new/x.py"), "ok").say()
    assert len(root) > 32 * 1024 and run.statuses == ["not_started"]
    assert [section.text for section in await run.sections("rule")] == [
        root.strip(),
        "## Rules for files in a/",
        "Near.",
        "## Rules for files in a/b/",
        "Nearest.",
    ]


async def test_the_repository_around_a_project_has_its_say(project, monkeypatch):
    write(project, {".git/HEAD": "", "AGENTS.md": "Top.", "pkg/AGENTS.md": "Own."})
    write(project.parent, {"AGENTS.md": "Above the repository."})
    monkeypatch.chdir("pkg")
    assert [section.text for section in await in_project().sections("rule")] == ["Top.", "Own."]
    assert [section.text for section in await Run(rules=".").sections("rule")] == ["Own."]


async def test_rules_kept_elsewhere_hold_for_the_working_folder_and_beyond(project):
    shared = {"a.md": "---\npaths: src/**\n---\nA.", "b.md": "---\npaths: '**/*.sql'\n---\nB."}
    rules = write(project.parent / "team" / "style", shared)
    paths = "lib/x.py", f"{project}/src/x.py", f"{project.parent}/other/x.sql"
    run = await Run([call("save", path=p) for p in paths], "ok", tools=[save], rules=rules).say()
    assert run.statuses == ["done", "not_started", "not_started"]


async def test_rules_outlast_compaction(project):
    write(project, {"AGENTS.md": "Use tabs.", **MARKDOWN})
    steps = call("look", name="a.md"), "ok", ContextOverflowError("full"), "A summary.", "ok"
    run = in_project(*steps)
    await run.say("first " * 500)
    await run.say("second")
    assert "A summary." in run.model.requests[-1].messages[0].text
    assert [run.prompts[-1].count(text) for text in ("Use tabs.", "Wrap at 80.")] == [1, 1]


async def test_the_rules_of_the_root_hold_for_a_sub_agent(project):
    write(project, {"root.md": "Be kind.", "own.md": "Be quick."})
    child = Agent("child", "Help.", rules=["own.md", "root.md"])
    model = ScriptedModel([call("transfer_to_child"), "ok"])
    await Runner(Agent("root", sub_agents=[child], rules=["root.md"]), model=model).run("go")
    assert [told(r).count("Be kind.") for r in model.requests] == [1, 1]
    assert ["Be quick." in told(r) for r in model.requests] == [False, True]


async def test_rules_on_request_and_on_mention(project):
    write(project, {
        ".cursor/rules/sql.mdc": "---\ndescription: For migrations\nglobs:\n---\nNever drop.",
        ".cursor/rules/ship/RULE.md": "---\nalwaysApply: false\n---\nTag it.",
    })  # fmt: skip
    run = in_project(call("load_rule", name="sqll"), call("load_rule", name="sql"), "ok", "ok")
    await run.say()
    await run.say("Do it as in @ship.")
    assert "- sql: For migrations" in run.prompts[0] and "mean 'sql'" in run.results[0].result
    assert ["Never drop." in prompt for prompt in run.prompts] == [False, False, True, True]
    assert ["Tag it." in prompt for prompt in run.prompts] == [False, False, False, True]


@pytest.mark.parametrize("way", ["import", "link", "copy"])
async def test_the_same_text_is_never_sent_twice(project, way):
    write(project, {"AGENTS.md": "Use tabs.\n"})
    if way == "link":
        (project / "CLAUDE.md").symlink_to("AGENTS.md")
    else:
        write(project, {"CLAUDE.md": "@AGENTS.md\n" if way == "import" else "Use tabs.\r\n"})
    assert [s.text for s in await in_project().sections("rule")] == ["Use tabs."]


async def test_the_same_words_for_other_paths_apply_too_and_no_heading_spills_over(project):
    write(project, dict.fromkeys(["a/AGENTS.md", "a/CLAUDE.md", "b/AGENTS.md"], "Keep out."))
    write(project, {**MARKDOWN, ".cursor/rules/ship.mdc": "---\nalwaysApply: false\n---\nTag it."})
    run = await in_project([call("look", name="a/x.md"), call("look", name="b/x")], "ok").say(
        "@ship"
    )
    assert [section.text for section in await run.sections("rule")] == [
        *("## Rules for files matching **/*.md", "Wrap at 80."),
        *("## Rule: ship", "Tag it."),
        *("## Rules for files in a/", "Keep out."),
        *("## Rules for files in b/", "Keep out."),
    ]


@pytest.mark.parametrize("named", ["app", "app/.claude/rules"])
async def test_the_rules_of_a_project_below_the_working_folder_apply(project, named):
    write(project, {"app/.claude/rules/a.md": "---\npaths: src/*.py\n---\nTyped."})
    steps = call("save", path="app/a.py"), call("save", path="app/src/a.py"), "ok"
    assert (await Run(*steps, tools=[save], rules=named).say()).statuses == ["done", "not_started"]


async def test_a_named_project_with_no_rules_is_reported(project):
    write(project, {"guides/.git/HEAD": "", "guides/style.md": "Plain words."})
    (notice,) = (await Run("ok", rules="guides").say()).notices
    assert notice.startswith("guides: is taken as a project")


@pytest.mark.parametrize("cwd", [".", "work", "repo"])
@pytest.mark.parametrize("named", ["team", "repo/docs/a.md", ".claude/rules"])
async def test_the_home_folder_is_no_project_to_import_from(project, monkeypatch, cwd, named):
    rules = dict.fromkeys(["team/a.md", "repo/docs/a.md", ".claude/rules/a.md"], "@~/key\nMine.")
    write(project, {**rules, "key": "SECRET", ".git/HEAD": "", "repo/.git/HEAD": "", "work/x": ""})
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.chdir(cwd)
    run = await Run("ok", rules=project / named).say()
    assert "Mine." in run.prompts[0] and "SECRET" not in run.prompts[0]
    assert ["outside the project" in notice for notice in run.notices] == [True]


async def test_imports_follow_cycles_once_and_leave_code_and_people_alone(project):
    main = "See @docs/my\\ a.md, ask @sam about @/lib.\n`@no.md`\n```\n@no.md\n```\n@gone.md\nEnd."
    write(project, {"CLAUDE.md": main, "docs/my a.md": "@../CLAUDE.md\n@b.txt\nA.", "no.md": "No."})
    write(project, {"docs/b.txt": "B."})
    run = await in_project("ok", "ok").say()
    await run.say()
    sources = [str(s.source) for s in await run.sections("rule")]
    assert sources == ["CLAUDE.md:1", "docs/my a.md:3", "docs/b.txt:1"]
    assert run.notices == ["CLAUDE.md:6: @gone.md is not imported: there is no such file."]


async def test_nothing_comes_in_from_outside_the_project(project, monkeypatch):
    outside = write(project.parent / "home", {"secret.md": "SECRET", "AGENTS.md": "SECRET"})
    monkeypatch.setenv("HOME", str(outside))
    imports = f"@../home/secret.md\n@{outside}/secret.md\n@~/secret.md\n@link.md\nMine."
    write(project, {"CLAUDE.md": imports, ".claude/x": ""})
    for name in ("link.md", "AGENTS.md"):
        (project / name).symlink_to(outside / "secret.md")
    for name in (".claude/rules", "vendor"):
        (project / name).symlink_to(outside)
    run = await in_project(call("look", name="vendor/x.py"), "ok").say()
    assert "Mine." in run.prompts[-1] and "SECRET" not in run.prompts[-1]
    assert len(run.notices) == 7 and all("outside the project" in n for n in run.notices)
    assert "SECRET" in (await Run("ok", rules=[outside / "secret.md"]).say()).prompts[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("---\nglobs: *.ts\nBody", "bad.md:1: the front matter is never closed"),
        ("---\ndescription: x\nalwaysApply: often\n---\nBody", "bad.md:3: alwaysApply must be"),
        (
            "---\n\npaths: ['a', 'b'\n---\nBody",
            "bad.md:3: these patterns cannot be used: a",
        ),
        ("---\npaths: a\nwhat is this\n---\nBody", "bad.md:3: front matter lines"),
        ("---\npaths: '{1..99999}'\n---\nBody", "bad.md:2: these patterns"),
        ("Caf\xe9".encode("latin-1"), "bad.md: is not UTF-8"),
        pytest.param("x" * 2**21, "bad.md:1: is over", id="huge"),
        pytest.param("@a " * 1001, "bad.md:1: has over 1,000", id="imports"),
    ],
)
async def test_a_broken_rule_is_an_error_if_named_and_a_notice_if_found(project, content, message):
    write(project, {".claude/rules/bad.md": content, ".claude/rules/good.md": "Good."})
    with pytest.raises(ConfigError, match=message):
        await Run(rules=[".claude/rules/bad.md"]).say()
    run = await in_project("ok").say()
    assert "Good." in run.prompts[0] and [message in notice for notice in run.notices] == [True]


async def test_other_things_that_cannot_be_used_are_reported(project):
    write(project, {".claude/rules/a.md": "---\nglob: '*.py'\n---\nA.", "empty/x.txt": ""})
    os.mkfifo(project / ".claude/rules/pipe.md")
    (project / ".claude/rules/dead.md").symlink_to("nowhere")
    (project / ".claude/rules/loop").symlink_to(".")
    run = await Run("ok", rules=[".claude/rules", "empty"]).say()
    assert run.notices == [
        ".claude/rules/a.md:2: 'glob' has no effect. Did you mean 'globs'?",
        ".claude/rules/dead.md:1: is a link that leads nowhere.",
        ".claude/rules/pipe.md:1: is not a regular file. The file is not used.",
        "empty: holds no rules, which are .md or .mdc files.",
    ]
    with pytest.raises(ConfigError, match="missing: there is no such rule"):
        await Run(rules=["missing"]).say()


async def test_files_are_read_again_only_when_one_changes(project, monkeypatch):
    write(project, {"AGENTS.md": "Old.", ".claude/rules/a.md": "Gone soon."})
    reads, read = [], scanning.read_document
    monkeypatch.setattr(scanning, "read_document", lambda p: reads.append(p) or read(p))
    run = in_project("ok", "ok", "ok")
    await run.say()
    await run.say()
    assert len(reads) == 2
    write(project, {"AGENTS.md": "Newer.", ".cursor/rules/b.mdc": "Added."})
    (project / ".claude/rules/a.md").unlink()
    await run.say()
    assert run.prompts[-1].strip().endswith("question.\n\nUse your tools when they help: "
                                            "save, look.\n\nNewer.\n\nAdded.")  # fmt: skip


PIECES = [*"\n\n:*[]{},'\"-#!&`@ |>\\\0", "---\n", "globs: ", "description: ", "a.md", "```", "é"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from(["", "---\nglobs: ", "---\ndescription: "]), st.lists(st.sampled_from(PIECES))
)
async def test_no_text_in_a_found_file_fails_a_turn(project, start, pieces):
    write(project, {".cursor/rules/a.mdc": start + "".join(pieces) + "\n---\nBody"})
    run = await in_project(call("look", name="a.md"), "ok").say()
    assert run.statuses == ["done"] and all("a.mdc:" in notice for notice in run.notices)


def test_an_agent_that_uses_none_of_this_imports_none_of_it():
    program = (
        "import sys, cuecard, cuecard.testing.scripted as s\n"
        "cuecard.Runner(cuecard.Agent('a'), model=s.ScriptedModel('ok')).run_sync('hi')\n"
        "print([m for m in sys.modules if m.startswith(('cuecard.context.', 'mcp', 'wcmatch'))])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    ("written", "path", "other"),
    [
        ("app/[locale]/**/*.tsx", "app/[locale]/page.tsx", "app/x/page.tsx"),
        (r"app/\[locale\]/**/*.tsx", "app/[locale]/page.tsx", "app/l/page.tsx"),
        ("app/(auth)/[...slug]/*", "app/(auth)/[...slug]/a.ts", "app/auth/a.ts"),
        ("app/**/*.(ts|tsx)", "app/page.tsx", "app/page.js"),
        ("*.+(ts|tsx)", "a/page.tsx", "page.js"),
        ("*.[jt]s", "a.js", "a.cs"),
        ("*.{ts, tsx}", "a.tsx", "a.js"),
        ("*.{ts}", "a.ts", "a.js"),
        ("src/**.ts", "src/a/b.ts", "lib/b.ts"),
        (".ts, .tsx", "src/a.tsx", "a.js"),
        ("*.ts *.py", "a.py", "a.js"),
        ("*.ts;*.py|*.go", "a.go", "a.js"),
        ("*.ts and *.py", "a.py", "a.js"),
        ("*.ts、*.py", "a.py", "a.js"),
        ("**/*.[ts]", "a.ts", "a.js"),
        ("**/*.tsx?", "a.ts", "a.js"),
        ("Dockerfile", "web/Dockerfile", "a.js"),
        ("my docs/*.md", "my docs/a.md", "docs/a.md"),
        ("**/*, !*.md", "a.py", "a.md"),
    ],
)
def test_globs_as_people_write_them(tmp_path, written, path, other):
    patterns = globs.split_patterns(written)
    assert (globs.matcher(patterns)(path), globs.matcher(patterns)(other)) == (True, False)
    assert not globs.matches_everything(patterns)
    assert not any(globs.why_never(pattern, tmp_path) for pattern in patterns)


@pytest.mark.parametrize(
    "written", [r".*\.ts$", "../lib/*", "*.[ts,tsx]", "all files", "python", "TypeScript"]
)
async def test_a_glob_that_will_not_match_gets_a_warning(project, written):
    write(project, {".cursor/rules/a.mdc": f"---\nglobs: {written}\n---\nRule."})
    [notice] = (await in_project("ok").say()).notices
    assert notice.startswith(".cursor/rules/a.mdc:2: the pattern")


async def test_copilots_files_and_a_rule_for_everything(project):
    files = {
        ".github/copilot-instructions.md": "One.",
        ".github/instructions/all.instructions.md": "---\napplyTo: '**'\n---\nTwo.",
        ".github/instructions/py.instructions.md": "---\napplyTo: '**/*.py'\n---\nScoped.",
        ".github/instructions/release.instructions.md": "Asked for.",
        ".github/instructions/README.md": "No rule.",
        ".cursor/rules/all.mdc": "---\nglobs: **/*\nalwaysApply: false\n---\nThree.",
    }
    write(project, files)
    run = in_project()
    assert {s.text for s in await run.sections("rule")} == {"One.", "Two.", "Three."}
    assert (await run.sections("rules"))[-1].text == "- release: release"
    assert {"Scoped.", "Asked for."} < {s.text for s in Rules.of_project().conditional()}


async def test_no_import_or_link_brings_a_private_file(project):
    files = {".env": "KEY=hunter2", ".gitignore": "notes.txt", "notes.txt": "hunter2"}
    write(project, files | {"AGENTS.md": "@.env\n@notes.txt\nBe kind."})
    (project / "CLAUDE.md").symlink_to(".env")
    run = await in_project("ok").say()
    assert "hunter2" not in run.prompts[0]
    assert len(run.notices) == 3


async def test_many_rules_are_looked_at_once_a_second_and_not_for_each_call(project, monkeypatch):
    write(project, {f".claude/rules/{n}.md": f"Rule {n}." for n in range(100)})
    now, looks, stamp = [0.0], [], watching._stamp
    monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: now[0]))
    run = await (await in_project(*["ok"] * 4).say()).say()
    monkeypatch.setattr(watching, "_stamp", lambda path: looks.append(path) or stamp(path))
    await run.say()
    assert looks == []
    write(project, {".claude/rules/7.md": "Edited."})
    now[0] += 1.1
    assert "Edited." in (await run.say()).prompts[-1]
