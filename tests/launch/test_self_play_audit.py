"""Through real processes, each player learns from its own moves alone, as a slow reference does."""

import functools
import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from audited_seats import SPELLS, STACK, STEPS, USES, frames
from secret_games import MARK, MOVES, TERMINATED, pay, read
from support.commands import restore_shard
from support.opponents import FROZEN
from support.small_runs import lines

from qtroupe.agents import load_policy
from qtroupe.launch import train
from qtroupe.protocol.packing import Unpacker

GAMMA, EPOCHS, BUDGET, EVERY, BLOCK = 0.5, 2, 1500, 250, 4
SIDES = [{0, 2}, {1}]
BASE = FROZEN | {
    "env": {"library": "pettingzoo", "id": "secret_games:SecretsInTurn", "sides": [[0, 2], [1]]},
    "agent": {"gamma": GAMMA, "gamma_warmup": 0, "network.hidden": [16]},
    "actors": {"count": 2, "envs": 22},  # of which the last is at no table
    "self_play": {
        "pool_share": 0.3,
        "opponents": [{"player": "secret_games:highest", "share": 0.3}],
    },
    "evaluation": {"episodes": 4, "every": EVERY},
    "learner": {"batch_size": 64, "device": "cpu"},
    "stop.env_steps": BUDGET,
}
MEMORY = {"agent.network.core": "lstm", "agent.network.lstm": 8, "agent.sequence_length": 3}
STACKED = {"env.frame_stack": STACK}
TOGETHER = {"env.id": "secret_games:SecretsTogether"}
REMOTE = {"actors.inference": "remote"}
WORKERS = {"actors.workers": 2, "actors.envs": 18, "self_play.opponents": []}
PPO = {"algorithm": {"id": "audited_seats:SeatPPO", "kwargs": {"epochs": EPOCHS}}}
PPO |= {"agent.rollout_length": 7}
IMPALA = {"algorithm": "audited_seats:SeatIMPALA", "agent.rollout_length": 7}
TABLE = {"replay": {"warmup": 200, "ratio": 4, "max_ratio": None, "block_length": BLOCK}}
APEX = TABLE | {"algorithm": "audited_seats:SeatApeX", "agent.n_step": 2}
R2D2 = APEX | MEMORY | {"algorithm": "audited_seats:SeatR2D2", "learner.batch_size": 16}
R2D2 |= {"agent.burn_in": 2, "agent.stride": 2}


def case(name, settings, tier=None):
    return pytest.param(settings, id=name, marks=[getattr(pytest.mark, tier)] if tier else [])


def whole_numbers(rows):
    return [tuple(map(int, row)) for row in rows.tolist()]


