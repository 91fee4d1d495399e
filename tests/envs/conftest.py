import pytest


@pytest.fixture
def brief_probes(monkeypatch):
    """For tests that need a game's spaces, and nothing that only long random play would show."""
    monkeypatch.setattr("qtroupe.envs.multiagent.random_play._STEPS", 30)
