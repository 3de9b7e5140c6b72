import pytest

from cuecard.context import Skills
from cuecard.core.errors import ConfigError, ContextOverflowError
from cuecard.testing import call
from tests.context.helpers import Run, write


def skill(name, description="Fills forms.", body="Use {pdftk}.", more=""):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\n\n{body}\n"


async def test_the_body_is_loaded_on_demand_as_a_section_and_outlasts_compaction(project):
    write(project, {"skills/pdf/SKILL.md": skill("pdf"), "skills/pdf/refs/FORMS.md": "Fields."})
    run = Run(
        call("load_skill", name="pdf"),
        [call("load_skill", name="pdf"), call("read_skill_file", name="pdf", path="refs/FORMS.md")],
        "ok",
        ContextOverflowError("full"),
        "A summary.",
        "ok",
        skills=["skills"],
    )
    await run.say("first " * 500)
    await run.say()
    assert "- pdf: Fills forms." in run.prompts[0]
    assert [prompt.count("Use {pdftk}.") for prompt in run.prompts] == [0, 1, 1, 1, 0, 1]
    assert "refs/FORMS.md" in run.results[0].result and "pdftk" not in run.results[0].result
    assert run.results[2].result == "Fields."
    assert [str(section.source) for section in await run.sections("skill")] == [
        "skills/pdf/SKILL.md:6"
    ]


async def test_36_skills_with_long_descriptions_are_all_offered(project):
    descriptions = {f"s{n}": f"{n:03}".ljust(500, "x") for n in range(36)}
    write(project, {f"all/{n}/SKILL.md": skill(n, text) for n, text in descriptions.items()})
    run = await Run("ok", skills="all").say()
    assert all(f"- {name}: {text}" in run.prompts[0] for name, text in descriptions.items())


@pytest.mark.parametrize(
    "description",
    ["Use when: 填表", '"Use when: 填表"', ">\n  Use when:\n  填表", "|-\n  Use when:\n\n  填表"],
)
@pytest.mark.parametrize("named", ["s", "s/group/pdf", "s/group/pdf/skill.md"])
async def test_skills_as_people_write_and_name_them(project, description, named):
    text = "\ufeff" + skill("pdf", description, more="metadata:\n  name: other\n")
    write(project, {"s/group/pdf/skill.md": text.replace("\n", "\r\n")})
    run = await Run("ok", skills=[named]).say()
    assert "- pdf: Use when: 填表" in run.prompts[0] and not run.notices


async def test_breaches_of_the_format_are_reported_with_their_line(project):
    write(project, {
        "s/a/SKILL.md": skill("Big--Name"),
        "s/b/SKILL.md": skill("other", "x" * 1025),
        "s/c/SKILL.md": "---\nname: c\n---\nBody",
        "s/d/README.md": "",
        "s/other/SKILL.md": skill("other", body="Differs."),
    })  # fmt: skip
    run = await Run("ok", skills="s").say()
    assert run.notices == [
        "s/a/SKILL.md:2: a skill's name should be lower-case letters and digits, "
        "with single hyphens.",
        "s/b/SKILL.md:3: a skill's description should be at most 1024 characters.",
        "s/b/SKILL.md:2: a skill's name should be 'b', like its folder.",
        "s/c/SKILL.md:1: a skill needs a description in its front matter. The file is not used.",
        "s/d: has no SKILL.md, so it is not a skill.",
        "s/other/SKILL.md:6: is not used, since s/b/SKILL.md:6 is named 'other' too.",
    ]
    assert "- Big--Name" in run.prompts[0] and "- c" not in run.prompts[0]
    for named, message in (
        ("s/c", "SKILL.md:1: a skill needs"),
        ("nope", "no such skill"),
        ("s/d/README.md", "a skill is a folder"),
    ):
        with pytest.raises(ConfigError, match=message):
            await Run(skills=named).say()


async def test_a_skill_for_the_user_alone_loads_only_when_mentioned(project):
    write(project, {"s/ship/SKILL.md": skill("ship", more="disable-model-invocation: true\n")})
    write(project, {"s/pdf/SKILL.md": skill("pdf", body="Other.")})
    run = await Run(call("load_skill", name="ship"), "ok", "ok", skills="s").say()
    await run.say("Now @ship")
    assert run.statuses == ["failed"]
    assert ["ship" in prompt for prompt in run.prompts] == [False, False, True]


async def test_a_project_and_a_skill_keep_to_their_folders(project):
    outside = write(project.parent / "out", {"far/SKILL.md": skill("far"), "key": "SECRET"})
    write(project, {".claude/skills/pdf/SKILL.md": skill("pdf"), ".claude/skills/pdf/b": b"\xff"})
    write(project, {".claude/skills/pdf/.env": "SECRET"})
    (project / ".claude/skills/far").symlink_to(outside / "far")
    (project / ".claude/skills/pdf/link").symlink_to(outside / "key")
    paths = "link", ".env", "../../../../out/key", str(outside / "key"), "b"
    reads = [call("read_skill_file", name="pdf", path=path) for path in paths]
    run = await Run(reads, "ok", skills=[Skills.of_project()]).say()
    assert run.statuses == ["failed"] * 5 and "- far" not in run.prompts[0]
    assert [".claude/skills/far:1: links outside" in notice for notice in run.notices] == [True]


async def test_a_subfolder_has_the_skills_of_its_repository_and_its_own_win(project):
    top = {f".claude/skills/{name}/SKILL.md": skill(name, "Top.", "Top.") for name in ("a", "b")}
    write(project, {**top, ".git/HEAD": "", "pkg/.agents/skills/b/SKILL.md": skill("b", "Own.")})
    sections = await Run(skills=[Skills.of_project("pkg")]).sections("skills")
    assert [section.text for section in sections[1:]] == ["- b: Own.", "- a: Top."]
