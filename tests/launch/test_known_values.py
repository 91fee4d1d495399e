"""Through the real processes, each algorithm learns values that are known, within 5%."""

import gymnasium as gym
import known_envs
import pytest
from action_envs import Quadratic

from qtroupe.agents import load_policy
from qtroupe.launch import train

SETTINGS = {
    "agent": {
        "gamma": 0.9,
        "sequence_length": 4,
        "burn_in": 2,
        "network": {"hidden": [32], "lstm": 16},
    },
    "actors": {"epsilon": 0.8, "epsilon_spread": 0},
    "replay": {"ratio": 4, "warmup": 200},
    "learner": {"batch_size": 64, "lr": 3e-3, "lr_decay_updates": 650, "lr_final": 3e-4},
    "evaluation": {"episodes": 4, "every": 10**9},
}
algorithms = pytest.mark.parametrize(
    "algorithm", ["apex", pytest.param("r2d2", marks=pytest.mark.long)]
)


def learn(folder, algorithm, env, **overrides):
    config = SETTINGS | {"algorithm": algorithm, "env": env}
    steps = {"apex": 12_000, "r2d2": 30_000, "novelty": 12_000, "rdpg": 30_000}[algorithm]
    summary = train(config, {"stop.env_steps": steps} | overrides, run_dir=folder / "run")
    assert summary.stop_reason == "env_steps"
    return load_policy(summary.run_dir / "last.safetensors")


@algorithms
def test_a_time_limit_does_not_end_the_return(tmp_path, algorithm):
    # Taking the limit for an end would give at most 4.1, not 10.
    env = {"id": "known_envs:Forever-v0", "max_episode_steps": 5}
    policy = learn(tmp_path, algorithm, env, **{"agent.value_rescaling": algorithm == "r2d2"})
    for step in range(5):
        decision = policy.step([1.0], reward=1.0)
        assert decision.q_values == pytest.approx([10, 10], rel=0.05), step


@algorithms
def test_values_of_a_masked_corridor_whose_spaces_start_elsewhere(tmp_path, algorithm):
    overrides = {"agent.n_step": 1, "agent.value_rescaling": algorithm == "apex"}
    policy = learn(tmp_path, algorithm, {"id": "known_envs:Corridor-v0"}, **overrides)
    for cell, going_on in enumerate([3.24, 3.6, 4]):
        decision = policy.step(10 + cell, reward=0.0, action_mask=[1, 1, 0])
        assert decision.q_values[:2] == pytest.approx([1, going_on], rel=0.05)
        assert decision.action == 6


class Mortal(known_envs.Forever):
    """Each step pays 1, and ends the episode once in 25 times."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, bool(self.np_random.random() < 0.04), False, {}


@pytest.mark.slow
def test_a_sudden_end_counts_in_full_however_large_the_value_that_it_loses(tmp_path):
    # Capping its error as an outlier's would give over 50.
    config = {"env.id": Mortal, "agent": {"gamma": 0.996, "network.hidden": [16]}}
    config |= {"stop.env_steps": 40_000, "evaluation.every": 10**9}
    train(config, run_dir=tmp_path, inline=True, quiet=True)
    values = load_policy(tmp_path / "last.safetensors").step([1.0]).q_values
    assert values == pytest.approx([1 / (1 - 0.996 * 0.96)] * 2, rel=0.15)


@pytest.mark.slow
def test_values_that_need_memory(tmp_path):
    policy = learn(tmp_path, "r2d2", {"id": "known_envs:Cue-v0"}, **{"agent.n_step": 1})
    env, cues = gym.make("Cue-v0"), set()
    for seed in range(4):
        policy.reset()
        cue = observation = env.reset(seed=seed)[0]
        cues.add(cue)
        for values in ([1.62, 1.62], [1.8, 1.8], [2 - cue, 1 + cue]):
            decision = policy.step(observation, 0)
            assert decision.q_values == pytest.approx(values, rel=0.05)
            observation = env.step(decision.action)[0]
    assert cues == {0, 1}


@pytest.mark.slow
def test_noveltys_bonus_stays_out_of_the_tasks_values(tmp_path):
    # A trace leans towards the exploring policy's values, and a gap lowers the worse action's.
    overrides = {"agent.trace": 0, "agent.action_gap": 0, "learner.batch_size": 32}
    policy = learn(tmp_path, "novelty", {"id": "known_envs:Corridor-v0"}, **overrides)
    for cell, going_on in enumerate([3.24, 3.6, 4]):
        decision = policy.step(10 + cell, 0, action_mask=[1, 1, 0])
        assert decision.q_values[:2] == pytest.approx([1, going_on], rel=0.05)


@pytest.mark.slow
def test_recurrent_dpg_learns_a_remembered_best_action_and_its_values(tmp_path):
    overrides = {
        "algorithm.kwargs.noise_decay_updates": 100,
        "actors": None,
        "agent": {"n_step": 1, "burn_in": 0},
        "learner": {"batch_size": 32, "lr": 6e-3, "lr_decay_updates": 1700, "lr_final": 1e-4},
    }
    policy = learn(tmp_path, "rdpg", {"id": Quadratic, "kwargs": {"delay": 1}}, **overrides)
    for cue, best in enumerate(Quadratic.best):
        policy.reset()
        assert policy.step(cue).outputs["value"] == pytest.approx(0.9, rel=0.05)
        decision = policy.step(2, 0)
        assert decision.action == pytest.approx(best, rel=0.05)
        assert decision.outputs["value"] == pytest.approx(1, rel=0.05)
