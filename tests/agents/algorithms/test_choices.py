"""Q-learning's choices in spaces of several dimensions, on literal numbers."""

import itertools

import numpy as np
import pytest
import torch
from action_envs import SPACES
from gymnasium import spaces
from support.rig import plan_of

from qtroupe.agents import ExplorationContext, EzGreedy, Steps, greedy
from qtroupe.agents.algorithms.choices import BranchingChoices, JointChoices, make_choices
from qtroupe.agents.loading import build_algorithm
from qtroupe.configs.agent import AgentConfig
from qtroupe.configs.loading import load_config
from qtroupe.configs.roles import ActorsConfig
from qtroupe.core.trees import flatten, map_tree
from qtroupe.envs.spaces import describe_actions, describe_spaces

forms = pytest.mark.parametrize("form", [JointChoices, BranchingChoices])


def algorithm_for(space, **settings):
    spec = describe_spaces("Mine", spaces.Box(0, 1, (1,)), space)
    return build_algorithm(plan_of(load_config({"env.id": "Mine"}, settings), spec).agent)


@pytest.mark.parametrize(
    ("space", "form", "count"),
    [
        (spaces.MultiDiscrete([4, 64]), JointChoices, 256),
        (spaces.MultiDiscrete([4, 65]), BranchingChoices, 69),
        (spaces.MultiDiscrete([1000]), JointChoices, 1000),
        (spaces.MultiDiscrete([5] * 100), BranchingChoices, 500),
        (spaces.Box(-1, 1, (2,)), JointChoices, 121),
        (spaces.Box(-1, 1, (3,)), BranchingChoices, 33),
    ],
)
def test_small_spaces_are_exact_and_large_ones_cost_their_sum(space, form, count):
    choices = make_choices(describe_actions("Mine", space), AgentConfig())
    assert (type(choices), choices.count) == (form, count)


@forms
@pytest.mark.parametrize("name", SPACES)
def test_arrays_and_tensors_choose_the_same_legal_action_and_find_it_again(form, name):
    space, rng = describe_actions("Mine", SPACES[name]), np.random.default_rng(0)
    choices = form(space, 3)
    q, mask = rng.random((9, 2, choices.count)), rng.random((9, 2, max(1, space.flags))) < 0.5
    mask[..., space.offsets + space.sizes - 1 if space.flags else 0] = True
    indices = greedy(*choices.split(q, mask))
    action = choices.action(indices)
    assert space.allows(action, mask).all() and (choices.indices(action) == indices).all()
    tensors = choices.action(greedy(*choices.split(torch.tensor(q), torch.tensor(mask))))
    for column, values in flatten("", action).items():
        assert np.array_equal(flatten("", tensors)[column].numpy(), values)
    assert (choices.indices(map_tree(torch.tensor, action)).numpy() == indices).all()


def test_joint_actions_count_as_their_product_does():
    choices = JointChoices(describe_actions("Mine", SPACES["pair"]), 5)
    kind, amount = choices.space.to_env(choices.action(np.arange(15)))
    pairs = itertools.product([1, 2, 3], [2, 2.75, 3.5, 4.25, 5])
    assert list(zip(kind, amount[:, 0], strict=True)) == list(pairs)


@pytest.mark.parametrize("name", ["multi", "pair", "scalar", "box"])
def test_shared_patterns_leave_every_set_of_advantages_learnable(name):
    algorithm = algorithm_for(SPACES[name])
    choices, head = algorithm.choices, algorithm.network.head
    head.weight.data = torch.eye(head.out_features)
    reachable = head(torch.eye(head.out_features)).detach().numpy()
    # A constant can move from one branch to another with no effect.
    idle = len(choices.sizes) - 1 if isinstance(choices, BranchingChoices) else 0
    assert np.linalg.matrix_rank(reachable, tol=1e-5) == choices.count - idle


def test_a_branching_error_is_of_the_mean_over_branches_within_each_ones_mask():
    algorithm = algorithm_for(spaces.MultiDiscrete([2, 3]), **{"agent.joint_limit": 1})
    q, next_q = np.float32([[[[1, 2, 10, 20, 30]]]]), np.float32([[[[5, 99, -8, -2, 99]]]])
    steps = Steps(
        action=np.array([[[[1, 0]]]]),
        extras={},
        mask=None,
        next_mask=np.array([[[[1, 0, 1, 1, 0]]]], bool),
        returns=np.float32([[[3]]]),
        discounts=np.float32([[[0.5]]]),
    )
    errors = algorithm.first_errors(steps, {"q": q}, {"q": next_q})
    gap = algorithm.config.agent.action_gap * (0 + 10 - 30) / 2
    assert gap and errors.tolist() == [[[3 + 0.5 * (5 - 2) / 2 + gap - (2 + 10) / 2]]]


@forms
def test_a_hold_keeps_the_whole_action_until_any_part_of_it_is_illegal(form):
    space = describe_actions("Mine", SPACES["pair"])
    choices, rng, count = form(space, 5), np.random.default_rng(0), 400
    config = ActorsConfig(envs=count, epsilon=0, epsilon_decay_updates=0)
    previous = np.full((count, 1), 2), np.full((count, 1, 1), 0.5, np.float32)
    mask = np.ones((count, 1, 3), bool)
    mask[::2, :, 2] = False
    rows = flatten("previous_action", previous) | {"action_mask": mask}
    carried = {"steps_left": np.ones((count, 1), np.int64)}
    context = ExplorationContext(
        rows, np.zeros(count, bool), np.arange(count), count, 0, rng, carried
    )
    q = np.zeros((count, 1, choices.count), np.float32)
    kind, amount = EzGreedy(config, choices=choices)({"q": q}, context).action
    assert kind.ravel().tolist() == [0, 2] * 200 and amount.ravel().tolist() == [-1, 0.5] * 200
