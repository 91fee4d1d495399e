"""Atari through our interface, against ale-py's own vector environment played by hand."""

from functools import partial

import numpy as np
import pytest
from ale_py import AtariVectorEnv
from support.rig import LISTING, PLAIN, Rig, ScriptedPolicy, plan_of

from qtroupe.agents import load_policy
from qtroupe.configs.loading import load_config
from qtroupe.core import seeds
from qtroupe.core.errors import ConfigError
from qtroupe.envs.atari import plays_atari
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.evaluation.players import AgentPlayer
from qtroupe.evaluation.rounds import finish
from qtroupe.evaluation.scoring import Dealer

GAME = "space_invaders"  # three lives, and rewards of 5 to 30
FIRE = 1


def plan_for(game="ALE/SpaceInvaders-v5", **settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    config = load_config(PLAIN | {"env.id": game, "actors": {"envs": 1, "epsilon": 0}}, overrides)
    return plan_of(config)


class Firing(ScriptedPolicy):
    def q_values(self, rows):
        q = np.arange(self.agent.env.actions) == FIRE
        return np.tile(q.astype("f"), (len(rows["observation"]), 1, 1))


def by_hand(seed, steps=27_000, sticky=0.25):
    """One game's stacks, rewards and lives."""
    options = {"repeat_action_probability": sticky, "max_num_frames_per_episode": 4 * steps}
    env = AtariVectorEnv(GAME, 1, num_threads=1, reward_clipping=False, **options)
    stack, info = env.reset(seed=seed)
    stacks, rewards, lives = [stack[0]], [], [info["lives"][0]]
    while True:
        stack, reward, terminated, truncated, info = env.step(np.array([FIRE]))
        stacks.append(stack[0]), rewards.append(reward[0]), lives.append(info["lives"][0])
        if terminated[0] or truncated[0]:
            return np.stack(stacks), np.array(rewards), np.array(lives), bool(terminated[0])


@pytest.mark.parametrize("life_loss", [pytest.param("ignore", marks=pytest.mark.slow), "terminal"])
def test_three_lives_clipped_rewards_and_a_time_out_log_the_games_own_score(transport, life_loss):
    seed = seeds.training_seed(0, 0, 1)
    steps = int(np.argmax(by_hand(seed)[2] == 1)) + 20  # into the third life
    stacks, rewards, lives, terminated = by_hand(seed, steps)
    assert not terminated and set(lives) == {1, 2, 3} and rewards.max() > 1

    options = {"agent__reward_clip": 1, "agent__n_step": 1, "agent__gamma": 0.5}
    options |= {"env__life_loss": life_loss, "env__max_episode_steps": steps}
    rig = Rig(plan_for(**LISTING | options), transport)
    actor = rig.actor(Firing)
    rig.act(actor, steps)
    assert [actor.counters()[name] for name in ("episodes", "return_sum")] == [1, rewards.sum()]

    rig.act(actor, steps + 40)
    batch = rig.everything()
    first = [batch.keys.tolist().index(key) for key in rig.replay.table._queue[:steps]]
    assert (batch.records["return"][first, 0] == rewards.clip(0, 1)).all()
    lost = (np.diff(lives) < 0) & (life_loss == "terminal")
    assert (batch.records["discount"][first, 0] == np.where(lost, 0, 0.5)).all()
    start, end = batch.rows["observation"][:, first, 0]
    assert (start[:, -1] == stacks[:-1, -1]).all() and (end[:, -1] == stacks[1:, -1]).all()
    if life_loss == "ignore":
        assert (start == stacks[:-1]).all() and (end == stacks[1:]).all()
    else:
        assert not start[1:][lost[:-1], :-1].any()


@pytest.mark.slow
def test_scores_are_whole_unclipped_games_with_their_own_seeds():
    plan = plan_for(env__life_loss="terminal", agent__reward_clip=1)
    envs = open_envs(plan.config.env, plan.spec, 2, scoring=True)
    played = finish(Dealer(envs, partial(AgentPlayer, runner=Firing(plan.agent)), 10).score(2, 5))
    games = [by_hand(seed) for seed in (5, 6)]
    assert all(terminated for *_, terminated in games) and not played.cut.any()
    assert played.returns.tolist() == [rewards.sum() for _, rewards, *_ in games]
    assert played.lengths.tolist() == [len(rewards) for _, rewards, *_ in games]


@pytest.mark.parametrize(
    ("game", "setting", "sticky"),
    [
        ("ALE/Pong-v5", None, True),
        ("ALE/Pong-v5", False, False),
        ("PongNoFrameskip-v4", None, False),
        ("PongNoFrameskip-v4", True, True),
    ],
)
def test_sticky_actions_follow_the_id_unless_they_are_set(game, setting, sticky):
    plan = plan_for(game, env__sticky_actions=setting, env__kwargs={"noop_max": 0})
    spec = plan.spec
    assert (spec.leaves[0].seen_shape, spec.frames_per_step, spec.actions) == ((4, 84, 84), 4, 6)
    envs = open_envs(plan.config.env, spec, 2)
    step, differed = envs.reset(2**32 - 10**7), False
    for action in np.random.default_rng(0).integers(2, 4, 60):
        step = envs.step(step.envs, np.full((2, 1), action))
        differed |= not np.array_equal(*step.observation["observation"])
    assert differed == sticky


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env__kwargs": {"reward_clipping": True}}, r"Set agent\.reward_clip"),
        ({"env__kwargs": {"episodic_life": True}}, r"Set env\.life_loss"),
        ({"env__kwargs": {"max_num_frames_per_episode": 0}}, r"Set env\.max_episode_steps"),
        ({"env__kwargs": {"mode": 1}}, r"env\.native=false"),
        ({"env__kwargs": {"frameskip": [2, 5]}}, "frameskip: should be a whole number"),
        ({"env__kwargs": {"noop_max": "many"}}, r"env\.kwargs do not suit"),
        (
            {"env__kwargs": {"repeat_action_probability": 0.1}, "env__sticky_actions": True},
            "either",
        ),
        ({"game": "CartPole-v1", "env__sticky_actions": False}, "sticky_actions: only for Atari"),
        ({"game": "CartPole-v1", "env__life_loss": "terminal"}, "life_loss: only for Atari"),
    ],
)
def test_settings_that_would_be_ignored_or_spoil_scores_are_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        plan_for(**settings)


