"""Compares `cuecard check` with Salesforce's own linter and compiler, on typing mistakes.

    python benchmarks/script_linter.py --linter "node lint.cjs" FOLDER...

The linter is not part of this repository. The command reads one script a line, as a JSON string,
and writes one line for each: {"diagnostics": [{"line", "severity", "code", "message"}]}, with a
severity of "error", "warning" or "info".

Each script that it accepts gets mistakes, one at a time. A tool has caught one if it then reports
something that it did not report before.
"""

import argparse
import json
import random
import re
import shlex
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cuecard.script import check

Edit = Callable[[re.Match[str], random.Random], str]


def misspelt(found: re.Match[str], chance: random.Random) -> str:
    word = found[0]
    at = chance.randrange(len(word) - 1)
    dropped, doubled = word[:at] + word[at + 1 :], word[:at] + word[at] + word[at:]
    swapped = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
    return chance.choice([dropped, doubled, swapped, word[0].swapcase() + word[1:]])


def one_of(*texts: str) -> Edit:
    return lambda found, chance: chance.choice([found.expand(text) for text in texts])


TYPES = "string|number|boolean|object|date|list\\[\\w+]"
MISTAKES: dict[str, tuple[str, Edit]] = {
    "misspelt key": (r"(?<=[ \n])\w{3,}(?=:)|^\w{3,}", misspelt),
    "misspelt keyword": (
        r"\b(?:set|run|with|if|else|transition|available|when|mutable|linked|and|not|True|False)\b",
        misspelt,
    ),
    "misspelt namespace": (r"(?<=@)\w{3,}", misspelt),
    "misspelt name": (r"(?<=\w\.)\w{3,}|(?<=with )\w{3,}", misspelt),
    "misspelt type": (rf"(?<=[e:d] )(?:{TYPES})(?= =|$)", misspelt),
    "misspelt target": (r'(?<=target: ")\w+', misspelt),
    "misspelt setting": (r'(?:(?<=_type: ")|(?<=locale: ")|(?<=_name: "))\w{3,}', misspelt),
    "no scheme": (r'(?<=target: ")\w+://', one_of("", "flow:/", "https://")),
    "bare name": (r"@variables\.", one_of("", "variables.", "@")),
    "other type": (
        rf"(?<=[e:d] )(?:{TYPES})(?= =|$)",
        one_of("string", "number", "boolean", "list[string]", "integer", "date"),
    ),
    "other value": (r'(?<== )(?:True|False|\d+|"[^"\n]*")', one_of('"yes"', "1", "True", "true")),
    "other operator": (r"==|!=| and | or | \+ | = ", one_of("=", "==", "===", " && ", " * ", " ")),
    "other modifier": (r"mutable |linked ", one_of("", "mutable ", "linked ")),
    "lost line": (r"^ *\S.*\n", one_of("")),
    "lost 'with'": (r"^ *with .*\n", one_of("")),
    "lost target": (r"^ *target: .*\n", one_of("")),
    "repeated line": (r"^ *\S.*\n", one_of(r"\g<0>\g<0>")),
    "lost mark": (r'[:"|@]|->|\.\.\.|[][()]', one_of("")),
    "placeholder": (r"\{!(@[\w.]+)}", one_of(r"{\1}", r"{!\1", r"\1", r"{{\1}}", r"!{\1}")),
    "other quotes": (r'"([^"\n]*)"', one_of(r"'\1'", r"\1", r"“\1”")),
    "indented more": (r"^(?= *\S)", one_of(" ", "    ")),
    "indented less": (r"^ {3,4}(?= *\S)", one_of("", "  ")),
    "stray space": (r"(?<=@variables)\.|(?<=@actions)\.|@", one_of(r"\g<0> ")),
}


def mistyped(text: str, kind: str, chance: random.Random) -> tuple[str, int] | None:
    """The text with one mistake of a kind, outside comments, and the line that it is on."""
    pattern, edit = MISTAKES[kind]
    lines = text.split("\n")
    places = [(m, text.count("\n", 0, m.start())) for m in re.finditer(pattern, text, re.MULTILINE)]
    places = [(found, row) for found, row in places if not lines[row].lstrip().startswith("#")]
    if not places:
        return None
    found, row = chance.choice(places)
    changed = text[: found.start()] + edit(found, chance) + text[found.end() :]
    return (changed, row + 1) if changed != text else None


def lint(command: str, texts: Iterable[str]) -> list[list[dict[str, Any]]]:
    given = "".join([json.dumps(text) + "\n" for text in texts])
    printed = subprocess.check_output(shlex.split(command), input=given, text=True)
    return [json.loads(line)["diagnostics"] for line in printed.split("\n") if line]


def theirs(found: list[dict[str, Any]]) -> Counter[str]:
    return Counter([f"{each['severity']} {each['code']}: {each['message']}" for each in found])


def ours(text: str) -> Counter[str]:
    found = check(text).diagnostics
    return Counter([re.sub(r"line \d+", "line", f"{d.severity}: {d.message}") for d in found])


def has_error(found: Counter[str]) -> bool:
    return any(message.startswith("error") for message in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--linter", required=True)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    options = parser.parse_args()

    paths = [path for folder in options.folders for path in sorted(folder.rglob("*.agent"))]
    files = {path.read_text(encoding="utf-8"): path for path in paths if path.is_file()}
    verdicts = dict(zip(files, map(theirs, lint(options.linter, files)), strict=True))
    before = {text: ours(text) for text, found in verdicts.items() if not has_error(found)}
    loaded = sum([not has_error(found) for found in before.values()])
    print(f"{len(files)} scripts, {len(before)} accepted by the linter, {loaded} of those load")

    chance, cases = random.Random(options.seed), list[tuple[str, str, str, int]]()
    while len(cases) < options.count:
        text, kind = chance.choice(list(before)), chance.choice(list(MISTAKES))
        if made := mistyped(text, kind, chance):
            cases.append((text, kind, *made))
    counts: Counter[str] = Counter()
    answers = lint(options.linter, [changed for _, _, changed, _ in cases])
    for (text, kind, changed, line), answer in zip(cases, answers, strict=True):
        official, own = theirs(answer) - verdicts[text], ours(changed) - before[text]
        results = {
            "caught by the linter": official,
            "of those, caught here": official and own,
            "of those, missed here": official and not own,
            "caught only here": own and not official,
            "accepted by the linter": not has_error(official),
            "of those, refused here": has_error(own) and not has_error(official),
        }
        counts.update({name: int(bool(result)) for name, result in results.items()})
        for name in ("of those, missed here", "of those, refused here"):
            if options.show and results[name]:
                row = changed.split("\n")[line - 1 : line]
                said = next(iter(official if "missed" in name else own))
                print(f"{name[10:]}: {kind}, {files[text].name}:{line} {row!r:.90} {said:.130}")
    print(f"{len(cases)} mistakes")
    for name, number in counts.items():
        print(f"{number:6} {name}")


if __name__ == "__main__":
    main()
