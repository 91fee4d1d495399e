"""Gets the episodes of `start.demonstrations`: plays a function, or reads a Minari dataset."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...configs.import_paths import ImportPath, is_import_path
from ...configs.schema import Config
from ...core import seeds
from ...core.demonstrations import INPUT_REWARD, MAX_BYTES, SCORE, episode_rows
from ...core.errors import BadValueError, ConfigError
from ...core.experience import REWARD, TERMINATED, Arrays, observation_columns
from ...core.fitting import misfit
from ...core.spec import MASK, EnvSpec
from ...core.trees import at_rows
from ...envs.opening import open_envs
from ...envs.spaces import describe_spaces
from ...evaluation.players import FunctionPlayer
from ...evaluation.rounds import Recorder, Round, episode_limit, finish
from ...processes.watchdog import raising_if_stuck
from ...storage.files import user_path

_KEY = "start.demonstrations"
_FUNCTION_EPISODES = 20


def gather_demonstrations(config: Config, spec: EnvSpec) -> Arrays:
    """The rows of all episodes, in the form that `core/demonstrations.py` describes."""
    source = config.start.demonstrations
    assert source
    spec.require_one_player(_KEY)
    gather = _play_function if is_import_path(source.id) else _read_dataset
    episodes, size = [], 0
    with contextlib.closing(gather(source, config, spec)) as found:  # pyright: ignore
        for rows in found:
            if (size := size + sum(column.nbytes for column in rows.values())) > MAX_BYTES:
                raise ConfigError(
                    f"{_KEY}: only {len(episodes)} episodes of {source.id} fit the limit of "
                    f"{MAX_BYTES // 2**20} MiB. Set start.episodes."
                )
            episodes.append(rows)
    if not episodes:
        raise ConfigError(f"{_KEY}: {source.id} has no episode")
    return {name: np.concatenate([rows[name] for rows in episodes]) for name in episodes[0]}


def _play_function(source: ImportPath, config: Config, spec: EnvSpec) -> Iterator[Arrays]:
    """One episode after the other on the training environment, whose rewards the agent learns."""
    count, seed = config.start.episodes or _FUNCTION_EPISODES, seeds.teaching_seed(config.seed)
    with (
        seeds.seeded_for_now(seed),
        raising_if_stuck(config.cluster.timeout),
        contextlib.closing(open_envs(config.env, spec, 1, singly=True)) as envs,
    ):
        envs.set_progress(0)
        limit = episode_limit(envs, config.evaluation.max_steps)
        for own_seed in range(seed, seed + count):
            round_ = Round(envs, [own_seed])
            teacher = FunctionPlayer(round_, _KEY, source, spec, clip=False)
            (episode,) = finish(round_.play(Recorder(round_, teacher), limit))
            rows, action = episode.rows, at_rows(episode.actions, np.s_[:, 0])
            seen = {name: rows[name][:, 0] for name in observation_columns(spec)}
            beneath = {name: rows[name] for name in (SCORE, INPUT_REWARD)}  # any wrappers
            yield (
                episode_rows(spec, seen, action, rows[REWARD][1:, 0], rows[TERMINATED][-1])
                | beneath
            )


def _read_dataset(source: ImportPath, config: Config, spec: EnvSpec) -> Iterator[Arrays]:
    episodes = _dataset_episodes(source.id, config.env.id, spec)
    for number, episode in enumerate(itertools.islice(episodes, config.start.episodes)):
        if not (length := len(episode.rewards)):
            continue
        rows, observations = (length + 1,), episode.observations
        try:
            seen = {leaf.name: leaf.read(observations, rows) for leaf in spec.leaves}
            if spec.mask_source == "observation":
                seen[MASK] = spec.read_mask(_entry(observations, spec.mask_key), rows)
            elif spec.mask_source:
                seen[MASK] = spec.read_mask(_stored_mask(episode.infos or {}, spec), rows)
            action = spec.action_space.from_env(episode.actions, (length,), clip=False)
            reward = np.reshape(episode.rewards, length)
            yield episode_rows(spec, seen, action, reward, bool(episode.terminations[-1]))
        except BadValueError as error:
            raise ConfigError(
                f"{_KEY}: episode {number} of {source.id} does not fit {config.env.id}: {error}"
            ) from None


def _stored_mask(infos: dict[str, Any], spec: EnvSpec) -> Any:
    """`qtroupe collect` calls any mask `action_mask`, and other recorders keep its own name."""
    return infos[MASK] if MASK in infos else _entry(infos, spec.mask_key)


def _entry(tree: Any, path: tuple[str | int, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _check_spaces(dataset: Any, name: str, env_id: str, spec: EnvSpec) -> None:
    """Raises ConfigError unless the dataset has the run's spaces. It may have further fields."""
    try:
        spaces = dataset.observation_space, dataset.action_space
        found = describe_spaces(name, *spaces, mask=None)
    except ConfigError as error:
        problem = str(error).removeprefix("env.id: ")
    else:
        leaves = {leaf.path: leaf for leaf in found.leaves}
        used = tuple(
            dataclasses.replace(leaves[own.path], stack=own.stack)
            for own in spec.leaves
            if own.path in leaves
        )
        problem = misfit(dataclasses.replace(found, leaves=used or found.leaves), spec, "learning")
    if problem:
        raise ConfigError(f"{_KEY}: the spaces of {name} do not fit {env_id}: {problem}")


def _dataset_episodes(name: str, env_id: str, spec: EnvSpec) -> Iterator[Any]:
    """By its id among the local datasets, or by its folder. Nothing is downloaded."""
    if not all(map(importlib.util.find_spec, ("minari", "h5py", "PIL"))):
        raise ConfigError(
            f"{_KEY}: {name} does not look like my_module:teacher, and a dataset needs the extra "
            "qtroupe[minari]"
        )
    import minari
    from minari.storage import get_dataset_path

    folders = user_path(name) / "data", user_path(name), get_dataset_path(name) / "data"
    found = [folder for folder in folders if (folder / "metadata.json").is_file()]
    if not found:
        raise ConfigError(
            f"{_KEY}: {name} is neither a function, as in my_module:teacher, nor a Minari dataset "
            f"here or in {get_dataset_path()}. `minari download` fetches a public one."
        )
    try:
        metadata = json.loads((found[0] / "metadata.json").read_bytes())
        # Minari would run the code that the dataset names, to find them.
        if not all(name in metadata for name in ("observation_space", "action_space")):
            raise ConfigError(
                f"{_KEY}: {found[0]} does not state its spaces. If you trust it, load it with "
                "Minari and write it again."
            )
        dataset = minari.MinariDataset(found[0])
        _check_spaces(dataset, name, env_id, spec)
        yield from dataset.iterate_episodes()
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, AssertionError, ImportError) as error:
        raise ConfigError(f"{_KEY}: Minari cannot read {found[0]}: {error!r}") from None
