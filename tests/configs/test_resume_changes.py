"""A resume takes every setting on which nothing stored depends, and each of them applies."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from qtroupe.agents import R2D2, Acted, ApeX
from qtroupe.launch import ConfigError, resume, train

pytestmark = pytest.mark.xdist_group("resume_changes")
STEPS = 400
BRIEF = {
    "env": {"id": "CartPole-v1", "max_episode_steps": 20},
    "agent.network": {"hidden": [8]},
    "actors": {"envs": 4, "epsilon_decay_updates": 0},
    "replay": {"warmup": 100, "ratio": 4, "capacity": 300, "block_length": 4},
    "learner": {"batch_size": 32, "prefetch": 1, "soft_target": False, "cuda_graphs": False},
    "evaluation": {"episodes": 1, "envs": 1},
    "stop.env_steps": STEPS,
}


class Tunable(ApeX):
    class Options(ApeX.Options):
        power: float = 2.0
        spare: int = 1
        level: float = 0.0
        tagged: bool = False

    def setup_learner(self):
        super().setup_learner()
        self.register_buffer("spares", torch.zeros(self.options.spare))
        self.register_buffer("level", torch.tensor(self.options.level))
        self.register_buffer("unseeded", torch.tensor(np.random.default_rng().random()))

    def explore(self, outputs, context):
        action = super().explore(outputs, context).action
        return Acted(action, {"tag": action} if self.options.tagged else {})

    def td_loss(self, q, target):
        return super().td_loss(q, target) * self.options.power


class Sequential(R2D2):
    """With a small unit, so that its errors reach the bend of Huber's loss."""

    defaults = {
        "agent": {"sequence_length": 2, "n_step": 1, "network": {"lstm": 4, "output_scale": 0.01}}
    }


@pytest.fixture(scope="module")
def going_on(tmp_path_factory):
    """Resumes a copy of a short run of the algorithm, and gives its summary."""
    home = tmp_path_factory.mktemp("runs")

    def going_on(*overrides, algorithm=Tunable, steps=160):
        if not (first := home / algorithm.__name__).exists():
            train(BRIEF, {"algorithm": algorithm}, run_dir=first, inline=True, quiet=True)
        run = shutil.copytree(first, tmp_path_factory.mktemp("copy") / "run")
        before = {path: path.read_bytes() for path in run.rglob("*.*") if "logs" not in path.parts}
        overrides = [*overrides, f"stop.env_steps={STEPS + steps}"]
        try:
            return resume(run, overrides, inline=True, quiet=True)
        except ConfigError:
            assert all(path.read_bytes() == data for path, data in before.items())
            raise

    return going_on


def weights(summary):
    return {
        name: one.tolist() for name, one in load_file(summary.run_dir / "last.safetensors").items()
    }


@pytest.fixture(scope="module")
def unchanged(going_on):
    """Gives the weights after a resume with no change."""
    found = functools.cache(lambda algorithm: weights(going_on(algorithm=algorithm)))
    assert weights(going_on()) == found(Tunable)  # so any difference comes from a setting
    return found


FURTHER = (
    *("learner.soft_target=true", "learner.adam_eps=1", "learner.max_grad_norm=1e-9"),
    *("agent.action_gap=0.5", "agent.munchausen=0.9", "agent.loss=squared", "agent.trace=0.9"),
    *("agent.priority_eta=0", "actors.hold=1"),
)


@pytest.mark.parametrize(
    "setting",
    [
        *(
            "algorithm.kwargs.power=0",
            "learner.target_every=2",
            "replay.alpha=1",
            "replay.beta=1",
            "actors.epsilon=1",
        ),
        *(pytest.param(one, marks=pytest.mark.long) for one in FURTHER),
    ],
)
def test_a_new_value_changes_what_is_learned(going_on, unchanged, setting):
    algorithm = Sequential if setting.startswith("agent.") else Tunable
    assert weights(going_on(setting, algorithm=algorithm)) != unchanged(algorithm)


