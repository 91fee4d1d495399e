"""What the system gives to every algorithm holds for those that learn from rollouts."""

import numpy as np
import pytest
from action_envs import TAKEN, Checking, Parallel, Turns
from known_games import Matrix
from support.onnx_files import play_onnx
from support.rig import plan_of
from support.small_runs import lines

from qtroupe.agents import load_policy
from qtroupe.agents.policy.file import read_policy
from qtroupe.configs.loading import load_config
from qtroupe.launch import ConfigError, resume, train
from qtroupe.launch.preflight.memory import check_fits
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

ENVS, LENGTH = 4, 16
SMALL = {
    "env": {"id": "known_envs:Cue-v0"},
    "agent": {"rollout_length": LENGTH, "network.hidden": [16]},
    "actors.envs": ENVS,
    "learner.batch_size": 32,
    "evaluation.episodes": 3,
    "stop.env_steps": 500,
}
MIXED = {"env": {"id": "action_envs:Checking-v0", "kwargs": {"space": "tree", "mask": "info"}}}
MEMORY = {"agent.network.core": "gru", "agent.network.lstm": 8, "agent.sequence_length": 8}
STRICT = {"algorithm": "ppo", "agent.rollout_mode": "strict"}
slow_algorithms = pytest.mark.parametrize(
    "algorithm",
    [pytest.param("ppo", marks=pytest.mark.slow), pytest.param("impala", marks=pytest.mark.long)],
)


def run(folder, settings, inline=True):
    return train(SMALL, settings, run_dir=folder, inline=inline, quiet=True)


def weights(folder):
    arrays = read_policy(folder / "last.safetensors").arrays
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"algorithm": "ppo"}, id="overlapped", marks=pytest.mark.slow),
        pytest.param(STRICT | MEMORY | MIXED, id="strict", marks=pytest.mark.long),
        pytest.param(
            {"algorithm": "impala", "replay.shards": 2}, id="free", marks=pytest.mark.long
        ),
        pytest.param(STRICT | {"actors.inference": "remote"}, id="remote", marks=pytest.mark.long),
    ],
)
def test_inline_runs_repeat_exactly_and_tapes_change_nothing(tmp_path, settings):
    settings = settings | {"actors.count": 2, "stop.env_steps": 1000}
    changes = {"a": {}, "b": {}, "eager": {"learner.cuda_graphs": False}, "other": {"seed": 1}}
    for name, change in changes.items():
        assert run(tmp_path / name, settings | change).updates > 10
    first, again, eager, other = (weights(tmp_path / name) for name in changes)
    assert np.array_equal(first, again)
    assert eager == pytest.approx(first, abs=1e-3) and other != pytest.approx(first, abs=1e-2)


@pytest.mark.slow
def test_an_actor_that_waits_for_its_round_keeps_no_steps_from_the_others(tmp_path):
    steps = 777
    summary = run(tmp_path, STRICT | {"actors.count": 3, "stop.env_steps": steps})
    assert steps <= summary.env_steps <= steps + 3 * ENVS


@slow_algorithms
def test_processes_keep_to_a_grid_and_a_budget_and_go_on_with_other_rollouts(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "actors.count": 2, "evaluation.every": 500}
    first = run(tmp_path, settings | {"stop.env_steps": 2000}, inline=False)
    assert 2000 <= first.env_steps <= 2000 + 2 * ENVS
    second = resume(tmp_path, {"stop.env_steps": 4000, "agent.rollout_length": 40}, quiet=True)
    assert 4000 <= second.env_steps <= 4000 + 2 * ENVS and second.updates > 1.5 * first.updates
    scores = lines(tmp_path, "evaluation")
    assert {row["env_steps"] // 500 for row in scores} >= set(range(1, 9))
    updates = [row["updates"] for row in scores]
    assert updates == sorted(updates) and len(set(updates)) >= 8


def test_a_resume_and_a_warm_start_go_on_from_the_weights(tmp_path):
    first = run(tmp_path / "a", {"algorithm": "ppo"} | MEMORY)
    before = weights(tmp_path / "a")
    changes = {"stop.env_steps": 900, "agent.rollout_length": 5, "agent.rollout_mode": "strict"}
    assert resume(tmp_path / "a", changes, inline=True, quiet=True).updates > first.updates
    assert not np.array_equal(weights(tmp_path / "a"), before)

    # The algorithm and the network come from the policy.
    start = {"start.weights": str(tmp_path / "a/last.safetensors"), "stop.env_steps": 400}
    start |= {"learner": {"lr": 0, "lr_final": 0}, "actors.envs": ENVS, "agent.rollout_length": 16}
    assert train({"env": SMALL["env"]}, start, run_dir=tmp_path / "b", inline=True).updates
    old, new = (load_policy(tmp_path / name / "last.safetensors") for name in "ab")
    assert new.runner.agent.config.algorithm.id == "ppo"
    for cue in (0, 1, 2):
        wanted, found = old.step(cue, 0).outputs, new.step(cue, 0).outputs
        assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=0.02)
        assert found["value"] == pytest.approx(wanted["value"], rel=0.05)


