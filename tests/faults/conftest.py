import sys

from tests.cli.conftest import cli, restore_logging, server, write  # noqa: F401

collect_ignore_glob = ["test_*"] if sys.platform == "win32" else []  # signals and resource limits
