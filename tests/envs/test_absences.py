"""Players who are away or truncated early, and games with opposed sides."""

import comings_and_goings as games
import numpy as np
import pytest
from support.rig import plan_of

from qtroupe.actors.actor import Interaction
from qtroupe.agents import load_policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.seeds import evaluation_seed
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.envs.probing import probe_run
from qtroupe.launch import train

pytestmark = pytest.mark.usefixtures("forked_workers")

SEED = evaluation_seed(0) - 1  # with which a run probes
LEARNING = {
    "agent": {"gamma": 0.5, "n_step": 1, "loss": "squared", "network": {"hidden": [32]}},
    "actors": {"epsilon": 1, "envs": 16},
    "replay": {"ratio": 4, "warmup": 200, "alpha": 0},
    "learner": {"batch_size": 64, "target_every": 10, "lr": 0.01, "lr_decay_updates": 500},
    "evaluation": {"episodes": 2, "every": 10**9},
    "stop.env_steps": 8000,
}


def config_of(game, kwargs=None, **settings):
    return load_config({"env": {"library": "pettingzoo", "id": game, "kwargs": kwargs}} | settings)


def learn(folder, game, kwargs=None, **settings):
    """The final score, and player b's policy."""
    env = {"env": {"library": "pettingzoo", "id": game, "kwargs": kwargs or {}}}
    summary = train(env | LEARNING, settings, run_dir=folder, inline=True, quiet=True)
    policy = load_policy(folder / "last.safetensors")
    policy.reset(seat=1)
    return summary.final_eval_return, policy


@pytest.mark.slow
def test_a_trip_is_worth_what_its_player_is_paid_on_its_return(tmp_path):
    score, policy = learn(tmp_path, games.Trip, **{"agent.gamma": 0.8})
    assert policy.step([0]).q_values == pytest.approx([1, 8 * 0.8**3], abs=0.25)
    assert score == 8 / 2


@pytest.mark.parametrize("leaves_as", ["unflagged", "terminated"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_player_who_is_away_is_paid_and_repeats_its_last_action(leaves_as, workers):
    config = config_of(games.Trip, {"paid_at": 3, "leaves_as": leaves_as})
    envs = open_envs(config.env, probe_env(config.env, 0), 1, workers=workers)
    steps = [envs.reset(0)]
    steps += [envs.step(steps[0].envs, np.ones((1, 2), np.int64)) for _ in range(4)]
    envs.close()
    assert [step.reward[0, 1] for step in steps] == [0, 0, 0, 8, 0]
    assert [step.score[0] for step in steps] == [0, 0, 0, 4, 0]
    masks = [step.observation["action_mask"][0, 1].tolist() for step in steps]
    assert masks == [[1, 1], *[[0, 1]] * 3, [1, 1]]
    assert [step.observation["observation"][0, 1, 0] for step in steps] == [0, 0, 0, 0, 4]


@pytest.mark.slow
def test_a_player_who_is_truncated_early_bootstraps(tmp_path):
    score, policy = learn(tmp_path, games.Shift, **{"agent.n_step": 3})
    assert policy.step([9]).q_values == pytest.approx([2, 2], rel=0.05)  # and not 1.25
    policy.reset(seat=0)
    assert policy.step([1]).q_values == pytest.approx([2 - 2**-4] * 2, rel=0.05)
    assert score == 6


@pytest.mark.parametrize("game", [games.Shift, games.shift_in_turns])
def test_the_others_remember_across_an_early_truncation(game):
    """Training ends an episode there, and its memory must still be that of evaluation."""
    plan = plan_of(config_of(game, algorithm="r2d2", **{"env.frame_stack": 2}))
    runner, played = PolicyRunner(plan.agent), {}
    for scoring in (False, True):
        envs = open_envs(plan.config.env, plan.spec, 1, scoring=scoring)
        rollout, rows = Interaction(plan.agent, plan.facts.algorithm, envs, 0, 0), []
        while not rollout.step.terminated[0]:
            answer = runner.step(rollout.inputs._replace(exploring=None))
            rows.append((rollout.step, answer.outputs["q"][0, 0].tolist()))
            rollout.record(answer)
            rollout.advance(answer._replace(decision={}))
            rollout.observe()
        played[scoring] = rows
    (final,) = [step for step, _ in played[False] if step.last[0]]
    assert final.observation["action_mask"][0, 1].any() and not final.terminated[0]
    assert [q for step, q in played[False] if step is not final] == [q for _, q in played[True]]
    assert len({sum(step.score[0] for step, _ in rows) for rows in played.values()}) == 1


@pytest.mark.parametrize("game", [games.Hunt, games.Escape, "mpe/simple_push-v3"])
def test_opposed_sides_are_found(game):
    assert probe_run(config_of(game), SEED)[0].sides.of_seat == (0, 1)


def test_a_stored_team_with_opposed_sides_stays_a_team():
    config = config_of(games.Hunt)
    assert probe_run(config, SEED, stored=probe_env(config.env, 0))[0].players == 2


@pytest.mark.parametrize("game", [games.Requests, games.Chores, games.Fields])
def test_rewards_of_their_own_do_not_make_players_rivals(game):
    assert probe_run(config_of(game), SEED)[0].players == 2
