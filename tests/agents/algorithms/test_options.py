"""The options beyond the papers: held exploration, its decay, Munchausen targets and the focus."""

import math

import numpy as np
import pytest
import torch
from known_envs import PLAYED
from support.experience import both
from support.frozen import Frozen, algorithms
from support.policies import actions_played, forcing
from support.rig import LISTING, Rig, plan_for, weights_of

from qtroupe.agents import ApeX, ExplorationContext, EzGreedy, Steps
from qtroupe.agents.algorithms import td
from qtroupe.agents.networks.encoders import build_encoder
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.agents.tensors import export_weights
from qtroupe.configs.loading import load_config
from qtroupe.configs.roles import ActorsConfig
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import Version, Weights

ENVS = 20_000


def after_exploring(longest):
    """Only action 1 is legal at first. Action 0 is the greedy one."""
    # Epsilon is 1 before the first update, and 0 after it.
    config = ActorsConfig(envs=1, epsilon=0, epsilon_decay_updates=1, hold=longest)
    explore, rng, carried = EzGreedy(config), np.random.default_rng(0), {}
    q, envs = np.tile([1.0, 0], (ENVS, 1, 1)), np.zeros(ENVS, int)

    def choose(mask, previous, updates=1):
        rows = {"previous_action": previous} | ({} if mask is None else {"action_mask": mask})
        first = np.full(ENVS, not updates)
        return explore(
            {"q": q}, ExplorationContext(rows, first, envs, 1, updates, rng, carried)
        ).action

    assert choose(q == 0, np.full((ENVS, 1), -1), updates=0).all()
    return choose


def test_a_hold_lasts_k_steps_with_probability_1_over_k_squared():
    choose, actions, lengths = after_exploring(4), np.ones((ENVS, 1), int), 1
    for _ in range(6):
        actions = choose(None, actions)
        lengths += actions[:, 0]
    assert np.bincount(lengths) / ENVS == pytest.approx(
        np.array([0, 144, 36, 16, 9]) / 205, abs=0.01
    )


def test_an_environment_explores_more_once_it_has_waited_too_long_for_a_reward():
    config = ActorsConfig(envs=2, epsilon_spread=99, epsilon_decay_updates=0, hold=1, patience=2)
    explore, rng, carried = EzGreedy(config), np.random.default_rng(0), {}
    q, calmest, rates = np.tile([1.0, 0], (ENVS, 1, 1)), np.ones(ENVS, int), []
    for reward in [0, 0, 0, 0, -1, 0]:
        rows = {"reward": np.full((ENVS, 1), reward)}
        context = ExplorationContext(rows, calmest == 0, calmest, 2, 1, rng, carried)
        rates.append(2 * explore({"q": q}, context).action.mean())
    assert rates == pytest.approx([0, 0, 0.2, 0.2, 0, 0], abs=0.02)


def test_a_hold_ends_for_good_with_its_legality():
    choose, held = after_exploring(100), np.ones((ENVS, 1), int)
    assert not choose(np.tile([True, False], (ENVS, 1, 1)), held).any()
    assert not choose(None, held).any()


def test_a_hold_ends_for_good_with_its_episode(transport):
    """Through a real actor, since that is what clears the carried state."""
    actors = {"envs": 64, "epsilon": 0, "epsilon_decay_updates": 1, "hold": 100}
    plan = plan_for("Spell", {"episodes": [(3, True)]}, actors=actors, **LISTING)

    class ExploresAtFirst(PolicyRunner):
        def step(self, inputs):
            self.updates = int(inputs.rows["observation"][0, 0, 1] > 0)
            return super().step(inputs)

    rig = Rig(plan, transport, arrays=forcing(plan, 0))
    rig.act(rig.actor(ExploresAtFirst), 64 * 9)
    first, later = (
        [a for (_, n), many in PLAYED.items() for a in many if bool(n) == is_later]
        for is_later in (False, True)
    )
    assert np.mean(np.array(first) != 0) > 0.5
    assert len(later) >= 64 * 6 and not any(later)


@pytest.mark.parametrize(("updates", "rate"), [(0, 1), (30, 0.7), (95, 0.1), (1000, 0.1)])
def test_exploration_falls_with_the_updates_of_the_weights(transport, updates, rate):
    actors = {"epsilon": 0.1, "epsilon_spread": 0, "epsilon_decay_updates": 100}
    plan = plan_for("Spell", actors=actors, **LISTING)
    rig = Rig(plan, transport)
    rig.weights = Weights(Version("learner", updates), 0, forcing(plan, 0))
    rig.act(rig.actor(PolicyRunner), 4000)
    assert np.mean(np.array(actions_played()) != 0) == pytest.approx(rate * 2 / 3, abs=0.025)


@both
def test_munchausen_terms_on_literal_numbers(array):
    q = array([[1e6, 2.0, 2.0 + math.log(3) / 2], [5.0, -90.0, 5.0], [1.0, 2.0, 3.0]])
    mask = array([[False, True, True], [True, True, False], [False, False, False]])
    assert td.soft_value(q, mask, 0.5).tolist() == pytest.approx([2 + math.log(2), 5, 0])
    agent = {"munchausen": 0.9, "munchausen_temperature": 0.5, "action_gap": 0}
    wanted = [0.9 * 0.5 * math.log(1 / 4), -0.9, 0]
    zeros = array([0.0, 0.0, 0.0])
    steps = Steps(array([1, 1, 0]), None, mask, None, returns=zeros, discounts=zeros[:1])

    def target(method):
        plan = plan_for("Spell", agent=agent, team__method=method)
        return ApeX(plan.agent)._q_and_target(steps, q, zeros)[1]

    assert target("independent").tolist() == pytest.approx(wanted)
    assert target("vdn").item() == pytest.approx(sum(wanted))


