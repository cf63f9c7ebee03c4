import pytest


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """The variable that gives this test a home of its own, which is set in this process too."""
    monkeypatch.setenv("LIGHTNING_SAFE_HOME", folder := str(tmp_path_factory.mktemp("home")))
    return {"LIGHTNING_SAFE_HOME": folder}
