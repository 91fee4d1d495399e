"""Wrappers that rescale or shape rewards, and wrappers with running statistics."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import wrapped_envs as made
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward

from qtroupe.agents import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.preflight.preflight import preflight
from qtroupe.learner.trainer import Trainer
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.usefixtures("forked_workers")

CLIP = {"id": ClipReward, "kwargs": {"max_reward": 1}}
BRIEF = {
    "env.id": made.Till,
    "actors.envs": 4,
    "agent.network": {"hidden": [8], "lstm": 4},
    "replay": {"warmup": 50, "ratio": 2},
    "learner.batch_size": 8,
    "evaluation": {"episodes": 2, "every": 10**9},
    "stop.env_steps": 300,
}
MEMORY = BRIEF | {"algorithm": "r2d2", "agent.n_step": 1}


def teacher(observation):
    return 0


@pytest.mark.parametrize(
    ("env", "score", "workers"),
    [
        ({"wrappers": [NormalizeReward]}, 100, 0),
        ({"wrappers": [CLIP]}, 100, 1),
        ({"wrappers": [made.ByLargest]}, 100, 0),
        ({"wrappers": [CLIP, made.Twice]}, 100, 0),
        ({"id": made.as_in_cleanrl}, 100, 0),
        ({"wrappers": [made.Double, NormalizeReward]}, 200, 0),  # which is a part of the task
    ],
)
def test_a_score_is_the_reward_beneath_clipping_and_normalising(env, score, workers):
    config = load_config({"env": {"id": made.Till} | env}).env
    with contextlib.closing(open_envs(config, probe_env(config, 0), 1, workers=workers)) as envs:
        steps = [envs.reset(0)]
        while sum(step.last[0] for step in steps) < 2:
            steps.append(envs.step(steps[0].envs, np.zeros((1, 1), np.int64)))
    assert sum(step.score[0] for step in steps) == 2 * score
    assert sum(step.reward[0, 0] for step in steps) != pytest.approx(2 * score, rel=0.1)


def test_a_run_with_normalised_rewards_reports_the_tasks_own(tmp_path):
    settings = {"env.wrappers": [NormalizeReward], "start.demonstrations": "test_wrappers:teacher"}
    summary = train(BRIEF, settings, run_dir=tmp_path, inline=True)
    start = json.loads((tmp_path / "provenance.jsonl").read_text())["start"]
    assert start["demonstrations"]["mean_return"] == 100
    assert summary.eval_return == summary.final_eval_return == 100
    assert evaluate_run(PlayRequest(tmp_path, 3, 0, 0))["returns"] == [100] * 3


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"env.wrappers": [NormalizeObservation]}, "NormalizeObservation"),
        ({"env.wrappers": [made.Centred, made.Bonus]}, "Centred"),
        ({"env.id": made.normalised}, "NormalizeObservation"),
        ({"evaluation.env.wrappers": ["wrapped_envs:Centred"]}, "Centred"),
    ],
)
def test_running_statistics_of_observations_are_refused(settings, name):
    with pytest.raises(ConfigError, match=f"{name} changes the observations .* Leave the wrapper"):
        preflight(load_config(BRIEF, settings), True)


def test_noise_filters_and_frozen_statistics_are_not_refused():
    config = load_config(BRIEF, {"env.wrappers": [made.Noisy, made.Smoothed, made.frozen]})
    assert preflight(config, True).spec.actions == 2


def test_a_stored_run_with_running_statistics_goes_on(tmp_path, caplog):
    with mock.patch("qtroupe.envs.first_step.find_adapting", return_value=[]):  # as it was made
        train(BRIEF, {"env.id": made.normalised}, run_dir=tmp_path, inline=True)
    assert resume(tmp_path, {"stop.env_steps": 400}, inline=True).env_steps >= 400
    assert evaluate_run(PlayRequest(tmp_path, 1, 0, 0))["returns"] == [100]


@contextlib.contextmanager
def watching_rewards():
    """The rewards that the network read in evaluation, in acting and in updates, and those that
    the updates learned from."""
    seen = {"evaluation": set(), "acting": set(), "updates": set(), "learned": set()}
    step, view = PolicyRunner.step, Trainer.view

    def later(rows):  # neither an episode's first row, nor one that the algorithm's trial made up
        return np.isin(rows["observation"][..., 0], [1, 2, 3, 4])

    def stepping(self, inputs):
        where = "acting" if inputs.exploring else "evaluation"
        seen[where].update(inputs.rows["reward"][later(inputs.rows)].tolist())
        return step(self, inputs)

    def viewing(*arguments):
        batch = view(*arguments)
        real = batch.valid.numpy() & later(batch.rows)
        seen["updates"].update(batch.rows["reward"].numpy()[real].tolist())
        seen["learned"].update(batch.returns.numpy()[real].tolist())
        return batch

    with (
        mock.patch.object(PolicyRunner, "step", stepping),
        mock.patch.object(Trainer, "view", viewing),
    ):
        yield seen


SHAPED = {"env.wrappers": [made.Bonus], "evaluation.env.wrappers": []}


@pytest.mark.parametrize(
    ("settings", "read", "learned"),
    [
        pytest.param(
            SHAPED | {"start.demonstrations": "test_wrappers:teacher"},
            {10, 20, 30},
            120,
            marks=pytest.mark.slow,
        ),
        pytest.param(SHAPED | {"agent.reward_clip": 25}, {10, 20, 25}, 25, marks=pytest.mark.slow),
        (
            {"env.wrappers": [made.Double, CLIP], "evaluation.env.wrappers": [made.Double]},
            {20, 40, 60},
            1,
        ),
        ({"env.kwargs.tip": 5, "evaluation.env.kwargs.tip": 0}, {0}, 25),
    ],
)
def test_memory_reads_the_same_rewards_in_training_and_evaluation(
    tmp_path, settings, read, learned
):
    with watching_rewards() as seen:
        train(MEMORY, settings | {"learner.cuda_graphs": False}, run_dir=tmp_path, inline=True)
        resume(tmp_path, {"stop.env_steps": 400}, inline=True)
        evaluate_run(PlayRequest(tmp_path, 1, 0, 0))
    assert seen["evaluation"] == read and read <= seen["updates"] <= seen["acting"]
    assert len(seen["acting"] - read) <= 1  # the last step's, which evaluation never asks about
    assert min(seen["learned"]) == learned
    if read == {0}:
        policy = load_policy(tmp_path)
        assert all(policy.step([time]).action in (0, 1) for time in range(2))


def test_memory_reads_the_rewards_beneath_a_normaliser(tmp_path):
    with watching_rewards() as seen:
        settings = {"env.wrappers": [NormalizeReward], "learner.cuda_graphs": False}
        train(MEMORY, settings, run_dir=tmp_path, inline=True)
    assert seen["evaluation"] == {10, 20, 30} and seen["acting"] == {10, 20, 30, 40}


def test_memory_still_reads_the_rewards_of_a_bandit_with_other_odds():
    config = load_config(MEMORY, {"env.id": made.Bandit, "evaluation.env.kwargs.odds": 0.8})
    assert preflight(config, True).agent.input_reward_clip is None


def test_a_vector_form_does_not_hide_a_curriculum():
    config = load_config({"env.id": "wrapped_envs:Harder-v0"}).env
    with contextlib.closing(open_envs(config, probe_env(config, 0), 2)) as envs:
        envs.set_progress(1)
        assert envs.step(envs.reset(0).envs, np.zeros((2, 1), np.int64)).terminated.all()
