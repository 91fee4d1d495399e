"""A team's experience on its way to the learner, against what the game itself wrote down."""

import numpy as np
import pytest
import torch
from known_games import LOG, legal
from support.played import PASS, Played
from support.rig import SPELL

from qtroupe.core.teams import GREEDY_MOVE, SEAT
from qtroupe.learner.trainer import Trainer

forms = pytest.mark.parametrize("form", ["SpellTogether", "SpellInTurn"])
algorithms = pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
methods = pytest.mark.parametrize("method", ["independent", "vdn"])
defaults = pytest.mark.parametrize("shipped", [False, True], ids=["plain", "shipped"])


@forms
@algorithms
@methods
@defaults
def test_rows_arrive_intact_and_give_the_actors_values(form, algorithm, method, shipped):
    played = Played(form, algorithm, method, shipped=shipped)
    check_every_players_rows(played, algorithm)
    check_values_and_targets(played, method)


def check_every_players_rows(played, algorithm):
    rows, checked, absences = played.batch.rows, 0, 0
    for item, (game, episode, anchor) in played.anchors():
        record = LOG[game, episode]
        for time, offset in enumerate(played.plan.layout.offsets):
            step = min(max(anchor + offset, 0), record.length)
            for seat in range(3):
                here, spell = (time, item, seat), [game, episode, step, seat + 1]
                mask = rows["action_mask"][here].tolist()
                assert rows[SEAT.name][here] == seat
                if seat not in played.present(game, episode, step):
                    assert not rows[SPELL][here].any() and not any(mask)
                    absences += step < record.length
                    continue
                assert rows[SPELL][here].tolist() == spell
                if step < len(record.moves):
                    moves = played.action(game, episode, step, seat) != PASS
                    own = (legal(episode, step, seat) & moves).tolist()
                    assert mask == own + [not moves] * played.turns
                if algorithm == "r2d2" and step:
                    before = (game, episode, step - 1, seat)
                    assert rows["previous_action"][here] == played.action(*before)
                    assert rows["reward"][here] == played.reward(*before)
                checked += 1
    assert checked > 400 and absences > 20


def check_values_and_targets(played, method):
    q, goal, real = played.targets()
    counted = np.zeros_like(real)

    def value(game, episode, step, seat):
        if seat not in played.present(game, episode, step):
            return 0
        values, moves = played.q[game, episode, step][seat], LOG[game, episode].moves
        if step < len(moves):
            movers = moves[step].actions
        elif played.turns:  # the game would have gone on with the next player
            seats = sorted(moves[-1].rewards)
            movers = [seats[(seats.index(*moves[-1].actions) + 1) % len(seats)]]
        else:
            movers = range(3)
        return values[:3][legal(episode, step, seat)].max() if seat in movers else values[PASS]

    for time, item, (game, episode, step) in played.trained_steps():
        end = min(step + played.config.agent.n_step, LOG[game, episode].length)
        present = played.present(game, episode, step)
        for column, seats in [(0, present)] if method == "vdn" else [(s, [s]) for s in present]:
            acted_on = sum(
                played.q[game, episode, step][seat, played.action(game, episode, step, seat)]
                for seat in seats
            )
            wanted = 0.9 ** (end - step) * sum(value(game, episode, end, seat) for seat in seats)
            for later in range(step, end):
                wanted += 0.9 ** (later - step) * played.reward(game, episode, later, seats[0])
            assert q[time, item, column] == pytest.approx(acted_on, abs=1e-5)
            assert goal[time, item, column] == pytest.approx(wanted, abs=1e-4)
            counted[time, item, column] = True
    assert (counted == real).all() and real.sum() > 90
    assert real.shape[-1] == (1 if method == "vdn" else 3)


@forms
@algorithms
@methods
@pytest.mark.parametrize("option", [{"agent.value_rescaling": True}, {"agent.munchausen": 0.9}])
@defaults
def test_first_priorities_equal_the_learners(form, algorithm, method, option, shipped):
    played = Played(form, algorithm, method, shipped=shipped, **option)
    assert played.first_priorities.std() > 0.1
    assert played.trainer.update(played.batch) == pytest.approx(played.first_priorities, abs=1e-4)


