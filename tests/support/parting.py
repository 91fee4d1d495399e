"""One of two learners that are told to stop at different moments, over and over."""

import contextlib
import random
from types import SimpleNamespace
from unittest import mock

import torch

from qtroupe.core.errors import CrashError
from qtroupe.learner.group import Group, open_store
from qtroupe.learner.learner import Learner

BATCH = SimpleNamespace(batch=SimpleNamespace(weight_scale=1, count_trained=lambda steps: steps))


class Counting:
    """A trainer whose update is one collective. With NCCL, one begun alone would never return."""

    updates = begun = 0
    steps_per_item, device = 1, torch.device("cpu")
    agent = SimpleNamespace(config=SimpleNamespace(agent_import_paths=()))

    def start(self, staged, share, group):
        self.begun += 1
        progress = torch.tensor(self.progress)  # which sets the learning rate
        assert group.sum(progress) == 2 * progress > 0
        self.updates += 1
        return SimpleNamespace(delivery=SimpleNamespace(ready=True))

    def finish(self, started):
        return None


def stop_after(store, rank, steps, has_batch):
    """Returns the updates that it began and ended, and whether the group outlived it."""
    trainer, group = Counting(), Group(open_store(store, 60), rank, 2, torch.device("cpu"))
    batches = SimpleNamespace(fill=lambda timeout: has_batch(), take=lambda: BATCH)
    learner = Learner(trainer, batches, None, group=group, progress=random.random)
    with contextlib.suppress(CrashError):
        for timeout in steps:
            learner.step(timeout)
        learner.wind_down()
    group.close()
    return trainer.begun, trainer.updates, torch.distributed.is_initialized()


@mock.patch("qtroupe.learner.group._PARTING_SECONDS", 60)
def races(store, rank):
    rng = random.Random(rank)
    # Each ends with a vote under way, for all that it knows.
    plans = [[rng.choice([0, 0.02]) for _ in range(rng.randrange(12))] + [0] for _ in range(12)]
    return [
        stop_after(f"{store}-{number}", rank, steps, lambda: rng.random() < 0.8)
        for number, steps in enumerate(plans)
    ]


def starved(store, rank):
    """The first stops, while the second has no batch and is never told to."""
    steps = iter(lambda: 0, None) if rank else [0]
    return stop_after(f"{store}-starved", rank, steps, lambda: not rank)
