"""Builds the configured environment: once to learn its spec, and in batches to step it."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from ..configs.schema import EnvConfig, TeamConfig
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from ..processes.user_code import build_afresh
from . import atari
from .batched import BatchedEnvs, blame_environment
from .copies import copy_config, make_all
from .curriculum import progress_listeners
from .first_step import describe_vector, try_first_step
from .making import blame_config, find_registration, modules_of
from .masks import FORMER, as_in_run, layers, may_depend_on_seed, settled
from .multiagent.game import joint_spec
from .multiagent.games import make_game, probe_game, refuse_team_settings
from .multiagent.teams import TeamEnvs
from .native import NativeEnvs, autoreset_mode
from .pool.env_pool import EnvPool
from .pool.pooled import PooledEnvs
from .precision import widened, widened_space
from .registrations import refuse_changed_registration
from .rewards import METERED
from .serial import SerialEnvs
from .wrappers import Adapting, find_adapting
from .wrapping import Metering, Wrap, refuse_wrapping, wrapping

_PLAIN_TEAM = TeamConfig()
_log = logging.getLogger(__name__)


def probe_env(
    config: EnvConfig,
    seed: int,
    team: TeamConfig = _PLAIN_TEAM,
    stored: EnvSpec | None = None,
    new_run: bool = False,
) -> EnvSpec:
    """Builds the environment once, checks the settings against it, and returns its spec.

    For an agent that exists, it finds masks and rewards as that agent's `stored` spec did. What
    could only be trained wrongly is refused for a `new_run` alone, so that older runs still open.
    """
    spec = _probe_any(as_in_run(config, stored), seed, team, stored, new_run)
    if not stored:
        return spec
    refuse_changed_registration(config, stored.registered)
    return dataclasses.replace(spec, reward_input=stored.reward_input, registered=stored.registered)


def _probe_any(
    config: EnvConfig, seed: int, team: TeamConfig, stored: EnvSpec | None, new_run: bool
) -> EnvSpec:
    for key in ("single_copy", "index_kwarg"):
        if getattr(config, key) and not has_separate_copies(config):
            raise ConfigError(f"env.{key}: {config.id} makes all its copies in one vector")
    config = copy_config(config, 0)
    if config.library != "gymnasium":
        _refuse_atari_settings(config)
        if team.card_beliefs and (config.frame_stack or 1) > 1:
            raise ConfigError("env.frame_stack: team.card_beliefs reads one observation, no stack")
        spec = probe_game(config, team, seed, stored, new_run)
        return _with_frame_stack(spec, config.frame_stack or 1)
    refuse_team_settings(team)
    with blame_environment(config.id):
        registration = find_registration(config.id)
        if registration.entry_point is None:
            refuse_wrapping(config, f"{config.id} has only a vector form")
        if atari.is_atari(config, registration):
            refuse_wrapping(config, "ale-py's vector takes none. Set env.native=false.")
            with contextlib.closing(_open_atari(config, registration, 1, False)) as game:
                return _with_frame_stack(game.spec, config.frame_stack or atari.FRAME_STACK)
    _refuse_atari_settings(config)
    spec = _probe(config, registration, seed, stored, new_run)
    if stored and may_depend_on_seed(stored, spec):
        spec = dataclasses.replace(spec, mask_source=stored.mask_source, mask_key=stored.mask_key)
    return _with_frame_stack(spec, config.frame_stack or 1)


def has_separate_copies(config: EnvConfig) -> bool:
    """Whether each copy can be made by itself, and not only as a part of a native vector."""
    if config.library != "gymnasium":
        return True
    with blame_environment(config.id):
        registration = find_registration(config.id)
    return registration.entry_point is not None and not atari.is_atari(config, registration)


def _refuse_atari_settings(config: EnvConfig) -> None:
    if config.sticky_actions is not None or config.life_loss != "ignore":
        key = "life_loss" if config.sticky_actions is None else "sticky_actions"
        raise ConfigError(f"env.{key}: only for Atari games with their preprocessing (env.native)")


def _with_frame_stack(spec: EnvSpec, frames: int) -> EnvSpec:
    """The spec in which the network sees this many frames of each image, or else of everything."""
    stacked = [leaf for leaf in spec.leaves if leaf.height_axis is not None] or spec.game_leaves
    leaves = [
        dataclasses.replace(leaf, stack=frames) if leaf in stacked else leaf for leaf in spec.leaves
    ]
    return dataclasses.replace(spec, leaves=tuple(leaves))


def _probe(
    config: EnvConfig, registration: Registration, seed: int, stored: EnvSpec | None, new_run: bool
) -> EnvSpec:
    with blame_environment(config.id):
        single = registration.entry_point is not None
        env: Any = _make(config, registration) if single else _make_vector(config, registration, 1)
        with contextlib.closing(env):
            adapting = find_adapting(env)
            _check_adapting(config, adapting, single, new_run)
            spec = try_first_step(config, env, seed, stored)
    normalised = single and any(one.output == "reward" for one in adapting)
    return dataclasses.replace(spec, reward_input="unshaped") if normalised else spec


def _check_adapting(
    config: EnvConfig, adapting: list[Adapting], single: bool, new_run: bool
) -> None:
    """Refuses running statistics, but for those of one environment's rewards, which are metered."""
    for _, name, output in adapting:
        if output == "reward" and single:
            continue
        problem = (
            f"{name} changes the {output}s of {config.id} by running statistics. Each copy has its "
            "own, and no policy file holds them, so evaluation would differ from training"
        )
        if new_run:
            raise ConfigError(
                f"env.wrappers: {problem}. Leave the wrapper out, there or in the function that "
                "env.id names: the agent scales its inputs and values itself, and saves the scales."
            )
        _log.warning("%s. Train again without it.", problem)


