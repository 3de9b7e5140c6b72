import json

import pytest


@pytest.fixture
def stored(cli):
    for session, user in (("a", "ada"), ("b", "ada"), ("a", "bob"), ("c", None)):
        cli(
            "run",
            "Hello \x1b[2J",
            "--session",
            session,
            "-s",
            "n=1",
            *["--user", user] * bool(user),
        )

    def listed():
        rows = json.loads(cli("sessions", "list", "--json").stdout)
        return [(row["id"], row["user_id"]) for row in rows]

    return listed


def test_list_and_show(cli, stored):
    assert stored() == [("c", None), ("a", "bob"), ("b", "ada"), ("a", "ada")]
    assert len(cli("sessions", "list", "--user", "ada").stdout.splitlines()) == 3
    shown = cli("sessions", "show", "c").stdout
    assert all(text in shown for text in ("Hello ␛[2J", "Fine.", "n = 1"))
    session = json.loads(cli("sessions", "show", "b", "--json").stdout)
    assert [message["role"] for message in session["messages"]] == ["user", "assistant"]
    assert "Several sessions" in cli("sessions", "show", "a").stderr


def test_an_unclear_delete_deletes_nothing(cli, stored):
    unclear = [[], ["a"], ["c", "missing"], [""], ["--user", ""], ["--older-than", "soon"]]
    for words in [*unclear, ["c", "--app", "other"], ["c", "--user", "ada"]]:
        assert cli("sessions", "delete", *words).exit_code != 0
    assert len(stored()) == 4


def test_delete_by_id_user_and_age(cli, stored):
    assert cli("sessions", "delete", "a", "--user", "bob").stdout == "Deleted 1 session.\n"
    assert cli("sessions", "delete", "--older-than", "1d").stdout == "Deleted 0 sessions.\n"
    cli("sessions", "delete", "--user", "ada")
    assert stored() == [("c", None)]
    cli("sessions", "delete", "--older-than", "0s")
    assert stored() == []


def test_finding_and_summing_up_by_version(cli, write):
    def listed(*words):
        return [row["id"] for row in json.loads(cli("sessions", "list", "--json", *words).stdout)]

    for session, text, words in [("a", "Be kind.", "Refund?"), ("b", "Greet {name}.", "Hello")]:
        write("shop.md", f"---\nname: shop\n---\n{text}")
        cli("run", "-a", "shop.md", words, "--session", session, "-s", "name=Ada")
    new, old = json.loads(cli("sessions", "summary", "--json").stdout)
    assert (new["turns"], new["errors"], old["turns"], old["errors"]) == (1, 0, 1, 0)
    assert old["version"] in cli("sessions", "summary", "--since", "1h").stdout
    assert old["version"] in cli("sessions", "show", "a").stdout
    assert listed("--version", old["version"]) == listed("--text", "refund") == ["a"]
    assert (listed("--since", "1h"), listed("--until", "2001-02-03")) == (["b", "a"], [])
    assert "is not a time" in cli("sessions", "list", "--since", "yesterday").stderr
