"""`qtroupe collect`: writes a run's policy's episodes as a Minari dataset, for offline RL."""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..configs.import_paths import ImportPath
from ..core.errors import ConfigError, require_extra
from ..core.leaves import MASK, Leaf
from ..core.readable import readable
from ..core.sequences import ITEMS, PRESENT, padded
from ..core.spec import EnvSpec
from ..core.trees import Path as Keys
from ..core.trees import map_tree, place_name
from ..envs.making import modules_of
from ..envs.native import NativeEnvs
from ..envs.opening import single_spaces
from ..envs.spaces import as_space, build, gymnasium_space
from ..evaluation.rounds import Episode, Recorder, Round, finish
from ..evaluation.scoring import Dealer
from ..processes.user_code import OwnDirectory, build_afresh
from ..storage.drafts import draft_folder, publish, signals_deferred, writing
from .evaluation import PlayRequest, Report

_DATASET_ID = r"([-\w]{2,}/)*[-\w]+-v\d+"
_WIDTH = 8  # episodes that are in memory at once
_log = logging.getLogger(__name__)


def collect_dataset(request: PlayRequest, dataset_id: str | None) -> Report:
    config = request.config
    request.policy.agent.env.require_one_player("collect, like Minari,")
    require_extra("collect", "minari", "minari", "h5py", "PIL")
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    places = _free_places(dataset_id, request.home.resolve().name)
    first = next(places)
    spec = request.probe()
    # Before the environments that play are opened, since a simulator may allow only one copy.
    space, registration = single_spaces(config.env, spec)
    registration = _recoverable(registration, config.env.wrappers)
    form, returns = _EpisodeFormat(space, spec), []

    def seat(round_: Round) -> Recorder:
        return Recorder(round_, request.seat(round_))

    with (
        request.open(spec, max(_WIDTH, request.workers), singly=True) as envs,
        draft_folder(first[1]) as folder,
        writing(first[1]),
    ):
        (draft := folder / "dataset").mkdir()
        storage = MinariStorage.new(
            draft / "data", form.space, form.action_space, registration, jpeg_encoding=False
        )
        dealer = Dealer(envs, seat, config.evaluation.max_steps, repeatable=not request.epsilon)
        own_seeds = not isinstance(envs, NativeEnvs)
        for start in range(0, request.episodes, envs.count):
            seeds = range(request.seed, request.seed + request.episodes)[start:][: envs.count]
            episodes = finish(dealer.deal(seeds))
            returns += [one.score for one in episodes]
            with signals_deferred():  # h5py's finalisers would swallow the KeyboardInterrupt
                storage.update_episodes(
                    EpisodeBuffer(seed=seed if own_seeds else None, **form.columns(one))
                    for seed, one in zip(seeds, episodes, strict=True)
                )
        facts = MinariStorage.read_raw_metadata(storage.data_path) | {
            "algorithm_name": f"qtroupe {config.algorithm.id}",
            "description": f"{config.env.id}, played with epsilon {request.epsilon:g}",
            "minari_version": minari.__version__,
        }
        dataset_id, place = _publish(draft, facts, itertools.chain([first], places))
    return {
        "dataset": dataset_id,
        "path": str(place),
        "episodes": len(returns),
        "steps": facts["total_steps"],
        "mean_return": float(np.mean(returns)),
    }


def format_dataset(report: Report) -> str:
    return (
        "wrote {episodes} episodes ({steps:,} steps, mean return {mean}) to {path}. "
        "Read them with minari.load_dataset({dataset!r})."
    ).format(**report, mean=readable(report["mean_return"]))


class _EpisodeFormat:
    """The spaces without the parts that are not recorded, and with keys that HDF5 takes."""

    def __init__(self, space: gym.Space, spec: EnvSpec) -> None:
        self._spec = spec
        self.space, self._tree = self._select(space, {padded(one).path: one for one in spec.leaves})
        actions = spec.action_space
        self.action_space, self._action_tree = self._select(
            gymnasium_space(actions), {one.path: one for one in actions.leaves}
        )

    def columns(self, episode: Episode) -> dict[str, Any]:
        """A recorded episode. Like a run, Minari has one more observation than steps."""
        rows, (rewards, terminated, truncated) = episode.rows, episode.step_results()
        apart = self._spec.has_masks and self._spec.mask_source != "observation"
        return {
            "observations": map_tree(lambda leaf: rows[leaf.name][:, 0], self._tree),
            "actions": map_tree(
                lambda leaf: leaf.to_env(leaf.of(episode.actions)[:, 0]), self._action_tree
            ),
            "rewards": rewards,
            "terminations": terminated,
            "truncations": truncated,
            "infos": {MASK: rows[MASK][:, 0].astype(np.int8)} if apart else {},
        }

    def _select(self, space: Any, known: dict[Keys, Any], path: Keys = ()) -> tuple[Any, Any]:
        """The stored space, and a tree of the same form with the `Leaf` for each array."""
        if isinstance(space, gym.spaces.Sequence) and (flags := known.get((*path, PRESENT))):
            # Minari has no such space.
            items = build(space.feature_space, lambda at, _: _table(known.get(at)), (*path, ITEMS))
            space = as_space({ITEMS: items, PRESENT: _table(flags)})
        if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            return space, known.get(path)
        named = isinstance(space, gym.spaces.Dict)
        spaces, tree = {}, {}
        for key, inner in space.items() if named else enumerate(space.spaces):
            stored, leaves = self._select(inner, known, (*path, key))
            if leaves is not None:
                name = _storable_key(key, {*space.keys(), *tree}) if named else key
                if name != key:
                    old = place_name("", (*path, key))
                    _log.warning("Minari cannot store %s, so the dataset calls it %r", old, name)
                spaces[name], tree[name] = stored, leaves
        if named:
            return gym.spaces.Dict(list(spaces.items())), tree
        return gym.spaces.Tuple(spaces.values()), tuple(tree.values())


