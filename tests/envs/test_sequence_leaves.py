"""A `Sequence` is read into tables and flags, or refused with the cause."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from support.item_sets import box, spec_with

from qtroupe.core.errors import BadValueError
from qtroupe.core.trees import part_at

ROOM = 6
PAIR = spaces.Dict(at=box(2), kind=spaces.Discrete(3, start=1))
ITEMS = {
    "vector": box(3),
    "number": box(),
    "one": box(1, dtype=np.float64),
    "discrete": spaces.Discrete(4, start=2),
    "multi": spaces.MultiDiscrete([2, 5]),
    "binary": spaces.MultiBinary(3),
    "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "dict": PAIR,
    "tuple": spaces.Tuple([spaces.Discrete(2), PAIR]),
}


def sequence_spec(item, stack):
    return spec_with({"set": spaces.Sequence(item, stack=stack)}, 2, set={"max_items": ROOM})


def read(spec, held, batch=()):
    return [leaf.read({"set": held}, batch) for leaf in spec.leaves]


@pytest.mark.parametrize("name", ITEMS)
@pytest.mark.parametrize("stack", [False, True])
def test_each_item_gets_a_row_alone_and_in_a_vector(name, stack):
    (item := ITEMS[name]).seed(0)
    spec, sets = (
        sequence_spec(item, stack),
        [[item.sample() for _ in range(n)] for n in (0, 1, 3, ROOM)],
    )

    def stacked(items):
        empty = create_empty_array(item, len(items))
        return concatenate(item, items, empty) if items else empty

    held = tuple(map(stacked if stack else tuple, sets))
    together = read(spec, held, (len(sets),))
    for index, items in enumerate(sets):
        *tables, flags = alone = read(spec, held[index])
        np.testing.assert_equal([one[index] for one in together], alone)
        assert flags.tolist() == [row < len(items) for row in range(ROOM)]
        for leaf, table in zip(spec.leaves, tables, strict=False):
            assert (table.shape, table.dtype) == (leaf.shape, leaf.dtype)
            leaf.check(table)
            for row, one in enumerate(items):
                np.testing.assert_allclose(table[row], part_at(one, leaf.path[1:]), rtol=1e-6)
            assert (table[len(items) :] == leaf.blank).all()


@pytest.mark.parametrize(
    ("name", "stack", "held", "cause"),
    [
        ("vector", True, np.zeros((ROOM + 1, 3)), "7 items, and there is room for 6"),
        ("discrete", False, (2,) * (ROOM + 1), "7 items, and there is room for 6"),
        ("vector", True, np.zeros((2, 4)), r"has shape \(2, 4\)"),
        ("vector", True, np.zeros((3, 2)), r"has shape \(3, 2\)"),
        ("vector", True, np.zeros(3), r"has shape \(3,\)"),
        ("vector", False, (np.zeros(3), np.zeros(2)), "is not the Sequence"),
        ("vector", False, None, "is not the Sequence"),
        ("vector", True, None, "is not the Sequence"),
        ("dict", False, ({"at": np.zeros(2)},), "is not the Sequence.*kind"),
        ("dict", True, ({"at": np.zeros(2), "kind": 1},), "is not the Sequence"),
        ("dict", True, {"at": np.zeros((2, 2)), "kind": np.ones(3, int)}, "2 and 3 items"),
        ("dict", True, {"at": np.zeros((2, 2)), "kind": np.ones(0, int)}, "2 and 0 items"),
    ],
)
def test_a_wrong_sequence_is_refused(name, stack, held, cause):
    with pytest.raises(BadValueError, match=cause):
        read(sequence_spec(ITEMS[name], stack), held)


def test_a_vector_needs_a_sequence_for_each_copy():
    with pytest.raises(BadValueError, match="is not the Sequence"):
        read(sequence_spec(box(3), True), (np.zeros((1, 3)),) * 2, (3,))
