"""The actor role: steps a batch of environments and ships what happens to replay."""

import time
from collections.abc import Callable

import numpy as np

from ..agents import td
from ..configs.schema import Config
from ..core import seeds
from ..core.experience import Chunk
from ..core.spec import MASK
from ..core.stopwatch import WAITING, Stopwatch
from ..envs.batched import BatchedEnvs
from ..envs.multiagent.teams import TeamEnvs
from ..protocol.clients import ReplayWriter
from .experience.builder import ChunkBuilder
from .experience.items import choose_items
from .exploration import epsilon_floor, epsilon_schedule
from .inference.sources import Inference
from .players import ActorState


class Actor:
    """`claim` turns the steps taken so far into the total that the step budget allows."""

    def __init__(
        self,
        config: Config,
        slot: int,
        lease: int,
        envs: BatchedEnvs,
        inference: Inference,
        replay: ReplayWriter,
        claim: Callable[[int], int] | None = None,
    ) -> None:
        self._envs, self._inference, self._replay = envs, inference, replay
        blueprint = inference.blueprint
        self._options, self._claim = config.actors, claim
        rng = seeds.generator(config.seed, "exploration", lease)
        rungs = epsilon_schedule(config.actors) if config.actors.redraw_epsilon else None
        epsilons = epsilon_schedule(config.actors, slot)
        self._players = ActorState(blueprint, epsilons, rng, rungs, config.actors.hold)
        items = choose_items(config, blueprint)
        self._builder = ChunkBuilder(items, config.agent, blueprint, envs.count)
        self._step = envs.reset(seeds.training_seed(config.seed, lease, envs.count))
        self._question = self._players.ask(self._step)
        self._unsent: Chunk | None = None
        self._returns = np.zeros(envs.count)
        self._env_steps = self._allowed_steps = self._episodes = 0
        self._return_sum = 0.0
        self._watch = Stopwatch("environment", "policy", "building")

    def step(self, timeout: float) -> None:
        """Steps each environment once, or waits up to `timeout` for whatever holds it back."""
        if self._unsent is not None:
            sent = self._replay.offer(self._unsent, timeout)
            self._watch.lap(WAITING)
            if not sent:
                return
            self._unsent = None
            self._inference.refresh()
        if not self._has_budget(timeout):
            self._watch.lap(WAITING)
        elif values := self._inference.infer(self._question.stacked, self._question.state, timeout):
            self._act(*values)
        else:
            self._watch.lap("policy")

    def counters(self) -> dict[str, float]:
        version = self._inference.version
        return self._watch.counters() | {
            "env_steps": self._env_steps,
            "episodes": self._episodes,
            "return_sum": self._return_sum,
            "waited_seconds": self._watch.seconds[WAITING],
            "weights_updates": version.updates if version else 0,
        }

    def _has_budget(self, timeout: float) -> bool:
        if self._claim and self._env_steps >= self._allowed_steps:
            self._allowed_steps = self._claim(self._env_steps)
            if self._env_steps >= self._allowed_steps:
                time.sleep(timeout)
                return False
        return True

    def _act(self, q: np.ndarray, state: np.ndarray) -> None:
        assert self._inference.version
        floor = epsilon_floor(self._options, self._inference.version.updates)
        move = self._players.move(self._step, self._question, q, state, floor)
        self._watch.lap("policy")
        self._unsent = self._builder.add(self._step, move)
        self._watch.lap("building")
        if isinstance(self._envs, TeamEnvs):
            greedy = td.greedy(q, move.rows[MASK])
            self._step = step = self._envs.step(self._step.envs, move.actions, greedy)
        else:
            self._step = step = self._envs.step(self._step.envs, move.actions)
        self._env_steps += len(step.envs) - int(np.count_nonzero(step.first))
        self._returns[step.envs] += step.score
        if step.last.any() and not step.goes_on:
            ended = step.envs[step.last]
            self._return_sum += float(self._returns[ended].sum())
            self._episodes += len(ended)
            self._returns[ended] = 0
        self._watch.lap("environment")
        self._question = self._players.ask(step)
