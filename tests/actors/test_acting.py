"""Exploration, seeds, weights and masks, as actors apply them."""

import known_envs
import numpy as np
import pytest
from support.policies import actions_played, forcing
from support.rig import LISTING, Rig, plan_for

from qtroupe.actors.actor import Interaction
from qtroupe.agents.algorithms.epsilon_greedy import EzGreedy, epsilon_schedule
from qtroupe.agents.exploration import ExplorationContext
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.roles import ActorsConfig
from qtroupe.coordinator.roster import LEASE_SECONDS, Roster
from qtroupe.core import seeds
from qtroupe.core.experience import Version, Weights
from qtroupe.core.leaves import MASK
from qtroupe.envs.opening import open_envs
from qtroupe.protocol.messages import Register


@pytest.mark.parametrize("count", [1, 2, 8])
def test_the_ladder_spans_the_run_and_no_seed_repeats_after_a_restart(count):
    plan = plan_for("Spell", actors={"count": count, "envs": 4})
    config, roster = plan.config, Roster(plan.config)

    def rates_of(actor):
        envs = open_envs(config.env, plan.spec, 4)
        rollout = Interaction(plan.agent, plan.facts.algorithm, envs, actor.index, actor.lease)
        return epsilon_schedule(config.actors)[rollout.inputs.exploring.envs]

    def join(name):
        return roster.admit(Register(role="actor", incarnation=name, pid=1, config=""))

    actors = [join(str(index)) for index in range(count)]
    assert join("one too many") is None and join("0") is actors[0]
    actors[-1].heard_at -= LEASE_SECONDS
    restarted = join("restarted")
    assert restarted.index == actors[-1].index

    rates = np.concatenate([rates_of(actor) for actor in [*actors[:-1], restarted]])
    wanted = [0.4 ** (1 + 7 * i / (4 * count - 1)) for i in range(4 * count)]
    assert sorted(rates, reverse=True) == pytest.approx(wanted)
    used = {
        seeds.training_seed(0, a.lease, 4) + env for a in [*actors, restarted] for env in range(4)
    }
    assert len(used) == 4 * (count + 1)
    assert 10**8 < min(used) <= max(used) < seeds.evaluation_seed(0) < 2**31


def test_a_single_environment_takes_the_ladders_top():
    assert epsilon_schedule(ActorsConfig(envs=1)).tolist() == [0.4]


def test_each_environment_explores_at_its_own_rate(transport):
    plan = plan_for("Spell", actors={"envs": 3, "epsilon": 0.6, "epsilon_spread": 2}, **LISTING)
    rig = Rig(plan, transport, arrays=forcing(plan, 0))
    rig.act(rig.actor(PolicyRunner), 9000)
    for env, rate in enumerate([0.6, 0.36, 0.216]):
        name = (seeds.training_seed(0, 0, 3) + env) % 64
        played = np.concatenate([a for key, a in known_envs.PLAYED.items() if key[0] == name])
        assert np.mean(played != 0) == pytest.approx(rate * 2 / 3, abs=0.025)


def test_exploration_is_uniform_over_the_legal_actions():
    q = np.tile([1e6, 0, 1, 2], (6000, 1, 1))
    mask = np.tile([False, True, True, True], (6000, 1, 1))
    explore = EzGreedy(ActorsConfig(envs=1, epsilon=0.6, hold=1, epsilon_decay_updates=0))
    first, envs = np.ones(6000, bool), np.zeros(6000, int)
    context = ExplorationContext({MASK: mask}, first, envs, 1, 0, np.random.default_rng(0))
    actions = explore({"q": q}, context).action
    shares = np.bincount(actions.ravel()) / 6000
    assert shares[0] == 0 and shares[1:] == pytest.approx([0.2, 0.2, 0.6], abs=0.02)


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_an_illegal_action_worth_a_million_is_never_taken_or_bootstrapped_from(
    transport, algorithm
):
    plan = plan_for("Corridor", algorithm=algorithm, agent={"n_step": 1, "gamma": 0.5}, **LISTING)
    arrays = forcing(plan, 2)
    arrays["head.bias"][0] = 1e6 / 3  # which leaves the legal actions at 0
    rig = Rig(plan, transport, arrays=arrays)
    priorities = []
    rig.replay.table.insert = lambda _, chunk: priorities.extend(chunk.priorities) or 1
    rig.act(rig.actor(PolicyRunner), 1000)  # the environment asserts that each action is legal
    assert len(priorities) > 500 and max(priorities) < 4.2


def test_every_actor_follows_new_weights_late_joiners_too(transport, address):
    plan = plan_for("Spell", actors={"count": 3, "envs": 2, "epsilon": 0}, **LISTING)
    rig = Rig(plan, transport, address, forcing(plan, 0))
    early = [rig.actor(PolicyRunner, slot, slot) for slot in (0, 1)]
    for actor in early:
        rig.act(actor, 100)
    assert set(actions_played()) == {0}

    # A restarted learner: the same count of updates is not the same version.
    rig.weights = Weights(Version("restarted", 0), 0, forcing(plan, 1))
    for actor in early:
        rig.act(actor, 400)
    actions_played()
    for actor in [*early, rig.actor(PolicyRunner, 2, 2)]:
        rig.act(actor, 500)
    played = actions_played()
    assert set(played) == {1} and len(played) > 600