@pytest.mark.slow
def test_a_task_that_needs_memory_a_mask_and_a_mixed_action_is_solved_on_defaults(tmp_path):
    config = {"algorithm": "recurrent_ppo", "env.id": "errand:Errand", "stop.env_steps": 100_000}
    train(config, run_dir=tmp_path, quiet=True)
    assert evaluate_run(PlayRequest(tmp_path, 600))["mean_return"] == pytest.approx(5 / 6, abs=0.07)


@pytest.mark.slow
def test_eval_a_policy_and_onnx_agree_on_a_mixed_masked_action_with_memory(tmp_path):
    run(tmp_path, MIXED | {"algorithm": "recurrent_ppo", "learner.lr": 0.01})
    policy = load_policy(tmp_path / "last.safetensors")
    env, rewards, ends = Checking("tree", "info"), [0], ()
    observation, info = env.reset(seed=0)
    while not any(ends):
        action = policy.step(observation, rewards[-1], info["action_mask"]).action
        observation, reward, *ends, info = env.step(action)
        rewards.append(reward)
    wanted = np.array(TAKEN.pop((0, 0)))
    score = evaluate_run(PlayRequest(tmp_path / "last.safetensors", 1))["mean_return"]
    assert score == pytest.approx(sum(rewards), abs=1e-4)
    play_onnx(policy, tmp_path, env, len(wanted))
    assert np.array(TAKEN[0, 0]) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("game", "kind", "algorithm"),
    [
        pytest.param(Turns, "same", "recurrent_ppo", marks=pytest.mark.slow),
        pytest.param(Parallel, "lengths", "ppo", marks=pytest.mark.long),
        pytest.param(Parallel, "bounds", "impala", marks=pytest.mark.long),
        pytest.param(Turns, "bounds", "ppo", marks=pytest.mark.long),
    ],
)
def test_each_player_of_a_team_gets_legal_actions_of_its_own(tmp_path, game, kind, algorithm):
    env = {"id": game, "library": "pettingzoo", "kwargs": {"spaces": kind}}
    assert run(tmp_path, {"algorithm": algorithm, "env": env, "stop.env_steps": 250}).updates


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_a_team_learns_its_best_joint_action(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "env": {"id": Matrix, "library": "pettingzoo"}}
    summary = run(tmp_path, settings | {"learner.lr": 0.01, "stop.env_steps": 2000})
    assert summary.final_eval_return == 7


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("impala", marks=pytest.mark.long)])
def test_the_only_copy_of_an_environment_is_trained_on_and_scores(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "env.single_copy": True, "evaluation.every": 100}
    assert run(tmp_path, settings | {"stop.env_steps": 400}).updates > 5
    assert {row["env_steps"] // 100 for row in lines(tmp_path, "evaluation")} >= {1, 2, 3, 4}


@slow_algorithms
def test_a_time_limit_does_not_end_the_return(tmp_path, algorithm):
    # Taking the limit for an end would give at most 4.1, not 10.
    env = {"id": "known_envs:Forever-v0", "max_episode_steps": 5}
    settings = {"algorithm": algorithm, "env": env, "agent.gamma": 0.9, "stop.env_steps": 5000}
    run(tmp_path, settings | {"learner.lr": 0.01}, inline=False)
    decision = load_policy(tmp_path / "last.safetensors").step([1.0], reward=1.0)
    assert decision.outputs["value"] == pytest.approx(10, rel=0.05)


def test_a_preset_for_q_learning_takes_ppo(tmp_path, capsys):
    config = {"extends": "cartpole", "algorithm": "ppo", "stop": {"env_steps": 3000}}
    config |= {"actors.envs": 8, "agent.rollout_length": 32, "evaluation.episodes": 2}
    assert train(config, "replay.ratio=4", run_dir=tmp_path, inline=True).updates
    output = capsys.readouterr().out
    assert "warm-up" not in output
    assert "ppo ignores replay.ratio.\n" in output  # and not the keys that only the preset has set
    resume(tmp_path, ["replay.beta=0.5", "stop.env_steps=3500"], inline=True)
    assert "ppo ignores replay.beta.\n" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_demonstrations_are_refused_by_name(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "start.demonstrations": "builtins:int"}
    with pytest.raises(ConfigError, match=f"start.demonstrations: {algorithm} learns only from"):
        run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_sum_of_q_values_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"team\.method: ppo has no Q-values.*average_rewards"):
        plan_of(load_config("tiny-hanabi", "algorithm=ppo"))


def test_rollouts_that_would_not_fit_the_memory_are_refused_with_their_own_keys(monkeypatch):
    monkeypatch.setattr("qtroupe.launch.preflight.memory.usable_memory", lambda: (2**20, "this"))
    plan = plan_of(load_config(SMALL | STRICT))
    for role in ("replay", "learner", "actor"):
        with pytest.raises(ConfigError, match=r"Lower .*agent\.rollout_length"):
            check_fits(plan, {role: 2**30})
