"""The learner's update on a batch in memory, and a plain eager one to compare it with."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from plans import plan_for
from processes import workload
from torch import Tensor, nn

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Batch, allocate
from qtroupe.launch.plan import Plan
from qtroupe.learner.trainer import Trainer

Update = Callable[[], int]


def plan_of(preset: str, *overrides: str) -> Plan:
    return plan_for(load_config(workload(preset), overrides))


def random_batch(plan: Plan) -> Batch:
    layout, size, rng = plan.layout, plan.config.learner.batch_size, np.random.default_rng(0)
    rows = allocate(layout.plain_rows, len(layout.offsets), size)
    records = allocate(layout.records, size)
    for column in (*rows.values(), *records.values()):
        column[:] = rng.integers(2, size=column.shape)
    for leaf in plan.spec.leaves:
        if leaf.name in layout.packed:  # item by item in memory, as unpacking leaves them
            shape = (size, len(layout.offsets), 1, *leaf.seen_shape)
            rows[leaf.name] = rng.integers(256, size=shape, dtype=np.uint8).swapaxes(0, 1)
    before, after = np.full(size, layout.max_before), np.full(size, layout.max_after)
    return Batch(np.arange(size), np.ones(size, np.float32), before, after, rows, records)


def ours(plan: Plan, change: Callable[[Trainer], object] = lambda _: None) -> Update:
    """It waits for each update's priorities, so a GPU has finished when it returns."""
    trainer, batch = Trainer(plan.agent), random_batch(plan)
    change(trainer)

    def update() -> int:
        trainer.update(batch)
        return 1

    return update


def eager_nature(plan: Plan) -> Update:
    """Dueling double DQN on the Nature network, as one would first write it."""
    learner, batch, actions = plan.config.learner, random_batch(plan), plan.spec.actions
    online = nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        nn.Linear(512, 1 + actions),
    )
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), learner.lr, eps=learner.adam_eps)
    start, end = torch.from_numpy(np.ascontiguousarray(batch.rows["observation"][:, :, 0]))
    records = {name: torch.from_numpy(column) for name, column in batch.records.items()}
    weights = torch.from_numpy(batch.weights)[:, None]

    def q_values(network: nn.Module, frames: Tensor) -> Tensor:
        value, advantages = network(frames).split([1, actions], 1)
        return value + advantages - advantages.mean(1, keepdim=True)

    def update() -> int:
        with torch.no_grad():
            frames = end.float().div_(255)
            value = q_values(target, frames).gather(1, q_values(online, frames).argmax(1, True))
            goal = records["return"] + records["discount"] * value
        q = q_values(online, start.float().div_(255)).gather(1, records["action"])
        optimizer.zero_grad()
        (weights * nn.functional.huber_loss(q, goal, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(online.parameters(), learner.max_grad_norm)
        optimizer.step()
        (goal - q).detach().abs().numpy()
        return 1

    return update
