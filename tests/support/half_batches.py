"""One of two learners: `python -m half_batches STORE RANK`. Compares itself with one alone."""

import dataclasses
import json
import sys

import numpy as np
import torch

from qtroupe.configs.import_paths import ImportPath
from qtroupe.learner.group import Group, open_store
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.sockets import Transport
from support import parting
from support.frozen import EPISODES, SMALL, Frozen, reconfigured
from support.rig import SCALED, plan_for, weights_of


def flat(trainer):
    return np.concatenate([value.ravel() for value in weights_of(trainer).values()])


def calibrated(frozen, batch, whole, group):
    """Each learner sees other values. Both must end with the statistics of the whole batch."""
    plan = plan_for("Spell", EPISODES, algorithm="r2d2", **SMALL | SCALED)
    config = plan.config.model_copy(update={"learner": frozen.config.learner})
    trainer, alone = (Trainer(dataclasses.replace(plan.agent, config=config)) for _ in range(2))
    start = flat(trainer)
    for _ in range(2):
        trainer.update(batch, 0.5, group)
        alone.update(whole)
    result = {
        "scaled": flat(trainer).tolist(),
        "scaled_moved": float(abs(flat(trainer) - start).max()),
    }
    for name, one in [("moments", trainer), ("moments_alone", alone)]:
        network = one.algorithm.network
        parts = network.encoders[0].standardizer.moments, network.rewards.moments
        result[name] = torch.cat(parts, 1).flatten().tolist()
    return result


def against_one(agent, rank, group, ours, whole, earlier_updates=0):
    """Three updates together and alone. Only the first learner starts from the other's state."""
    alone, trainer = Trainer(agent), Trainer(reconfigured(agent, seed=rank))
    for _ in range(earlier_updates):
        alone.update(whole)
    if earlier_updates and rank == 0:
        trainer.import_state(alone.export_state())
    start = flat(alone)
    trainer.import_state(group.first_learners(trainer.export_state()))
    for _ in range(3):
        share = group.agree(float(ours.weight_scale), ours.count_trained(16), 60)
        trainer.update(ours, share, group)
        alone.update(whole)
    return {
        "weights": flat(trainer).tolist(),
        "moved": float(abs(flat(trainer) - start).max()),
        "difference": float(abs(flat(trainer) - flat(alone)).max()),
    }


def main(store, rank, device="cpu"):
    rank = int(rank)
    options = {"learner__adam_eps": 1e-2, "learner__max_grad_norm": 0.5, "learner__device": device}
    with Transport() as transport:
        frozen = Frozen(transport, algorithm="r2d2", **options)
    agent, whole = frozen.plan.agent, frozen.batch
    weights = np.linspace(0.1, 1, len(whole.keys), dtype=np.float32)
    whole = dataclasses.replace(whole, weights=weights)
    # The halves differ in their largest weight and in how much of them is padding.
    half = np.array_split(np.arange(len(weights)), 2)[rank]
    ours = dataclasses.replace(
        whole,
        keys=whole.keys[half],
        weights=weights[half] / weights[half].max(),
        weight_scale=weights[half].max(),
        before=whole.before[half],
        after=whole.after[half],
        rows={name: column[:, half] for name, column in whole.rows.items()},
        records={name: column[half] for name, column in whole.records.items()},
    )

    group = Group(open_store(store, 60), rank, 2, frozen.trainer.device)
    adamw = reconfigured(
        agent, optimizer=ImportPath("adamw", {"weight_decay": 0.1}), lr_decay_updates=8
    )
    result = against_one(agent, rank, group, ours, whole)
    result["adamw"] = against_one(adamw, rank, group, ours, whole)
    result["restored_adamw"] = against_one(adamw, rank, group, ours, whole, earlier_updates=2)
    result |= calibrated(frozen, ours, whole, group)
    group.leave(None)
    group.close()
    result |= {"races": parting.races(store, rank), "starved": parting.starved(store, rank)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
