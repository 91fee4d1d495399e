"""The reservoir of past decisions, against the formula for its weights."""

import numpy as np
import pytest
import torch

from qtroupe.agents.algorithms import average_policy
from qtroupe.agents.algorithms.average_policy import TARGET, Reservoir
from qtroupe.core.leaves import Leaf
from qtroupe.core.spec import EnvSpec

SIZE, SEEN = 2000, "observation"
NUMBERED = EnvSpec((Leaf((), (), "int64"),), 2)


@pytest.fixture
def reservoir(monkeypatch):
    monkeypatch.setattr(average_policy, "_MOST_ROWS", SIZE)
    return Reservoir(NUMBERED)


def add(reservoir, count):
    """So many decisions, each of which shows its number, and as many that are not valid."""
    numbers = reservoir.seen + torch.arange(count)
    numbers = torch.stack([numbers, -1 - numbers], 1)[..., None]
    targets = torch.stack([numbers, -numbers], -1).float()
    reservoir.add({SEEN: numbers, TARGET: targets}, numbers.numpy() >= 0)


def drawn(reservoir, count=20_000):
    sample = reservoir.sample(torch.Size([count, 1, 1]))
    assert (sample[TARGET][..., 0] == sample[SEEN]).all()
    return sample[SEEN].flatten().numpy()


def test_it_holds_a_third_of_the_valid_decisions_until_it_is_full_with_the_same_weights(reservoir):
    while reservoir.seen < 3000:
        add(reservoir, 60)
    times = drawn(reservoir) / 3000
    assert times.min() >= 0 and len(np.unique(times)) == 1000
    for part in (0.25, 0.5, 0.75, 0.9):
        assert (times < part).mean() == pytest.approx(part**3, abs=0.035)


@pytest.mark.parametrize("batch", [500, 2500])
def test_a_decisions_weight_grows_with_the_square_of_its_time(reservoir, batch):
    """So the share of those from the first part x of a run is x³, at any time."""
    for total in (20 * SIZE, 50 * SIZE):
        while reservoir.seen < total:
            add(reservoir, batch)
        times = drawn(reservoir) / total
        for part in (0.25, 0.5, 0.75, 0.9):
            assert (times < part).mean() == pytest.approx(part**3, abs=0.035)
        assert times.min() >= 0 and len(np.unique(times)) == pytest.approx(SIZE, abs=2)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_it_keeps_large_unsigned_values(dtype):
    reservoir, largest = Reservoir(EnvSpec((Leaf((), (), dtype),), 2)), np.iinfo(dtype).max
    seen = torch.from_numpy(np.full((1, 1, 1), largest, dtype))
    reservoir.add({SEEN: seen, TARGET: torch.ones(1, 1, 1, 2)}, np.ones((1, 1, 1), bool))
    assert reservoir.sample(seen.shape)[SEEN].numpy().item() == largest


def test_a_checkpoint_has_the_count_and_only_the_rows_in_use(reservoir):
    for count, rows in [(30, 10), (5 * SIZE, SIZE)]:
        add(reservoir, count)
        state, restored = reservoir.state_dict(), Reservoir(NUMBERED)
        assert {len(one) for one in state.values() if one.dim()} == {rows}
        restored.load_state_dict(state)
        for one in (reservoir, restored):
            add(one, 700)
        assert (drawn(restored) == drawn(reservoir)).all()


@pytest.mark.parametrize(
    ("leaf", "rows"),
    [(Leaf((), (), "int8"), 2**18), (Leaf((), (84, 84), "uint8", stack=4), 1188)],
)
def test_it_is_bounded_in_rows_and_in_bytes(leaf, rows):
    with torch.device("meta"):
        columns = list(Reservoir(EnvSpec((leaf,), 2)).buffers())
    assert {len(one) for one in columns} == {rows} and sum(one.nbytes for one in columns) <= 2**25
