"""The pool of earlier weights: which it keeps, which it deals, and its files."""

from collections import Counter

import numpy as np
import pytest
from support.opponents import game_plan
from support.policies import save

from qtroupe.core.experience import Version, Weights
from qtroupe.protocol.messages import GetRivals
from qtroupe.tracking import pool as pool_module
from qtroupe.tracking.pool import Pool

SIZE = 8


@pytest.fixture(scope="module")
def agent():
    return game_plan("Higher", {"self_play.pool_size": SIZE}).agent


def add(pool, *all_updates):
    for updates in all_updates:
        pool.add(Weights(Version("a", updates), 0, {"w": np.float32([updates])}), 0, -updates)


def draws(pool, count=1500):
    rivals = [pool.answer(GetRivals()).members[0] for _ in range(count)]
    assert all(
        one.weights.arrays["w"] == one.weights.version.updates == -one.rating for one in rivals
    )
    return Counter(one.weights.version.updates for one in rivals)


def files(folder):
    return sorted(int(path.stem[7:]) for path in folder.iterdir())


def test_it_is_bounded_and_spread_evenly_up_to_the_newest(tmp_path, agent):
    pool = Pool(tmp_path, agent)
    assert not pool.answer(GetRivals()).members
    for updates in range(10, 601, 10):
        add(pool, updates)
        kept = files(tmp_path)
        assert len(kept) == min(SIZE, updates // 10) and kept[-1] == updates
        assert np.diff([0, *kept]).max() <= max(10, 2 * updates / (SIZE - 1))
    assert sorted(draws(pool, 200)) == kept


def test_harder_members_are_drawn_more_and_a_new_one_counts_as_the_hardest(tmp_path, agent):
    add(pool := Pool(tmp_path, agent), 1, 2, 3, 4)
    pool.answer(GetRivals(results=[(1, 900.0, 50), (2, 400.0, 50), (3, -100.0, 50), (9, 0.0, 5)]))
    drawn = draws(pool)
    assert 0 < 2 * drawn[1] < drawn[2] < drawn[3] / 2 and drawn[4] == pytest.approx(drawn[3], 0.15)

    for _ in range(10):  # however long it was easy, new results count
        pool.answer(GetRivals(results=[(1, 900.0, 10_000)]))
    pool.answer(GetRivals(results=[(1, -900.0, 5000)]))
    drawn = draws(pool, 500)
    assert drawn[1] > 2 * drawn[3]


def test_it_comes_back_from_its_files_without_those_that_it_cannot_use(tmp_path, agent, caplog):
    add(Pool(tmp_path, agent), 1, 2, 3, 4)
    _, cut, foreign, _ = sorted(tmp_path.iterdir())
    cut.write_bytes(cut.read_bytes()[:-2])
    save(foreign, game_plan("Hunt"))
    assert draws(Pool(tmp_path, agent), 50).keys() == {1, 4}
    assert cut.name in caplog.text and foreign.name in caplog.text


def test_on_a_full_disk_it_goes_on_in_memory(tmp_path, agent, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    add(pool := Pool(tmp_path, agent), *range(1, SIZE + 1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(pool_module, "write_policy", full)
        add(pool, 20)
    assert 20 in draws(pool, 100)
    add(pool, 30)
    assert set(files(tmp_path)) == draws(pool, 200).keys() - {20}


def test_a_game_with_one_side_has_no_pool(tmp_path):
    add(pool := Pool(tmp_path, game_plan("Higher", {"env.sides": [[0, 1]]}).agent), 1)
    assert not pool.answer(GetRivals()).members and not files(tmp_path)
