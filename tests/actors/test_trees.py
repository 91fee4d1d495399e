"""Trees of arrays from a user's `explore`, as extras and as actions, on their way to its loss."""

import numpy as np
import pytest
import torch
from reference import Episode
from rig import LISTING, OBSERVATION, SPELL, Rig, plan_for, plan_of, weights_of
from test_experience import defaults
from test_inference import check_remote_against_local

from qtroupe.agents.algorithm import Algorithm, Loss
from qtroupe.agents.algorithms.q_learning import R2D2, ApeX
from qtroupe.agents.exploration import Acted
from qtroupe.agents.networks.network import Network
from qtroupe.agents.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.spec import EnvSpec, Leaf
from qtroupe.core.trees import flatten, unflatten
from qtroupe.envs.batched import Step
from qtroupe.learner.trainer import Trainer

SEQUENCES = {"agent__sequence_length": 4, "agent__stride": 3, "agent__burn_in": 2}


class Noting(ApeX):
    """Notes what it saw, and how many steps and which sum of actions it has behind it."""

    def explore(self, outputs, context):
        action, spell = super().explore(outputs, context).action, context.rows[SPELL]
        behind = context.carry("behind", (2,), np.int64)
        place = (100 * spell[..., 1] + spell[..., 2]).astype(np.int32)
        extras = {"seen": (spell.astype(np.float64) / 2, place), "behind": behind.copy()}
        assert not behind[context.first].any()
        behind += np.stack([np.ones_like(action), action], -1)
        return Acted(action, extras)


class NotingSequences(Noting, R2D2):
    pass


noting = pytest.mark.parametrize("algorithm", ["test_trees:Noting", "test_trees:NotingSequences"])


def training_batch(plan, transport, steps):
    """All that an actor shipped, as the algorithm's loss gets it, and the steps that are real."""
    trainer = Trainer(plan.agent)
    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(PolicyRunner), steps)
    batch = trainer.view(trainer.stage(rig.everything()).delivery.tensors)
    return batch, [tuple(place) for place in batch.valid.nonzero().tolist()]


@defaults
@noting
def test_extras_reach_the_loss_beside_their_own_step(transport, defaults, algorithm):
    kwargs = {"episodes": [(3, True), (23, False), (1, False), (8, True)], "masked": True}
    settings = LISTING | SEQUENCES | {"actors__envs": 3, "learner__device": "cpu"} | defaults
    plan = plan_for("Film", kwargs, algorithm=algorithm, **settings)
    batch, places = training_batch(plan, transport, 200)
    assert batch.extras.keys() == {"seen", "behind"} and type(batch.extras["seen"]) is tuple
    (half, place), behind, starts = batch.extras["seen"], batch.extras["behind"], 0
    assert (half.dtype, place.dtype, behind.dtype) == (torch.float32, torch.int32, torch.int64)
    assert half.shape[:3] == place.shape == behind.shape[:3] == batch.action.shape
    for here in places:
        name, number, t = batch.rows[SPELL][here].int().tolist()
        actions = Episode(plan.config, name, number).actions
        assert batch.action[here] == actions[t]
        assert half[here].tolist() == [name / 2, number / 2, t / 2]
        assert place[here] == 100 * number + t
        assert behind[here].tolist() == [t, sum(actions[:t])]
        starts += t == 0 and number > 0
    assert len(places) > 150 and starts > 10


@defaults
@noting
def test_remote_extras_and_carried_arrays_equal_local_ones(defaults, algorithm):
    chunks = check_remote_against_local(algorithm=algorithm, **defaults)
    behind = [unflatten("extras", chunk.rows | chunk.records)["behind"] for chunk in chunks]
    assert max(one[..., 0].max() for one in behind if one.size) >= 22  # the longest episode's


ACTION_LEAVES = (
    Leaf(("move",), (), "int64", (0,), (3,)),
    Leaf(("aim", 0), (2,), "float32"),
    Leaf(("aim", 1), (2,), "int64", (0, 0), (4, 5)),
)


def action_for(spell):
    whole = spell.astype(np.int64)
    return {"move": whole.sum(-1) % 3, "aim": (spell[..., ::2] / 4 + 1, whole[..., 1:] % [4, 5])}


def listed(tree, place=()):
    return {name: column[place].tolist() for name, column in flatten("", tree).items()}


class Aiming(Algorithm):
    def make_network(self):
        return Network(self.network_spec.replace(core_size=0))

    def explore(self, outputs, context):
        return Acted(action_for(context.rows[OBSERVATION]))

    def decide(self, outputs, mask):
        zeros = torch.zeros_like(outputs["features"][..., :2])
        return {"action": {"move": zeros[..., 0].long(), "aim": (zeros, zeros.long())}}

    def loss(self, batch):
        errors = batch.current(self.network)["features"][..., :2] - batch.action["aim"][0]
        return Loss(batch.mean(errors.square().sum(-1)))


class AimingSequences(Aiming):
    items = "sequences"


class Ranges:
    """Two environments that spell out (environment, episode, step), and check their actions."""

    count, time_limit, lengths = 2, None, np.array([3, 7])

    def reset(self, seed, options=None):
        self.rows = 0
        return self.show()

    def step(self, envs, actions):
        assert listed(actions) == listed(action_for(self.spell))
        self.rows += 1
        return self.show()

    def show(self):
        envs, (episode, t) = np.arange(2), np.divmod(self.rows, self.lengths + 1)
        self.spell = np.stack([envs, episode, t], -1)[:, None].astype(np.float32)
        last = t == self.lengths
        return Step(envs, {OBSERVATION: self.spell}, np.zeros((2, 1)), t == 0, last, last)


@pytest.mark.parametrize("algorithm", ["test_trees:Aiming", "test_trees:AimingSequences"])
def test_an_action_that_is_a_tree_reaches_the_loss(transport, monkeypatch, algorithm):
    monkeypatch.setattr(EnvSpec, "action_leaves", ACTION_LEAVES)
    monkeypatch.setattr("rig.open_envs", lambda *_, **__: Ranges())
    settings = {key.replace("__", "."): value for key, value in (LISTING | SEQUENCES).items()}
    settings |= {"algorithm": algorithm, "actors.envs": 2, "learner.device": "cpu"}
    spec = EnvSpec((Leaf((), (3,), "float32"),), actions=3)
    plan = plan_of(load_config({"env.id": "any"}, settings), spec)
    batch, places = training_batch(plan, transport, 120)

    assert type(batch.action["aim"]) is tuple and len(places) > 90
    move, (offset, cell) = batch.action["move"], batch.action["aim"]
    assert (move.dtype, offset.dtype, cell.dtype) == (torch.int64, torch.float32, torch.int64)
    nothing = {"move": np.array(-1), "aim": (np.zeros(2), np.full(2, -1))}
    for here in places:
        spell = batch.rows[OBSERVATION][here].numpy()
        assert listed(batch.action, here) == listed(action_for(spell))
        if algorithm.endswith("Sequences"):
            wanted = action_for(spell - [0, 0, 1]) if spell[2] else nothing
            assert listed(unflatten("previous_action", batch.rows), here) == listed(wanted)
