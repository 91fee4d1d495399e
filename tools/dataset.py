"""`qtroupe collect`: writes a run's policy's episodes as a Minari dataset, for offline RL."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.import_paths import find_user_modules
from ..core.errors import ConfigError, RunError
from ..envs.batched import BatchedEnvs
from ..envs.native import NativeEnvs
from ..envs.opening import single_spaces
from ..evaluation.dealer import Dealer
from ..evaluation.greedy import EpsilonGreedy
from ..evaluation.recording import RecordingLoop
from ..evaluation.rounds import EpisodeStarts, episode_limit, finish
from ..storage.drafts import draft_folder, publish, signals_deferred
from .dataset_format import EpisodeFormat, recoverable
from .evaluation import PlayRequest
from .outputs import require_extra

_DATASET_ID = r"([-\w]{2,}/)*[-\w]+-v\d+"
_WIDTH = 8  # episodes that are in memory at once
_log = logging.getLogger(__name__)


def collect_dataset(request: PlayRequest, dataset_id: str | None) -> dict[str, Any]:
    config, spec = request.read_config(), request.spec
    spec.require_one_player("collect, like Minari,")
    require_extra("collect", "minari", "minari", "h5py", "PIL")
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    places = _free_places(dataset_id, request.folder.path.resolve().name)
    first = next(places)
    find_user_modules()
    # Before the environments that play are opened, since a simulator may allow only one copy.
    space, registration = single_spaces(config.env, spec)
    registration = recoverable(registration, config.env.wrappers)
    returns: list[float] = []
    with (
        request.opened(config, max(_WIDTH, request.workers), singly=True) as (envs, policy, spec),
        draft_folder(first[1]) as folder,
        _writing(first[1]),
    ):
        from ..agents.policy.policy import Policy

        player, form = EpsilonGreedy(Policy(policy), request.epsilon), EpisodeFormat(space, spec)
        for key, name in form.renamed.items():
            _log.warning("Minari cannot store the key %s, so the dataset calls it %r", key, name)
        limit = episode_limit(envs, config.evaluation.max_steps)
        own_seeds = not isinstance(envs, NativeEnvs)
        (draft := folder / "dataset").mkdir()
        storage = MinariStorage.new(
            draft / "data", form.space, form.action_space, registration, jpeg_encoding=False
        )
        dealer = Dealer(envs, repeatable=not request.epsilon)

        def open_loop(envs: BatchedEnvs, starts: EpisodeStarts) -> RecordingLoop:
            return RecordingLoop(envs, spec, player, starts, limit)

        for start in range(0, request.episodes, envs.count):
            seeds = range(request.seed, request.seed + request.episodes)[start:][: envs.count]
            dealt: list[Any] = finish(dealer.deal(seeds, open_loop))
            returns += [float(one.scores.returns[one.row]) for one in dealt]
            with signals_deferred():  # h5py's finalisers would swallow the KeyboardInterrupt
                storage.update_episodes(
                    EpisodeBuffer(
                        seed=seed if own_seeds else None, **form.columns(one.scores, one.row)
                    )
                    for seed, one in zip(seeds, dealt, strict=True)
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


@contextlib.contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {place}: {error}") from None
