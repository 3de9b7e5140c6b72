"""Programs that some tests need besides Python."""

import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, except in CI, which has installed it."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