@algorithms
def test_munchausen_targets_equal_plain_loops_and_the_actors(transport, algorithm):
    options = {"agent__munchausen": 0.5, "agent__munchausen_temperature": 0.2}
    frozen = Frozen(transport, algorithm=algorithm, **options)

    def soft(episode, t):
        q = frozen.seen[tuple(episode.observation(t))]
        legal = [action for action in range(3) if action != (episode.number + t) % 3]
        return 0.2 * math.log(sum(math.exp(q[action] / 0.2) for action in legal))

    goal = frozen.targets()[1]
    assert not goal.requires_grad
    for time, item, episode, t in frozen.trained_steps():
        total, end, discount = episode.n_step(t)
        gap = frozen.seen[tuple(episode.observation(t))][episode.actions[t]] - soft(episode, t)
        wanted = total + 0.5 * max(-1, gap) + discount * soft(episode, end)
        assert goal[time, item, 0].item() == pytest.approx(wanted, abs=1e-4)
    assert frozen.trainer.update(frozen.batch) == pytest.approx(frozen.first_priorities, abs=1e-4)


def test_a_soft_target_moves_a_share_of_the_way_at_each_update(transport):
    frozen = Frozen(transport, learner__target_every=4, learner__soft_target=True)
    trainer, start = frozen.trainer, export_weights(frozen.trainer.algorithm.target.network)
    trainer.update(frozen.batch)
    online = weights_of(trainer)
    for name, moved in export_weights(trainer.algorithm.target.network).items():
        assert moved - start[name] == pytest.approx((online[name] - start[name]) / 4, abs=2e-7)


@pytest.mark.parametrize("shape", [(7, 6, 3), (3, 7, 6)])
def test_the_focus_shows_a_window_around_the_marked_cell_and_then_the_grid(shape):
    network = {"focus_channel": 1, "focus_radius": 2}
    plan = plan_for("Film", {"shapes": [shape]}, agent__network=network)
    encoder = build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)
    grids = np.random.default_rng(0).integers(200, size=(42, 7, 6, 3), dtype=np.uint8)
    wanted = []
    for grid, (row, column) in zip(grids, np.ndindex(7, 6), strict=True):
        grid[row, column, 1] = 255
        window = np.pad(grid, ((2, 2), (2, 2), (0, 0)))[row : row + 5, column : column + 5]
        wanted.append([*window.ravel(), *grid.ravel()])
    given = torch.from_numpy(np.moveaxis(grids, -1, 1 + shape.index(3)))
    assert encoder(given).numpy() == pytest.approx(np.array(wanted) / 255)
    assert plan.facts.algorithm.acting_parameters == 43_780


@pytest.mark.parametrize("channel", [0, 1, 2])
def test_an_egocentric_network_finds_the_channel_with_one_cell_and_keeps_it(channel):
    def network(**settings):
        plan = plan_for("Film", {"shapes": [(7, 6, 3)]}, agent__network=settings)
        return build_encoder(plan.spec.leaves[0], plan.agent.network.encoders[0], plan.spec)

    finding, restored, told = (
        *(network(egocentric=True) for _ in "ab"),
        network(focus_channel=channel),
    )
    grids = np.random.default_rng(0).random((42, 42, 3)) < 0.03  # often one cell, too
    grids[..., channel] = np.eye(42)
    grids = torch.from_numpy(grids.reshape(42, 7, 6, 3).astype(np.uint8))
    finding.survey(grids, lambda one: one[None])
    restored.load_state_dict(finding.state_dict())
    assert torch.equal(restored(grids), told(grids)) and not told.state_dict()


@pytest.mark.parametrize(
    ("space", "settings", "cause"),
    [
        ("board", {"agent__network__focus_channel": 4}, "channels 0 to 3"),
        ("vector", {"agent__network__focus_channel": 0}, "needs an image"),
        ("vector", {"agent__munchausen": 0.9, "agent__value_rescaling": True}, "does not go with"),
        ("vector", {"agent__munchausen": 1}, "less than 1"),
    ],
)
def test_options_that_do_not_fit_are_refused(space, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_for("Noise", {"space": space}, **settings)


@pytest.mark.parametrize("preset", ["atari-apex", "atari-r2d2", "hanabi"])
def test_presets_of_published_settings_use_none_of_them(preset):
    config = load_config(preset)
    agent, actors, network = config.agent, config.actors, config.agent.network
    assert not (network.normalize_inputs or network.layer_norm or agent.munchausen)
    assert network.output_scale == actors.hold == 1
    assert not (actors.epsilon_decay_updates or config.learner.soft_target)


@pytest.mark.parametrize(
    ("network", "kind"), [({}, "focus"), ({"conv": [[4, 3, 1]]}, "image"), ({"conv": []}, "flat")]
)
def test_egocentric_gives_way_to_convolutions(network, kind):
    plan = plan_for("Noise", {"space": "board"}, agent__network={"egocentric": True} | network)
    assert plan.agent.network.encoders[0].kind == kind