def _table(leaf: Leaf | None) -> gym.Space | None:
    """The space of one array of a padded `Sequence`. Its items' bounds might exclude the zeros."""
    if leaf is None:
        return None
    dtype: Any = leaf.numpy_dtype
    if leaf.sizes:
        sizes = np.broadcast_to(np.reshape(leaf.sizes, leaf.item.shape), leaf.shape)
        return gym.spaces.MultiDiscrete(sizes, dtype, start=leaf.example(1)[0])
    if dtype.kind in "iu":
        return gym.spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, leaf.shape, dtype)
    return gym.spaces.Box(*((0, 1) if dtype.kind == "b" else (-np.inf, np.inf)), leaf.shape, dtype)


def _storable_key(key: Any, taken: set[Any]) -> str:
    """HDF5 reads a name as a path, which is UTF-8 and ends at a NUL."""
    name = re.sub(r"[/\0\ud800-\udfff]|\A\.?\Z", "_", key if isinstance(key, str) else str(key))
    while name != key and name in taken:
        name += "_"
    return name


def _recoverable(
    registration: Registration | None, wrappers: Sequence[ImportPath]
) -> Registration | None:
    """The registration from which Minari's `recover_environment` works, if there is one.

    A wrapper that does not record its arguments gets those from `env.wrappers`.
    """
    if registration is None:
        return None
    given, layers = list(wrappers), []
    for layer in reversed(registration.additional_wrappers):
        if given and layer.name == given[-1].id.rpartition(":")[2]:
            kwargs = given.pop().kwargs
            layer = layer if layer.kwargs is not None else dataclasses.replace(layer, kwargs=kwargs)
        layers.insert(0, layer)
    registration = dataclasses.replace(registration, additional_wrappers=tuple(layers))
    try:
        stored = Registration.from_json(registration.to_json())
        with OwnDirectory(stored.id):
            build_afresh(lambda: gym.make(stored), modules_of("", stored)).close()
    except Exception as error:  # of JSON, of Gymnasium or of the user's constructors
        _log.warning("the dataset's recover_environment() will not work: %s", error)
        return None
    return registration


def _free_places(dataset_id: str | None, run_name: str) -> Iterator[tuple[str, Path]]:
    """Yields each id that the dataset could still get, with its folder. Then raises ConfigError."""
    from minari.storage import get_dataset_path

    if dataset_id is not None and not re.fullmatch(_DATASET_ID, dataset_id):
        raise ConfigError(f"--dataset: {dataset_id!r} should look like my-lab/cartpole-v0")
    name = re.sub(r"[^-\w]+", "-", run_name)
    numbered = (f"qtroupe/{name}-v{version}" for version in itertools.count())
    try:
        for free in [dataset_id] if dataset_id else numbered:
            if not ((place := get_dataset_path(free).absolute()).exists() or place.is_symlink()):
                yield free, place
        taken = get_dataset_path(dataset_id)
    except OSError as error:
        raise ConfigError(f"--dataset: cannot write {error.filename}: {error.strerror}") from None
    raise ConfigError(f"--dataset: {taken} exists already. Give another name or version.")


def _publish(
    draft: Path, facts: dict[str, Any], places: Iterator[tuple[str, Path]]
) -> tuple[str, Path]:
    """Gives the dataset the first of the places that no other process has taken meanwhile."""
    from minari.dataset.minari_storage import METADATA_FILE_NAME
    from minari.namespace import create_namespace

    while True:
        dataset_id, place = next(places)
        metadata = json.dumps(facts | {"dataset_id": dataset_id})
        (draft / "data" / METADATA_FILE_NAME).write_text(metadata)
        with signals_deferred(), contextlib.suppress(FileExistsError):
            if namespace := dataset_id.rpartition("/")[0]:
                with contextlib.suppress(ValueError):  # it exists
                    create_namespace(namespace)
            publish({draft: place}, new=[place])
            return dataset_id, place
