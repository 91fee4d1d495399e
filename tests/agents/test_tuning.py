"""Choices by timing, with clocks that are made up."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.frozen import Frozen, algorithms, filmed
from support.rig import plan_for, weights_of

from qtroupe.agents import Network, tuning
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.tensors import CPU
from qtroupe.agents.tuning import ThreadTuner, tune_precision
from qtroupe.launch import train
from qtroupe.learner.trainer import Trainer


def mixed(algorithm):
    return {one.mixed for one in algorithm.modules() if isinstance(one, Network)}


def make_bfloat16_cost(monkeypatch, factor):
    """A pass over n rows then takes n seconds in float32, and computes nothing."""
    clock = SimpleNamespace(now=0, thread_time=lambda: clock.now)

    def encode(network, rows):
        clock.now += next(iter(rows.values())).shape[1] * (factor if network.mixed else 1)
        return torch.zeros(())

    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(Network, "encode", encode)
    return clock


@pytest.mark.parametrize(
    ("factor", "wanted", "updates"),
    [(0.6, True, 4), (0.9, True, 12), (0.99, False, 12), (1.33, False, 15), (50, False, 2)],
)
def test_the_faster_precision_is_chosen_briefly(monkeypatch, factor, wanted, updates):
    plan = plan_for("Noise", {"space": "pixels"}, learner__batch_size=256, learner__device="cpu")
    algorithm, clock = Trainer(plan.agent).algorithm, make_bfloat16_cost(monkeypatch, factor)
    tune_precision(algorithm, CPU, timed=True)
    assert mixed(algorithm) == {wanted}
    assert 0 < clock.now < (updates + 0.1) * 2 * 256  # an update has two passes


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
@pytest.mark.parametrize(
    ("space", "factor", "wanted"),
    [("pixels", 0.5, True), ("pixels", 2, False), ("gray", 0.5, False)],
)
def test_actors_take_bfloat16_for_large_images_if_faster(
    monkeypatch, precision, space, factor, wanted
):
    plan = plan_for("Noise", {"space": space}, learner__precision=precision)
    algorithm = PolicyRunner(plan.agent).algorithm
    make_bfloat16_cost(monkeypatch, factor)
    tune_precision(algorithm, CPU, timed=True)
    assert mixed(algorithm) == {wanted}


@pytest.mark.parametrize(("space", "exact"), [("pixels", True), ("vector", False), ("tree", False)])
def test_bfloat16_is_considered_only_where_it_is_exact(monkeypatch, space, exact):
    algorithm = Trainer(plan_for("Noise", {"space": space}, learner__device="cpu").agent).algorithm
    assert mixed(algorithm) == {False}
    make_bfloat16_cost(monkeypatch, 0.5)
    tune_precision(algorithm, CPU, timed=True)
    assert mixed(algorithm) == {exact}
    for generation in (7, 8):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, g=generation: (g, 0))
        tune_precision(algorithm, torch.device("cuda"), timed=False)
        assert mixed(algorithm) == {exact and generation == 8}


@algorithms
def test_timing_changes_no_weight(transport, monkeypatch, caplog, algorithm):
    monkeypatch.setattr(tuning, "_BFLOAT16_GAIN", np.inf)
    caplog.set_level("DEBUG")
    frozen = Frozen(
        transport, "Noise", {"space": "gray"}, algorithm=algorithm, learner__precision="auto"
    )
    timed = Trainer(frozen.plan.agent, timed=True)
    for trainer in (frozen.trainer, timed):
        trainer.update(frozen.batch)
    assert caplog.text.count("the faster precision here is float32") == 1
    np.testing.assert_equal(weights_of(timed), weights_of(frozen.trainer))


def test_a_checkpoint_with_a_record_of_earlier_choices_opens(transport):
    frozen = filmed(transport)
    frozen.trainer.update(frozen.batch)
    state, restored = frozen.trainer.export_state(), Trainer(frozen.plan.agent)
    choices = {"precision": "float32", "layout": "planar", "one_pass": True}
    state.facts["tuning"] = {"setting": "any", "threads": 3, "tuning": choices}
    restored.import_state(state)
    assert (restored.update(frozen.batch) == frozen.trainer.update(frozen.batch)).all()


def test_an_inline_run_times_nothing(tmp_path, monkeypatch):
    for name in ("_speedup", "ThreadTuner.count_update"):
        monkeypatch.setattr(f"qtroupe.agents.tuning.{name}", lambda *_: pytest.fail("it was timed"))
    env = {"id": "known_envs:Noise-v0", "kwargs": {"space": "pixels"}}
    settings = [
        "stop.env_steps=100",
        "replay={warmup: 32, capacity: 1000, ratio: 1}",
        "actors.envs=2",
    ]
    settings += ["learner.batch_size=8", "agent.network={conv: [[4, 4, 4]], hidden: [8]}"]
    settings += ["evaluation={episodes: 1, time_limit: 5}"]
    assert train({"env": env}, settings, run_dir=tmp_path, inline=True, quiet=True).updates


@pytest.mark.parametrize(
    ("rates", "best"),
    [
        ({1: 10, 2: 18, 4: 30, 8: 25}, 4),
        ({1: 10, 2: 10.2, 4: 6, 8: 3}, 1),
        ({1: 1, 2: 2, 4: 4, 8: 7}, 8),
    ],
)
def test_the_tuner_settles_on_the_fastest_threads_and_follows_a_change(monkeypatch, rates, best):
    now, applied = 0.0, [1]
    monkeypatch.setattr(torch, "set_num_threads", applied.append)
    tuner = ThreadTuner(1, 8, lambda: now)

    def share_at(threads, rates):
        nonlocal now
        start, spent = now, 0.0
        while now < start + 2000:
            now += 1 / rates[applied[-1]]
            spent += (applied[-1] == threads) / rates[applied[-1]]
            tuner.count_update()
        return spent / 2000

    assert share_at(best, rates) > 0.9
    assert share_at(2, {1: 10, 2: 15, 4: 9, 8: 5}) > 0.8


@pytest.mark.parametrize(("steps", "best"), [({1: 4, 2: 1}, 1), ({1: 4, 2: 4}, 2)])
def test_a_learner_that_runs_ahead_takes_no_core_from_the_actors(monkeypatch, steps, best):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    now = due = spent = 0.0
    tuner = ThreadTuner(1, 2, lambda: now)
    for update in range(10_000):
        now += (seconds := {1: 0.1, 2: 0.06}[tuner.threads])
        due += steps[tuner.threads] * seconds
        spent += seconds * (tuner.threads == best)
        tuner.count_update(due, update - due)
    assert spent > 0.9 * now