def open_envs(
    config: EnvConfig,
    spec: EnvSpec,
    count: int,
    scoring: bool = False,
    workers: int = 0,
    seed: int | None = None,
    timeout: float | None = None,
    singly: bool = False,
    first_index: int = 0,
) -> BatchedEnvs:
    """Opens `count` environments behind the batched interface: pooled, native or in a loop.

    For `scoring`, episodes are whole games, and those that have ended will be left out.

    With `workers`, they step in a pool, which `seed` and `timeout` are for. Atari has its own.
    `singly` gives each its own seed, which most native vectors cannot. Their indices, for
    `env.index_kwarg`, count up from `first_index`.
    """
    config = as_in_run(config, spec)
    copies = [copy_config(config, first_index + index) for index in range(count)]
    mask = None if spec.team else settled(config.mask, spec)  # a game reads its own
    metering = Metering(spec)

    def pooled(make: Callable[[EnvConfig], gym.Env], spec: EnvSpec) -> PooledEnvs:
        makers = [functools.partial(make, copy) for copy in copies]
        used = min(workers, count)
        buffers = min(2, count // used)
        options = {"mask": mask, "timeout": timeout, "global_seed": seed, "pin": False}
        options["info"] = None if spec.team else {METERED: (np.float64, (2,))}
        pool = build_afresh(lambda: EnvPool(makers, workers=used, buffers=buffers, **options))
        return PooledEnvs(config.id, pool, spec, config.metrics)

    with blame_environment(config.id):
        if spec.team:
            joint = joint_spec(spec)
            games = (
                pooled(make_game, joint)
                if workers
                else SerialEnvs(config.id, make_all(make_game, copies), joint, rules=config.metrics)
            )
            return TeamEnvs(config, games, spec, scoring)
        registration = find_registration(config.id)
        if atari.is_atari(config, registration):
            games = _open_atari(
                config, registration, count, scoring, 1 if scoring else workers or 1
            )
            return (
                atari.EpisodicLife(games)
                if config.life_loss == "terminal" and not scoring
                else games
            )
        if workers:
            if registration.entry_point is None:
                raise ConfigError(f"actors.workers: {config.id} has only a vector form")
            wrap = wrapping(config, metering)
            return pooled(functools.partial(_make_in_worker, registration, wrap, spec), spec)
        singly = singly or bool(config.wrappers or config.fields or config.index_kwarg)
        wanted = config.native and not singly and registration.vector_entry_point is not None
        if wanted or registration.entry_point is None:
            try:
                return _open_native(config, registration, spec, count)
            except ConfigError as error:
                if registration.entry_point is None:
                    raise
                _log.info("stepping environments one by one: %s", error)
        envs = make_all(lambda one: _make(one, registration, wrapping(one, metering)), copies)
        return SerialEnvs(config.id, envs, spec, mask, config.metrics)


def _open_atari(
    config: EnvConfig, registration: Registration, count: int, separate: bool, threads: int = 1
) -> atari.AtariEnvs:
    try:
        return atari.AtariEnvs(config, registration, count, separate, threads)
    except TypeError as error:  # its message lists every signature of the binding
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"env.kwargs do not suit {config.id}: {reason:.200}") from None


