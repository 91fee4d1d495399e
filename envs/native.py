"""An environment's own vector implementation, in either autoreset mode."""

import functools
import operator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ..core.experience import Arrays
from ..core.figures import Figures
from ..core.spec import MASK, EnvSpec
from ..core.trees import Tree, at_rows
from ..processes.user_code import OwnDirectory
from .batched import BatchedEnvs, Options, Seeds, Step, blame_environment, check_step, per_env_seeds
from .curriculum import progress_listeners
from .masks import MASK_NAMES, late_mask, row_of, vector_method
from .tallies import Rules, VectorTally


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class NativeEnvs(BatchedEnvs):
    """A Gymnasium `VectorEnv` as `BatchedEnvs`.

    In same-step autoreset mode, one step of the vector may give two `Step`s: first the final
    observations, and at the next call the rest.
    """

    def __init__(
        self,
        env_id: str,
        env: VectorEnv,
        spec: EnvSpec,
        time_limit: int | None,
        rules: Rules | None = None,
    ) -> None:
        self.count = env.num_envs
        self.time_limit = time_limit
        self._id, self._env, self._spec = env_id, env, spec
        self._same_step = autoreset_mode(env) == AutoresetMode.SAME_STEP
        self._all = np.arange(self.count)
        self._none = np.zeros(self.count, bool)
        self._ended = self._none
        self._next_step: Step | None = None
        self._tally, self._listeners = (
            VectorTally(rules or {}, self.count),
            progress_listeners([env]),
        )
        self._masks: np.ndarray | None = None
        self._key = str(spec.mask_key[0])
        self._ask = vector_method(env, self._key) if spec.mask_source == "method" else None

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        """Resets all environments. A vector takes one seed for all, so only the first counts."""
        seeds, each = per_env_seeds(seed, options, self.count)
        self._ended, self._next_step = self._none, None
        self._tally.restart()
        with blame_environment(self._id):
            raw, info = self._env.reset(seed=seeds[0], options=each[0])
            observation = self._read(raw, info, self._none)
            rewards = np.zeros((self.count, 1))
            step = Step(self._all, observation, rewards, ~self._none, self._none, self._none)
            return check_step(step, self._spec)

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        if self._next_step:
            step, self._next_step = self._next_step, None
            return step
        space, moves = self._spec.action_space, at_rows(actions, np.s_[:, 0])
        if len(envs) < self.count:  # a vector steps all, so those left out get a legal action
            given, moves = moves, space.first_legal(self._masks, (self.count,))
            for leaf in space.leaves:
                leaf.of(moves)[envs] = leaf.of(given)
        with blame_environment(self._id):
            raw, reward, terminated, truncated, info = self._env.step(space.to_env(moves))
            reward = np.array(reward, np.float64).reshape(self.count, 1)
            terminated = np.array(terminated, bool)
            last = terminated | np.asarray(truncated, bool)
            observation = self._read(raw, info, self._none if self._same_step else last)
            self._tally.add(info, self._ended, last, self._same_step)
            if not self._same_step:
                first, self._ended = self._ended, last
                reward[first] = 0
                step = Step(self._all, observation, reward, first, last, terminated)
                return check_step(step, self._spec)

            # The final observations go out as a step of their own, ahead of what came with them.
            going = np.where(last[:, None], 0, reward)
            step = Step(self._all, observation, going, last, self._none, self._none)
            check_step(step, self._spec)
            if not last.any():
                return step
            self._next_step, ended = step, np.flatnonzero(last)
            final = self._read_final(info, ended)
            step = Step(ended, final, reward[last], self._none[last], last[last], terminated[last])
            return check_step(step, self._spec)

    def figures(self, envs: list[int]) -> list[Figures]:
        return list(map(self._tally.figures, envs))

    def set_progress(self, env_steps: int) -> None:
        with blame_environment(self._id):
            for listener in self._listeners:
                listener(env_steps)

    def close(self) -> None:
        with OwnDirectory(self._id):
            self._env.close()

    def _read(self, observation: Any, info: dict[str, Any], last: np.ndarray) -> Arrays:
        """Copies a vector's observation and masks into `[env, 1, ...]` columns."""
        spec, batch = self._spec, (self.count,)
        columns = {leaf.name: leaf.read(observation, batch)[:, None].copy() for leaf in spec.leaves}
        if spec.mask_source == "observation":
            mask = spec.read_mask(self._mask_in(observation), batch)
        elif spec.mask_source:
            mask = self._read_masks({self._key: self._ask(last)} if self._ask else info)
        elif spec.detects_masks and not MASK_NAMES.isdisjoint(info):
            raise late_mask(self._id)
        else:
            return columns
        columns[MASK], self._masks = mask[:, None], mask.copy()
        return columns

    def _mask_in(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self._spec.mask_key, observation)

    def _read_masks(self, info: dict[str, Any]) -> np.ndarray:
        """Reads `[env, action]` masks from an `info`.

        It marks which environments gave a value. The others may take any action.
        """
        spec, key = self._spec, self._key
        if key not in info and spec.detects_masks:
            key = min(MASK_NAMES.intersection(info), default=key)
        masks, given = info.get(key), np.asarray(info.get(f"_{key}", ~self._none))
        if spec.action_tree and not self._ask and isinstance(masks, tuple | dict):
            masks = [row_of(masks, row) for row in range(self.count)]
        whole = key in MASK_NAMES and isinstance(masks, np.ndarray) and masks.dtype.kind != "O"
        if whole or masks is None:
            return spec.read_mask(masks, (self.count,)) | ~given[:, None]
        rows = zip(masks, given, strict=True)
        return np.stack([spec.read_mask(row if has else None, own=True) for row, has in rows])

    def _read_final(self, info: dict[str, Any], ended: np.ndarray) -> Arrays:
        """Reads the final observations of the `ended` environments from a same-step `info`."""
        spec = self._spec
        finals = [info["final_obs"][index] for index in ended]
        columns = {leaf.name: np.stack([leaf.read(one) for one in finals]) for leaf in spec.leaves}
        if spec.mask_source == "observation":
            columns[MASK] = np.stack([spec.read_mask(self._mask_in(one)) for one in finals])
        elif spec.mask_source:
            columns[MASK] = self._read_masks(info.get("final_info", {}))[ended]
        return {name: column[:, None] for name, column in columns.items()}
