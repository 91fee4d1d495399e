"""The weights that wait for their score under `evaluation.schedule: grid`."""

import contextlib
import logging
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ..agents.policy.file import read_policy, write_policy
from ..agents.spec import AgentSpec
from ..core.errors import ConfigError
from ..core.experience import Version, Weights

_CAPACITY = 2  # one is being played, and the next is ready
_NAME = re.compile(r"step-(\d+)-x(\d+)\.safetensors")
_log = logging.getLogger(__name__)


class Waiting(NamedTuple):
    weights: Weights
    multiples: int  # that they stand for: one step of all environments may pass several


class Grid:
    """Which multiples of `evaluation.every` have their weights, and the queue of those weights.

    Each entry is also a policy file in `folder`, so a resumed run scores what was left. Under the
    `budget` schedule, no multiple is ever due.
    """

    def __init__(self, folder: Path, agent: AgentSpec) -> None:
        self._folder, self._agent = folder, agent
        options = agent.config.evaluation
        self.every = options.every if options.schedule == "grid" else None
        self.queue: deque[Waiting] = deque(filter(None, map(_read, sorted(folder.glob("step-*")))))
        self.covered = self.queue[-1].weights.env_steps if self.queue else 0
        """The steps up to which every multiple has its weights."""

    @property
    def next_multiple(self) -> int | None:
        return self.every and (self.covered // self.every + 1) * self.every

    @property
    def is_full(self) -> bool:
        # The only copy of an environment is free only after its episode, which must go on.
        return len(self.queue) >= _CAPACITY and not self._agent.config.env.single_copy

    def due(self, env_steps: int) -> int:
        """How many multiples up to `env_steps` lack their weights."""
        return max(0, env_steps // self.every - self.covered // self.every) if self.every else 0

    def cover(self, env_steps: int) -> None:
        self.covered = max(self.covered, env_steps)

    def add(self, weights: Weights) -> None:
        """Queues the weights for all multiples that are due, even if their file raises OSError."""
        waiting = Waiting(weights, self.due(weights.env_steps))
        self.queue.append(waiting)
        self.cover(weights.env_steps)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_policy(self._path(waiting), self._agent, weights)

    def first_is(self, weights: Weights) -> bool:
        """Whether these are the first in the queue. A file does not keep the whole version."""
        if not self.queue:
            return False
        first = self.queue[0].weights
        same_moment = first.env_steps == weights.env_steps
        return same_moment and first.version.updates == weights.version.updates

    def drop_first(self) -> None:
        self._path(self.queue.popleft()).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # unless others wait
            self._folder.rmdir()

    def _path(self, waiting: Waiting) -> Path:
        steps = waiting.weights.env_steps
        return self._folder / f"step-{steps:015}-x{waiting.multiples}.safetensors"


def _read(path: Path) -> Waiting | None:
    if not (name := _NAME.fullmatch(path.name)):
        return None
    try:
        policy = read_policy(path)
    except ConfigError as error:
        _log.warning("%s. Step %s gets no score.", error, f"{int(name[1]):,}")
        return None
    return Waiting(Weights(Version("", policy.updates), int(name[1]), policy.arrays), int(name[2]))
