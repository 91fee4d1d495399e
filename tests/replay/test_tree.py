import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qtroupe.replay.tree import SumTree


@given(st.sampled_from([1, 2, 31, 32, 33, 1024, 1025, 40_000]), st.data())
def test_the_tree_agrees_with_a_plain_list(size, data):
    tree, plain = SumTree(size), [0] * size
    # Whole numbers add up exactly, so the two must agree even at the borders between slots.
    changes = st.lists(
        st.tuples(st.integers(0, size - 1), st.integers(0, 9)), min_size=1, max_size=50
    )
    for batch in data.draw(st.lists(changes, min_size=1, max_size=4)):
        tree.set(*np.array(batch).T)
        for slot, value in batch:
            plain[slot] = value
        owners = [slot for slot, value in enumerate(plain) for _ in range(value)]
        assert tree.total == len(owners)
        for within in (0, 0.5):
            assert tree.find(np.arange(len(owners)) + within).tolist() == owners


def test_ten_million_updates_leave_no_drift_and_draw_no_empty_slot():
    rng, tree = np.random.default_rng(0), SumTree(100_000)
    filled = rng.permutation(100_000)[:50_000]
    for _ in range(5000):
        tree.set(rng.choice(filled, 2000), 10 ** rng.uniform(-6, 3, 2000))
    tree.set(filled[:-3], 1e-6)  # where a running total would be left with its rounding errors
    leaves = tree.get(np.arange(100_000))
    assert tree.total == pytest.approx(math.fsum(leaves), rel=1e-14)
    edges = [0, np.nextafter(tree.total, 0), tree.total, 2 * tree.total]
    targets = np.concatenate([edges, leaves.cumsum(), rng.uniform(0, tree.total, 100_000)])
    assert (leaves[tree.find(targets)] > 0).all()


def test_a_tiny_total_is_shared_out_like_any_other():
    tree = SumTree(100)
    tree.set(np.array([7, 70]), np.array([1e-300, 3e-300]))
    assert tree.find(np.array([0, 0.24, 0.26, 1]) * tree.total).tolist() == [7, 7, 70, 70]
