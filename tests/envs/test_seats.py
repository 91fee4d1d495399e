"""Each seat's rows in a game with sides, against a slow reference."""

import collections
import contextlib
import itertools

import numpy as np
import pettingzoo
import pytest
import seated_games as games
from pettingzoo.utils import wrappers

from qtroupe.configs.env import EnvConfig
from qtroupe.core.leaves import MASK
from qtroupe.core.teams import SEAT
from qtroupe.envs.multiagent.games import open_game
from qtroupe.envs.opening import open_envs, probe_env

pytestmark = pytest.mark.usefixtures("forked_workers", "brief_probes")

Row = collections.namedtuple("Row", "spelled reward first last terminated")


def expected_rows(game, seat, turns, limit):
    """The seat's rows, episode after episode, by the game's script alone."""
    for episode in itertools.count():
        scenes, moved_at, earned = games.script(game, episode)[: limit and limit + 1], None, 0
        for t, scene in enumerate(scenes):
            earned += scene.paid.get(seat, 0) * (moved_at is not None)
            moves = scene.mover == seat if turns else seat in scene.present
            end = scene.ends.get(seat)
            if end == "is cut" or t == len(scenes) - 1:
                goes_on = end == "is cut" or (seat in scene.present and not end)
                # Only a position at which it would move has a value to bootstrap from.
                shown = t if goes_on and (moves or not turns) else moved_at
                if moved_at is not None:
                    yield Row((game, episode, seat, shown), earned, False, True, not goes_on)
                moved_at, earned = None, 0
            elif moves:
                yield Row((game, episode, seat, t), earned, moved_at is None, False, False)
                moved_at, earned = t, 0


@pytest.mark.parametrize(("workers", "limit"), [(0, None), (0, 5), (2, 7)])
@pytest.mark.parametrize("game", ["ScriptedInTurn", "ScriptedAtOnce"])
def test_each_seat_gets_its_own_moves_and_rewards(game, workers, limit):
    config = EnvConfig(
        library="pettingzoo",
        id=f"seated_games:{game}",
        sides=[[0], [1], [2]],
        max_episode_steps=limit,
    )
    spec, turns = probe_env(config, 0), game == "ScriptedInTurn"
    strict = config.model_copy(update={"kwargs": {"strict": True}})
    expected = [expected_rows(*divmod(env, 3), turns, limit) for env in range(12)]
    seen, kinds = collections.Counter(), set()
    with contextlib.closing(open_envs(strict, spec, 12, workers=workers)) as envs:
        step = envs.reset(0)
        for _ in range(200):
            spelled = step.observation["observation"][:, 0].astype(int)
            actions = games.due_action(*spelled.T)
            ends = step.first, step.last, step.terminated
            rows = map(Row, map(tuple, spelled.tolist()), step.reward[:, 0], *ends)
            for env, row in zip(step.envs, rows, strict=True):
                assert row == next(expected[env])
                seen[env] += 1
                kinds.add(row[2:])
            assert (step.observation[SEAT.name][:, 0] == step.envs % 3).all()
            assert (
                step.observation[MASK][:, 0] == (np.arange(5) != (actions[:, None] + 1) % 5)
            ).all()
            step = envs.step(step.envs, actions[:, None])
    assert len(seen) == 12 and min(seen.values()) > 15 and len(kinds) == 4


@pytest.mark.parametrize(
    "name",
    [
        *(
            "leduc_poker",
            "connect_four",
            "goofspiel",
            "tiny_bridge_4p",
            "matrix_rps",
            "negotiation",
        ),
        "open_spiel.python.games.liars_poker:python_liars_poker",  # which leaves its tensor stale
    ],
)
def test_an_openspiel_seat_sees_all_that_it_knows_and_no_more(name, monkeypatch):
    monkeypatch.setattr("qtroupe.envs.multiagent.sides.is_solvable", lambda _: False)  # for time
    config = EnvConfig(library="openspiel", id=name, sides="auto")
    spec, rng = probe_env(config, 0), np.random.default_rng(0)
    envs = open_envs(config, spec, spec.seats)
    step, (game,), returns, ends = envs.reset(0), envs.tables.games(""), np.zeros(spec.seats), 0
    kind = game.game.get_type()
    hidden = kind.information.name != "PERFECT_INFORMATION" and name != "negotiation"  # has none
    while ends < 4:
        state, masks = game.state, step.observation[MASK]
        returns[step.envs] = returns[step.envs] * ~step.first + step.reward[:, 0]
        if state.is_terminal():
            assert step.terminated.all() and len(step.envs)
            assert returns[step.envs] == pytest.approx(np.array(state.returns())[step.envs])
            ends += 1
        for row, seat in enumerate(step.envs.tolist() * (not state.is_terminal())):
            known = (state.information_state_tensor if hidden else state.observation_tensor)(seat)
            assert step.observation["observation"][row].ravel().tolist() == known
            assert np.flatnonzero(masks[row]).tolist() == state.legal_actions(seat)
        step = envs.step(step.envs, (masks * (1 + rng.random(masks.shape))).argmax(-1))


def test_a_game_that_draws_its_own_chance_follows_its_seed():
    config = EnvConfig(library="openspiel", id="negotiation", sides="auto")
    spec = probe_env(config, 0)
    tables = open_envs(config, spec, 3, scoring=True)
    deals = [tables.reset(seeds).observation["observation"][:, 0] for seeds in ([1, 2, 1], None)]
    assert [(one == one[0]).all(1).tolist() for one in deals] == [[True, False, True]] * 2
    assert (deals[0] != deals[1]).any() and not spec.sides.solvable


def test_pettingzoos_checks_are_left_out_only_where_they_cannot_fail():
    def opened(**settings):
        return open_game(EnvConfig(library="pettingzoo", id="classic/tictactoe", **settings))

    assert not isinstance(opened().env, wrappers.BaseWrapper)
    game, stock = opened(mask=None), pettingzoo.make("aec", "classic/tictactoe")
    game.reset(seed=0)
    stock.reset(seed=0)
    for _ in range(2):  # the second is illegal
        ended = game.step(np.array([4, 4]))[2]
        stock.step(4)
    assert ended and game.rewards.tolist() == list(stock.rewards.values()) == [0, -1]
