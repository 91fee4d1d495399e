"""Ordinary Gymnasium environments, stepped one after another."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.experience import allocate, observation_columns
from ..core.figures import Figures
from ..core.spec import MASK, EnvSpec
from ..core.trees import Tree, at_rows
from ..processes.user_code import OwnDirectory
from .batched import (
    BatchedEnvs,
    Options,
    Seeds,
    Step,
    blame_environment,
    check_step,
    per_env_seeds,
    time_limit_of,
)
from .copies import Copies
from .curriculum import progress_listeners
from .masks import AUTO, MaskReader, late_mask
from .rewards import METERED, RewardMeter
from .tallies import Rules, Tally


class SerialEnvs(BatchedEnvs):
    """A list of Gymnasium environments as `BatchedEnvs`, stepped in a loop in this process.

    `shown` has each one's latest observation, as the environment gave it.
    """

    def __init__(
        self,
        env_id: str,
        envs: Sequence[gym.Env],
        spec: EnvSpec,
        mask: str | None = AUTO,
        rules: Rules | None = None,
    ) -> None:
        self.count = len(envs)
        self._is_metered = isinstance(envs[0], RewardMeter)
        self.time_limit = time_limit_of(envs)
        self._id, self._envs, self._spec = env_id, envs, spec
        self._settings = mask, rules
        self._columns = observation_columns(spec)
        self._masks = [MaskReader(env, spec, choice=mask) for env in envs]
        self._ended = np.zeros(self.count, bool)
        self._tallies = [Tally(rules or {}) for _ in envs]
        self._listeners = progress_listeners(envs)
        self.shown: list[Any] = [None] * self.count

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        seeds, each = per_env_seeds(seed, options, self.count)
        step = self._empty_step(np.arange(self.count), np.ones(self.count, bool))
        write = self._writer(step)
        with blame_environment(self._id):
            for index, env in enumerate(self._envs):
                observation, info = env.reset(seed=seeds[index], options=each[index])
                self._tallies[index].restart()
                write(index, index, observation, info)
            self._ended[:] = False
            return check_step(step, self._spec)

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        step = self._empty_step(envs, self._ended[envs])
        moves = self._spec.action_space.each_for_env(at_rows(actions, np.s_[:, 0]))
        write, rewards, all_envs = self._writer(step), step.reward[:, 0], self._envs
        tallies, metered = self._tallies, step.metered
        with blame_environment(self._id):
            rows = zip(range(len(envs)), envs.tolist(), step.first.tolist(), moves, strict=True)
            for row, index, first, move in rows:
                tally = tallies[index]
                if first:
                    observation, info = all_envs[index].reset()
                    tally.restart()
                else:
                    observation, reward, terminated, truncated, info = all_envs[index].step(move)
                    try:
                        rewards[row] = reward
                    except ValueError:  # an array of one
                        step.reward[row] = reward
                    if metered is not None:
                        metered[row] = info[METERED]
                    tally.info = info
                    if tally.adds_up:
                        tally.add()
                    if terminated or truncated:
                        tally.end()
                        step.last[row], step.terminated[row] = True, bool(terminated)
                write(row, index, observation, info)
            self._ended[envs] = step.last
            return check_step(step, self._spec)

    def figures(self, envs: list[int]) -> list[Figures]:
        return [self._tallies[index].figures() for index in envs]

    def set_progress(self, env_steps: int) -> None:
        with blame_environment(self._id):
            for listener in self._listeners:
                listener(env_steps)

    def copies(self) -> Sequence[gym.Env]:
        return self._envs

    def first_alone(self) -> BatchedEnvs:
        return SerialEnvs(self._id, self._envs[:1], self._spec, *self._settings)

    @property
    def rendered(self) -> Any:
        """The first environment, for its `render` and `metadata`."""
        return self._envs[0]

    def close(self) -> None:
        if isinstance(self._envs, Copies):
            self._envs.release()
        with OwnDirectory(self._id):
            for env in self._envs:
                env.close()

    def _empty_step(self, envs: np.ndarray, first: np.ndarray) -> Step:
        count = len(envs)
        return Step(
            envs,
            allocate(self._columns, count),
            np.zeros((count, 1)),
            first,
            np.zeros(count, bool),
            np.zeros(count, bool),
            metered=np.zeros((count, 2)) if self._is_metered else None,
        )

    def _writer(self, step: Step) -> Callable[[int, int, Any, dict[str, Any]], None]:
        """Returns a function that copies one environment's observation and mask into `step`.

        It copies at once: an environment may reuse its array, or share it with the others.
        """
        spec, readers, masks = self._spec, self._masks, step.observation.get(MASK)
        columns = [(leaf.read, step.observation[leaf.name][:, 0]) for leaf in spec.leaves]
        shown = self.shown

        def write(row: int, env: int, observation: Any, info: dict[str, Any]) -> None:
            for read, column in columns:
                column[row] = read(observation)
            reader, mask, shown[env] = readers[env], None, observation
            if info or not reader.idle:
                mask = reader.read(observation, info, step.last[row])
            if masks is not None:
                masks[row] = True if mask is None else mask
            elif mask is not None:
                raise late_mask(self._id)

        return write
