"""Collected episodes against a loop that plays them one by one."""

import functools
import threading
from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from known_envs import Echo, Forever
from support.policies import save
from support.rig import plan_for

from qtroupe.actors import Choice, EpisodeCollector, EpsilonGreedy
from qtroupe.agents import load_policy
from qtroupe.core.errors import ConfigError, RunError
from qtroupe.envs import EnvPool
from qtroupe.launch import train
from qtroupe.tools.dataset import collect_dataset
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

TREE = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))
make_echo = functools.partial(Echo, TREE, spaces.Discrete(4, start=-1))


class Summing:
    """Recurrent: sums up what it has seen, and acts on that, its weight and its setting."""

    initial_state = {"sum": np.ones(2), "steps": (np.int64(0),)}

    def __init__(self):
        self.weight, self.asked = 1.0, []

    def load(self, weight):
        self.weight = weight

    def __call__(self, turn):
        self.asked.append(len(turn.episodes))
        total = turn.state["sum"] + turn.observation["pair"][1] * turn.settings["gain"][:, None]
        value = self.weight * total.sum(1) + turn.reward + turn.previous_action
        state = {"sum": total, "steps": (turn.state["steps"][0] + 1,)}
        return Choice((100 * value).astype(int) % 4 - 1, state, {"value": value})


def one_by_one(weight, seed, options, gain, max_steps):
    env, total, action, reward, steps = make_echo(), np.ones(2), -2, 0.0, []
    observation, _ = env.reset(seed=seed, options=options)
    while True:
        before, total = total, total + observation["pair"][1] * np.float64(gain)
        value = weight * total.sum() + reward + action
        action = int(100 * value) % 4 - 1
        after, reward, terminated, truncated, _ = env.step(action)
        cut = len(steps) + 1 == max_steps
        ends = terminated, (truncated or cut) and not terminated
        steps.append(
            (*observation["pair"], *after["pair"], action, reward, *ends, value, before, total)
        )
        if terminated or truncated or cut:
            return steps
        observation = after


def check(episodes, weight, seeds, options, gains, max_steps):
    columns = [*episodes.observation["pair"], *episodes.next_observation["pair"], episodes.action]
    columns += [episodes.reward, episodes.terminated, episodes.truncated, episodes.outputs["value"]]
    columns += [episodes.state["sum"], episodes.next_state["sum"]]
    assert len(episodes.mask) == episodes.lengths.max() > episodes.lengths.min()
    for index, orders in enumerate(zip(seeds, options, gains, strict=True)):
        steps = one_by_one(weight, *orders, max_steps)
        assert episodes.lengths[index] == episodes.mask[:, index].sum() == len(steps)
        assert episodes.returns[index] == sum(step[5] for step in steps)
        for ours, wanted in zip(columns, zip(*steps, strict=True), strict=True):
            assert (ours[: len(steps), index] == wanted).all() and not ours[
                len(steps) :, index
            ].any()
    assert (
        episodes.state["steps"][0] == np.arange(len(episodes.mask))[:, None] * episodes.mask
    ).all()


@pytest.mark.parametrize("pooled", [False, True])
def test_episodes_equal_a_loop_over_single_ones(pooled):
    envs = (
        EnvPool(make_echo, 6, workers=2, buffers=2) if pooled else [make_echo() for _ in range(6)]
    )
    policy, seeds, gains = Summing(), [7, 21, 7, 22, 20, 8], [1, 2, 3, 4, 5, 0.5]
    options = [None, {"count": 1}, None, None, {"count": 8}, None]
    with EpisodeCollector(envs, policy, max_steps=2) as collector:
        episodes = collector.collect(seeds, options, {"gain": gains})
        check(episodes, 1, seeds, options, gains, 2)
        assert episodes.cut.any() and sum(policy.asked) == episodes.lengths.sum()

        collector.load(3.0)
        collector.start(20, settings={"gain": 2})
        for misuse in (collector.start, collector.collect, lambda: collector.load(0)):
            with pytest.raises(RuntimeError, match="call fetch first"):
                misuse()
        check(collector.fetch(), 3, range(20, 26), [None] * 6, [2] * 6, 2)
        fewer = collector.collect(seeds[:2], settings={"gain": 1})
        check(fewer, 3, seeds[:2], [None] * 2, [1, 1], 2)


def test_each_episode_has_its_own_time_limit_and_the_policy_cannot_change_the_record():
    def policy(turn):
        turn.observation[:] = turn.reward[:] = 7
        return Choice(np.zeros(len(turn.episodes), int))

    envs = [gym.make("Forever-v0", max_episode_steps=limit) for limit in (2, 9)]
    episodes = EpisodeCollector(envs, policy).collect()
    assert episodes.lengths.tolist() == [2, 9] and not episodes.cut.any()
    assert (episodes.observation[..., 0] == episodes.mask).all() and (
        episodes.reward == episodes.mask
    ).all()


