"""On the defaults, neither a task's units nor a few wild values keep it from being solved."""

import functools
import json

import numpy as np
import pytest

from qtroupe.agents import load_policy
from qtroupe.launch import resume, train

pytestmark = pytest.mark.slow
ON_POLICY = ["ppo", "impala"]


@pytest.fixture(params=["apex", *(pytest.param(one, marks=pytest.mark.long) for one in ON_POLICY)])
def solving(request, tmp_path):
    """`right_answers`, for each kind of algorithm."""
    return functools.partial(right_answers, tmp_path, algorithm=request.param)


def right_answers(folder, env="Side", steps=16_000, settings=None, algorithm="apex", **kwargs):
    """The usual number of right answers in the second half of a run, of 20."""
    config = {
        "algorithm": algorithm,
        "env": {"id": f"scaled_envs:{env}", "kwargs": kwargs},
        "evaluation": {"every": steps // 14, "episodes": 8, "env": {"kwargs": {"rate": 0}}},
        "checkpoint.replay": False,
        "stop.env_steps": steps,
    }
    train(config, settings or {}, run_dir=folder, inline=True, quiet=True)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    scores = [row["info/right"] for row in rows if "eval_return" in row]
    return np.median(scores[len(scores) // 2 :])


@pytest.mark.parametrize("spike", [-1e4, pytest.param(1e9, marks=pytest.mark.long)])
def test_a_rare_reward_that_no_action_causes_changes_nothing(solving, spike):
    assert solving(steps=40_000, spike=spike, rate=2e-4) > 19


def test_a_wild_first_reward_of_each_copy_changes_nothing(solving):
    assert solving(windfall=-1e6) > 19


@pytest.mark.parametrize(
    ("loss", "safe"), [(-2000, 20), pytest.param(-100, 0, marks=pytest.mark.long)]
)
def test_a_rare_loss_that_an_action_causes_counts_in_full_and_no_more(request, solving, loss, safe):
    if safe and solving.keywords["algorithm"] == "impala":
        request.applymarker(
            pytest.mark.xfail(reason="it settles before the loss tells", strict=True)
        )
    right = solving("Gamble", 40_000, spike=loss, rate=3e-3)
    assert right == pytest.approx(safe, abs=2)


def test_a_wild_first_reading_does_not_silence_its_feature(solving):
    assert solving(wild=9999) > 19


def test_a_stacks_padding_does_not_squeeze_its_frames(solving):
    assert solving("Rise", 24_000, {"env.frame_stack": 2}) > 17.5


def test_times_that_float32_cannot_tell_apart_are_told_apart(solving):
    assert solving("Deadline") > 17.5


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("impala", marks=pytest.mark.long)])
def test_rollouts_get_over_spikes_and_a_wild_first_reward(tmp_path, algorithm):
    wild = {"spike": -1e6, "rate": 2e-4, "windfall": -1e6}
    assert right_answers(tmp_path, algorithm=algorithm, **wild) > 19


def test_a_warm_start_follows_other_units(tmp_path):
    right_answers(tmp_path / "old", pay=1000, scale=1000)
    settings = {"start.weights": str(tmp_path / "old" / "last.safetensors")}
    assert right_answers(tmp_path / "new", settings=settings) > 19


@pytest.mark.parametrize(
    ("algorithm", "wage"),
    [
        ("apex", 1e9),
        pytest.param("apex", 3, marks=pytest.mark.long),
        pytest.param("r2d2", -50, marks=pytest.mark.long),
    ],
)
def test_a_constant_in_every_reward_changes_only_the_values(tmp_path, algorithm, wage):
    assert right_answers(tmp_path, settings={"algorithm": algorithm}, wage=wage) > 19
    policy = load_policy(tmp_path / "last.safetensors")
    value = policy.step(np.array([0.5])).q_values.max()
    gamma = policy.runner.agent.config.agent.gamma
    constant = wage * (1 - gamma**20) / (1 - gamma)
    assert value == pytest.approx(constant + 10, rel=1e-6, abs=10)  # and up to 20 right answers
    resume(tmp_path, ["stop.env_steps=17000"], inline=True, quiet=True)
    assert load_policy(tmp_path / "last.safetensors").runner.agent.env.reward_origin.level


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(one, marks=pytest.mark.long) for one in range(1, 40))]
)
def test_any_units_with_a_few_outliers_leave_the_task_solved(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scale, pay = (10 ** rng.uniform(-6, 9, 2)).tolist()
    shift, wage = (rng.choice([-1, 1], 2) * 10 ** rng.uniform(-6, 9, 2)).tolist()
    wild, glitch, spike = (rng.choice([-1, 1], 3) * 10 ** rng.uniform(2, 9, 3)).tolist()
    units = {"scale": scale, "pay": pay, "shift": shift, "wage": wage}
    outliers = {"wild": wild, "glitch": glitch, "spike": spike, "rate": 2e-4}
    assert right_answers(tmp_path, settings={"seed": seed}, **units, **outliers) > 19
