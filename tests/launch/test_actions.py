"""Every kind of action, through training and all that uses a trained policy."""

import functools

import gymnasium as gym
import minari
import numpy as np
import pytest
from action_envs import (
    CONTINUOUS,
    SPACES,
    TAKEN,
    Checking,
    Parallel,
    Quadratic,
    Together,
    Turns,
    Twenty,
    numbers,
)
from gymnasium import spaces
from support.onnx_files import play_onnx
from support.rig import plan_of
from support.small_runs import TINY

from qtroupe.actors import Choice, EpisodeCollector, EpsilonGreedy, InferenceClient, InferenceServer
from qtroupe.agents import load_policy
from qtroupe.configs.loading import load_config
from qtroupe.core.trees import at_rows
from qtroupe.envs import EnvPool
from qtroupe.launch import ConfigError, resume, train
from qtroupe.tools.check import check
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.scaffold import write_config
from qtroupe.tools.video import record_video

pytestmark = pytest.mark.usefixtures("forked_workers")

SHORT = {
    "stop.env_steps": 250,
    "actors.envs": 3,
    "replay.warmup": 64,
    "learner.batch_size": 8,
    "replay.ratio": 1,
    "agent.network.hidden": [16],
    "evaluation": {"episodes": 3, "epsilon": 0.5, "every": 10**6},
}


def trained(folder, space, mask="", env="Checking", **settings):
    """A short run. Its environments raise for any action that is outside the space or illegal."""
    env = {"id": f"action_envs:{env}-v0", "kwargs": {"space": space, "mask": mask}}
    summary = train(SHORT | {"env": env}, settings, run_dir=folder, inline=True, quiet=True)
    assert summary.updates
    return load_policy(folder / "last.safetensors")


def played(policy, space, mask="", seed=0):
    """The numbers of each action in one episode of a `Policy`."""
    env, reward, ends = Checking(space, mask), 0, ()
    observation, _ = env.reset(seed=seed)
    policy.reset()
    while not any(ends):
        given = env.given_mask() if env.place in ("info", "method") else None
        observation, reward, *ends, _ = env.step(policy.step(observation, reward, given).action)
    return list(TAKEN[seed, 0])


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [(("apex", "r2d2")[index % 2], space) for index, space in enumerate(SPACES)]
    + [(("dpg", "rdpg")[index % 2], space) for index, space in enumerate(CONTINUOUS)],
)
def test_every_space_trains_and_plays_with_no_settings(tmp_path, algorithm, space):
    assert len(played(trained(tmp_path, space, algorithm=algorithm), space)) == 3


@pytest.mark.parametrize(
    ("space", "mask", "settings"),
    [
        ("multi", "info", {}),
        ("wide", "method flat", {"algorithm": "r2d2", "agent.munchausen": 0.9}),
        pytest.param("wide", "observation", {"actors.workers": 1}, marks=pytest.mark.slow),
        ("multi", "observation flat", {"env": "CheckingVector"}),
        ("grid", "info", {"env": "CheckingVector", "agent.joint_limit": 1}),
        pytest.param(
            "tree",
            "info",
            {"actors.workers": 1, "actors.inference": "remote"},
            marks=pytest.mark.slow,
        ),
        ("switches", "method", {"agent.value_rescaling": True}),
        ("tree", "info", {"env": "CheckingVector"}),
        ("multi", "info", {"env": "TupleVector"}),
        ("idle", "info", {}),
    ],
)
def test_no_dimension_ever_takes_an_illegal_choice(tmp_path, space, mask, settings):
    policy = trained(tmp_path, space, mask, **settings)
    assert policy.runner.agent.env.mask_source == mask.split()[0]
    assert len(played(policy, space, mask)) == 3


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id=case[0], marks=pytest.mark.xdist_group("onnx"))
        for case in [("tree", "info", "r2d2"), ("multi", "info", "apex"), ("arms", "", "rdpg")]
    ],
)
def run(request, tmp_path_factory):
    """A run's folder, its policy, its environment's arguments, and the policy's first episode."""
    (space, mask, algorithm), folder = request.param, tmp_path_factory.mktemp("run")
    trained(folder, space, mask, algorithm=algorithm)
    policy = load_policy(folder)
    return folder, policy, (space, mask), np.array(played(policy, space, mask))


