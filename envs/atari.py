"""Atari games through ale-py's own vector environment, which preprocesses the frames."""

import dataclasses
import inspect
from typing import Any

import numpy as np

from ..configs.env import EnvConfig
from ..core.errors import ConfigError
from ..core.leaves import Leaf
from ..core.spec import EnvSpec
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


def plays_atari(config: EnvConfig) -> bool:
    """Whether the environment is an Atari game that ale-py's vector environment should step.

    With `obs_type`, users ask for the RAM or the raw screen, which `gym.make` gives. A spec does
    not tell, since a game may skip no frames.
    """
    if config.library != "gymnasium" or not config.native or "obs_type" in config.kwargs:
        return False
    registration = find_registration(config.id)
    return registration.entry_point == _ENTRY_POINT and not registration.additional_wrappers


def _arguments(config: EnvConfig) -> dict[str, Any]:
    """The arguments of `AtariVectorEnv`: the id's own, overridden by the checked `env.*` keys."""
    from ale_py import AtariVectorEnv

    known = inspect.signature(AtariVectorEnv).parameters
    for name in config.kwargs:
        if name in _RESERVED_ARGUMENTS:
            instead = f". Set {key} instead" if (key := _RESERVED_ARGUMENTS[name]) else ""
            raise ConfigError(f"env.kwargs.{name}: cannot be set for Atari{instead}")
        if name not in known:
            raise ConfigError(
                f"env.kwargs.{name}: ale-py's vector environment has no such argument. "
                "env.native=false gives the game as gym.make does, without preprocessing."
            )
    # Older ids skip a random number of frames, or leave the skipping to a wrapper.
    registered = find_registration(config.id).kwargs
    given = {k: v for k, v in registered.items() if k in known and k != "frameskip"}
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

    A vector always steps all of its games, so for `scoring`, where some will be left out, each game
    gets a vector of its own. An episode is a whole game, or in training with `env.life_loss` a
    life. The frame at which a life is lost is then shown twice: as the final row of one episode,
    and in the next `Step` as the first row of another.
    """

    def __init__(self, config: EnvConfig, count: int, scoring: bool, threads: int = 1) -> None:
        from ale_py import AtariVectorEnv

        arguments = {"num_threads": 1 if scoring else threads} | _arguments(config)
        self.count, self._id, self._separate = count, config.id, scoring
        self._lives_end = config.life_loss == "terminal" and not scoring
        skip = arguments["frameskip"]
        self.time_limit: int | None = -(-arguments["max_num_frames_per_episode"] // skip)
        sizes = [1] * count if scoring else [count]
        try:
            self._vectors: list[Any] = [AtariVectorEnv(num_envs=n, **arguments) for n in sizes]
        except TypeError as error:  # its message lists every signature of the binding
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"env.kwargs do not suit {config.id}: {reason:.200}") from None
        first = self._vectors[0]
        screen = Leaf((), first.single_observation_space.shape[1:], "uint8")
        self.spec = EnvSpec((screen,), int(first.single_action_space.n), frames_per_step=skip)
        self._lives, self._ended = np.zeros(count, np.int64), np.zeros(count, bool)
        self._next_step: Step | None = None

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        given = per_env_seeds(seed, None, self.count)[0]
        seeds = [-1 if one is None else one % 2**31 for one in given]  # ALE's int32, or -1 for none
        self._ended[:], self._next_step, results = True, None, []
        with blame_environment(self._id):
            for index, vector in enumerate(self._vectors):
                screens, info = vector.reset(seed=np.array(seeds[index : index + vector.num_envs]))
                nothing = np.zeros(len(screens), bool)
                results.append((screens, nothing, nothing, nothing, info))
        return self._combine(np.arange(self.count), results)

    def step(self, envs: np.ndarray, actions: np.ndarray) -> Step:
        if self._next_step:
            step, self._next_step = self._next_step, None
            return step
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
        first, last = self._ended[envs], terminated | truncated
        lives = np.concatenate([info["lives"] for info in infos])
        # A last life is counted off some frames before its game ends.
        lost = (lives < self._lives[envs]) & (lives > 0) & ~first & ~last
        self._ended[envs], self._lives[envs] = last, lives
        # The stack of one frame stands in for the player axis.
        observation = {self.spec.leaves[0].name: screens}
        step = Step(envs, observation, reward[:, None].astype(np.float64), first, last, terminated)
        if not (self._lives_end and lost.any()):
            return step
        reward = np.where(lost[:, None], 0, step.reward)
        self._next_step = dataclasses.replace(step, reward=reward, first=first | lost)
        return dataclasses.replace(step, last=lost, terminated=lost, goes_on=True).select(lost)
