"""Atari games through ale-py's own vector environment, which preprocesses the frames."""

import dataclasses
import inspect
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..configs.schema import EnvConfig
from ..core.errors import ConfigError
from ..core.spec import EnvSpec, Leaf
from .batched import BatchedEnvs, Options, Seeds, Step, blame_environment, per_env_seeds
from .making import find_registration

FRAME_STACK = 4
_STICKY_PROBABILITY = 0.25  # Machado et al. 2018
_ENTRY_POINT = "ale_py.env:AtariEnv"
# Arguments that would change scores or episodes behind our back, and what to set instead.
_RESERVED_ARGUMENTS = {
    "reward_clipping": "agent.reward_clip",
    "episodic_life": "env.life_loss",
    "life_loss_info": "env.life_loss",
    "stack_num": "env.frame_stack",
    "max_num_frames_per_episode": "env.max_episode_steps",
    "num_envs": "actors.envs",
    "batch_size": "actors.envs",
    "autoreset_mode": None,
    "continuous": None,
}


def is_atari(config: EnvConfig, registration: Registration) -> bool:
    """Whether the environment is an Atari game that ale-py's vector environment should step.

    With `obs_type`, users ask for the RAM or the raw screen, which `gym.make` gives.
    """
    game = registration.entry_point == _ENTRY_POINT and not registration.additional_wrappers
    return game and config.native and "obs_type" not in config.kwargs


def plays_atari(config: EnvConfig) -> bool:
    """`is_atari` for any config. A spec does not tell: a game may skip no frames."""
    return config.library == "gymnasium" and is_atari(config, find_registration(config.id))


def _arguments(config: EnvConfig, registration: Registration) -> dict[str, Any]:
    """The arguments of `AtariVectorEnv`: the id's own, overridden by the checked `env.*` keys."""
    from ale_py import AtariVectorEnv

    known = inspect.signature(AtariVectorEnv).parameters
    for name in config.kwargs:
        if name in _RESERVED_ARGUMENTS:
            instead = (
                f". Set {_RESERVED_ARGUMENTS[name]} instead" if _RESERVED_ARGUMENTS[name] else ""
            )
            raise ConfigError(f"env.kwargs.{name}: cannot be set for Atari{instead}")
        if name not in known:
            raise ConfigError(
                f"env.kwargs.{name}: ale-py's vector environment has no such argument. "
                "env.native=false gives the game as gym.make does, without preprocessing."
            )
    # Older ids skip a random number of frames, or leave the skipping to a wrapper.
    given = {k: v for k, v in registration.kwargs.items() if k in known and k != "frameskip"}
    arguments = {"frameskip": 4} | given | config.kwargs
    if type(arguments["frameskip"]) is not int or arguments["frameskip"] < 1:
        raise ConfigError("env.kwargs.frameskip: should be a whole number from 1 up")
    if config.sticky_actions is not None:
        if "repeat_action_probability" in config.kwargs:
            raise ConfigError(
                "env.kwargs.repeat_action_probability: set either this or env.sticky_actions"
            )
        arguments["repeat_action_probability"] = _STICKY_PROBABILITY * config.sticky_actions
    if config.max_episode_steps:
        arguments["max_num_frames_per_episode"] = config.max_episode_steps * arguments["frameskip"]
    return arguments | {"stack_num": 1, "reward_clipping": False}


class AtariEnvs(BatchedEnvs):
    """Atari games as `BatchedEnvs`, with single frames and the games' own unclipped rewards.

    An episode is a whole game. A vector always steps all of its games, so where some will be left
    out, as in evaluation, `separate` gives each game a vector of its own.
    """

    def __init__(
        self,
        config: EnvConfig,
        registration: Registration,
        count: int,
        separate: bool,
        threads: int,
    ) -> None:
        from ale_py import AtariVectorEnv

        arguments = {"num_threads": threads} | _arguments(config, registration)
        self.count, self._id, self._separate = count, config.id, separate
        skip = arguments["frameskip"]
        self.time_limit: int | None = -(-arguments["max_num_frames_per_episode"] // skip)
        sizes = [1] * count if separate else [count]
        self._vectors: list[Any] = [AtariVectorEnv(num_envs=size, **arguments) for size in sizes]
        first = self._vectors[0]
        screen = Leaf((), first.single_observation_space.shape[1:], "uint8")
        self.spec = EnvSpec((screen,), int(first.single_action_space.n), frames_per_step=skip)
        self.lives = np.zeros(count, np.int64)
        self._ended = np.zeros(count, bool)

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        # ALE takes an int32, and -1 for none.
        seeds = [
            -1 if one is None else one % 2**31 for one in per_env_seeds(seed, None, self.count)[0]
        ]
        self._ended[:] = True
        results = []
        with blame_environment(self._id):
            for index, vector in enumerate(self._vectors):
                screens, info = vector.reset(seed=np.array(seeds[index : index + vector.num_envs]))
                nothing = np.zeros(len(screens), bool)
                results.append((screens, nothing, nothing, nothing, info))
        return self._combine(np.arange(self.count), results)

    def step(self, envs: np.ndarray, actions: np.ndarray) -> Step:
        with blame_environment(self._id):
            if self._separate:
                results = [self._vectors[i].step(a) for i, a in zip(envs, actions, strict=True)]
                return self._combine(envs, results)
            moves = np.zeros(self.count, np.int64)
            moves[envs] = actions[:, 0]
            return self._combine(np.arange(self.count), [self._vectors[0].step(moves)])

    def close(self) -> None:
        self._vectors.clear()  # their threads end with them

    def _combine(self, envs: np.ndarray, results: list[Any]) -> Step:
        """Joins the vectors' results into one `Step`, and notes lives and ended games."""
        *columns, infos = zip(*results, strict=True)
        screens, reward, terminated, truncated = map(np.concatenate, columns)
        self.lives[envs] = np.concatenate([info["lives"] for info in infos])
        first, last = self._ended[envs], terminated | truncated
        self._ended[envs] = last
        # The stack of one frame stands in for the player axis.
        observation = {self.spec.leaves[0].name: screens}
        return Step(envs, observation, reward[:, None].astype(np.float64), first, last, terminated)


class EpisodicLife(BatchedEnvs):
    """Wraps `AtariEnvs` so that each life is an episode (`env.life_loss=terminal`).

    The frame at which a life is lost is shown twice: as the final row of one episode, and in the
    next `Step` as the first row of another.
    """

    def __init__(self, games: AtariEnvs) -> None:
        self.count, self.time_limit = games.count, games.time_limit
        self._games = games
        self._next_step: Step | None = None

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        self._next_step = None
        return self._games.reset(seed)

    def step(self, envs: np.ndarray, actions: np.ndarray) -> Step:
        if self._next_step:
            step, self._next_step = self._next_step, None
            return step
        before = self._games.lives.copy()
        step = self._games.step(envs, actions)
        # A last life is counted off some frames before its game ends.
        lives = self._games.lives[step.envs]
        lost = (lives < before[step.envs]) & (lives > 0) & ~step.first & ~step.last
        if not lost.any():
            return step
        reward = np.where(lost[:, None], 0, step.reward)
        self._next_step = dataclasses.replace(step, reward=reward, first=step.first | lost)
        ended = dataclasses.replace(step, last=lost, terminated=lost, goes_on=True)
        return ended.select(lost)

    def close(self) -> None:
        self._games.close()
