"""An environment's own vector implementation, in either autoreset mode."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..core.figures import Figures
from ..core.fitting import misfit
from ..core.leaves import MASK
from ..core.sets import legal_picks, rooms
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows
from ..processes.user_code import OwnDirectory
from .batched import BatchedEnvs, Options, Seeds, Step, blame_environment, check_step, per_env_seeds
from .making import Maker, creator_of
from .masks import MASK_NAMES, late_mask, observed_mask, read_given, row_of, vector_method
from .spaces import describe_spaces
from .tallies import VectorTally
from .wrappers import find_adapting, layers, progress_listeners


class NativeEnvs(BatchedEnvs):
    """A Gymnasium `VectorEnv` as `BatchedEnvs`, or a ConfigError if that is another task.

    In same-step autoreset mode, one step of the vector may give two `Step`s: first the final
    observations, and at the next call the rest.
    """

    def __init__(self, maker: Maker, spec: EnvSpec, count: int) -> None:
        self._id, self._rules = maker.config.id, maker.config.metrics
        self._spec, self.count = spec, count
        if maker.registration.additional_wrappers:
            raise ConfigError(f"env.id: the wrappers of {self._id} do not apply to its vector form")
        self._env = env = maker.vector(count)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._listeners, self._key = progress_listeners([env]), str(spec.mask_key[0])
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(env.close)
            if difference := self._difference(maker):
                raise ConfigError(f"env.id: the vector form of {self._id} {difference}")
            on_failure.pop_all()
        limit = maker.registration.max_episode_steps
        self.time_limit = maker.arguments().get("max_episode_steps", limit)
        self._same_step = self._mode == AutoresetMode.SAME_STEP
        self._all, self._none = np.arange(count), np.zeros(count, bool)
        self._ask = vector_method(env, self._key) if spec.mask_source == "method" else None

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        """Resets all environments. A vector takes one seed for all, so only the first counts."""
        seeds, each = per_env_seeds(seed, options, self.count)
        self._ended = self._none
        self._next_step: Step | None = None
        self._tally = VectorTally(self._rules, self.count)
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
            given, moves = moves, space.random(self._masks, (self.count,), rng=None)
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

    def _difference(self, maker: Maker) -> str | None:
        """How the vector differs from what `gym.make` gives, on which users will run the policy."""
        env, spec = self._env, self._spec
        spaces = env.single_observation_space, env.single_action_space
        config = maker.config
        mask = config.mask if spec.sets else None  # which is no part of a table
        found = describe_spaces(self._id, *spaces, mask=mask, sets=config.sets)
        found = found.with_frame_stack(config.frame_stack or 1)
        if misfit(found, spec) or rooms(found) != rooms(spec):
            return "has other spaces"
        if self._mode == AutoresetMode.DISABLED:
            return "does not reset by itself"
        if not maker.has_single_form:
            return None
        in_info = spec.mask_source == "info"
        if spec.mask_source == "method" or (in_info and self._key not in env.reset(seed=0)[1]):
            return f"lacks {spec.mask_name}"
        clips = any(isinstance(one, gym.wrappers.vector.ClipReward) for one in layers(env))
        if clips or find_adapting(env):
            return "hides its own rewards"
        has_curriculum = hasattr(creator_of(maker.registration), "set_progress")
        return "lacks set_progress" if has_curriculum and not self._listeners else None

    def _read(self, observation: Any, info: dict[str, Any], last: np.ndarray) -> Arrays:
        """Copies a vector's observation and masks into `[env, 1, ...]` columns."""
        leaves, batch = self._spec.leaves, (self.count,)
        columns = {leaf.name: leaf.read(observation, batch)[:, None].copy() for leaf in leaves}
        self._add_mask(columns, {self._key: self._ask(last)} if self._ask else info, slice(None))
        masks = legal_picks(self._spec, columns) if self._spec.picked else columns.get(MASK)
        self._masks = None if masks is None else masks[:, 0].copy()
        return columns

    def _read_final(self, info: dict[str, Any], ended: np.ndarray) -> Arrays:
        """The same for the final observations of the `ended` environments in a same-step `info`."""
        leaves, finals = self._spec.leaves, [info["final_obs"][index] for index in ended]
        columns = {one.name: np.stack(list(map(one.read, finals)))[:, None] for one in leaves}
        if self._spec.mask_source:
            self._add_mask(columns, info.get("final_info", {}), ended)
        return columns

    def _add_mask(self, columns: Arrays, info: dict[str, Any], rows: Any) -> None:
        spec = self._spec
        if spec.mask_source == "observation":
            columns[MASK] = observed_mask(spec, columns)
        elif spec.mask_source:
            columns[MASK] = self._masks_in(info)[rows, None]
        elif spec.detects_masks and not MASK_NAMES.isdisjoint(info):
            raise late_mask(self._id)

    def _masks_in(self, info: dict[str, Any]) -> np.ndarray:
        """The `[env, action]` masks in an `info`. Those that gave none may take any action."""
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
        return np.stack([read_given(spec, row if has else None) for row, has in rows])
