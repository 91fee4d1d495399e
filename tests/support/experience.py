"""Checks of an actor's items against the slow reference."""

import contextlib

import numpy as np
import pytest
import torch
from known_envs import spell_mask

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.sockets import Transport
from support.reference import Episode
from support.rig import (
    DEFAULT,
    OBSERVATION,
    PLAIN,
    Rig,
    scripted_q,
    weights_of,
)

SHIPPED = {key.replace(".", "__"): DEFAULT for key in [*PLAIN, "agent.network.hidden"]}
HALF_DECAYED = 300  # updates, at which the shipped epsilon has come half of its way
defaults = pytest.mark.parametrize("defaults", [{}, SHIPPED], ids=["plain", "shipped"])
algorithms = pytest.mark.parametrize("algorithm", ["apex", "r2d2"])


def calibrated_trainer(plan):
    """It has set its input statistics and its output scale, and its next update leaves them be.

    Its target equals its network and its time baseline is empty, as first priorities assume.
    """
    trainer = Trainer(plan.agent)
    with Transport() as transport:
        rig = Rig(plan, transport, arrays=weights_of(trainer))
        actor = rig.actor(PolicyRunner)
        with contextlib.closing(rig.envs):
            rig.act(actor, 100)
        batch = rig.everything()
    for _ in range(3):
        trainer.update(batch)
    network = trainer.algorithm.network
    trainer.algorithm.target.network.load_state_dict(network.state_dict())
    for table in trainer.algorithm.time_baseline.tables:
        table.means.zero_()
    assert network.unit.size != 1
    return trainer


def anchors_of(batch, time):
    return [tuple(map(int, row)) for row in batch.rows[OBSERVATION][time, :, 0].tolist()]


def check_transitions(config, batch, priorities=None, q=scripted_q):
    for item, (name, number, t) in enumerate(anchors_of(batch, 0)):
        episode = Episode(config, name, number)
        total, end, discount = episode.n_step(t)
        assert batch.rows[OBSERVATION][1, item, 0].tolist() == episode.observation(end)
        assert batch.records["action"][item, 0] == episode.actions[t]
        assert batch.records["return"][item, 0] == pytest.approx(total, abs=1e-4)
        assert batch.records["discount"][item, 0] == pytest.approx(discount)
        if episode.masked:
            assert (batch.rows["action_mask"][1, item, 0] == spell_mask(number, end)).all()
        if priorities is not None:
            assert priorities[item] == pytest.approx(episode.error(t, q), abs=1e-3)


def check_sequences(config, batch, priorities=None, q=scripted_q):
    agent = config.agent
    for item, (name, number, anchor) in enumerate(anchors_of(batch, agent.burn_in)):
        episode = Episode(config, name, number)
        first = max(0, anchor - agent.burn_in)
        last = min(episode.length, anchor + agent.sequence_length + agent.n_step - 1)
        assert (batch.before[item], batch.after[item]) == (anchor - first, last - anchor)
        assert batch.records["terminated"][item] == (last == episode.length and episode.terminates)
        if q is scripted_q:
            assert (batch.records["state"][item] == first).all()  # the script's state counts rows

        wanted = range(anchor - agent.burn_in, anchor + agent.sequence_length + agent.n_step)
        times = [min(max(t, first), last) for t in wanted]
        rows = {column: values[:, item, 0].tolist() for column, values in batch.rows.items()}
        assert rows[OBSERVATION] == [episode.observation(t) for t in times]
        assert rows["previous_action"] == [episode.actions[t - 1] if t else -1 for t in times]
        assert rows["reward"] == [episode.reward(t - 1) if t else 0 for t in times]
        if priorities is not None:
            trained = range(anchor, min(episode.length, anchor + agent.sequence_length))
            errors = [episode.error(t, q) for t in trained]
            mixed = agent.priority_eta * max(errors) + (1 - agent.priority_eta) * np.mean(errors)
            assert priorities[item] == pytest.approx(mixed, abs=1e-3)


both = pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["numpy", "torch"])
