"""An actor's copies are spread over a long episode, by cuts that count as no episodes."""

import contextlib

import numpy as np
import pytest
from support.small_runs import lines, run

from qtroupe.configs.loading import load_config
from qtroupe.envs.batched import BatchedEnvs, Step
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.envs.stagger import staggered


class Clocks(BatchedEnvs):
    """Copies that only count their steps, each with its own length of episode."""

    def __init__(self, lengths):
        self.lengths, self.count, self.time_limit = np.array(lengths), len(lengths), None
        self.cuts = []

    def reset(self, seed, options=None):
        self.ages, self.ended, self.now = np.zeros(self.count, int), np.ones(self.count, bool), -1
        return self.step(np.arange(self.count), None)

    def step(self, envs, actions):
        first, self.now = self.ended, self.now + 1
        self.ages = np.where(first, 0, self.ages + 1)
        self.ended = self.ages == self.lengths
        return Step(envs, {}, np.ones((self.count, 1)), first, self.ended.copy(), self.ended.copy())

    def truncate(self, envs):
        self.ended[envs] = True
        self.cuts += [(self.now, env) for env in envs.tolist()]

    def close(self):
        pass


def played(lengths, steps, seed=0):
    envs = staggered(clocks := Clocks(lengths), np.random.default_rng(seed))
    step = envs.reset(0)
    for _ in range(steps):
        step = envs.step(step.envs, None)
    return clocks


@pytest.mark.parametrize(
    ("length", "count"), [(1001, 32), (2000, 32), (3000, 7), (5000, 33), (8760, 32), (10_000, 16)]
)
def test_ages_become_near_uniform_with_few_cuts(length, count):
    clocks = played([length] * count, length + 2500, seed=length)
    ages = np.sort(clocks.ages) / length
    assert np.diff(ages, append=ages[0] + 1).max() < 2.05 / count
    assert np.ptp(ages - np.arange(count) / count) < 0.18 + 1 / count  # Kuiper's distance
    times, copies = zip(*clocks.cuts, strict=True)
    assert min(times) > 1000 and max(times) <= length + 1001
    assert set(copies) == set(range(1, count)) and len(times) <= 2 * count


@pytest.mark.parametrize("lengths", [[1000] * 32, [5000] * 31 + [1000], [10, 5000], [5000]])
def test_nothing_is_cut_after_a_short_episode_or_in_a_single_copy(lengths):
    assert not played(lengths, 3000).cuts


def test_a_long_episode_is_not_cut_once_another_has_ended():
    clocks = played([1200] + [10**6] * 31, 4000)
    assert 1000 < max(clocks.cuts)[0] <= 1200


def test_endless_episodes_lose_every_other_copy_while_time_doubles():
    times = np.array(played([10**6] * 32, 8000).cuts)[:, 0]
    assert np.histogram(times, [1001, 2001, 4001, 8001])[0].tolist() == [16, 16, 16]


def test_cuts_follow_from_the_seed():
    one, same, other = (played([3000] * 8, 2000, seed).cuts for seed in (1, 1, 2))
    assert one == same != other


def rows_of(workers):
    """Each copy's rows as `[copy, row, (observation, first, last, terminated, cut)]`."""
    config = load_config({"env": {"id": "long_envs:Year"}}).env
    rows = [[] for _ in range(6)]
    with contextlib.closing(open_envs(config, probe_env(config, 0), 6, workers=workers)) as opened:
        envs = staggered(opened, np.random.default_rng(0))
        step = envs.reset(0)
        while len(rows[-1]) < 2600:
            ends = step.first, step.last, step.terminated, step.last & ~step.completed
            for env, *row in zip(
                step.envs, step.observation["observation"].flat, *ends, strict=True
            ):
                rows[env].append(row)
            step = envs.step(step.envs, np.zeros((len(step.envs), 1), int))
    return np.array(rows, int)


def test_a_cut_is_a_truncation_and_the_same_in_a_pool():
    rows = rows_of(workers=0)
    age, first, last, terminated, cut = rows.transpose(2, 0, 1)
    assert cut[1:].any(1).all() and not cut[0].any()
    assert (terminated == (age == 1500)).all() and (last == terminated + cut).all()
    assert (first[:, 1:] == last[:, :-1]).all()
    assert (age[:, 1:] == np.where(last, 0, age + 1)[:, :-1]).all()  # the final one is real
    assert (rows_of(workers=2) == rows).all()


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5"])
def test_native_vectors_stay_as_they_are(env):
    config = load_config({"env": {"id": env}}).env
    with contextlib.closing(open_envs(config, probe_env(config, 0), 2)) as envs:
        assert staggered(envs, np.random.default_rng(0)) is envs


@pytest.mark.parametrize(("stagger", "episodes"), [(True, 5), (False, 8)])
def test_a_run_counts_only_whole_episodes(tmp_path, stagger, episodes):
    """Each of 4 copies has the time for two episodes, but only for one if it is cut."""
    settings = {"env.id": "long_envs:Year", "stop.env_steps": 4 * 3050, "replay.ratio": 0.05}
    settings["evaluation"] = {"episodes": 1, "every": 10**6, "time_limit": 5}
    run(tmp_path, settings | ({} if stagger else {"actors.stagger": False}))
    progress = lines(tmp_path, "progress")
    assert progress[-1]["episodes"] == episodes
    for name in ("train_return", "info/age"):
        assert {row[name] for row in progress if row.get(name) is not None} == {1500}