@pytest.mark.parametrize(("batch", "ratio"), [(128, 12), (16, 1)])
def test_a_new_batch_size_ratio_and_capacity_hold_for_the_steps_that_follow(going_on, batch, ratio):
    before = going_on(steps=0)
    settings = f"learner.batch_size={batch}", f"replay.ratio={ratio}", "replay.capacity=5000"
    after = going_on(*settings, steps=600)
    assert (after.updates - before.updates) * batch == pytest.approx(600 * ratio, rel=0.15)
    rows = map(json.loads, (after.run_dir / "metrics.jsonl").read_text().splitlines())
    assert max(row.get("stored_steps", 0) for row in rows) > 800


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.long), 2])
@pytest.mark.slow
def test_updates_wait_for_a_longer_warm_up_and_then_catch_up(tmp_path, shards):
    options = {"inline": True, "quiet": True}
    settings = {"replay.shards": shards, "actors.count": shards, "replay.capacity": 2000}
    before = train(BRIEF, settings, run_dir=tmp_path, **options)
    waiting = resume(tmp_path, ["replay.warmup=1500", "stop.env_steps=1200"], **options)
    assert waiting.env_steps >= 1200 and waiting.updates == before.updates > 0
    after = resume(tmp_path, "stop.env_steps=2400", **options)
    assert after.updates * 32 == pytest.approx(2400 * 4, rel=0.15)


def test_a_shorter_warm_up_starts_the_updates(tmp_path):
    settings = {"replay.warmup": 2000, "replay.capacity": 2000}
    assert not train(BRIEF, settings, run_dir=tmp_path, inline=True, quiet=True).updates
    assert resume(tmp_path, ["replay.warmup=9", "stop.env_steps=500"], inline=True).updates > 20


def test_alpha_is_refused_by_name_where_the_stored_priorities_are_unknown(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/run-1-apex", tmp_path / "run")

    def going_on(steps, *overrides):
        return resume(run, [f"stop.env_steps={steps}", *overrides], inline=True, quiet=True)

    with pytest.raises(ConfigError, match=r"replay\.alpha is 0\.0 here .* earlier release"):
        going_on(270, "replay.alpha=0")
    going_on(270)
    assert going_on(290, "replay.alpha=0").env_steps == 290
    with pytest.raises(ConfigError, match=r"replay\.alpha is 0\.6 here .* unless it was 0"):
        going_on(310, "replay.alpha=0.6")


@pytest.mark.slow
def test_a_single_copy_gives_way_to_more_copies_and_replay_keeps_its_steps(tmp_path):
    settings = {"env.single_copy": True, "replay.capacity": 2000, "replay.ratio": 1}
    train(BRIEF, settings, run_dir=tmp_path, inline=True, quiet=True)
    more = ["env.single_copy=false", "actors.envs=7", f"stop.env_steps={STEPS + 50}"]
    after = resume(tmp_path, more, inline=True, quiet=True)
    assert after.env_steps == STEPS + 56  # whole steps of 7 copies
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["stored_steps"] for row in rows if "stored_steps" in row][-1] > STEPS


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("algorithm.kwargs.spare=2", "spare is 2 here and 1 in the run. The tensor spares"),
        ("algorithm.kwargs.level=1", "level is 1 here and 0.0 in the run. The tensor level"),
        ("algorithm.kwargs.tagged=true", "tagged is True here and False in the run. The column"),
        ("replay.capacity=200", "capacity is 200 here and 300 in the run, and may only grow"),
        ("actors.envs=2", "envs is 2 here and 4 in the run, and may only grow"),
        ("agent.gamma=0.5", "gamma is 0.5 here"),
    ],
)
def test_what_stored_data_depends_on_is_refused_by_name(going_on, setting, reason):
    with pytest.raises(ConfigError, match=reason) as refusal:
        going_on("algorithm.kwargs.power=3", setting)
    assert "power" not in str(refusal.value)