@pytest.mark.slow
def test_onnx_plays_as_the_policy_does(run, tmp_path):
    _, policy, arguments, wanted = run
    play_onnx(policy, tmp_path, Checking(*arguments), len(wanted))
    assert np.array(TAKEN[0, 0]) == pytest.approx(wanted, abs=1e-4)


def test_a_server_plays_as_the_policy_does(run):
    _, policy, arguments, wanted = run
    env, carried = Checking(*arguments), {}
    observation, info = env.reset(seed=0)
    with InferenceServer(policy) as server, InferenceClient(server.address) as client:
        for _ in wanted:
            mask = at_rows(info.get("action_mask"), None)
            answer = client.step(at_rows(observation, None), action_mask=mask, **carried)
            observation, reward, *_, info = env.step(at_rows(answer.action, (0, ...)))
            carried = {"state": answer.state, "previous_action": answer.action, "reward": reward}
    assert np.array(TAKEN[0, 0]) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_collector_plays_as_the_policy_does_and_explores_legally(run, pooled):
    _, policy, arguments, wanted = run
    makers = [functools.partial(Checking, *arguments)] * 3
    envs = EnvPool(makers, workers=1) if pooled else [make() for make in makers]
    with EpisodeCollector(envs, EpsilonGreedy(policy)) as collector:
        episodes = collector.collect([0, 0, 0], settings={"epsilon": [0, 0, 1]})
    greedy, _, random = (
        [numbers(SPACES[arguments[0]], at_rows(episodes.action, (t, index))) for t in range(3)]
        for index in range(3)
    )
    assert np.array(greedy) == pytest.approx(wanted, abs=1e-4) and random != greedy


