import numpy as np
import pytest
from support.experience import both

from qtroupe.agents.algorithms import td
from qtroupe.agents.returns import item_priority, n_step_returns


@both
def test_rescaling_on_literal_numbers(array):
    x, y = [0.0, 3.0, -8.0, 99.0], [0.0, 1.003, -2.008, 9.099]
    assert td.rescale(array(x)).tolist() == pytest.approx(y)
    assert td.unrescale(array(y)).tolist() == pytest.approx(x, rel=1e-5)


def test_rescaling_is_accurate_in_float32_at_every_scale():
    x = np.float32(10) ** np.arange(-8, 9, dtype=np.float32)
    assert td.unrescale(td.rescale(x)) == pytest.approx(x, rel=1e-5, abs=0)


@both
def test_the_online_network_chooses_and_the_target_values(array):
    online, target = array([[1.0, 3.0, 2.0]]), array([[30.0, 10.0, 20.0]])
    assert td.double_q_value(online, target, None).tolist() == [10]


@both
def test_illegal_actions_are_never_bootstrapped_from(array):
    q = array([[1e6, -3.0, -2.0], [1e6, 5.0, 7.0]])
    mask = array([[False, True, True], [False, False, False]])
    assert td.double_q_value(q, q, mask).tolist() == [-2, 0]
    assert q[0, 0] == 1e6


@both
def test_targets_on_literal_numbers(array):
    returns, discounts = array([[4.0]]), array([[0.5]])
    assert td.td_target(returns, discounts, array([[8.0]]), False).item() == 8
    assert td.td_target(returns, discounts, array([[2.008]]), True).item() == pytest.approx(2.008)


def test_n_step_returns_on_literal_numbers():
    rewards = np.array([1.0, 2, 4, 1000, 1000])[:, None, None].repeat(2, 1)
    result = n_step_returns(rewards, np.array([3, 3]), np.array([False, True]), 0.5, 2)
    assert result.returns[:, 0, 0].tolist() == [2, 4, 4, 0]
    assert result.discounts[:3, :, 0].T.tolist() == [[0.25, 0.25, 0.5], [0.25, 0, 0]]
    assert result.bootstrap[:3, 0, 0].tolist() == [2, 3, 3]
    assert result.valid[:, 0, 0].tolist() == [True, True, True, False]


def test_a_priority_ignores_padding():
    errors, real = np.array([1.0, -3, 1e9]), np.array([True, True, False])
    priority = item_priority(errors[:, None, None], real[:, None, None], 0.9)
    assert priority.tolist() == pytest.approx([0.9 * 3 + 0.1 * 2])
