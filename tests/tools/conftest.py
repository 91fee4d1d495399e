import pytest


@pytest.fixture
def brief_probes(monkeypatch):
    """Less random play when a game is opened, where finding its sides is not the subject."""
    monkeypatch.setattr("qtroupe.envs.multiagent.random_play._STEPS", 40)
