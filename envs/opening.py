"""Opens the configured environment: once to learn its spec, and in batches to step it."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..configs.agent import TeamConfig
from ..configs.env import EnvConfig
from ..core.errors import ConfigError
from ..core.seats import all_seats
from ..core.spec import EnvSpec
from ..processes.user_code import build_afresh
from .atari import FRAME_STACK, AtariEnvs, plays_atari
from .batched import BatchedEnvs, blame_environment
from .copies import Copies, copy_config
from .first_step import probe_gymnasium
from .making import Maker, find_registration, refuse_wrapping
from .masks import AUTO, FORMER, settled
from .multiagent.games import make_game, probe_game, refuse_team_settings
from .multiagent.seats import SeatEnvs
from .multiagent.tables import Tables
from .multiagent.teams import TeamEnvs, joint_spec
from .native import NativeEnvs
from .pool.env_pool import EnvPool, PooledEnvs
from .registrations import refuse_changed_registration
from .serial import SerialEnvs
from .spaces import as_space, build
from .wrappers import METERED_FIELD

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
    config = _as_in_run(config, stored)
    for key in ("single_copy", "index_kwarg"):
        if getattr(config, key) and not has_separate_copies(config):
            raise ConfigError(f"env.{key}: {config.id} makes all its copies in one vector")
    if config.library == "gymnasium":
        refuse_team_settings(team)
        if config.sides:
            raise ConfigError("env.sides: needs a game for several players (env.library)")
    with blame_environment(config.id):
        atari = plays_atari(config)
        if config.sets and (atari or config.library == "openspiel"):
            raise ConfigError(f"env.sets: {config.id} shows no table with a row for each item")
        if atari:
            refuse_wrapping(config, "ale-py's vector takes none. Set env.native=false.")
            with contextlib.closing(AtariEnvs(config, 1, scoring=False)) as game:
                spec = game.spec
        elif config.sticky_actions is not None or config.life_loss != "ignore":
            key = "life_loss" if config.sticky_actions is None else "sticky_actions"
            raise ConfigError(f"env.{key}: only for Atari with its preprocessing (env.native)")
        elif config.library == "gymnasium":
            spec = probe_gymnasium(Maker(config), seed, stored, new_run)
        else:
            spec = probe_game(copy_config(config, 0), team, seed, stored, new_run)
    spec = spec.with_frame_stack(config.frame_stack or (FRAME_STACK if atari else 1))
    if not stored:
        return spec
    refuse_changed_registration(config, stored.registered)
    return dataclasses.replace(spec, reward_input=stored.reward_input, registered=stored.registered)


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
    buffers: int = 2,
) -> BatchedEnvs:
    """Opens `count` environments behind the batched interface: pooled, native or in a loop.

    For `scoring`, episodes are whole games, and those that have ended will be left out.
    In a game with sides, it gives `Tables`. For training, each environment is one seat at a table.

    With `workers`, they step in a pool, which `seed`, `timeout` and `buffers` are for. Atari has
    its own.
    `singly` gives each its own seed, which most native vectors cannot. Their indices, for
    `env.index_kwarg`, count up from `first_index`.
    """
    config = _as_in_run(config, spec)

    def open_copies(make: Any, spec: EnvSpec, count: int = count) -> BatchedEnvs:
        makers = [functools.partial(make, first_index + index) for index in range(count)]
        if not workers:
            return SerialEnvs(config.id, Copies(config.id, makers), spec, config.metrics)
        used = min(workers, count)
        options = {
            "workers": used,
            "buffers": min(buffers, count // used),
            "pin": False,
            "spec": spec,
        }
        options |= {"info": METERED_FIELD, "timeout": timeout, "global_seed": seed}
        pool = build_afresh(lambda: EnvPool(makers, **options))
        return PooledEnvs(config.id, pool, spec, config.metrics)

    with blame_environment(config.id):
        if spec.sides:
            make, whole = functools.partial(make_game, config, for_sides=True), all_seats(spec)
            games = count if scoring else max(1, count // spec.seats)
            tables = Tables(config, open_copies(make, joint_spec(whole), games), whole)
            return tables if scoring else SeatEnvs(tables, spec, max(count, spec.seats))
        if spec.team:
            games = open_copies(functools.partial(make_game, config), joint_spec(spec))
            return TeamEnvs(config, games, spec, scoring)
        if plays_atari(config):
            return AtariEnvs(config, count, scoring, workers or 1)
        maker, spec = Maker(config, spec), settled(spec, config.mask)
        if not maker.has_single_form:
            if workers:
                raise ConfigError(f"actors.workers: {config.id} has only a vector form")
            return NativeEnvs(maker, spec, count)
        singly = bool(singly or workers or config.wrappers or config.fields or config.index_kwarg)
        if config.native and maker.registration.vector_entry_point and not singly:
            try:
                return NativeEnvs(maker, spec, count)
            except ConfigError as error:
                _log.info("stepping environments one by one: %s", error)
        return open_copies(maker.single, spec)


def has_separate_copies(config: EnvConfig) -> bool:
    """Whether each copy can be made by itself, and not only as a part of a native vector."""
    with blame_environment(config.id):
        vector_only = config.library == "gymnasium" and not find_registration(config.id).entry_point
        return not (vector_only or plays_atari(config))


def single_spaces(config: EnvConfig, spec: EnvSpec) -> tuple[gym.Space, Registration | None]:
    """The observation space as a run has it, and how `gym.make` gives the same, if it can."""
    wide = {leaf.path for leaf in spec.leaves if leaf.dtype == "float64"}

    def widened(path: Any, space: Any) -> gym.Space:
        if path not in wide:
            return space
        return gym.spaces.Box(space.low.astype(float), space.high.astype(float), dtype=np.float64)

    with blame_environment(config.id):
        if plays_atari(config):
            return gym.spaces.Box(0, 255, spec.leaves[0].shape, np.uint8), None
        if not (maker := Maker(_as_in_run(config, spec))).has_single_form:
            with contextlib.closing(maker.vector(1)) as vector:
                return vector.single_observation_space, None
        with contextlib.closing(maker.single()) as env:
            return as_space(build(env.observation_space, widened)), env.spec


def _as_in_run(config: EnvConfig, spec: EnvSpec | None) -> EnvConfig:
    """The config under which a run with this spec finds masks as it did when it was created."""
    former = spec and config.mask == AUTO and not spec.detects_masks
    return config.model_copy(update={"mask": FORMER}) if former else config