@algorithms
def test_with_one_player_the_vdn_update_is_the_plain_one(algorithm):
    kwargs = {"players": 1, "leaver": None}
    plain, vdn = (
        Played("SpellTogether", algorithm, m, 150, kwargs) for m in ("independent", "vdn")
    )
    assert vdn.plan.spec.vdn and not plain.plan.spec.vdn
    ours, theirs = (one.trainer.algorithm.network for one in (plain, vdn))
    start = ours.head.weight.clone()
    for _ in range(3):
        assert (plain.trainer.update(plain.batch) == vdn.trainer.update(vdn.batch)).all()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert not torch.equal(start, ours.head.weight)


@forms
def test_states_start_anew_for_an_ended_game_alone_and_one_pass_serves_all(form):
    played = Played(form, "r2d2", "independent")
    assert set(played.calls) == {(3, 3)}
    states = {key: state for key, state in played.states.items() if any(key)}
    assert len(states) > 120
    for (_, _, step), state in states.items():
        assert state.reshape(3, 4, -1).any(-1).tolist() == [[step > 0] * 4] * 3
        assert not step or len({seat.tobytes() for seat in state}) == 3


@forms
def test_a_shared_reward_counts_once(form):
    played = Played(form, "apex", "independent", kwargs={"shared": True})
    games = {game for game, _, _ in played.q if game}
    ended = [one for key, one in LOG.items() if key[0] in games and len(one.moves) == one.length]
    total = sum(max(move.rewards.values()) for one in ended for move in one.moves)
    assert (played.counters["episodes"], played.counters["return_sum"]) == (len(ended), total)


def test_averaged_rewards_are_the_mean_of_those_who_played():
    played = Played("SpellTogether", "apex", "independent", **{"team.average_rewards": True})
    for item, (game, episode, step) in played.anchors():
        moves = LOG[game, episode].moves[step : step + 2]
        means = [np.mean(list(move.rewards.values())) for move in moves]
        wanted = [
            sum(0.9**k * means[k] for k, move in enumerate(moves) if seat in move.rewards)
            for seat in range(3)
        ]
        assert played.batch.records["return"][item] == pytest.approx(wanted, abs=1e-5)


def test_whole_episodes_can_be_sequences():
    whole = {"agent": {"sequence_length": 12, "stride": 12, "burn_in": 0}}
    played = Played("SpellInTurn", "r2d2", "vdn", **whole)
    anchors = [anchor for _, anchor in played.anchors()]
    assert {step for _, _, step in anchors} == {0} and len(set(anchors)) == len(anchors) > 10
    assert played.batch.after.tolist() == [LOG[key[:2]].length for key in anchors]
    assert not played.batch.records["state"].any()


@methods
def test_leaving_out_rows_of_padding_changes_no_update(method):
    played = Played("SpellInTurn", "r2d2", method, **{"agent.sequence_length": 20})
    twin = Trainer(played.plan.agent)
    twin._items._trims = False
    assert [len(one.stage(played.batch).valid[1]) for one in (played.trainer, twin)] == [11, 20]
    for _ in range(2):
        wanted = twin.update(played.batch)
        assert played.trainer.update(played.batch) == pytest.approx(wanted, abs=1e-4)


def test_with_sad_all_see_the_greedy_move_and_the_game_gets_the_real_one():
    played = Played("SpellInTurn", "apex", "vdn", **{"team.sad": True, "actors.epsilon": 0.8})
    explored = 0
    for item, (game, episode, step) in played.anchors():
        shown = PASS
        if step:
            ((seat, action),) = LOG[game, episode].moves[step - 1].actions.items()
            values = played.q[game, episode, step - 1][seat, :3]
            shown = np.where(legal(episode, step - 1, seat), values, -np.inf).argmax()
            explored += shown != action
            heard = played.batch.rows["observation['heard']"][0, item]
            assert heard[played.present(game, episode, step)[0]] == action
        assert played.batch.rows[GREEDY_MOVE.name][0, item].tolist() == [shown] * 3
    assert explored > 20
