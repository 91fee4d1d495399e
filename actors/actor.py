"""The actor role: steps a batch of environments and ships what happens to replay."""

import time
from collections.abc import Callable

import numpy as np

from ..core.experience import Chunk, PolicyStep
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.clients import ReplayWriter
from .experience.builder import ChunkDraft
from .inference.sources import Inference
from .rollout import Rollout
from .totals import EpisodeTotals


class Actor:
    """The actor's loop. `claim` turns its steps so far into the total that the budget allows.

    `curriculum` is called before each step.
    """

    def __init__(
        self,
        rollout: Rollout,
        inference: Inference,
        replay: ReplayWriter,
        claim: Callable[[int], int] | None = None,
        curriculum: Callable[[], None] = lambda: None,
    ) -> None:
        self._rollout, self._inference = rollout, inference
        self._replay, self._claim, self._curriculum = replay, claim, curriculum
        self._draft: ChunkDraft | None = None  # waits for its first priorities
        self._unsent: Chunk | None = None
        self._returns = np.zeros(rollout.count)
        self._env_steps = self._allowed_steps = 0
        self._totals = EpisodeTotals(rollout.figure_names)
        self._watch = Stopwatch("environment", "policy", "building")

    def step(self, timeout: float) -> None:
        """Steps each environment once, or waits up to `timeout` for whatever holds it back."""
        if self._draft is not None and not self._prioritize(self._draft, timeout):
            return
        if self._unsent is not None:
            sent = self._replay.offer(self._unsent, timeout)
            self._watch.lap(WAITING)
            if not sent:
                return
            self._unsent = None
            self._inference.refresh()
        if not self._has_budget(timeout):
            self._watch.lap(WAITING)
            return
        answer = self._inference.step(self._rollout.inputs, timeout)
        self._watch.lap("policy")
        if answer:
            self._act(answer)

    def counters(self) -> dict[str, float]:
        version = self._inference.version
        return (
            self._watch.counters()
            | self._totals.counters
            | {
                "env_steps": self._env_steps,
                "waited_seconds": self._watch.seconds[WAITING],
                "weights_updates": version.updates if version else 0,
            }
        )

    def _prioritize(self, draft: ChunkDraft, timeout: float) -> bool:
        """Makes the draft a chunk, unless a server takes longer than `timeout` for its errors."""
        reply = self._inference.first_errors(draft.columns, timeout) if draft.columns else None
        if reply or not draft.columns:
            self._draft, self._unsent = None, draft.finish(reply.errors if reply else None)
        self._watch.lap("building")
        return self._draft is None

    def _has_budget(self, timeout: float) -> bool:
        if self._claim and self._env_steps >= self._allowed_steps:
            self._allowed_steps = self._claim(self._env_steps)
            if self._env_steps >= self._allowed_steps:
                time.sleep(timeout)
                return False
        return True

    def _act(self, answer: PolicyStep) -> None:
        self._draft = self._rollout.record(answer)
        self._watch.lap("building")
        self._curriculum()
        step = self._rollout.advance(answer)
        self._env_steps += len(step.envs) - int(np.count_nonzero(step.first))
        self._returns[step.envs] += step.score
        if step.last.any() and not step.goes_on:
            ended = step.envs[step.last]
            self._totals.add(
                float(self._returns[ended].sum()), self._rollout.figures(ended.tolist())
            )
            self._returns[ended] = 0
        self._watch.lap("environment")
        self._rollout.observe()