def test_fetch_can_time_out_and_close_ends_a_collection():
    go = threading.Event()

    def policy(turn):
        go.wait(60)
        return Choice(np.zeros(len(turn.episodes), int))

    collector = EpisodeCollector([Forever()], policy, max_steps=10**9)
    collector.start()
    assert collector.fetch(0.01) is None
    go.set()
    collector.close()
    with pytest.raises(RunError, match="closed"):
        collector.fetch()


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        (np.zeros(2, int), "should return a Choice"),
        (Choice(np.zeros(2)), "not 2 integer actions"),
        (Choice(np.array([0, 6])), "illegal action 6 in episode 1"),
        (Choice(np.array([5, 5])), "illegal action 5 in episode 0"),  # Taxi's mask forbids it
        (Choice(np.zeros(2, int), state=np.zeros(2)), "initial_state"),
    ],
)
def test_a_policys_mistake_is_named_and_reaches_the_fetcher(choice, reason):
    with EpisodeCollector([gym.make("Taxi-v4") for _ in range(2)], lambda _: choice) as collector:
        collector.start(0)
        with pytest.raises((TypeError, ValueError), match=reason):
            collector.fetch()


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_a_trained_policy_plays_as_load_policy_does_with_each_episodes_epsilon(tmp_path, algorithm):
    kwargs = {"episodes": [(30, True), (21, False), (40, True)], "masked": True, "start": 3}
    options = {"env__frame_stack": 2, "agent__value_rescaling": True, "agent__reward_clip": 2}
    plan = plan_for("Film", kwargs, algorithm=algorithm, **options)
    arrays = save(tmp_path / "policy", plan)
    policy = load_policy(tmp_path / "policy")
    envs = [gym.make("Film-v0", **kwargs) for _ in range(3)]
    with EpisodeCollector(envs, EpsilonGreedy(policy)) as collector:
        episodes = collector.collect(0, settings={"epsilon": [0, 0, 1]})
        alone = collector.collect([2], settings={"epsilon": 1})
        save(tmp_path / "other", plan, {name: -array for name, array in arrays.items()})
        values = []
        for weights in (load_policy(tmp_path / "other"), policy):
            collector.load(weights)
            values.append(collector.collect(0).outputs["q_values"][0])
        first = episodes.outputs["q_values"][0]
        assert (values[0] != first).all() and (values[1] == first).all()
    q = np.where(episodes.action_mask, episodes.outputs["q_values"], -np.inf)
    assert 0.2 < (q.argmax(-1) + 3 == episodes.action)[:, 2].mean() < 0.8
    assert (alone.action[:, 0] == episodes.action[:, 2]).all()

    for index in (0, 1):
        (observation, info), reward = envs[0].reset(seed=index), 0
        policy.reset()
        for time in range(episodes.lengths[index]):
            decision = policy.step(observation, reward, info["action_mask"])
            assert decision.action == episodes.action[time, index]
            assert decision.q_values == pytest.approx(
                episodes.outputs["q_values"][time, index], abs=1e-4
            )
            observation, reward, *_, info = envs[0].step(decision.action)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("known_envs:Noise-v0", {"space": "tree"}),
        ("known_envs:Film-v0", {"shapes": [[40, 40, 3]], "masked": True}),
    ],
)
def test_minari_reads_back_episodes_that_the_environment_repeats(
    tmp_path, monkeypatch, env_id, kwargs
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    config = {"env": {"id": env_id, "kwargs": kwargs, "max_episode_steps": 12}, "stop.env_steps": 1}
    train(
        config | {"actors.envs": 1, "evaluation.episodes": 1},
        run_dir=tmp_path / "my run",
        inline=True,
        quiet=True,
    )
    asked = PlayRequest(tmp_path / "my run", episodes=11, seed=5, epsilon=0.5)
    report = collect_dataset(asked, None)
    assert report["dataset"] == "qtroupe/my-run-v0"
    assert collect_dataset(replace(asked, episodes=1), None)["dataset"] == "qtroupe/my-run-v1"
    with pytest.raises(ConfigError, match="exists already"):
        collect_dataset(asked, report["dataset"])
    with pytest.raises(ConfigError, match="should look like"):
        collect_dataset(asked, "../elsewhere-v0")

    dataset, env = (
        minari.load_dataset(report["dataset"]),
        gym.make(env_id, max_episode_steps=12, **kwargs),
    )
    seeds = [facts["seed"] for facts in dataset.storage.get_episode_metadata(range(11))]
    assert seeds == list(range(5, 16)) and dataset.total_steps == report["steps"]
    for seed, episode in zip(range(5, 16), dataset.iterate_episodes(), strict=True):
        steps = [env.reset(seed=seed), *map(env.step, episode.actions)]
        _, rewards, terminated, truncated, _ = map(np.array, zip(*steps[1:], strict=True))
        assert (episode.rewards == rewards).all() and (episode.terminations == terminated).all()
        assert (episode.truncations == truncated & ~terminated).all() and (terminated | truncated)[
            -1
        ]
        for leaf in asked.policy.agent.env.leaves:
            wanted = [leaf.read(step[0]) for step in steps]
            assert (leaf.read(episode.observations, (len(steps),)) == wanted).all()
        if kwargs.get("masked"):
            assert (
                episode.infos["action_mask"] == [step[-1]["action_mask"] for step in steps]
            ).all()
    if env_id == "CartPole-v1":
        assert dataset.recover_environment().spec.max_episode_steps == 12
        pooled = evaluate_run(replace(asked, workers=1))
        assert pooled["returns"] == [
            episode.rewards.sum() for episode in dataset.iterate_episodes()
        ]
