"""Action spaces and their masks, between Gymnasium's forms and a run's."""

import functools
import json
from dataclasses import asdict

import gymnasium as gym
import numpy as np
import pytest
from action_envs import SPACES, Checking, check_action, gymnasium_mask, numbers, rows_of
from gymnasium import spaces
from pydantic import TypeAdapter

from qtroupe.core.errors import BadValueError, ConfigError, RunError
from qtroupe.core.spec import EnvSpec
from qtroupe.envs import EnvPool
from qtroupe.envs.spaces import describe_actions, describe_spaces, gymnasium_space

pytestmark = pytest.mark.usefixtures("forked_workers")

every_space = pytest.mark.parametrize("name", SPACES)
MASKED = ["multi", "grid", "wide", "switches", "pair", "tree"]
SEEN = spaces.Box(0, 1, (1,))


def spec_of(space):
    return describe_spaces("Mine", SEEN, space)


@every_space
def test_a_space_is_stored_and_comes_back_whole(name):
    spec = spec_of(SPACES[name])
    stored = TypeAdapter(EnvSpec).validate_python(json.loads(json.dumps(asdict(spec))))
    assert stored == spec and gymnasium_space(stored.action_space) == SPACES[name]


@every_space
def test_the_ends_of_every_range_and_all_between_are_inside_the_space(name):
    space, rng = describe_actions("Mine", SPACES[name]), np.random.default_rng(0)
    action = space.random(None, (200,), rng)
    for leaf in space.leaves:
        leaf.of(action)[0] = 0 if leaf.sizes else -1
        leaf.of(action)[1] = np.reshape(leaf.sizes, leaf.shape) - 1 if leaf.sizes else 1
    each = space.each_for_env(action)
    for one in each:
        check_action(SPACES[name], one)
    flat = spaces.flatten_space(SPACES[name])
    if isinstance(SPACES[name], spaces.Box):
        assert numbers(SPACES[name], each[0]) == pytest.approx(flat.low.tolist())
        assert numbers(SPACES[name], each[1]) == pytest.approx(flat.high.tolist())
    again = space.each_for_env(space.from_env(space.to_env(action), (200,)))
    for one, other in zip(each, again, strict=True):
        assert numbers(SPACES[name], one) == pytest.approx(numbers(SPACES[name], other), rel=1e-5)


@pytest.mark.parametrize("name", MASKED)
def test_both_forms_of_a_mask_allow_just_what_gymnasium_samples(name):
    gym_space, spec, rng = SPACES[name], spec_of(SPACES[name]), np.random.default_rng(0)
    gym_space.seed(0)
    for time in range(3):
        given = gymnasium_mask(gym_space, time)
        flat = np.concatenate(list(rows_of(gym_space, given)))
        mask = spec.read_mask(given, own=True)
        for form in (flat, flat.tolist(), flat.astype(bool), flat.astype(np.float32)):
            assert spec.read_mask(form, own=True).tolist() == mask.tolist() == flat.tolist()
        drawn = spec.action_space.random(np.tile(mask, (300, 1)), (300,), rng)
        ours = np.array([numbers(gym_space, one) for one in spec.action_space.each_for_env(drawn)])
        theirs = np.array([numbers(gym_space, gym_space.sample(mask=given)) for _ in range(300)])
        for one, other in zip(ours.T, theirs.T, strict=True):
            assert len(set(other)) > 100 or set(one) == set(other)


def test_a_table_of_flags_and_a_dimension_without_a_choice():
    spec = spec_of(spaces.MultiDiscrete([3, 3]))
    assert spec.read_mask(np.int8([[0, 1, 1], [0, 0, 0]])).tolist() == [0, 1, 1, 1, 0, 0]
    assert spec.read_mask([[0, 1, 1], [0, 0, 1]]).tolist() == [0, 1, 1, 0, 0, 1]
    assert not spec.read_mask(np.zeros(6)).any()
    assert spec_of(SPACES["pair"]).read_mask((np.zeros(3), None)).tolist() == [1, 0, 0]


def test_each_dimension_may_list_its_legal_choices_under_a_name_that_says_so():
    spec = describe_spaces("Mine", SEEN, spaces.MultiDiscrete([3, 3]), "env.legal_actions")
    assert spec.read_mask([[0, 1, 2], [0, 1, 2]], own=True).all()
    assert spec.read_mask([[2], [0, 1]], own=True).tolist() == [0, 0, 1, 1, 1, 0]
    assert spec.read_mask([[0, 1, 1], [1, 0, 0]], own=True).tolist() == [0, 1, 1, 1, 0, 0]
    with pytest.raises(BadValueError, match="not all are choices"):
        spec.read_mask([[0, 3], [1]], own=True)


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("multi", np.ones(24), r"shape \(24,\), not \(9,\)"),
        ("multi", (np.ones(2), np.ones(3)), "has 2 parts, and action has 3 dimensions"),
        ("multi", (np.ones(3), np.ones(2), np.ones(4)), r"part 0 .* not \(2,\)"),
        ("switches", np.ones((2, 3), bool), r"0 \(off\), 1 \(on\) or 2"),
        ("tree", {"move/to": None}, r"\['aim'\] is missing"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(name, mask, message):
    with pytest.raises(BadValueError, match=message):
        spec_of(SPACES[name]).read_mask(mask, own=True)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), "action of Mine is unbounded.*finite bounds"),
        (spaces.Box(-np.inf, 3, (2,), np.int32), "unbounded"),
        (spaces.Dict(a=spaces.Box(0, np.finfo(np.float32).max)), r"action\['a'\] of Mine is unb"),
        (spaces.Tuple([SEEN, spaces.Text(3)]), r"action\[1\] of Mine is a Text.*ActionWrapper"),
        (spaces.Sequence(SEEN), "Sequence"),
        (spaces.Dict(), "is empty"),
        (spaces.MultiDiscrete([2**40, 4]), "choices in all, and the limit is 1,048,576"),
        (spaces.MultiBinary(20_000), "20,000 dimensions, and the limit is 16,384"),
    ],
)
def test_a_space_that_no_agent_can_act_in_is_refused_with_the_way_out(space, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(space)


def test_continuous_actions_take_no_mask():
    seen = spaces.Dict(action_mask=spaces.MultiBinary(4))
    assert describe_spaces("Mine", seen, SEEN).mask_source is None
    with pytest.raises(ConfigError, match="continuous actions have no mask"):
        describe_spaces("Mine", seen, SEEN, "observation.action_mask")


class OddMask(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], {"action_mask": np.int8([1, 0])}


class FailingMask(gym.Wrapper):
    def action_masks(self):
        return self.not_set_yet


def test_a_pool_gives_one_row_of_flags_unless_its_user_has_another_form():
    make = functools.partial(Checking, "multi", "info")
    with EnvPool([make]) as pool:
        assert pool.reset(seed=0)[1]["action_mask"].tolist() == [[0, 1, 0, 1, 1, 0, 1, 1, 1]]
    for odd in (lambda: OddMask(make()), lambda: FailingMask(Checking("multi"))):
        with EnvPool([odd]) as pool, pytest.raises(RunError, match=r"action_mask|not_set_yet"):
            pool.reset(seed=0)
    with EnvPool([lambda: OddMask(make())], mask=None) as pool:
        assert pool.reset(seed=0)[1] == {}
    with EnvPool([lambda: OddMask(make())], info={"action_mask": (np.int8, 2)}) as pool:
        assert pool.reset(seed=0)[1]["action_mask"].tolist() == [[1, 0]]
