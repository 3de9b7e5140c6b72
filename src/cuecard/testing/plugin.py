"""The pytest entry point. Every pytest run loads it, so it imports nothing until it is needed."""

from __future__ import annotations

from cuecard.testing import ENDINGS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cuecard", "Cuecard scenarios")
    group.addoption(
        "--cuecard-mode",
        choices=("offline", "live", "record", "replay"),
        default="offline",
        help="Where the model's replies come from (default: offline).",
    )
    group.addoption("--cuecard-update", action="store_true", help="Rewrite prompt snapshots.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.lower().endswith(ENDINGS):
        return None
    from cuecard.testing.collector import ScenarioFile

    return ScenarioFile.from_parent(parent, path=file_path)
