"""From an environment's tables to the agent's items and back, against loops over each row."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from support.item_sets import box, spec_with

from qtroupe.core import ragged
from qtroupe.core.fitting import misfit
from qtroupe.core.leaves import MASK
from qtroupe.core.sets import gather_items, legal_picks, resized, rooms

JOBS, SIZES, THERE = (f"observation['{name}']" for name in ("jobs", "sizes", "there"))


def jobs_spec(room, further=0, flags=False, padding=0):
    fields = {"jobs": box(room, 2), "sizes": box(room), "clock": box(1)}
    fields |= {"there": spaces.MultiBinary(room)} if flags else {}
    absent = {"present": "there"} if flags else {"padding": padding}
    return spec_with(fields, room + further, jobs={"pick": True, "fields": ["sizes"]} | absent)


def legal_by_loop(present, further, mask):
    allowed = [one for one in range(len(present) + further) if mask is None or mask[one]]
    return [one for one in allowed if one >= len(present) or present[one]] or allowed[:1]


@pytest.mark.parametrize("absent", [{"flags": True}, {"padding": 0}, {"padding": -1}], ids=str)
@pytest.mark.parametrize("further", [0, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_items_and_actions_are_those_of_a_loop_over_the_rows(absent, further, masked):
    rng, met = np.random.default_rng(0), set()
    for room, players, share in itertools.product((1, 5, 40), (1, 3), (0, 0.3, 1)):
        spec, shape = jobs_spec(room, further, **absent), (6, players, room)
        present, padding = rng.random(shape) < share, absent.get("padding", 0)
        table = rng.uniform(1, 2, (*shape, 3)).astype("f")
        # One value that is no padding makes an item.
        table[(rng.random(table.shape) < 0.7) & (rng.integers(3, size=(*shape, 1)) != range(3))] = (
            padding
        )
        given = {THERE: present.astype("i1")} if "flags" in absent else {}
        if not given:
            table[~present] = padding
        given |= {
            JOBS: table[..., :2],
            SIZES: table[..., 2],
            "observation['clock']": table[:, :, :1, 0],
        }
        if masked:
            given[MASK] = (
                rng.random((6, players, room + further)) < rng.random((6, players, 1)) ** 2
            )
        legal = legal_picks(spec, given)
        rows, actions = gather_items(spec, given)
        np.testing.assert_equal(tuple(gather_items(spec, given | {MASK: legal})), (rows, actions))
        assert rows.keys() == {JOBS, SIZES, MASK, "observation['clock']", "present['jobs']"}
        assert rows[JOBS].shape[2] <= max(4, 2 * present.sum(-1).max())
        for at in np.ndindex(6, players):
            places, width = np.flatnonzero(present[at]), rows[JOBS].shape[2]
            items = np.column_stack([rows[JOBS][at], rows[SIZES][at]])
            assert (items[: len(places)] == table[at][places]).all()
            assert not items[len(places) :].any()
            assert (rows["present['jobs']"][at] == (np.arange(width) < len(places))).all()
            wanted = legal_by_loop(present[at], further, given[MASK][at] if masked else None)
            assert np.flatnonzero(legal[at]).tolist() == wanted
            assert sorted(actions[at][rows[MASK][at]]) == wanted
            assert actions[at][:further].tolist() == list(range(room, room + further))
            assert (actions[at][further + 1 :][: len(places)] == places).all()
            stuck = bool(wanted) and wanted[0] < room and not present[at][wanted[0]]
            assert rows[MASK][at][further] == stuck
            met.add("stuck" if stuck else "free" if wanted else "out")
    assert met == {"free"} | ({"stuck", "out"} if masked else set() if further else {"stuck"})


def test_no_rows_give_no_items():
    spec = jobs_spec(5, 1)
    given = {leaf.name: np.zeros((0, 1, *leaf.shape), leaf.dtype) for leaf in spec.leaves}
    rows, actions = gather_items(spec, given)
    assert rows[JOBS].shape[:2] == actions.shape[:2] == (0, 1)


def test_each_set_has_its_own_width_and_only_the_picked_one_a_mask():
    spec = spec_with({"jobs": box(30, 1), "sizes": box(30, 1)}, 30, jobs={}, sizes={"pick": True})
    tables = (np.arange(30) < np.array([[20], [3]])).astype("f").reshape(2, 1, 1, 30, 1)
    rows, _ = gather_items(spec, {JOBS: tables[0], SIZES: tables[1]})
    assert [rows[f"present['{name}']"].sum() for name in ("jobs", "sizes")] == [20, 3]
    assert rows[MASK].shape[2] - 1 == rows[SIZES].shape[2] < rows[JOBS].shape[2]


SIZED = {
    "table": lambda room: jobs_spec(room, 2),
    "flags": lambda room: jobs_spec(room, flags=True),
    "categories": lambda room: spec_with(
        {"jobs": spaces.MultiDiscrete([[3, 4]] * room), "there": spaces.MultiDiscrete([2] * room)},
        3,
        jobs={"present": "there"},
    ),
    "mask": lambda room: spec_with(
        {"jobs": box(room, 2), MASK: spaces.MultiBinary(room + 1)}, room + 1, jobs={"pick": True}
    ),
    "mask as flags": lambda room: spec_with(
        {"jobs": box(room, 2), MASK: spaces.MultiBinary(room)},
        room,
        jobs={"pick": True, "present": MASK},
    ),
    "shared flags": lambda room: spec_with(
        {"jobs": box(room, 2), "sizes": box(room), "there": spaces.MultiBinary(room)},
        room,
        jobs={"pick": True, "present": "there"},
        sizes={"present": "there"},
    ),
    "sequence": lambda room: spec_with(
        {"jobs": spaces.Sequence(spaces.Discrete(3, start=1))},
        room + 1,
        jobs={"pick": True, "further_actions": 1},
    ),
}


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("room", [2, 9])
def test_a_resized_spec_is_that_of_the_other_instance(name, room):
    trained, other = SIZED[name](5), SIZED[name](room)
    assert set(rooms(other).values()) == {room}
    assert resized(trained, rooms(other)) == other
    assert not misfit(other, trained) and misfit(other, trained, "resuming")


def test_joined_arrays_get_zeros_up_to_the_widest():
    joined = ragged.join([np.ones((1, 1, 2)), np.full((2, 1, 1), 2), np.full((1, 1, 3), 3)])
    assert joined[:, 0].tolist() == [[1, 1, 0], [2, 0, 0], [2, 0, 0], [3, 3, 3]]
