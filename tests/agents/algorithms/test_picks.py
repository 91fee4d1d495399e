"""Every kind of algorithm with sets and picks: alone, in teams and against opponents."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from set_games import CUE, OFFERS, STEPS, settings
from support.rig import plan_of
from torch import nn

from qtroupe.actors.actor import Interaction
from qtroupe.actors.rollouts import rollout_builder
from qtroupe.agents import ApeX, ExplorationContext, ItemScores
from qtroupe.agents.algorithms import average_policy
from qtroupe.agents.algorithms.average_policy import TARGET, Reservoir
from qtroupe.agents.algorithms.novelty import CellCounts, CountedSet, EpisodeCounts
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.experience import PREVIOUS_ACTION, REWARD, Version
from qtroupe.core.leaves import MASK, Leaf
from qtroupe.core.rollouts import ACTED
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.launch import train
from qtroupe.tools.entrants import Entrants
from qtroupe.tools.match import match

PRESENT = "present['offers']"
TABLE = CountedSet(PRESENT, [Leaf(("offers",), (7, 2), "float32", in_set=True)], pick=True)
SMALL = {
    "agent.network": {"hidden": [16], "item_hidden": [16, 16], "lstm": 16},
    "actors.envs": 16,
    "learner.device": "cpu",
}
RIVALS = {"env.sides": [[0], [1]]}
slow, long = (
    functools.partial(pytest.param, marks=one) for one in (pytest.mark.slow, pytest.mark.long)
)


@pytest.fixture(autouse=True)
def brief_probes(monkeypatch):
    monkeypatch.setattr("qtroupe.envs.multiagent.random_play._STEPS", 30)


class OwnHead(nn.Module):
    def __init__(self, features, spec):
        super().__init__()
        self.layer, self.scores = nn.Linear(features, 8), ItemScores(8, spec)

    def forward(self, features, items):
        return self.scores(self.layer(features).tanh(), items)

    def rescale(self, factor):
        self.scores.rescale(factor)


class OwnPicks(ApeX):
    def make_head(self, features):
        return OwnHead(features, self.network_spec)


class FixedHead(ApeX):
    def make_head(self, features):
        return nn.Linear(features, self.choices.count)


@pytest.mark.parametrize(("name", "form"), [("InTurn", "table"), ("AtOnce", "sequence")])
def test_a_seats_rollouts_keep_each_pick_with_its_items_from_cut_to_cut(name, form):
    task = settings(name, form, room=20, mask="info")
    plan = plan_of(load_config(task, SMALL | RIVALS | {"algorithm": "ppo", "actors.envs": 2}))
    agent, facts, widths, hits = plan.agent, plan.facts.algorithm, set(), []
    runner, builder = PolicyRunner(agent), rollout_builder(plan.config, plan.spec, facts, 2)
    with contextlib.closing(open_envs(plan.config.env, plan.spec, 2)) as envs:
        interaction = Interaction(agent, facts, envs, slot=0, lease=0)
        for _ in range(60):
            for _ in range(3):
                builder.observe(interaction.step, interaction.inputs)
                builder.add(answer := runner.step(interaction.inputs))
                widths.add(interaction.inputs.rows[PRESENT].shape[-1])
                interaction.record(answer)
                interaction.advance(answer)
                interaction.observe()
            rows = builder.cut(Version("", 0), 0).rows
            acted, mask = rows[ACTED][:-1], rows[MASK][:-1, :, 0]
            worths = np.pad(rows[OFFERS][:-1, :, 0, :, 0], [(0, 0), (0, 0), (2, 0)])
            best = np.where(mask, worths, -1).argmax(-1) == rows[PREVIOUS_ACTION][1:, :, 0]
            assert (best == rows[REWARD][1:, :, 0])[acted].all()
            assert (rows[OFFERS].any(-1) == rows[PRESENT]).all()
            hits += best[acted].tolist()
    assert len(widths) > 2 and len(hits) > 100 and 0 < np.mean(hits) < 1


def test_a_reservoir_widens_with_the_items_within_its_bytes(monkeypatch):
    monkeypatch.setattr(average_policy, "_MOST_BYTES", 10_000)
    spec = probe_env(load_config(settings("Shop", room=500)).env, 0)
    reservoir, sizes = Reservoir(spec), []
    for width in (4, 16, 8):  # each decision's numbers are its width
        shapes = {CUE: [1], OFFERS: [width, 2], PRESENT: [width], MASK: [width + 2]}
        shapes[TARGET] = shapes[MASK]
        given = {name: torch.full((1, 100, 1, *one), float(width)) for name, one in shapes.items()}
        given |= {name: given[name] > 0 for name in (PRESENT, MASK)}
        reservoir.add(given, np.ones((1, 100, 1), bool))
        assert sum(one.nbytes for one in reservoir.buffers()) <= 10_000
        sizes.append(reservoir.size)
    assert sizes == [10_000 // (4 + 9 * width + 5 * (width + 2)) for width in (4, 16, 16)]
    restored = Reservoir(spec)
    restored.load_state_dict(reservoir.state_dict())
    for one in (reservoir, restored):
        drawn = one.sample(torch.Size([2000]))
        width = drawn[CUE]
        assert one.size == sizes[-1] and {16, 8} <= {*width.flatten().tolist()}
        assert (drawn[PRESENT] == (torch.arange(16) < width)).all()
        assert (drawn[OFFERS][..., 0] == drawn[PRESENT] * width).all()
        assert (drawn[TARGET] == drawn[MASK] * width).all()


def offers(items, width):
    table = np.zeros((1, width, 2), np.float32)
    table[0, : len(items)] = np.reshape(items, (-1, 2))
    return {OFFERS: table, PRESENT: np.arange(width)[None] < len(items)}


def test_an_episodes_counts_know_a_set_in_any_order_and_a_pick_by_its_item():
    carried, a, b, c = {}, [1, 2], [3, 4], [5, 6]

    def visit(items, width, made):
        rows, rng = {name: one[None] for name, one in offers(items, width).items()}, None
        context = ExplorationContext(rows, np.zeros(1, bool), np.zeros(1), 1, 0, rng, carried)
        counts = EpisodeCounts(context, [], 2 + width, [TABLE])
        counts.add(np.full((1, 1, 1), made))
        return counts.visits.item(), counts.tries[0, 0, : 2 + len(items)].tolist()

    assert visit([a, b, c], 4, made=2) == (0, [0, 0, 0, 0, 0])
    assert visit([b, c, a], 8, made=0) == (1, [0, 0, 0, 0, 1])
    assert visit([c, a, b], 4, made=0) == (2, [1, 0, 0, 1, 0])
    for other in ([a, b], [[1, 4], [3, 2], c], [a, b, c, [0, 0]], []):
        assert visit(other, 4, made=0)[0] == 0


def test_the_runs_counts_know_items_in_any_slot_and_leave_out_padding():
    cells, valid, a, b, c = (
        CellCounts([], [TABLE]),
        torch.ones(1, dtype=bool),
        [0, 9],
        [9, 0],
        [9, 9],
    )

    def rows(items, width):
        return {name: torch.from_numpy(one) for name, one in offers(items, width).items()}

    seen = [([a, b], 4), ([b, a], 8), ([b, a], 2), ([a, c], 4), ([], 4), ([a, [0, 0]], 4), ([], 8)]
    assert [cells.add(rows(*one), valid).item() for one in seen] == [1, 2, 3, 1, 1, 1, 2]
    made = torch.arange(6)[None] == 3
    assert (cells.add_choices(rows([a, c], 4), made) == made).all()
    tried = cells.add_choices(rows([c, a], 8), torch.zeros(1, 10, dtype=bool))
    assert tried[0].nonzero().tolist() == [[2]]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [("test_picks:FixedHead", "needs a head with ItemScores"), ("dpg", "needs continuous actions")],
)
def test_an_algorithm_that_cannot_pick_is_refused(algorithm, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(load_config(settings("Shop"), {"algorithm": algorithm}))


def trained(folder, algorithm, task, steps, more):
    run = {"algorithm": algorithm, "stop.env_steps": steps, "evaluation.every": steps}
    run |= {"evaluation.episodes": 32} | more
    return train(task, SMALL | run, run_dir=folder, inline=True, quiet=True)


@pytest.mark.parametrize("algorithm", ["apex", "r2d2", "novelty"])
def test_no_pick_is_held_by_default(algorithm):
    assert plan_of(load_config(settings("Shop"), {"algorithm": algorithm})).config.actors.hold == 1


SHOP, BIDS = settings("Shop", mask="info"), functools.partial(settings, "BiddingShop", pick=False)
SHORT = {"agent.gamma": 0.5}
Q = SHORT | {"replay.warmup": 200, "replay.ratio": 4, "learner.lr": 5e-3}
SEQUENCES = Q | {"agent": {"sequence_length": STEPS, "burn_in": 0, "stride": STEPS}}
SEQUENCES |= {"agent.network.core": "gru", "learner.batch_size": 16, "actors.hold": 1}
ROLLOUTS = SHORT | {"agent.rollout_length": 16, "learner.lr": 5e-3}
OFTEN = {"learner.batch_size": 64}  # for more updates from the same steps
VDN, SHARED = {"team.method": "vdn"}, {"pay": "shared"}


@pytest.mark.parametrize(
    ("algorithm", "task", "steps", "more", "best"),
    [
        slow("apex", settings("InTurn", mask="observation", **SHARED), 8000, Q | VDN, 12),
        long("apex", settings("AtOnce", "sequence", leaves="truncated", **SHARED), 6000, Q, 8),
        long("apex", settings("AtOnce", leaves="away", **SHARED), 6000, Q, 10),
        long("r2d2", settings("AtOnce", recall=True, **SHARED), 20_000, SEQUENCES | VDN, 10),
        long("ppo", settings("AtOnce", leaves="terminated", **SHARED), 4000, ROLLOUTS, 8),
        long(
            "recurrent_ppo",
            settings("InTurn", "sequence", recall=True, **SHARED),
            20_000,
            ROLLOUTS | {"agent.network.core": "gru"},
            10,
        ),
        long("impala", SHOP, 8000, ROLLOUTS | OFTEN | {"agent.rollout_length": 4}, 6),
        slow("test_picks:OwnPicks", SHOP, 5000, Q, 6),
        long("novelty", settings("Shop", "sequence"), 8000, SEQUENCES, 6),
        long("novelty", BIDS(compound=True), 8000, SEQUENCES, 6),
        long("dpg", BIDS("sequence"), 5000, Q | OFTEN, 6),
        long("rdpg", BIDS(), 6000, {k: v for k, v in SEQUENCES.items() if k != "actors.hold"}, 6),
        long("apex", BIDS(compound=True), 6000, Q | OFTEN, 6),
        long("ppo", BIDS("sequence", compound=True), 8000, ROLLOUTS, 6),
        long("apex", settings("OnlyShops-v0", "sequence", mode="SameStep"), 5000, Q, 6),
        long(
            "ppo",
            SHOP,
            3000,
            ROLLOUTS | {"env.single_copy": True, "actors.envs": 1, "agent.rollout_length": 256},
            6,
        ),
    ],
)
def test_it_learns(tmp_path, algorithm, task, steps, more, best):
    """`best` is the return of a player who is never wrong."""
    score = trained(tmp_path / "run", algorithm, task, steps, more).final_eval_return
    assert score > 0.85 * best


@pytest.mark.slow
def test_self_play_learns_to_pick_and_then_plays_a_larger_game(tmp_path):
    """The best player would win by about 4."""
    task, run = settings("AtOnce", pay="rival", room=5), tmp_path / "run"
    more = {
        "algorithm.kwargs.stochastic": True,
        "self_play": {"opponents": [{"player": "set_games:best_offer", "share": 0.2}]},
        "actors.envs": 64,
        "learner": {"batch_size": 128, "lr": 5e-3},
        "evaluation.every": 4500,
    }
    trained(run, "mmd", task, 9000, more | SHORT)
    larger = Entrants([run, "random"], 100, overrides=["env.kwargs.room=7"], allow=["set_games"])
    assert match(larger)["mean_return"][0][1] > 2
