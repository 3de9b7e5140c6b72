"""The search tool's child process: from an expression and file names to the matches, in JSON."""

import json
import re
import sys
from collections.abc import Iterator
from itertools import islice

MAX_MATCHES = 200
MAX_LINE = 300


def matches(
    regex: re.Pattern[str], names: list[str], unread: list[tuple[str, str]]
) -> Iterator[str]:
    for name in names:
        try:
            with open(name, encoding="utf-8-sig", errors="replace") as file:
                if "\0" in file.read(1024):
                    unread.append((name, "not UTF-8 text"))
                    continue
                file.seek(0)
                for number, line in enumerate(file, 1):
                    if found := regex.search(line):
                        start = max(0, found.start() - MAX_LINE // 2)
                        yield f"{name}:{number}:{line[start : start + MAX_LINE].rstrip()}"
        except OSError as error:
            unread.append((name, str(error.strerror)))


def main() -> None:
    expression, names = json.load(sys.stdin)
    try:
        regex = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"not a regular expression: {error}.")
    unread: list[tuple[str, str]] = []
    found = list(islice(matches(regex, names, unread), MAX_MATCHES + 1))
    if len(found) > MAX_MATCHES:
        found[-1] = "[more: narrow the search]"
    json.dump([found, unread], sys.stdout)


if __name__ == "__main__":
    main()
