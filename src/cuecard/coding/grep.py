"""The search tool's child process: reads an expression and file names, and prints the matches."""

import json
import re
import sys
from collections.abc import Iterator

MAX_MATCHES = 200
MAX_LINE = 300


def matches(regex: re.Pattern[str], names: list[str]) -> Iterator[str]:
    for name in names:
        try:
            with open(name, encoding="utf-8-sig", errors="replace") as file:
                if "\0" in file.read(1024):
                    continue
                file.seek(0)
                for number, line in enumerate(file, 1):
                    if found := regex.search(line):
                        start = max(0, found.start() - MAX_LINE // 2)
                        yield f"{name}:{number}:{line[start : start + MAX_LINE].rstrip()}"
        except OSError as error:
            yield f"[{name} cannot be read: {error.strerror}]"


def main() -> None:
    expression, names = json.load(sys.stdin)
    try:
        regex = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"not a regular expression: {error}.")
    for count, match in enumerate(matches(regex, names)):
        if count == MAX_MATCHES:
            print("[more: narrow the search]")
            break
        print(match)


if __name__ == "__main__":
    main()