def test_a_dataset_holds_the_very_actions_that_were_taken(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset(collect_dataset(PlayRequest(run[0], 2, 0, 0.5), None)["dataset"])
    space = dataset.action_space
    for index in range(2):
        rows = [at_rows(dataset[index].actions, (t, ...)) for t in range(3)]
        assert all(map(space.contains, rows))
        stored = [sorted(numbers(space, row)) for row in rows]
        assert stored == list(map(sorted, TAKEN[index, 0]))


def test_a_server_refuses_a_policy_with_other_choices(tmp_path):
    served, other = (trained(tmp_path / str(n), "pair", **{"agent.bins": n}) for n in (3, 5))
    with InferenceServer(served) as server, pytest.raises(ConfigError, match="network differs"):
        server.load(other)


def test_the_defaults_follow_the_actions_unless_a_written_config_names_them(tmp_path):
    for name, given, wanted in [
        ("plain", [], (1, 0.3)),
        ("named", ["agent.n_step=5"], (5, 0.3)),
    ]:
        write_config(path := tmp_path / f"{name}.yaml", None, ["env.id=Pendulum-v1", *given])
        agent = plan_of(load_config(path)).config.agent
        assert (agent.n_step, agent.network.scale_factor) == wanted


def test_a_run_is_filmed_and_resumed(run, tmp_path):
    assert record_video(PlayRequest(run[0], 1, 0, 0), tmp_path / "a.gif", None)["frames"] == 4
    assert resume(run[0], ["stop.env_steps=400"], inline=True, quiet=True).env_steps >= 400


def test_a_collector_hands_a_users_own_values_on_as_they_are():
    env = gym.make("Pendulum-v1", max_episode_steps=2)
    env.action_space = spaces.Box(-np.inf, np.inf, (1,))
    seen = []

    def policy(turn):
        seen.append(turn.previous_action.tolist())
        return Choice(np.full((1, 1), 1.5 + 10 * turn.time[0]))

    with EpisodeCollector([env], policy) as collector:
        assert collector.collect(0).action.tolist() == [[[1.5]], [[11.5]]]
    assert seen == [[[0]], [[1.5]]] and env.unwrapped.last_u == 2


@pytest.mark.parametrize(
    ("game", "kind", "settings"),
    [
        pytest.param(
            Parallel, "same", {"team.method": "vdn", "actors.workers": 1}, marks=pytest.mark.slow
        ),
        (Parallel, "lengths", {"algorithm": "r2d2"}),
        (Parallel, "bounds", {"algorithm": "dpg"}),
        pytest.param(Turns, "same", {"algorithm": "r2d2"}, marks=pytest.mark.slow),
        (Turns, "lengths", {"team.method": "vdn", "agent.joint_limit": 1}),
        pytest.param(Turns, "bounds", {"algorithm": "rdpg"}, marks=pytest.mark.slow),
    ],
)
def test_each_player_of_a_team_gets_actions_of_its_own_space(tmp_path, game, kind, settings):
    env = {"id": game, "library": "pettingzoo", "kwargs": {"spaces": kind}}
    assert train(SHORT | {"env": env}, settings, run_dir=tmp_path, inline=True, quiet=True).updates
    env, policy = game(kind), load_policy(tmp_path)
    env.reset()
    for seat, agent in enumerate(env.agents):
        policy.reset(seat)
        if game is Turns:
            policy.watch(env.observe(agent))
        mask = env.masks[agent]["action_mask"]
        env.play(agent, policy.step(env.observe(agent), 0, mask).action)
    names = [leaf.name for leaf in policy.runner.agent.env.leaves]
    assert ("observation['qtroupe']['on turn']" in names) == (game is Turns)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ({"id": "CartPole-v1"}, {"algorithm": "dpg"}, "needs continuous actions.*algorithm=apex"),
        ({"id": Checking}, {"algorithm": "rdpg"}, r"action\['aim'\]\[1\] of .* is discrete"),
        ({"id": Turns, "library": "pettingzoo"}, {"team.sad": True}, "not one Discrete"),
        ({"id": Turns, "library": "pettingzoo", "kwargs": {"spaces": "kinds"}}, {}, "one network"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(tmp_path, env, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(TINY, {"env": env} | settings, run_dir=tmp_path / "run", inline=True)


def test_check_says_which_form_was_chosen_and_what_branching_cannot_learn(monkeypatch):
    monkeypatch.setattr("qtroupe.tools.check.check_copies", lambda *_: None)
    monkeypatch.setattr("qtroupe.tools.check._STEPS", 20)
    exact, branching = (check({"env.id": env}, {})["choices"] for env in (Together, Twenty))
    assert exact == "exact: a Q-value for each of the 20 joint actions."
    assert "20 dimensions have their own Q-values, 100 in all" in branching
    assert "cannot learn" in branching and "agent.joint_limit" in branching


def learn(folder, env, steps, **settings):
    settings |= {"stop.env_steps": steps, "evaluation": {"episodes": 4, "every": 10**9}}
    train({"env": env}, settings, run_dir=folder, inline=True, quiet=True)
    return load_policy(folder / "last.safetensors")


@pytest.mark.parametrize(
    ("env", "value"), [(Twenty, 20), pytest.param(Together, 10, marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_the_defaults_learn_a_known_optimum_and_its_value(tmp_path, env, value):
    policy = learn(tmp_path, {"id": env}, 25_000)
    for cue, best in enumerate(env.best):
        decision = policy.step(cue)
        assert list(decision.action) == list(best)
        q = decision.q_values
        found = q.max() if env is Together else q.reshape(20, 5).max(1).mean()
        assert found == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "value"),
    [
        pytest.param("dpg", {}, 1, marks=pytest.mark.long),
        pytest.param("dpg", {"endless": True}, 5, marks=pytest.mark.slow),
        pytest.param("rdpg", {"delay": 1}, 1, marks=pytest.mark.long),
    ],
    ids=["terminated", "truncated", "remembered"],
)
def test_dpg_learns_a_quadratics_best_action_and_value(tmp_path, algorithm, kwargs, value):
    # Taking the time limit for an end would give at most 2.4, not 5.
    env = {"id": Quadratic, "kwargs": kwargs, "max_episode_steps": 3}
    settings = {"agent.gamma": 0.8, "agent.n_step": 1, "learner.lr_decay_updates": 5000}
    if algorithm == "dpg":
        settings["learner.batch_size"] = 64
    steps = 40_000  # some 5,000 updates
    policy = learn(tmp_path, env, steps, algorithm=algorithm, **settings)
    for cue, best in enumerate(Quadratic.best):
        policy.reset()
        decision = policy.step(cue)
        decision = policy.step(2, 0) if "delay" in kwargs else decision
        assert decision.action == pytest.approx(best, rel=0.05)
        assert decision.outputs["value"] == pytest.approx(value, rel=0.05)
