"""The policy files that a run keeps along its way."""

import logging
from collections.abc import Callable
from pathlib import Path

from ..agents.policy.file import write_policy
from ..agents.spec import AgentSpec
from ..core.experience import Weights

_log = logging.getLogger(__name__)


class PolicySeries:
    """Writes the `newest` weights whenever the run's `env_steps` pass a multiple of `every`.

    A file is named after that multiple, and is never replaced.
    """

    def __init__(
        self,
        folder: Path,
        every: int,
        agent: AgentSpec,
        env_steps: Callable[[], int],
        newest: Callable[[], Weights],
    ) -> None:
        self._folder, self._every, self._agent = folder, every, agent
        self._env_steps, self._newest = env_steps, newest
        self._passed: int | None = None  # until the first step, when the run's total is known

    def step(self) -> None:
        passed = self._env_steps() // self._every
        before, self._passed = self._passed, passed
        if before is None or passed <= before:
            return
        path = self._folder / f"step-{passed * self._every:012}.safetensors"
        try:
            self._folder.mkdir(exist_ok=True)
            if not path.exists():
                write_policy(path, self._agent, self._newest())
        except OSError as error:
            _log.warning("could not write %s, and goes on without: %s", path, error)
