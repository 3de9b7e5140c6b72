"""Searches for the cache layout's worst case against plain rewriting, by simulation.

Cost is the characters of each request past the prefix that it shares with the one before.
"""

import itertools
from collections.abc import Callable, Iterator

from cuecard import Prompt, Section
from cuecard.prompt.layout import ENVELOPE, Layout, arrange

CALLS = 120
Changes = Callable[[int], int]  # the block's version at a call


def costs(
    size: int, block: int, at: float, growth: int, version: Changes, on: bool
) -> Iterator[int]:
    """The running total after each call."""
    lines = [f"Line {i:03} ".ljust(99, ".") for i in range(size // 100)]
    cut = int(len(lines) * at)
    layout, before, total = Layout(), "", 0
    for call in range(CALLS):
        changing = f"{version(call)} ".ljust(block, "x")
        text = "\n".join([*lines[:cut], changing, *lines[cut:]])
        history = growth * (call + 1)
        placed = arrange(Prompt((Section("instruction", "", text),)), layout, history, movable=on)
        if placed.system == before:
            total += growth
        else:
            pairs = enumerate(zip(placed.system, before, strict=False))
            shared = next(
                (i for i, (a, b) in pairs if a != b), min(len(before), len(placed.system))
            )
            total += len(placed.system) - shared + history
        total += len(placed.late) + ENVELOPE if placed.late else 0
        layout, before = placed.layout, placed.system
        yield total


PATTERNS: dict[str, dict[str, Changes]] = {
    "once": {f"at call {n}": lambda c, n=n: int(c >= n) for n in (1, 2, 10, 40)},
    "twice, then never": {
        f"at calls {n} and {n + 1}": lambda c, n=n: (c >= n) + (c > n) for n in (1, 10, 40)
    },
    "regularly": {f"every {n} calls": lambda c, n=n: c // n for n in (1, 2, 10, 30)},
}


def main() -> None:
    print("| The block changes | History per call | Worst | Best | The worst case |")
    print("|---" * 5 + "|")
    for (kind, patterns), growths in itertools.product(PATTERNS.items(), ((450, 2000), (100,))):
        found = []
        for when, size, block, at, growth in itertools.product(
            patterns, (1000, 8000), (20, 80, 105, 300, 460, 3000), (0, 1), growths
        ):
            ours, plain = (
                costs(size, block, at, growth, patterns[when], on) for on in (True, False)
            )
            ratios = [a / b for a, b in zip(ours, plain, strict=True)]
            case = f"{block} of {size:,} characters, {when}, {ratios.index(max(ratios)) + 1} calls"
            found.append((max(ratios), ratios[-1], case))
        worst, _, case = max(found)
        best = min(last for _, last, _ in found)
        print(
            f"| {kind} | {' or '.join(map(str, growths))} | {worst:.2f}x | {best:.2f}x | {case} |"
        )


if __name__ == "__main__":
    main()
