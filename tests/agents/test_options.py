"""The options beyond the papers: held exploration, its decay, Munchausen targets and the focus."""

import math

import numpy as np
import pytest
import torch
from rig import LISTING, Rig, plan_for
from test_acting import actions_played, forcing
from test_learner import Frozen, algorithms
from test_td import both

from qtroupe.actors.exploration import EzGreedy
from qtroupe.agents import td
from qtroupe.agents.networks.network import QNetwork, build_encoder
from qtroupe.agents.networks.sizes import network_size
from qtroupe.agents.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.configs.schema import AgentConfig
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import Version, Weights

ENVS = 20_000


class At:
    envs = np.arange(ENVS)

    def __init__(self, first):
        self.first = np.full(ENVS, first)


def after_exploring(longest):
    """Only action 1 is legal at first. Action 0 is the greedy one."""
    holds = EzGreedy(longest, (ENVS, 1), np.random.default_rng(0))
    q, ones = np.tile([1.0, 0], (ENVS, 1, 1)), np.ones((ENVS, 1))
    assert holds.choose(At(True), q, q == 0, ones, np.full((ENVS, 1), -1)).all()
    return lambda first, mask, previous: holds.choose(At(first), q, mask, 0 * ones, previous)


def test_a_hold_lasts_k_steps_with_probability_1_over_k_squared():
    choose, actions, lengths = after_exploring(4), np.ones((ENVS, 1), int), 1
    for _ in range(6):
        actions = choose(False, None, actions)
        lengths += actions[:, 0]
    assert np.bincount(lengths) / ENVS == pytest.approx(
        np.array([0, 144, 36, 16, 9]) / 205, abs=0.01
    )


@pytest.mark.parametrize(("first", "legal"), [(True, True), (False, False)])
def test_a_hold_ends_for_good_with_its_episode_or_its_legality(first, legal):
    choose, held = after_exploring(100), np.ones((ENVS, 1), int)
    assert not choose(first, np.tile([True, legal], (ENVS, 1, 1)), held).any()
    assert not choose(False, None, held).any()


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
    config = AgentConfig(munchausen=0.9, munchausen_temperature=0.5)
    wanted = [0.9 * 0.5 * math.log(1 / 4), -0.9, 0]
    actions = array([1, 1, 0])
    assert td.add_munchausen(0, q, actions, mask, config, False).tolist() == pytest.approx(wanted)
    assert td.add_munchausen(0, q, actions, mask, config, True).item() == pytest.approx(sum(wanted))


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
    trainer, start = frozen.trainer, frozen.trainer.target.export_weights()
    trainer.update(frozen.batch)
    online = trainer.online.export_weights()
    for name, moved in trainer.target.export_weights().items():
        assert moved - start[name] == pytest.approx((online[name] - start[name]) / 4, abs=2e-7)


@pytest.mark.parametrize("shape", [(7, 6, 3), (3, 7, 6)])
def test_the_focus_shows_a_window_around_the_marked_cell_and_then_the_grid(shape):
    network = {"focus_channel": 1, "focus_radius": 2}
    blueprint = plan_for("Film", {"shapes": [shape]}, agent__network=network).blueprint
    encoder = build_encoder(blueprint.spec.leaves[0], blueprint.encoders[0])
    grids = np.random.default_rng(0).integers(200, size=(42, 7, 6, 3), dtype=np.uint8)
    wanted = []
    for grid, (row, column) in zip(grids, np.ndindex(7, 6), strict=True):
        grid[row, column, 1] = 255
        window = np.pad(grid, ((2, 2), (2, 2), (0, 0)))[row : row + 5, column : column + 5]
        wanted.append([*window.ravel(), *grid.ravel()])
    given = torch.from_numpy(np.moveaxis(grids, -1, 1 + shape.index(3)))
    assert encoder(given).numpy() == pytest.approx(np.array(wanted) / 255)
    parameters = QNetwork(blueprint).parameters()
    assert network_size(blueprint).parameters == sum(one.numel() for one in parameters)


@pytest.mark.parametrize(
    ("space", "settings", "cause"),
    [
        ("board", {"agent__network__focus_channel": 4}, "channels 0 to 3"),
        ("vector", {"agent__network__focus_channel": 0}, "needs an image"),
        ("vector", {"agent__munchausen": 0.9, "agent__value_rescaling": True}, "goes with neither"),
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
