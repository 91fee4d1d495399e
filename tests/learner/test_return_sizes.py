"""The value unit follows ordinary returns, and rare large ones count once they keep coming."""

import numpy as np
import pytest
import torch

from qtroupe.agents.networks.scales import ValueGuess, ValueUnit
from qtroupe.configs.loading import load_config
from qtroupe.learner.calibration import Returns, ReturnSizes, RewardSizes, oversampling

CONFIG = load_config({"env.id": "any", "agent.n_step": 1})


def batch(sizes, weights=None, valid=None):
    sizes = np.float32(sizes)[None, :, None]
    valid = np.ones(sizes.shape, bool) if valid is None else np.array(valid)[None, :, None]
    weights = np.ones(sizes.shape[1]) if weights is None else weights
    return Returns(sizes, np.zeros(sizes.shape, bool), valid, np.float32(weights))


def after(steps, rare, share, ordinary=1.0, boost=1):
    """What is made of so many steps, whose rare returns are drawn `boost` times over."""
    sizes, drawn = ReturnSizes(CONFIG), np.arange(64 * 256) < share * boost * 64 * 256
    drawn = np.random.default_rng(0).permutation(drawn).reshape(64, 256)
    batches = [batch(np.where(one, rare, ordinary), np.where(one, boost**-0.4, 1)) for one in drawn]
    for one in batches[1:]:
        sizes.add(one)
    return ValueGuess(*sizes.measure(batches[0], steps // 32)).size, sizes.credible


def test_the_guess_on_literal_numbers():
    def guess(*sizes):
        return ValueGuess(*ReturnSizes(CONFIG).measure(batch(sizes, valid=[True] * 3 + [False]), 0))

    assert guess(1, 2, 3, 1e9) == (20, 20, 0, 3)
    assert guess(0, 0, 3, 1e9) == (3, 3, 0, 1)
    assert guess(0, 0, 0, 1e9) == (0, 0, 0, 0)


@pytest.mark.parametrize(("steps", "size"), [(1, 3), (2, 6), (5, 15), (20, 30), (1000, 30)])
def test_the_value_of_a_rollout_is_no_more_rewards_than_an_episode_has_steps(steps, size):
    ends = (np.arange(1, 101) % steps == 0)[None, :, None]
    guess = ValueGuess(*RewardSizes(CONFIG).measure(batch([3] * 100)._replace(terminal=ends), 0))
    assert (guess.typical, guess.size) == pytest.approx((size, size))


@pytest.mark.parametrize("boost", [1, 10])
def test_a_large_return_counts_once_it_keeps_coming_and_sets_the_unit_once_it_is_common(boost):
    assert after(200_000, 1000, 1e-4, boost=boost) == (10, 4)
    assert after(5_000, 1000, 2e-3, boost=boost) == (10, 4)
    assert after(20_000, 1000, 2e-3, boost=boost) == (10, 2048)


def test_a_common_prize_sets_the_unit_beside_small_costs():
    assert after(20_000, 100, 0.1, ordinary=0.01) == pytest.approx((100, 256))


@pytest.mark.parametrize(("error", "size"), [(1000, 1), (980, 80), (1, 1000)])
def test_a_rare_prize_sets_the_unit_as_far_as_it_is_foreseen(error, size):
    sizes, found = ReturnSizes(CONFIG), batch([1] * 9999 + [1000])
    sizes.add_errors(found, np.where(found.values > 1, error, 0))
    assert ValueGuess(*sizes.measure(found, 128)).least == pytest.approx(size, rel=1e-3)


def test_what_has_counted_goes_on_counting():
    sizes = ReturnSizes(CONFIG)
    sizes.measure(batch([1] * 250 + [1000] * 6), 1024)
    sizes.measure(batch([1] * 256), 1088)
    assert sizes.credible == 2048


def test_oversampling_is_what_the_importance_weights_leave():
    drawn = np.array([1.0] * 999 + [32])  # times as often as the others
    assert oversampling(drawn**-0.4, 0.4)[[0, -1]] == pytest.approx([1, 8], rel=0.01)
    assert (oversampling(1 / drawn, 1) == 1).all()


def observed(unit, size, typical=None, returns=256):
    guess = map(torch.tensor, (float(typical or size), float(size), 0.0, float(returns)))
    factor = unit.observe(ValueGuess(*guess))
    return unit.size.item(), factor.item()


def test_the_unit_waits_for_a_reward_and_then_averages():
    unit = ValueUnit()
    steps = [observed(unit, guess) for guess in (0, 0.25, 0, 0.75)]
    assert steps == [(1, 1), (0.25, 1), (0.25, 1), (0.5, 0.5)]


def settled(size, typical=None):
    unit = ValueUnit()
    for _ in range(100):
        observed(unit, size, typical)
    return unit


def test_the_unit_follows_other_rewards_at_once():
    assert observed(settled(50), 0.05) == pytest.approx((0.05, 1))  # and values shrink with it
    assert observed(settled(50), 50_000) == pytest.approx((50_000, 1e-3))
    unit = settled(50)
    assert [observed(unit, 5)[0] for _ in range(12)][-1] < 20


def test_the_unit_outgrows_itself_only_for_more_than_noise():
    for least, size in [(150, 50), (250, 250)]:
        unit = settled(50)
        unit.observe(ValueGuess(*map(torch.tensor, (50.0, 50.0, float(least), 256.0))))
        assert unit.size.item() == pytest.approx(size)


def test_neither_a_missing_prize_nor_a_lone_return_is_a_change_of_units():
    assert observed(settled(100, typical=0.1), 0.1)[0] > 95
    assert observed(settled(1), 1e4, returns=1)[0] < 2
