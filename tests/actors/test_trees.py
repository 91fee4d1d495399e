"""Trees of arrays from a user's `explore`, as extras and as actions, on their way to its loss."""

import numpy as np
import pytest
import torch
from action_envs import SPACES, TAKEN, gymnasium_mask, numbers, rows_of
from support.experience import defaults
from support.inference import check_remote_against_local
from support.reference import Episode
from support.rig import LISTING, PLAIN, SPELL, Rig, plan_for, plan_of, weights_of, without_defaults

from qtroupe.agents import DPG
from qtroupe.agents.algorithms.q_learning import R2D2, ApeX
from qtroupe.agents.exploration import Acted
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.errors import ConfigError
from qtroupe.core.trees import map_tree, unflatten
from qtroupe.envs.spaces import gymnasium_space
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


def as_numbers(space, action, place):
    """The values that the environment gets for one of a batch's actions."""
    row = map_tree(lambda column: column[place][None].numpy(), action)
    return numbers(gymnasium_space(space), space.each_for_env(row)[0])


@defaults
@pytest.mark.parametrize(
    ("algorithm", "space", "mask"),
    [("apex", "tree", "info"), ("r2d2", "tree", "info"), ("dpg", "arms", ""), ("rdpg", "box", "")],
)
def test_items_with_action_trees_match_what_was_played(transport, defaults, algorithm, space, mask):
    env = {"id": "action_envs:Checking-v0", "kwargs": {"space": space, "mask": mask}}
    settings = LISTING | SEQUENCES | {"actors__envs": 3, "learner__device": "cpu"} | defaults
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    source = PLAIN | {"env": env, "algorithm": algorithm}
    plan = plan_of(load_config(*without_defaults(source, settings)))
    batch, places = training_batch(plan, transport, 200)
    actions, agent = plan.spec.action_space, plan.config.agent
    for here in places:
        name, episode, t = batch.rows[SPELL][here].int().tolist()
        taken, length = TAKEN[name, episode], 3 + episode % 5
        assert as_numbers(actions, batch.action, here) == taken[t]
        end = min(t + agent.n_step, length)
        rewards = [agent.gamma**k * np.sin(sum(one)) for k, one in enumerate(taken[t:end])]
        assert batch.returns[here].item() == pytest.approx(sum(rewards), abs=1e-5)
        discount = agent.gamma ** (end - t) * (end < length or episode % 2)
        assert batch.discounts[here].item() == pytest.approx(discount)
        assert batch.next_rows[SPELL][here].tolist() == [name, episode, end]
        if mask:
            flags = np.concatenate([*rows_of(SPACES[space], gymnasium_mask(SPACES[space], end))])
            assert batch.next_mask[here].tolist() == flags.tolist()
        if plan.facts.algorithm.defaults.sequences:
            previous = unflatten("previous_action", batch.rows)
            if t:
                assert as_numbers(actions, previous, here) == taken[t - 1]
            for leaf in [] if t else actions.leaves:
                assert (leaf.of(previous)[here] == -bool(leaf.sizes)).all()
    assert len(places) > 120


class Overreaching(DPG):
    def explore(self, outputs, context):
        return Acted(super().explore(outputs, context).action * 5)


def test_a_users_continuous_action_must_be_within_one():
    config = load_config({"env.id": "Pendulum-v1", "algorithm": Overreaching})
    with pytest.raises(ConfigError, match="explore should give its action from −1 to 1"):
        plan_of(config)
