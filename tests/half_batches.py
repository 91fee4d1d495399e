"""One of two learners: `python -m half_batches STORE RANK`. Compares itself with one alone."""

import copy
import dataclasses
import json
import sys

import numpy as np
import torch
from rig import SCALED, plan_for
from test_learner import EPISODES, SMALL, Frozen

from qtroupe.learner.group import Group, Rendezvous
from qtroupe.learner.trainer import Trainer
from qtroupe.protocol.sockets import Transport


def flat(trainer):
    return np.concatenate([value.ravel() for value in trainer.online.export_weights().values()])


def calibrated(frozen, batch, group):
    """Each learner sees other statistics, and both must end with the same."""
    plan = plan_for("Spell", EPISODES, algorithm="r2d2", **SMALL | SCALED)
    config = plan.config.model_copy(update={"learner": frozen.config.learner})
    trainer = Trainer(config, plan.blueprint)
    start = flat(trainer)
    for _ in range(2):
        trainer.update(batch, 0.5, group.sum)
    return start, flat(trainer)


def main(store, rank, device="cpu"):
    rank = int(rank)
    torch.backends.cudnn.allow_tf32 = False
    options = {"learner__adam_eps": 1e-2, "learner__max_grad_norm": 0.5, "learner__device": device}
    with Transport() as transport:
        frozen = Frozen(transport, algorithm="r2d2", **options)
    alone, whole = frozen.trainer, frozen.batch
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

    seeded = frozen.config.model_copy(update={"seed": rank})
    trainer, start = Trainer(seeded, frozen.plan.blueprint), copy.deepcopy(flat(alone))
    group = Group(Rendezvous(store, rank == 0, 60), rank, 2, trainer.device)
    trainer.import_state(group.first_learners(trainer.export_state()))
    for _ in range(3):
        share = group.agree(float(ours.weight_scale), ours.count_trained(16), 60)
        trainer.update(ours, share, group.sum)
        alone.update(whole)
    start_of_scaled, scaled = calibrated(frozen, ours, group)
    result = {
        "scaled": scaled.tolist(),
        "scaled_moved": float(abs(scaled - start_of_scaled).max()),
        "weights": flat(trainer).tolist(),
        "moved": float(abs(flat(trainer) - start).max()),
        "difference": float(abs(flat(trainer) - flat(alone)).max()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
