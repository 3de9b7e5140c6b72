import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "my project"
    root.mkdir()
    monkeypatch.chdir(root)
    return root