def _open_native(
    config: EnvConfig, registration: Registration, spec: EnvSpec, count: int
) -> NativeEnvs:
    """Opens the environment's own vector form, or raises ConfigError if that is another task.

    It must match what `gym.make` gives, on which users will run the policy.
    """
    if registration.additional_wrappers:
        raise ConfigError(f"env.id: the wrappers of {config.id} do not apply to its vector form")
    env = _make_vector(config, registration, count)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(env.close)
        found = _with_frame_stack(describe_vector(config, env), config.frame_stack or 1)
        if dataclasses.replace(found, mask_source=spec.mask_source, mask_key=spec.mask_key) != spec:
            raise ConfigError(f"env.id: the vector form of {config.id} has other spaces")
        outside = spec.mask_source in ("info", "method") and config.mask != FORMER
        if outside and registration.entry_point is not None and not _gives_mask(env, spec):
            raise ConfigError(f"env.id: the vector form of {config.id} lacks {spec.mask_name}")
        if registration.entry_point is not None and _rescales(env):
            raise ConfigError(f"env.id: the vector form of {config.id} hides its own rewards")
        if _follows_progress(registration) and not progress_listeners([env]):
            raise ConfigError(f"env.id: the vector form of {config.id} lacks set_progress")
        if autoreset_mode(env) == AutoresetMode.DISABLED:
            raise ConfigError(f"env.id: the vector form of {config.id} does not reset by itself")
        on_failure.pop_all()
    limit = _arguments(config).get("max_episode_steps", registration.max_episode_steps)
    return NativeEnvs(config.id, env, spec, limit, config.metrics)


def _follows_progress(registration: Registration) -> bool:
    """Whether the class of the single form has a curriculum."""
    maker = registration.entry_point
    return hasattr(load_env_creator(maker) if isinstance(maker, str) else maker, "set_progress")


def _rescales(env: VectorEnv) -> bool:
    clips = any(isinstance(one, gym.wrappers.vector.ClipReward) for one in layers(env))
    return clips or bool(find_adapting(env))


def _gives_mask(env: VectorEnv, spec: EnvSpec) -> bool:
    """Whether a vector has the mask that its single form has in `info`."""
    return spec.mask_source == "info" and spec.mask_key[0] in env.reset(seed=0)[1]


def _arguments(config: EnvConfig) -> dict[str, Any]:
    limit = {"max_episode_steps": config.max_episode_steps} if config.max_episode_steps else {}
    return config.model_copy(deep=True).kwargs | limit  # each environment may change its own


def _make(config: EnvConfig, registration: Registration, wrap: Wrap | None = None) -> gym.Env:
    wrap = wrap or wrapping(config)
    with blame_config(config.id, ()):
        modules = [*(one.module for one in config.wrappers), *modules_of(config.id, registration)]
    return build_afresh(lambda: _make_wrapped(config, registration, wrap), modules)


def _make_wrapped(config: EnvConfig, registration: Registration, wrap: Wrap) -> gym.Env:
    with blame_config(config.id, _arguments(config)):
        env = gym.make(registration, **{"disable_env_checker": True} | _arguments(config))
    try:
        return wrap(env)
    except BaseException:
        env.close()
        raise


def _make_in_worker(
    registration: Registration, wrap: Wrap, spec: EnvSpec, config: EnvConfig
) -> gym.Env:
    """Makes an environment in a pool's worker.

    It first imports the module that registers the id, unless that is a script.
    """
    with contextlib.suppress(ConfigError):
        find_registration(config.id)
    return widened(_make(config, registration, wrap), spec)


def _make_vector(config: EnvConfig, registration: Registration, count: int) -> VectorEnv:
    with blame_config(config.id, _arguments(config)):
        return build_afresh(
            lambda: gym.make_vec(registration, count, "vector_entry_point", **_arguments(config)),
            modules_of(config.id, registration),
        )


def single_spaces(config: EnvConfig, spec: EnvSpec) -> tuple[gym.Space, Registration | None]:
    """The observation space, and how `gym.make` gives the same environment, if it can."""
    config = as_in_run(config, spec)
    with blame_environment(config.id):
        registration = find_registration(config.id)
        if atari.is_atari(config, registration):
            return gym.spaces.Box(0, 255, spec.leaves[0].shape, np.uint8), None
        if registration.entry_point is None:
            with contextlib.closing(_make_vector(config, registration, 1)) as vector:
                return vector.single_observation_space, None
        with contextlib.closing(_make(copy_config(config, 0), registration)) as env:
            return widened_space(env.observation_space, spec), env.spec
