"""The two choices that are made by timing: a network's precision, and the learner's threads.

A processor's flags do not tell what is fast: on some that have bfloat16, it is slower than float32.
"""

import logging
import math
import time
from collections.abc import Callable

import numpy as np
import torch

from .algorithm import Algorithm
from .networks.network import Network

_BFLOAT16_GAIN = 1.02
_CLEAR = 1.4  # a ratio that needs no further rounds
_HOPELESS = 3  # a ratio on a few rows, as of bfloat16 that is emulated
_FEW_ROWS, _ROUNDS = 4, 5
_MOST_VALUES = 2**23  # of the observations of one pass that is timed
_WINDOW_SECONDS, _WINDOW_UPDATES = 2.0, 8
_THREADS_GAIN = 1.05  # that more threads must bring, to be worth their cores
_MAX_REST = 32  # windows between trials
_log = logging.getLogger(__name__)


def tune_precision(algorithm: Algorithm, device: torch.device, timed: bool) -> None:
    """Sets the precision of a learner's or an actor's networks.

    For `auto`, a GPU has bfloat16 from Ampere on. A CPU keeps float32, unless it may be `timed`.
    """
    config, network, spec = algorithm.config, algorithm.network, algorithm.network_spec
    wanted, learning = config.learner.precision, algorithm.training
    if not (learning or spec.has_large_images):  # in an actor, nothing else gains
        return
    # The 8 bits of bfloat16 hold a byte, but too little of a float.
    exact = all(leaf.sizes or leaf.numpy_dtype.itemsize == 1 for leaf in spec.env.leaves)
    allowed = wanted == "bfloat16" or (wanted == "auto" and exact)
    if wanted == "bfloat16" and (learning or device.type != "cpu"):  # an actor's may emulate it
        mixed = True
    elif not allowed or not spec.convolves or spec.custom_encoder:
        mixed = False
    elif device.type == "cpu" and timed and isinstance(network, Network):
        steps = config.agent.sequence_length if algorithm.items == "sequences" else 1
        rows = steps * config.learner.batch_size // config.learner.count
        size = spec.env.players * sum(math.prod(leaf.seen_shape) for leaf in spec.env.leaves)
        rows = min(rows if learning else config.actors.envs, math.ceil(_MOST_VALUES / size))
        hopeless = _speedup(network, _FEW_ROWS, 1, learning) < 1 / _HOPELESS
        mixed = not hopeless and _speedup(network, rows, _ROUNDS, learning) > _BFLOAT16_GAIN
        _log.debug("the faster precision here is %s", "bfloat16" if mixed else "float32")
    else:
        mixed = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    for module in algorithm.modules():
        if isinstance(module, Network):
            module.mixed = mixed


def _speedup(network: Network, count: int, rounds: int, learning: bool) -> float:
    """How many times as fast bfloat16 encodes `count` blank observations as float32 does.

    It goes by CPU time, since on a busy host one wait for a core would decide.
    """
    env = network.spec.env
    blank = {leaf.name: np.stack([leaf.example(env.players)] * count) for leaf in env.leaves}
    rows = {name: torch.from_numpy(column[None]) for name, column in blank.items()}
    rows = network.arrange(rows) if learning else rows
    trained = [one for one in network.parameters() if one.requires_grad]
    least = {False: math.inf, True: math.inf}
    for turn in range(1 + rounds):  # the first builds kernels
        for mixed in least:
            network.mixed, started = mixed, time.thread_time()
            if learning and (features := network.encode(rows)).requires_grad:
                torch.autograd.grad(features, trained, features.detach(), allow_unused=True)
            with torch.no_grad():
                network.encode(rows)
            least[mixed] = min(least[mixed], time.thread_time() - started) if turn else math.inf
        if max(least.values()) > _CLEAR * min(least.values()):
            break
    return least[False] / max(least[True], 1e-9)


class ThreadTuner:
    """Tries another count of torch's threads now and then, and keeps it if the run goes faster.

    Under a replay ratio, updates per second are the whole run's speed. So a thread that only takes
    a core from the actors shows as a loss. Where the learner runs ahead of the ratio, the speed is
    the geometric mean of the updates that it makes and of those that the actors' steps ask for.
    It starts with `first` threads, and tries from 1 to `most`.
    """

    def __init__(self, first: int, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.threads = self._kept = first
        self._most, self._clock = most, clock
        self._opened: float | None = None
        self._updates, self._rate = 0, 0.0
        self._rest = self._rest_left = 2
        self._upward = True
        self._due, self._extra = 0.0, 0.0  # when the window opened

    def count_update(self, due: float = 0, extra: float = 0) -> None:
        """Takes the totals of steps that the ratio has asked for, and that were trained beyond."""
        now, self._updates = self._clock(), self._updates + 1
        if self._opened is None:  # the first update with new threads also builds its kernels
            self._opened, self._updates, self._due, self._extra = now, 0, due, extra
        elif now - self._opened >= _WINDOW_SECONDS and self._updates >= _WINDOW_UPDATES:
            due, extra = due - self._due, extra - self._extra
            if extra > 0 and not due:  # slow actors have yet to show their speed
                return
            share = due / (due + extra) if min(due, extra) > 0 else 1
            self._judge(math.sqrt(share) * self._updates / (now - self._opened))
            torch.set_num_threads(self.threads)
            self._opened = None

    def _judge(self, rate: float) -> None:
        kept = self._kept
        if self.threads == kept:
            self._rate, self._rest_left = rate, self._rest_left - 1
            if self._rest_left <= 0:
                self._upward = kept == 1 or (self._upward and kept < self._most)
                self.threads = min(2 * kept, self._most) if self._upward else kept // 2
            return
        if rate > self._rate * (_THREADS_GAIN if self.threads > kept else 1 / _THREADS_GAIN):
            self._kept, self._rest = self.threads, 2
        else:
            self._upward, self._rest = not self._upward, min(4 * self._rest, _MAX_REST)
            self.threads = kept
        self._rest_left = self._rest
