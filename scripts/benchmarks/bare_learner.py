"""The learner's update on a batch in memory, and a plain eager one to compare it with."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from commands import workload
from plans import plan_for
from torch import Tensor, nn

from qtroupe.agents.tensors import CPU, Tensors, to_tensors
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import PREVIOUS_ACTION, REWARD, Batch, allocate
from qtroupe.learner.trainer import Trainer
from qtroupe.roles.place import Plan

Update = Callable[[], int]


def plan_of(preset: str, *overrides: str) -> Plan:
    return plan_for(load_config(workload(preset), overrides))


def random_batch(plan: Plan, seed: int = 0) -> Batch:
    layout, size, rng = plan.layout, plan.config.learner.batch_size, np.random.default_rng(seed)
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


def ours(
    plan: Plan, change: Callable[[Trainer], object] = lambda _: None, timed: bool = True
) -> Update:
    """It waits for each update's priorities, so a GPU has finished when it returns."""
    trainer, batch = Trainer(plan.agent, timed=timed), random_batch(plan)
    change(trainer)
    trainer.update(batch)  # which may time its choices

    def update() -> int:
        trainer.update(batch)
        return 1

    return update


def _nature_torso() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
    )


def _dueling(outputs: Tensor) -> Tensor:
    value, advantages = outputs[..., :1], outputs[..., 1:]
    return value + advantages - advantages.mean(-1, keepdim=True)


def _descent(plan: Plan, network: nn.Module) -> Callable[[Tensor, Tensor, Tensor], int]:
    """One step on Huber's loss, which ends with the errors on the host."""
    learner = plan.config.learner
    optimizer = torch.optim.Adam(network.parameters(), learner.lr, eps=learner.adam_eps)

    def step(q: Tensor, target: Tensor, weights: Tensor) -> int:
        optimizer.zero_grad()
        (weights * nn.functional.huber_loss(q, target, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), learner.max_grad_norm)
        optimizer.step()
        (target - q).detach().abs().cpu().numpy()
        return 1

    return step


def eager_nature(plan: Plan, device: torch.device = CPU) -> Update:
    """Dueling double DQN on the Nature network, as one would first write it."""
    batch = random_batch(plan)
    online = _nature_torso().append(nn.Linear(512, 1 + plan.spec.actions)).to(device)
    target, step = copy.deepcopy(online), _descent(plan, online)
    frames = np.ascontiguousarray(batch.rows["observation"][:, :, 0])

    def update() -> int:
        start, end = torch.from_numpy(frames).to(device)
        records = to_tensors(batch.records | {"weights": batch.weights[:, None]}, device)
        with torch.no_grad():
            end = end.float().div_(255)
            value = _dueling(target(end)).gather(1, _dueling(online(end)).argmax(1, True))
        q = _dueling(online(start.float().div_(255))).gather(1, records["action"])
        return step(q, records["return"] + records["discount"] * value, records["weights"])

    return update


def eager_r2d2(plan: Plan, device: torch.device = CPU) -> Update:
    """The same for R2D2: an LSTM above that network, a burn-in, and n-step targets."""
    batch, agent, actions = random_batch(plan), plan.config.agent, plan.spec.actions
    size, n, burn_in = agent.network.lstm, agent.n_step, agent.burn_in
    parts = _nature_torso(), nn.LSTM(512 + actions + 1, size), nn.Linear(size, 1 + actions)
    online = nn.ModuleList(parts).to(device)
    target, step = copy.deepcopy(online), _descent(plan, online)
    arrays = {name: np.ascontiguousarray(one[:, :, 0]) for name, one in batch.rows.items()}

    def q_values(network: nn.ModuleList, rows: Tensors) -> Tensor:
        def unroll(times: slice, state: object) -> tuple[Tensor, object]:
            frames = rows["observation"][times]
            seen = network[0](frames.flatten(0, 1).float().div_(255)).unflatten(0, frames.shape[:2])
            before = nn.functional.one_hot(rows[PREVIOUS_ACTION][times].long(), actions)
            return network[1](torch.cat([seen, before, rows[REWARD][times, :, None]], -1), state)

        with torch.no_grad():
            state = unroll(slice(burn_in), None)[1]
        return _dueling(network[2](unroll(slice(burn_in, None), state)[0]))

    def update() -> int:
        rows, length = to_tensors(arrays, device), agent.sequence_length
        q = q_values(online, rows)
        with torch.no_grad():
            value = q_values(target, rows).gather(2, q.argmax(2, True))[n:]
        rewards = rows[REWARD][burn_in + 1 :, :, None]
        returns = sum(agent.gamma**k * rewards[k : k + length] for k in range(n))
        taken = rows[PREVIOUS_ACTION][burn_in + 1 :][:length, :, None].long()
        weights = torch.from_numpy(batch.weights[:, None]).to(device)
        return step(q[:length].gather(2, taken), returns + agent.gamma**n * value, weights)

    return update