@pytest.mark.parametrize(
    ("settings", "atari"), [({"env.kwargs.frameskip": 1}, True), ({"env.native": False}, False)]
)
def test_a_game_is_known_by_its_emulator_and_not_by_skipped_frames(settings, atari):
    config = load_config({"env.id": "ALE/Pong-v5"}, settings)
    assert probe_env(config.env, 0).frames_per_step == 1 and plays_atari(config.env) == atari


def test_the_ram_and_the_raw_screen_come_as_gym_make_gives_them():
    assert plan_for(env__kwargs={"obs_type": "ram"}).spec.leaves[0].seen_shape == (128,)
    assert plan_for(env__native=False).spec.leaves[0].seen_shape == (210, 160, 3)


@pytest.mark.slow
def test_the_pong_preset_trains_and_tells_frames_from_steps(commands):
    small = ["actors.envs=2", "replay.warmup=64", "env.max_episode_steps=60", "stop.env_steps=400"]
    result = commands.invoke("train", "pong", *small, "--run-dir", "run")
    assert result.returncode == 0, result.stderr
    summary = commands.read("summary.json")
    assert summary["frames"] == 4 * summary["env_steps"] >= 1600 and summary["updates"] > 5
    assert "expected memory: " in result.stdout and "Frames compress to" in result.stdout
    stacks, _ = AtariVectorEnv("pong", 1).reset()  # as the manual plays it
    assert load_policy(commands.run_dir).step(stacks[0]).action in range(6)
