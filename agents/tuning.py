"""Chooses how a network computes on this CPU, by timing the ways that give the same values.

A processor's flags do not tell: on some that have bfloat16, it is slower than float32.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ..configs.schema import Config
from ..core.experience import at
from .devices import may_mix
from .graphs.tape import Tapes
from .networks.encoders import LAYOUTS, Image
from .networks.network import Network
from .tensors import CPU, Tensors, to_tensors

_GAIN = 1.02  # that another way must bring
_CLEAR = 1.4  # a ratio that needs no further rounds
_HOPELESS = 3  # a ratio on a few rows, as of bfloat16 that is emulated
_FEW_ITEMS = 4
_ROUNDS = 5
_MOST_VALUES = 2**23  # of the observations of one pass that is timed

Work = Callable[[], object]
Clock = Callable[[], float]


@dataclass(frozen=True)
class Tuning:
    """One way to compute. All give the same values, up to rounding."""

    precision: str = "float32"
    layout: str = "sliced"  # of images, one of `LAYOUTS`
    one_pass: bool = False  # for a transition's two observations

    def apply(self, root: nn.Module) -> None:
        for module in root.modules():
            if isinstance(module, Network):
                module.mixed = self.precision == "bfloat16"
            elif isinstance(module, Image):
                module.layout = self.layout


def alternatives(network: Network, may_mix: bool, transitions: bool) -> list[dict[str, object]]:
    """The changes to a `Tuning` that are worth a try, each by itself."""
    if network.own_encoder:  # the user's code may count its calls
        return []
    found: list[dict[str, object]] = [{"precision": "bfloat16"}] if may_mix else []
    found.extend({"layout": one} for one in LAYOUTS[1:] if network.spec.convolves)
    found.extend({"one_pass": one} for one in (False, True) if transitions)
    return found


def tune(
    network: Network,
    rows: Tensors,
    start: Tuning,
    changes: list[dict[str, object]],
    make_work: Callable[[Network, Tensors, Tuning], Work],
    clock: Clock = time.perf_counter,
) -> Tuning:
    """Keeps each change that is faster on `[time, batch, player, ...]` rows."""
    rows = {leaf.name: rows[leaf.name] for leaf in network.spec.env.leaves}
    times, items = next(iter(rows.values())).shape[:2]
    share = _MOST_VALUES * min(times, 2) / sum(one.numel() for one in rows.values())
    best = start

    def speedup(other: Tuning, count: int, rounds: int) -> float:
        part = {name: one[:, :count] for name, one in rows.items()}
        sides = [(one, make_work(network, part, one)) for one in (best, other)]
        least = [math.inf, math.inf]
        for turn in range(1 + rounds):  # the first builds kernels
            for side, (tuning, work) in enumerate(sides):
                tuning.apply(network)
                started = clock()
                work()
                least[side] = min(least[side], clock() - started) if turn else math.inf
            if turn and max(least) > _CLEAR * min(least):
                break
        return least[0] / least[1]

    for change in changes:
        if (other := dataclasses.replace(best, **change)) == best:
            continue
        if "precision" in change and speedup(other, _FEW_ITEMS, 1) < 1 / _HOPELESS:
            continue
        if speedup(other, math.ceil(items * min(1, share)), _ROUNDS) > _GAIN:
            best = other
    best.apply(network)
    return best


def tune_acting(network: nn.Module, config: Config) -> Tuning:
    """For an actor's forward pass, on blank observations."""
    if not isinstance(network, Network):
        return Tuning()
    env = network.spec.env
    blank = {leaf.name: leaf.example(env.players) for leaf in env.leaves}
    rows = {name: np.stack([one] * config.actors.envs)[None] for name, one in blank.items()}
    mixes = config.learner.precision == "bfloat16" or may_mix(config, network.spec)
    changes = alternatives(network, mixes, transitions=False)
    return tune(network, to_tensors(rows, CPU), Tuning(), changes, _acting)


def _acting(network: Network, rows: Tensors, _: Tuning) -> Work:
    return torch.no_grad()(lambda: network.encode(rows))


def learning(network: Network, rows: Tensors, tuning: Tuning, taped: bool = False) -> Work:
    """The part of an update that a `Tuning` changes: a pass with gradients, one for the next
    rows, and the target's."""
    parameters = [*network.encoders.parameters(), *network.torso.parameters()]
    parameters = [one for one in parameters if one.requires_grad]
    pair = len(next(iter(rows.values()))) == 2

    def update(rows: Tensors) -> None:
        now, following = (at(rows, slice(i, i + 1)) if pair else rows for i in (0, 1))
        features = network.encode(rows if tuning.one_pass else now)
        if features.requires_grad:
            torch.autograd.grad(features, parameters, features.detach(), allow_unused=True)
        with torch.no_grad():
            for _ in range(2 if pair and not tuning.one_pass else 1):
                network.encode(following)

    if not taped or network.spec.convolves:  # whose kernels take all the time
        return lambda: update(rows)
    tapes = Tapes(update, sightings=1, checked=False)  # only its time counts
    return lambda: tapes(rows)
