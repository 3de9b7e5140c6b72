import os
import random
import subprocess

import pytest

from cuecard.coding.project import Project
from cuecard.core.ignored import Ignored
from cuecard.core.private_files import IGNORED, why_private
from tests.context.helpers import write
from tests.programs import program


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


@pytest.mark.parametrize(
    "name",
    [
        ".env",
        "api/.ENV.production",
        "prod.env",
        ".git/config",
        "sub/.git",
        ".ssh/known_hosts",
        ".aws/credentials",
        "deploy/id_ed25519",
        "tls/server.key",
        ".npmrc",
        "config/secrets.yml",
        "gcp-credentials.json",
        "terraform.tfstate",
        ".docker/config.json",
        ".config/gh/hosts.yml",
        ".bash_history",
    ],
)
def test_the_usual_secrets_are_private_even_if_git_tracks_them(tmp_path, name):
    write(tmp_path, {name: "x"})
    (tmp_path / "notes.md").symlink_to(name)
    assert why_private(tmp_path / name, tmp_path) not in (None, IGNORED)
    assert why_private(tmp_path / "notes.md", tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        ".env.example",
        "id_rsa.pub",
        "src/secrets.py",
        "env.py",
        ".github/workflows/ci.yml",
        ".gitignore",
        "credentials/form.tsx",
        "docs/keys.md",
        "CLAUDE.local.md",
        ".claude/rules/style.md",
    ],
)
def test_source_and_rule_files_are_not(tmp_path, name):
    write(tmp_path, {".gitignore": "CLAUDE.local.md\n.claude/\n", name: "x"})
    assert why_private(tmp_path / name, tmp_path) is None


@pytest.mark.parametrize("settings", [".config/git/ignore", "mine"])
def test_every_ignore_file_counts(tmp_path, home, settings):
    program("git")
    write(
        home, {settings: "c\n", ".gitconfig": "[core]\nexcludesFile=~/mine" * ("/" not in settings)}
    )
    write(tmp_path, {".gitignore": "\ufeffa\r\n", ".git/info/exclude": "b", "app/.gitignore": "d"})
    root = tmp_path / "app"
    assert [why_private(root / name, root) for name in "abcde"] == [IGNORED] * 4 + [None]


def test_a_project_inside_an_ignored_folder_has_only_its_own_ignores(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "app/.gitignore": "b"})
    root = tmp_path / "app"
    assert [why_private(root / name, root) for name in "ab"] == [None, IGNORED]


def test_random_ignore_files_agree_with_git(tmp_path):
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a b/"]
    files = [folder + name for folder in folders for name in ("x.log", "c", ".d", "#e", "[f]")]
    write(tmp_path, dict.fromkeys(files, ""))
    subprocess.run([program("git"), "init", "-q"], cwd=tmp_path, check=True)
    parts = ["a", "b", "a b", "*", "**", "*.log", "c", "?", "[a-c]", ".d", r"\#e", r"\[f]", "[!a]"]
    rng = random.Random(1)

    def line():
        name = "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/"]) + name + rng.choice(["", "", "/", " "])

    for _ in range(150):
        rules = {f"{f}.gitignore": "\n".join([line() for _ in range(3)]) for f in folders[:2]}
        write(tmp_path, rules)
        command = ["git", "ls-files", "-z", "-o", "--exclude-standard"]
        kept = subprocess.check_output(command, cwd=tmp_path, text=True).split("\0")
        ignored = Ignored(tmp_path)
        assert [f for f in files if ignored(tmp_path / f, False) == (f in kept)] == [], rules


def test_a_link_with_a_secrets_name_is_private_wherever_it_leads(tmp_path):
    write(tmp_path, {"conf/production": "x"})
    (tmp_path / ".env").symlink_to("conf/production")
    assert why_private(tmp_path / ".env", tmp_path) and Project(tmp_path).why_private(".env")


def test_the_excludes_of_a_worktree_and_of_an_inner_repository_count(tmp_path):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-C", tmp_path]
    for command in (
        "init main",
        "-C main commit --allow-empty -m First",
        "-C main worktree add ../tree",
        "init tree/inner",
    ):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    write(tmp_path, {"main/.git/info/exclude": "mine", "tree/inner/.git/info/exclude": "theirs"})
    root = tmp_path / "tree"
    reasons = [why_private(root / name, root) for name in ("mine", "inner/theirs", "theirs")]
    assert reasons == [IGNORED, IGNORED, None]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (b"Icon[\r]\n", b"Icon\r"),
        (b"Icon\r\r\n", b"Icon\r"),
        (b"cl\xe9.txt", b"cl\xe9.txt"),
        (b"cl??.txt", "clé.txt".encode()),
        (b"a\\\\  ", b"a\\"),
    ],
)
def test_patterns_are_bytes_as_they_are_to_git(tmp_path, pattern, name):
    (root := tmp_path / "é").mkdir()
    (root / ".gitignore").write_bytes(b"/" + pattern)
    subprocess.run([program("git"), "init", "-q"], cwd=root, check=True)
    subprocess.run(["git", "check-ignore", "-q", name], cwd=root, check=True)
    assert why_private(root / os.fsdecode(name), root) == IGNORED
    assert why_private(root / "Icon", root) is None


@pytest.mark.parametrize("where", ["repository", "conditional"])
def test_settings_that_hold_for_one_repository_count(tmp_path, home, where):
    subprocess.run([program("git"), "init", "-q"], cwd=tmp_path, check=True)
    settings = "[core]\nexcludesFile = ~/work\nignoreCase = true\n"
    write(home, {"work": "Payroll.csv", "work.gitconfig": settings})
    if where == "conditional":
        write(home, {".gitconfig": f'[includeIf "gitdir:{tmp_path}/"]\npath = work.gitconfig'})
    else:
        write(tmp_path, {".git/config": settings})
    subprocess.run(["git", "check-ignore", "-q", "payroll.CSV"], cwd=tmp_path, check=True)
    assert why_private(tmp_path / "payroll.CSV", tmp_path) == IGNORED


def test_a_damaged_repository_keeps_the_users_ignore_file(tmp_path, home):
    program("git")
    write(home, {".gitconfig": "[core]\nexcludesFile = ~/mine", "mine": "a"})
    write(tmp_path, {".git": "gitdir: nowhere"})
    assert why_private(tmp_path / "a", tmp_path) == IGNORED
