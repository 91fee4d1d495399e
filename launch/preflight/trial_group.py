"""The trial of a user's algorithm for several learners: does each keep the same state?

One learner trains on a batch, and its exchanges with the group are recorded. A second gets those
results, and another batch. Whatever then differs between them has bypassed the exchange.
"""

import dataclasses
from collections import deque

import numpy as np
import torch
from torch import Tensor

from ...agents.spec import AgentSpec
from ...agents.tensors import Tensors, agree
from ...core.errors import ConfigError
from ...core.experience import Batch, at
from ...core.spec import EnvSpec
from ...learner.sharing import named_state, unshared_state
from ...learner.trainer import Trainer

_UPDATES = 4
_LOSS = "something that the loss keeps between updates"


class _RecordedGroup:
    """Stands in for a group. It gives the `results` of another, or else makes up its own."""

    def __init__(self, results: list[Tensor] | None = None) -> None:
        self.results: list[Tensor] = []
        self.own_loss = torch.zeros(())
        self._given = None if results is None else deque(results)

    def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        self.own_loss = tensors[0].clone()  # an update's last sum is of its loss and gradients
        return [self._result(one) for one in tensors]

    def gather(self, tensor: Tensor) -> Tensor:
        return self._result(torch.stack([tensor, tensor]))

    def _result(self, own: Tensor) -> Tensor:
        if self._given is None:
            self.results.append(own.clone())
            return own.clone()
        if not self._given or self._given[0].shape != own.shape:
            raise ConfigError(
                "learner.count: every learner must make the same calls of batch.learners, with "
                "shapes that do not depend on its part of the batch. Sum over that part first."
            )
        return self._given.popleft().clone()


def check_learners_stay_alike(agent: AgentSpec, batch: Batch) -> None:
    """Raises a `ConfigError` that names what each learner would keep for itself."""

    def state_after(own: Batch, group: _RecordedGroup) -> Tensors:
        trainer = Trainer(agent)
        # The last batch is common, so that state outside of buffers shows in its loss.
        for update, one in enumerate([*[own] * _UPDATES, batch]):
            torch.default_generator.manual_seed(update)
            trainer.start(trainer.stage(one), group=group)
        return named_state(trainer.algorithm) | {_LOSS: group.own_loss}

    first = state_after(batch, group := _RecordedGroup())

    def differences(own: Batch) -> list[str]:
        state = state_after(own, _RecordedGroup(group.results))
        return [name for name, one in first.items() if not agree(one, state.get(name, one))]

    if found := differences(_another(batch, agent.env)):
        noise = differences(batch)  # from generators other than torch's
        if unshared := [name for name in found if name not in noise]:
            raise unshared_state(unshared[0])


def _another(batch: Batch, spec: EnvSpec) -> Batch:
    """Fewer items, with other observations. Made-up categories and bytes are all the same."""
    part = slice(len(batch.keys) // 2)
    rows = {name: column[:, part].copy() for name, column in batch.rows.items()}
    for leaf in spec.game_leaves:
        if leaf.sizes:
            rows[leaf.name][:] = np.reshape(np.add(leaf.starts, leaf.sizes) - 1, leaf.shape)
        elif rows[leaf.name].dtype.kind != "f":
            rows[leaf.name][:] = 1
    fields = {name: getattr(batch, name)[part] for name in ("keys", "weights", "before", "after")}
    return dataclasses.replace(batch, rows=rows, records=at(batch.records, part), **fields)