class Audit:
    """A finished run. A move is named by its spell, and a player by (copy, episode, seat)."""

    def __init__(self, folder, settings):
        self.folder, self.stack = folder, settings.get("env.frame_stack", 1)
        self.n_step = settings.get("agent.n_step", 1)
        given = settings | {"env.kwargs.folder": str(folder)}
        self.summary = train(BASE, given, run_dir=folder / "run", quiet=True)
        self.steps = read(folder, "steps", STEPS)
        self.moves, self.times, self.endings = {}, defaultdict(list), {}
        for copy, episode, t, seat, action, due, end in whole_numbers(read(folder, "moves", MOVES)):
            self.moves[copy, episode, t, seat] = action
            self.times[copy, episode, seat].append(t)
            self.endings[copy, episode] = t + 1, due, end
        explored = whole_numbers(read(folder, "explored", SPELLS))
        self.passes = Counter((copy, episode, seat) for copy, episode, _, seat in explored)
        self.own = [move for move in self.moves if (*move[:2], move[3]) in self.passes]
        self.theirs = set(whole_numbers(read(folder, "theirs", SPELLS)))
        self.check_seating(has_function="self_play.opponents" not in settings)
        self.check_steps()
        self.check_budget_and_grid()

    def check_seating(self, has_function):
        """The agent plays all sides or one, with one pass for each move and one for the end."""
        assert self.theirs.isdisjoint(self.own) and bool(self.theirs) == has_function
        assert len(self.moves) - len(self.own) - len(self.theirs) > 20  # which are the pool's
        for copy, episode in self.endings:
            movers = {seat for seat in range(3) if (copy, episode, seat) in self.times}
            own = {seat for seat in movers if (copy, episode, seat) in self.passes}
            assert own in (movers, movers & SIDES[0], movers & SIDES[1])
            for seat in own if (copy, episode + 1) in self.endings else ():
                assert self.passes[copy, episode, seat] == len(self.times[copy, episode, seat]) + 1

    def expected(self, copy, episode, t, seat):
        """The fields of `STEPS` for a move."""
        (length, due, end), times = self.endings[copy, episode], self.times[copy, episode, seat]
        first = times.index(t)
        last = min(first + self.n_step, len(times))
        spans = itertools.pairwise([*times, length][first : last + 1])
        rewards = [sum(pay(copy, episode, one, seat) for one in range(*span)) for span in spans]
        # Only a player on turn has a new observation at the end, and only if the game was cut.
        shown = [*times, length if end != TERMINATED and due in (seat, -1) else times[-1]]

        def stack(place):
            rows = [[copy, episode, one, seat, MARK] for one in shown[: place + 1][-self.stack :]]
            return [[0] * 5] * (STACK - len(rows)) + rows

        returns = sum(GAMMA**k * one for k, one in enumerate(rewards))
        discount = 0 if last == len(times) and end == TERMINATED else GAMMA ** len(rewards)
        return (
            stack(first),
            stack(last),
            seat,
            self.moves[copy, episode, t, seat],
            returns,
            discount,
        )

    @functools.cached_property
    def trained(self):
        return whole_numbers(self.steps["seen"][:, -1, :-1])

    def check_steps(self):
        assert set(self.trained) <= set(self.own)
        assert {move[3] for move in self.trained} == {0, 1, 2}
        expected = functools.cache(self.expected)
        columns = zip(*(expected(*move) for move in self.trained), strict=True)
        for name, column in zip(STEPS.names, columns, strict=False):
            np.testing.assert_array_equal(self.steps[name], column, name)
        # So the learner's network has had the very inputs and memory that the actor's had.
        assert abs(self.steps["gap"]).max() < 1e-5

    def check_budget_and_grid(self):
        assert BUDGET <= self.summary.env_steps <= BUDGET + 44
        assert 0 <= len(self.own) - self.summary.env_steps <= 44  # some still await their outcome
        scores = lines(self.folder / "run", "evaluation")
        assert [row["env_steps"] // EVERY for row in scores] == [1, 2, 3, 4, 5, 6]
        assert all("info/rating" in row for row in scores)


@pytest.mark.parametrize(
    "settings",
    [
        case("ppo with memory and stacks", PPO | MEMORY | STACKED),
        case("remote", PPO | REMOTE | {"agent.rollout_mode": "overlapped"}, "slow"),
        case("at once", PPO | MEMORY | TOGETHER, "long"),
        case("workers", PPO | STACKED | WORKERS, "long"),
        case("impala", IMPALA | MEMORY, "long"),
    ],
)
def test_each_own_move_is_in_one_rollout_and_is_used_in_every_epoch(tmp_path, settings):
    audit, uses = Audit(tmp_path, settings), read(tmp_path, "uses", USES)
    trained = set(audit.trained)
    assert len(trained) == len(audit.trained) > BUDGET / 2
    # A cut takes all that is known, however long ago a seat has last moved.
    newest = {copy: episode for copy, episode, *_ in sorted(trained)}
    assert trained >= {move for move in audit.own if move[1] < newest[move[0]]}

    moves = whole_numbers(uses[list(SPELLS.names)])
    counts, epochs = Counter(moves), EPOCHS if isinstance(settings["algorithm"], dict) else 1
    assert counts == dict.fromkeys(trained, epochs)
    assert abs(uses["gap"]).max() < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        case("apex with stacks", APEX | STACKED, "slow"),
        case("r2d2", R2D2, "slow"),
        case("remote r2d2 with stacks", R2D2 | STACKED | REMOTE, "long"),
        case("at once in workers", APEX | TOGETHER | WORKERS, "long"),
    ],
)
def test_each_own_move_is_stored_once_and_the_ratio_holds(tmp_path, settings):
    audit, shard = Audit(tmp_path, settings), restore_shard(tmp_path / "run")
    table, layout = shard.table, shard.table._layout
    slots = table._slots(0, len(table))[None]
    batch = Unpacker(layout).unpack(table._gather(slots, np.ones(slots.shape), np.ones(1)).at(0))
    spells = frames(batch.rows["observation"])[layout.offsets.index(0) :, :, 0, -1, :-1]
    new = np.arange(len(spells))[:, None] < np.minimum(batch.after, layout.stride)
    stored = set(whole_numbers(spells[new]))
    assert len(stored) == new.sum() == shard.limiter.collected and not table.dropped_records
    assert stored <= set(audit.own)
    assert table.blocks.added * BLOCK <= sum(audit.passes.values())

    streams = defaultdict(list)
    for move in audit.own:
        streams[move[0], move[3]].append(move in stored)
    for flags in streams.values():  # only the newest wait, for their block or in a chunk under way
        assert flags == sorted(flags, reverse=True)
        assert flags.count(False) <= 3 * BLOCK + layout.max_after
    assert shard.limiter.trained / shard.limiter.collected == pytest.approx(4, rel=0.15)


@functools.cache
def nim_values(heap, epsilon):
    """Of taking 1 and 2, against a player who takes the best, or with `epsilon` any."""

    def after(left):
        replies = nim_values(left, epsilon)
        odds = epsilon / len(replies) + (1 - epsilon) * (np.array(replies) == max(replies))
        outcomes = [
            0.9 * max(nim_values(left - taken, epsilon)) if left > taken else -1
            for taken in (1, 2)[:left]
        ]
        return float(np.average(outcomes, weights=odds))

    return [after(heap - taken) if heap > taken else 1 for taken in (1, 2)[:heap]]


@pytest.mark.slow
def test_q_learning_finds_the_values_of_nim(tmp_path):
    config = {
        "algorithm": "apex",
        "env": {"library": "pettingzoo", "id": "secret_games:Nim"},
        "agent": {"gamma": 0.9, "n_step": 1, "network.hidden": [32]},
        "actors": {"epsilon": 0.4, "epsilon_spread": 0},
        "self_play.pool_share": 0,
        "team.show_seat": False,  # so the rarest move has some 2,000 outcomes, and an error of 0.02
        # With less than the whole correction, priorities would overweigh the rival's rare slips.
        "replay": {"ratio": 4, "warmup": 200, "beta": 1},
        "learner": {"batch_size": 256, "lr": 3e-3, "lr_decay_updates": 600, "lr_final": 1e-4},
        "evaluation": {"episodes": 4, "every": 10**9},
        "stop.env_steps": 48_000,
    }
    train(config, run_dir=tmp_path, quiet=True)
    policy = load_policy(tmp_path / "last.safetensors")
    for seat, heap in itertools.product(range(2), range(1, 6)):
        policy.reset(seat=seat)
        decision = policy.step({"heap": heap, "action_mask": np.int8([1, heap > 1])})
        assert decision.q_values[:heap] == pytest.approx(nim_values(heap, 0.4), abs=0.07)
        assert decision.action == heap % 3 or heap == 3
