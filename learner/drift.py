"""Checks that several learners keep the same state, whatever a user's algorithm does to it.

A trial refuses such an algorithm before its run. A check during the run finds what begins later.
"""

import contextlib
import dataclasses
import itertools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..agents.batch import Learners
from ..agents.spec import AgentSpec
from ..agents.tensors import Tensors, agree
from ..core.errors import ConfigError
from ..core.experience import Arrays, Batch, at
from ..core.spec import EnvSpec
from .calibration import calibration_is_due
from .rollouts import RolloutTrainer
from .trainer import Trainer
from .updater import NotFiniteError, Updater

_TRIAL_UPDATES = 4


class DriftCheck:
    """Compares a trainer's state with that of the other `learners`, now and then."""

    def __init__(self, trainer: Updater, learners: Learners) -> None:
        self._trainer, self._learners = trainer, learners
        self._random = self._random_state()

    def before_update(self) -> None:
        trainer = self._trainer
        if not (trainer.agent.config.agent_import_paths and calibration_is_due(trainer.updates)):
            return
        state = _named_state(trainer)
        sums = [one.detach().float().abs().sum().to(trainer.device) for one in state.values()]
        drew = sums[0].new_tensor(self._random_state() != self._random)
        every = self._learners.gather(torch.stack([*sums, drew])).cpu()
        alike = every.isclose(every[0], rtol=1e-4, equal_nan=True).all(0).tolist()
        # After a draw, a buffer may hold noise, which is rightly each learner's own.
        if not (all(alike) or every[:, -1].any()):
            raise _unshared(list(state)[alike.index(False)])

    def _random_state(self) -> list[bytes]:
        states, device = [torch.get_rng_state()], self._trainer.device
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        return [one.numpy().tobytes() for one in states]


def check_learners_stay_alike(agent: AgentSpec, batch: Batch | Arrays) -> None:
    """The trial. Raises a `ConfigError` that names what each learner would keep for itself.

    One learner trains on a batch, and its exchanges with the group are recorded. A second gets
    those results, and another batch, or another part of the same rollouts. Whatever then differs
    between them has bypassed the exchange.
    """

    kind: Any = Trainer if isinstance(batch, Batch) else RolloutTrainer

    def state_after(rank: int, learners: _Recorded) -> Tensors:
        trainer = kind(agent)
        # The last batch is common, so that state outside of buffers shows in its loss.
        for update, own_rank in enumerate([*[rank] * _TRIAL_UPDATES, 0]):
            learners.rank = own_rank
            torch.default_generator.manual_seed(update)
            own = _another(batch, agent.env) if isinstance(batch, Batch) and own_rank else batch
            with contextlib.suppress(NotFiniteError):
                trainer.update(own, learners=learners)
        loss = learners.last_summed[0]  # an update's last sum is of its loss and gradients
        return _named_state(trainer) | {"something that the loss keeps between updates": loss}

    def differences(rank: int) -> list[str]:
        state = state_after(rank, _Recorded(recorded.results.copy()))
        return [name for name, one in first.items() if not agree(one, state.get(name, one))]

    first = state_after(0, recorded := _Recorded())
    if found := differences(1):
        noise = differences(0)  # from generators other than torch's
        if unshared := [name for name in found if name not in noise]:
            raise _unshared(unshared[0])


class _Recorded(Learners):
    """Stands in for a group. It gives the `results` of another, or else makes up its own."""

    several, count = True, 2

    def __init__(self, results: deque[Tensor] | None = None) -> None:
        self.results, self._replays = results or deque(), results is not None

    def sum(self, tensor: Tensor) -> Tensor:
        self.last_summed = tensor.detach()
        return self._result(tensor)

    def gather(self, tensor: Tensor) -> Tensor:
        return self._result(torch.stack([tensor, tensor]))

    def _result(self, own: Tensor) -> Tensor:
        if not self._replays:
            self.results.append(own.detach().clone())
            return own.detach().clone()
        if not self.results or self.results[0].shape != own.shape:
            raise ConfigError(
                "learner.count: every learner must make the same calls of batch.learners, with "
                "shapes that do not depend on its part of the batch. Sum over that part first."
            )
        return self.results.popleft().clone()


def _another(batch: Batch, spec: EnvSpec) -> Batch:
    """Fewer items, with other observations. Made-up categories and bytes are all the same."""
    part = slice(len(batch.keys) // 2)
    rows = {name: column[:, part].copy() for name, column in batch.rows.items()}
    for leaf in (one for one in spec.game_leaves if one.name in rows):
        if leaf.sizes:
            rows[leaf.name][:] = leaf.blank + np.reshape(leaf.sizes, leaf.blank.shape) - 1
        elif rows[leaf.name].dtype.kind != "f":
            rows[leaf.name][:] = 1
    fields = {name: getattr(batch, name)[part] for name in ("keys", "weights", "before", "after")}
    return dataclasses.replace(batch, rows=rows, records=at(batch.records, part), **fields)


def _named_state(trainer: Updater) -> Tensors:
    algorithm = trainer.algorithm
    return dict(itertools.chain(algorithm.named_buffers(), algorithm.named_parameters()))


def _unshared(what: str) -> ConfigError:
    return ConfigError(
        f"learner.count: {what} follows each learner's own part of a batch, so the learners would "
        "drift apart. Update it from batch.whole_mean or batch.learners (in place of batch "
        "normalisation, use LayerNorm), or set learner.count=1."
    )
