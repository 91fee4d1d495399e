import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from support.rig import ScriptedPolicy, plan_for, scripted_q

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.env import EnvConfig
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.core.experience import Version, Weights
from qtroupe.envs.native import NativeEnvs
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.envs.serial import SerialEnvs
from qtroupe.evaluation.evaluator import Scorer
from qtroupe.evaluation.players import AgentPlayer
from qtroupe.evaluation.rounds import finish
from qtroupe.evaluation.scoring import Dealer
from qtroupe.protocol.messages import Assignment


def opened(count, **options):
    config = EnvConfig(**options)
    return open_envs(config, probe_env(config, 0), count)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"id": "CartPole-v1"}, NativeEnvs),
        ({"id": "CartPole"}, NativeEnvs),
        ({"id": "CartPole-v1", "native": False}, SerialEnvs),
        ({"id": "known_envs:SpellSameStep-v0"}, NativeEnvs),
        ({"id": "known_envs:SpellDisabled-v0"}, SerialEnvs),
        ({"id": "MinAtar/Seaquest-v1"}, SerialEnvs),
        ({"id": "popgym-RepeatPreviousEasy-v0"}, SerialEnvs),
    ],
)
def test_a_native_vector_is_used_where_it_can_be(options, kind):
    envs = opened(2, **options)
    assert type(envs) is kind
    assert envs.step(envs.reset(0).envs, np.zeros((2, 1), int)).reward.shape == (2, 1)


@pytest.mark.parametrize("limit", [{"max_episode_steps": 3}, {"kwargs": {"max_episode_steps": 3}}])
def test_a_time_limit_reaches_a_native_vector(limit):
    envs = opened(2, id="CartPole-v1", **limit)
    assert envs.time_limit == 3
    step = envs.reset(0)
    steps = [envs.step(step.envs, np.zeros((2, 1), int)) for _ in range(4)]
    assert [s.last.all() for s in steps] == [False, False, True, False]
    assert not steps[2].terminated.any() and steps[3].first.all()


def test_masks_are_found_with_no_configuration():
    assert probe_env(EnvConfig(id="Taxi-v4"), 0).mask_source == "info"
    assert probe_env(EnvConfig(id="CartPole-v1"), 0).mask_source is None
    tree = plan_for("Noise", {"space": "tree"}).spec
    assert tree.mask_source == "observation"
    assert [leaf.path for leaf in tree.leaves] == [
        ("pair", 0),
        ("pair", 1, "view"),
        ("action_mask",),
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)known_envs.py.*ZeroDivisionError: the gearbox fell out"),
        ("nan", r"observation\['speed'\] is NaN"),
        ("huge", r"observation\['speed'\] is 1e\+300"),
        ("nan gear", r"observation\['gear'\] is NaN"),
        ("gear", r"observation\['gear'\] is 3, outside its space"),
        ("fraction", r"observation\['gear'\] holds values that do not fit"),
        ("shape", r"observation\['speed'\] has shape \(\)"),
        ("missing", r"observation\['gear'\] is missing"),
        ("stuck", "action_mask allows no action"),
        ("no reward", "reward is NaN"),
        ("inf reward", "reward is inf"),
    ],
)
def test_a_fault_names_its_environment_and_field(fault, message):
    envs = opened(2, id="known_envs:Faulty-v0", kwargs={"fault": fault, "at": 2})
    step = envs.step(envs.reset(0).envs, np.zeros((2, 1), int))
    with pytest.raises(RunError, match=message) as caught:
        envs.step(step.envs, np.zeros((2, 1), int))
    assert "known_envs:Faulty-v0" in str(caught.value)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
        ("popgym-RepeatPreviousEasy-v0", "popgym", "popgym"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "minigrid"),
        ("ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, env_id, module, extra):
    monkeypatch.setattr(gym, "registry", {})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"env\.id: .*qtroupe\[{extra}\]"):
        probe_env(EnvConfig(id=env_id), 0)


@pytest.mark.parametrize("form", ["Spell", "SpellNextStep", "SpellSameStep"])
@pytest.mark.parametrize("width", [1, 4, 16])
def test_evaluation_equals_a_loop_over_single_episodes(form, width):
    kwargs = {"episodes": [(1, True), (30, False), (2, True)], "masked": True, "start": 4}
    plan = plan_for(form, kwargs)
    policy = ScriptedPolicy(plan.agent)
    envs = open_envs(plan.config.env, plan.spec, width)
    played = finish(Dealer(envs, partial(AgentPlayer, runner=policy), 100).score(10, seed=3))

    returns, env = [], gym.make("Spell-v0", **kwargs)
    for seed in range(3, 13):
        (observation, info), over, total = env.reset(seed=seed), False, 0
        while not over:
            q = scripted_q(observation)
            action = 4 + np.where(info["action_mask"], q, -np.inf).argmax()
            observation, reward, terminated, truncated, info = env.step(action)
            over, total = terminated or truncated, total + reward
        returns.append(total)
    assert played.returns.tolist() == returns
    assert played.lengths.tolist() == ([1, 30, 2] * 4)[:10] and not played.cut.any()


@pytest.mark.parametrize(("limit", "length", "cut"), [(None, 25, True), (40, 40, False)])
def test_an_episode_is_cut_only_where_nothing_else_ends_it(limit, length, cut):
    plan = plan_for("Forever", env__max_episode_steps=limit)
    envs = open_envs(plan.config.env, plan.spec, 2)
    seat = partial(AgentPlayer, runner=PolicyRunner(plan.agent))
    played = finish(Dealer(envs, seat, max_steps=25).score(3, 0))
    assert played.returns.tolist() == [length] * 3 and played.cut.tolist() == [cut] * 3


def test_a_runs_own_evaluations_can_be_cut_below_the_time_limit():
    plan = plan_for(
        "Forever", env__max_episode_steps=40, evaluation={"time_limit": 7, "episodes": 2}
    )
    policy, envs = PolicyRunner(plan.agent), open_envs(plan.config.env, plan.spec, 2)
    weights = Weights(Version("learner", 0), 0, policy.export())
    score = finish(Scorer(plan.config, envs, policy, 0).carry_out(Assignment(weights=weights), ""))
    assert (score.mean_return, score.cut) == (7, 2)


@pytest.mark.parametrize(("first_score", "episodes"), [((8, 5, True), 2), ((5, 2, False), 5)])
def test_a_score_is_confirmed_only_if_no_earlier_one_was_and_the_final_never(first_score, episodes):
    def score(time_limit, final=False):
        envs.time_limit = time_limit
        return finish(scorer.carry_out(Assignment(weights=weights, final=final), "evaluator"))

    evaluation = {"episodes": 2, "confirmation_episodes": 5}
    plan = plan_for("Forever", evaluation=evaluation, stop__eval_return=6)
    policy, envs = PolicyRunner(plan.agent), open_envs(plan.config.env, plan.spec, 2)
    weights = Weights(Version("learner", 0), 0, policy.export())
    scorer = Scorer(plan.config, envs, policy, 0)
    first, final, later = score(first_score[0]), score(9, final=True), score(9)
    assert (first.mean_return, first.episodes, first.confirmed) == first_score
    assert (final.mean_return, final.episodes) == (9, 2)
    assert (later.mean_return, later.episodes) == (9, episodes)
