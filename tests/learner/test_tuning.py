"""Choices by timing: with a clock that is made up, and through a run's checkpoints."""

import numpy as np
import pytest
import torch
from support.filmed import filmed
from support.rig import weights_of

from qtroupe.agents import tuning
from qtroupe.agents.tuning import Tuning, alternatives, tune
from qtroupe.launch import train
from qtroupe.learner import tuner
from qtroupe.learner.trainer import Trainer

ODD = Tuning(layout="planar", one_pass=True)


@pytest.mark.parametrize(
    ("factors", "wanted"),
    [
        ({"bfloat16": 0.6, "planar": 1.2}, Tuning("bfloat16")),
        ({"bfloat16": 1.33, "whole": 0.9, "planar": 0.8}, Tuning(layout="planar")),
        (
            {"bfloat16": 0.99, "whole": 0.8, "planar": 0.9, True: 0.9},
            Tuning("float32", "whole", True),
        ),
        ({"bfloat16": 50}, Tuning()),
    ],
)
def test_the_fastest_way_is_chosen_briefly(transport, factors, wanted):
    network, spent = filmed(transport).trainer.algorithm.network, [0.0]
    rows = {leaf.name: torch.zeros(2, 256, 1, *leaf.seen_shape) for leaf in network.spec.env.leaves}

    def make_work(network, rows, way):
        def work():
            assert network.mixed == (way.precision == "bfloat16")
            cost = np.prod([factors.get(one, 1) for one in vars(way).values()])
            spent[0] += cost * rows["observation['image0']"].shape[1] / 256

        return work

    changes = alternatives(network, may_mix=True, transitions=True)
    assert tune(network, rows, Tuning(), changes, make_work, lambda: spent[0]) == wanted
    assert network.mixed == (wanted.precision == "bfloat16") and spent[0] < 60


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_timing_changes_no_weight(transport, monkeypatch, algorithm):
    monkeypatch.setattr(tuning, "_GAIN", np.inf)
    frozen = filmed(transport, algorithm=algorithm, learner__precision="auto")
    timed = Trainer(frozen.plan.agent, timed=True)
    for trainer in (frozen.trainer, timed):
        trainer.update(frozen.batch)
    assert timed.tuner.record and not frozen.trainer.tuner.record
    np.testing.assert_equal(weights_of(timed), weights_of(frozen.trainer))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_a_resume_repeats_the_choice_on_the_same_processor(transport, monkeypatch, timed, moved):
    frozen, answers = filmed(transport), [Tuning(layout="whole"), ODD]
    monkeypatch.setattr(tuner, "tune", lambda *_: answers.pop())
    first = Trainer(frozen.plan.agent, timed=True)
    first.update(frozen.batch)
    first.tuner.threads = 3
    if moved:
        monkeypatch.setattr(tuner, "processor", lambda: "another")
    second = Trainer(frozen.plan.agent, timed=timed)
    second.import_state(first.export_state())
    second.update(frozen.batch)
    anew = Tuning(layout="whole") if timed else Tuning()
    assert (second.tuning, second.tuner.threads) == ((anew, None) if moved else (ODD, 3))


def test_an_inline_run_times_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        pytest.fail("it was timed")

    for module in (tuner, tuning):
        monkeypatch.setattr(module, "tune", refuse)
    settings = ["stop.env_steps=300", "replay.warmup=64", "actors.envs=2", "learner.batch_size=8"]
    settings += ["evaluation={episodes: 1, time_limit: 5}"]
    assert train("pong", settings, run_dir=tmp_path / "run", inline=True, quiet=True).updates
