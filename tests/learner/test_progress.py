"""The learning rate falls as a run uses up its stop rule."""

import time
from types import SimpleNamespace

import pytest
from support.coordinated import Run

from qtroupe.agents import optimizers
from qtroupe.configs.roles import LearnerConfig
from qtroupe.launch import resume, train
from qtroupe.roles.place import Place

TINY = {"env.id": "CartPole-v1", "agent.network.hidden": [8], "evaluation.episodes": 1}
TINY |= {"learner": {"lr": 0.01, "lr_final": 0, "batch_size": 64}, "replay.ratio": 1}


@pytest.mark.parametrize(
    ("settings", "progress", "rate"),
    [
        ({}, 0, 0.1),
        ({}, 0.25, 0.08),
        ({}, 1, 0.02),
        ({"lr_schedule": "cosine"}, 1 / 3, 0.08),
        ({"lr": 0}, 1, 0),  # frozen weights stay frozen
        ({"lr_decay_updates": None}, 1, 0.1),
        ({"lr_decay_updates": 100}, 1, 0.06),
    ],
)
def test_the_rate_at_a_share_of_the_run(settings, progress, rate):
    config = LearnerConfig(**{"lr": 0.1, "lr_final": 0.02, "lr_decay_updates": "auto"} | settings)
    assert optimizers.learning_rate(config, 50, progress) == pytest.approx(rate)


@pytest.mark.slow
def test_a_run_and_its_resume_follow_the_steps_to_their_own_stop(tmp_path, monkeypatch):
    rates, rate_of = {}, optimizers.learning_rate

    def noted(config, updates, progress):
        rates[updates] = rate_of(config, updates, progress)
        return rates[updates]

    monkeypatch.setattr(optimizers, "learning_rate", noted)
    train(TINY, "stop.env_steps=12800", run_dir=tmp_path, inline=True, quiet=True)
    # An update trains on 64 steps, and hears of the run's steps a little late.
    assert [rates[50], rates[100], rates[190]] == pytest.approx([0.0075, 0.005, 0.0005], abs=6e-4)
    resume(tmp_path, "stop.env_steps=25600", inline=True, quiet=True)
    assert [rates[210], rates[300]] == pytest.approx([0.00475, 0.0025], abs=6e-4)


def test_the_clock_counts_for_every_role_that_is_not_inline(tmp_path, transport, monkeypatch):
    run = Run(tmp_path, transport, stop__seconds=1000)
    learner, now = run.roles["learner"], time.monotonic()
    learner.beat()
    monkeypatch.setattr(time, "monotonic", lambda: now + 250)
    for _ in range(2):
        learner.beat()
    shares = [Place.progress(SimpleNamespace(member=learner, timed=one)) for one in (True, False)]
    assert shares == pytest.approx([0.25, 0], abs=0.01)
