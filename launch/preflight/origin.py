"""Finds what `start.*` names before a run begins, so that a mistake costs nothing.

That is first weights, and demonstrations from a function that is played or from a Minari dataset.
The policy files of opponents are kept in the same way.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...agents.policy.file import StoredPolicy, read_policy
from ...configs.import_paths import ImportPath, is_import_path
from ...configs.schema import Config
from ...configs.self_play import kind_of
from ...core import seeds
from ...core.demonstrations import (
    INPUT_REWARD,
    MAX_BYTES,
    SCORE,
    describe_demonstrations,
    episode_rows,
)
from ...core.errors import BadValueError, ConfigError
from ...core.experience import REWARD, TERMINATED, Arrays, observation_columns
from ...core.fitting import misfit
from ...core.leaves import MASK, Leaf
from ...core.ragged import join
from ...core.sequences import padded
from ...core.sets import as_tables, resized, rooms
from ...core.spec import EnvSpec
from ...core.trees import at_rows
from ...envs.opening import open_envs
from ...envs.spaces import describe_spaces
from ...evaluation.players import FunctionPlayer
from ...evaluation.rounds import Recorder, Round, episode_limit, finish
from ...roles.place import Plan
from ...storage.archive import Archive, write_archive
from ...storage.files import read_bytes, user_path
from ...storage.upgrade import ORIGIN
from ...tracking.run_folder import DEMONSTRATIONS, OPPONENTS, WEIGHTS
from ...tracking.stored_run import StoredRun
from ...tracking.warm_start import weights_file
from .probe import probe

_KEY = "start.demonstrations"
_FUNCTION_EPISODES = 20
_log = logging.getLogger(__name__)


class Origin:
    """A run's first weights, its demonstrations and its opponents' files, as `archives` by kind.

    A `stored` run has its own copies, and needs no first weights once it has a checkpoint.
    """

    def __init__(self, plan: Plan, stored: StoredRun | None = None) -> None:
        start, self.archives, self._new = plan.config.start, {}, []
        wants_weights = start.weights and not (stored and stored.had_checkpoint)
        for kind, wanted in {WEIGHTS: wants_weights, DEMONSTRATIONS: start.demonstrations}.items():
            if not wanted:
                continue
            if not (archive := stored and stored.origin(kind)):
                if stored:
                    path = stored.folder.origin(kind)
                    _log.warning("%s is missing or damaged. Going back to start.%s.", path, kind)
                archive = _weights(plan) if kind == WEIGHTS else _demonstrations(plan)
                self._new.append(kind)
            self.archives[kind] = archive
        if files := plan.facts.opponents:
            digests = {name: hashlib.sha256(one.data).hexdigest() for name, one in files.items()}
            self.archives[OPPONENTS] = Archive(
                {"names": ", ".join(files), "sha256": digests}, files
            )
            if not files.keys() <= _kept_opponents(stored).keys():
                self._new.append(OPPONENTS)

    def keep(self, run: StoredRun) -> None:
        """Gives the run its own copy of what it does not have yet."""
        for kind in self._new:
            with run.folder.writing():
                (path := run.folder.origin(kind)).parent.mkdir(parents=True, exist_ok=True)
                write_archive(path, ORIGIN, run.id, self.archives[kind])

    def describe(self) -> list[str]:
        texts = {
            WEIGHTS: "starting from the weights of {file}, which have had {updates:,} updates",
            DEMONSTRATIONS: "{episodes:,} demonstrations from {source}, with {steps:,} steps and a "
            "mean return of {mean_return:.4g}",
            OPPONENTS: "playing against the run's own copy of {names}",
        }
        return [texts[kind].format(**archive.facts) for kind, archive in self.archives.items()]


def opponent_files(config: Config, stored: StoredRun | None) -> Arrays:
    """The bytes of the policy file of each opponent that has one. A `stored` run has its own.

    So a role plays the same opponent on any host, whatever has become of the file or of the working
    directory. A name that stands for no file is left for `try_player` to refuse.
    """
    kept, files = _kept_opponents(stored), {}
    for key, name in config.fixed_players:
        if name in kept:
            files[name] = kept[name]
        elif kind_of(name) == "policy" and os.path.exists(user_path(name)):  # noqa: PTH110
            try:
                files[name] = np.frombuffer(read_bytes(weights_file(name)), np.uint8)
            except (ConfigError, OSError) as error:
                raise ConfigError(f"{key}: {name}: {error}") from None
    return files


def _kept_opponents(stored: StoredRun | None) -> Arrays:
    archive = stored and stored.origin(OPPONENTS)
    return archive.arrays if archive else {}


def _weights(plan: Plan) -> Archive:
    """The weights that `start.weights` names, and their origin."""
    try:
        policy = read_policy(path := weights_file(plan.config.start.weights or ""))
    except ConfigError as error:
        raise ConfigError(f"start.weights: {error}") from None
    other_spaces = misfit(plan.spec, as_tables(policy.agent.env, plan.spec), "learning")
    if problems := "; ".join(filter(None, [other_spaces, _other_network(policy, plan)])):
        raise ConfigError(
            f"start.weights: this run does not fit {path}: {problems}. Give this run the spaces "
            "of that one, and name any classes of your own that it had. Leave out the keys that "
            "shape its network, which then come from there."
        )
    origin = {
        "file": str(path.absolute()),
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "env": policy.agent.config.env.id,
        "updates": policy.updates,
        "eval_return": policy.eval_return,
    }
    return Archive(origin, policy.arrays)


def _other_network(policy: StoredPolicy, plan: Plan) -> str:
    shapes = plan.facts.algorithm.weights
    theirs = {name: array.shape for name, array in policy.arrays.items()}
    # Layers before statistics, since a layer says more about the cause.
    for name in sorted(shapes | theirs, key=lambda name: not name.endswith("weight")):
        there, here = (
            f"of shape {list(one[name])}" if name in one else "missing" for one in (theirs, shapes)
        )
        if there != here:
            return f"the layer {name} is {there} there, and {here} here"
    old, new = policy.agent.network, plan.agent.network
    for section, key in (("agent.network", "output_scale"), ("agent", "value_rescaling")):
        if (there := getattr(old, key)) != (here := getattr(new, key)):
            return f"{section}.{key} is {there} there, and {here} here"
    return ""


def _demonstrations(plan: Plan) -> Archive:
    config = plan.config
    if extras := plan.facts.algorithm.extras:
        raise ConfigError(
            f"{_KEY}: {config.algorithm.id} stores {', '.join(extras)} with each action, "
            "which a teacher does not give"
        )
    assert config.start.demonstrations
    rows = probe(gather_demonstrations, config, plan.spec)
    return Archive({"source": config.start.demonstrations.id} | describe_demonstrations(rows), rows)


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
    return {name: join([rows[name] for rows in episodes]) for name in episodes[0]}


def _play_function(source: ImportPath, config: Config, spec: EnvSpec) -> Iterator[Arrays]:
    """One episode after the other on the training environment, whose rewards the agent learns."""
    count, seed = config.start.episodes or _FUNCTION_EPISODES, seeds.teaching_seed(config.seed)
    with (
        seeds.seeded_for_now(seed),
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
            stored = episode_rows(spec, seen, action, rows[REWARD][1:, 0], rows[TERMINATED][-1])
            yield stored | {name: rows[name] for name in (SCORE, INPUT_REWARD)}  # beneath wrappers


def _read_dataset(source: ImportPath, config: Config, spec: EnvSpec) -> Iterator[Arrays]:
    """By its id among the local datasets, or by its folder. Nothing is downloaded."""
    name = source.id
    if not all(map(importlib.util.find_spec, ("minari", "h5py", "PIL"))):
        raise ConfigError(
            f"{_KEY}: {name} does not look like my_module:teacher, and a dataset needs the extra "
            "qtroupe[minari]"
        )
    import minari
    from minari.storage import get_dataset_path

    folders = user_path(name) / "data", user_path(name), get_dataset_path(name) / "data"
    if not (folder := next((one for one in folders if (one / "metadata.json").is_file()), None)):
        raise ConfigError(
            f"{_KEY}: {name} is neither a function, as in my_module:teacher, nor a Minari dataset "
            f"here or in {get_dataset_path()}. `minari download` fetches a public one."
        )
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        # Minari would run the code that the dataset names, to find them.
        if not all(key in metadata for key in ("observation_space", "action_space")):
            raise ConfigError(
                f"{_KEY}: {folder} does not state its spaces. If you trust it, load it with "
                "Minari and write it again."
            )
        dataset = minari.MinariDataset(folder)
        try:
            spec = _as_recorded(dataset, name, spec)
        except ConfigError as error:
            problem = str(error).removeprefix("env.id: ")
            raise ConfigError(
                f"{_KEY}: the spaces of {name} do not fit {config.env.id}: {problem}"
            ) from None
        for number in range(len(dataset))[: config.start.episodes]:
            if len((episode := dataset[number]).rewards):
                yield _recorded_rows(episode, spec, f"episode {number} of {name}", config.env.id)
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, AssertionError, ImportError) as error:
        raise ConfigError(f"{_KEY}: Minari cannot read {folder}: {error!r}") from None


def _recorded_rows(episode: Any, spec: EnvSpec, name: str, env_id: str) -> Arrays:
    length, observations, infos = len(episode.rewards), episode.observations, episode.infos or {}
    rows = (length + 1,)
    try:
        seen = {leaf.name: padded(leaf).read(observations, rows) for leaf in spec.leaves}
        if spec.mask_source == "observation":
            seen[MASK] = spec.read_mask(_entry(observations, spec.mask_key), rows)
        elif spec.mask_source:  # `collect` calls any mask `action_mask`, and others keep its name
            seen[MASK] = spec.read_mask(infos.get(MASK, _entry(infos, spec.mask_key)), rows)
        action = spec.action_space.from_env(episode.actions, (length,), clip=False)
        reward = np.reshape(episode.rewards, length)
        return episode_rows(spec, seen, action, reward, bool(episode.terminations[-1]))
    except BadValueError as error:
        raise ConfigError(f"{_KEY}: {name} does not fit {env_id}: {error}") from None


def _entry(tree: Any, path: tuple[str | int, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _as_recorded(dataset: Any, name: str, spec: EnvSpec) -> EnvSpec:
    """The run's spec with the dataset's room for items, or a ConfigError if their spaces differ
    otherwise. The dataset may have further fields."""
    found = describe_spaces(name, dataset.observation_space, dataset.action_space, mask=None)
    leaves, used = {leaf.path: leaf for leaf in found.leaves}, []
    for ours in spec.leaves:
        if theirs := leaves.get(padded(ours).path):
            used.append(_in_place_of(ours, theirs))
        elif ours not in spec.plain_leaves:
            raise ConfigError(f"it has no {padded(ours).name}")
    found = replace(found, leaves=tuple(used) or found.leaves, sets=spec.sets)
    if problem := misfit(found, spec, "learning"):
        raise ConfigError(problem)
    return resized(spec, rooms(found))


def _in_place_of(ours: Leaf, theirs: Leaf) -> Leaf:
    each = len(ours.sizes) if ours.in_set else None  # of one row
    categories = {"starts": theirs.starts[:each], "sizes": theirs.sizes[:each]}
    return replace(theirs, path=ours.path, stack=ours.stack, in_set=ours.in_set, **categories)
