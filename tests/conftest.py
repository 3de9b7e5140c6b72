import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PREFIXES = (
    *("CUECARD_", "OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "OPENROUTER_", "OLLAMA_"),
    *("AWS_", "AZURE_", "GROQ_", "DEEPSEEK_", "MISTRAL_", "XAI_"),
)
OUTER_ENVIRONMENT = dict(os.environ)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """No test sees the developer's keys, settings or sessions."""
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUECARD_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def outer_environment():
    return OUTER_ENVIRONMENT


@pytest.fixture(scope="session")
def conformance():
    """The folder with the public Agent Script corpus and the provider recordings."""
    if not (folder := OUTER_ENVIRONMENT.get("CUECARD_CONFORMANCE_DIR")):
        (pytest.fail if OUTER_ENVIRONMENT.get("CI") else pytest.skip)(
            "CUECARD_CONFORMANCE_DIR is not set"
        )
    return Path(folder)
