"""The files that a new project starts with."""

import os
from pathlib import Path

from cuecard.core.errors import ConfigError
from cuecard.testing.snapshots import write_text

_FILES = {
    "agent.yaml": """\
name: assistant
# {user_name} is filled in from the session's state, before every model call.
instruction: |
  You are a helpful assistant. Call the user {user_name}.
  Answer in at most three sentences.
variables:
  user_name: {type: string, default: friend}
""",
    "agent.scenario.yaml": """\
# `cuecard test` plays this offline, with the reply under `model:`.
# `cuecard test --live` asks a real model instead.
agent: agent.yaml
name: greets the user by name
state:
  user_name: Ada
turns:
  - user: Hello!
    model: Hello, Ada. What can I do for you?
    expect:
      prompt:
        contains:
          - Call the user Ada.
          - at most three sentences
      reply:
        contains: Ada
""",
}


def write_starter(folder: Path) -> list[Path]:
    paths = [folder / name for name in _FILES]
    if taken := [str(path) for path in paths if os.path.lexists(path)]:
        raise ConfigError(
            f"{' and '.join(taken)}: already there, so nothing was written. "
            "To start in a new folder, run: cuecard init FOLDER"
        )
    for path in paths:
        write_text(path, _FILES[path.name])
    return paths
