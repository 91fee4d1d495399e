"""`qtroupe collect`: writes a run's policy's episodes as a Minari dataset, for offline RL."""

import itertools
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ..actors.evaluation.episodes import Episodes
from ..actors.evaluation.greedy import EpsilonGreedy
from ..actors.evaluation.recording import RecordingLoop
from ..actors.evaluation.rounds import finish, rounds_of
from ..core.errors import ConfigError, RunError
from ..core.spec import MASK, EnvSpec
from ..envs import trees
from ..envs.native import NativeEnvs
from ..envs.opening import single_spaces
from .evaluation import PlayRequest
from .outputs import require_extra

_DATASET_ID = r"([-\w]{2,}/)*[-\w]+-v\d+"
_WIDTH = 8  # episodes that are in memory at once


def collect_dataset(request: PlayRequest, dataset_id: str | None) -> dict[str, Any]:
    config = request.read_config()
    request.folder.read_marker()["spec"].require_one_player("collect, like Minari,")
    require_extra("collect", "minari", "minari", "h5py", "PIL")
    from minari.data_collector import EpisodeBuffer
    from minari.storage import get_dataset_path

    if dataset_id is None:
        name = re.sub(r"[^-\w]+", "-", request.folder.path.resolve().name)
        ids: Iterable[str] = (f"qtroupe/{name}-v{version}" for version in itertools.count())
    elif re.fullmatch(_DATASET_ID, dataset_id):
        ids = [dataset_id]
    else:
        raise ConfigError(f"--dataset: {dataset_id!r} should look like my-lab/cartpole-v0")

    returns: list[float] = []
    with request.opened(config, max(_WIDTH, request.workers), singly=True) as (envs, policy):
        from ..agents.policy import Policy

        spec, player = policy.agent.env, EpsilonGreedy(Policy(policy), request.epsilon)
        space, registration = single_spaces(config.env, spec)
        limit = envs.time_limit or config.evaluation.max_steps
        own_seeds = not isinstance(envs, NativeEnvs)

        def buffers() -> Iterator[Any]:
            for starts in rounds_of(request.episodes, envs.count, request.seed):
                episodes = finish(RecordingLoop(envs, spec, player, starts, limit).play())
                returns.extend(episodes.returns.tolist())
                for index, seed in enumerate(starts.seeds):
                    columns = _episode(episodes, index, spec, space)
                    yield EpisodeBuffer(seed=seed if own_seeds else None, **columns)

        dataset = _create(
            ids,
            env=_recoverable(registration),
            observation_space=trees.without_text(space),
            action_space=gym.spaces.Discrete(spec.actions, start=spec.action_start),
            algorithm_name=f"qtroupe {config.algorithm.id}",
            description=f"{config.env.id}, played with epsilon {request.epsilon:g}",
            jpeg_encoding=False,
        )
        place = get_dataset_path(dataset.id)
        try:
            dataset.storage.update_episodes(buffers())
        except BaseException as error:
            shutil.rmtree(place, ignore_errors=True)  # half a dataset would pass for a whole one
            if isinstance(error, OSError):
                raise RunError(f"could not write {place}: {error}") from None
            raise
    return {
        "dataset": dataset.id,
        "path": str(place),
        "episodes": len(returns),
        "steps": int(dataset.storage.total_steps),
        "mean_return": float(np.mean(returns)),
    }


def _create(ids: Iterable[str], **facts: Any) -> Any:
    """An empty dataset with the first id that is free. Another process may be trying them too."""
    import minari
    from minari.storage import get_dataset_path

    place = None
    for dataset_id in ids:
        if (place := get_dataset_path(dataset_id)).exists():
            continue
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="minari")  # about an author and a link
                return minari.create_dataset_from_buffers(dataset_id, [], **facts)
        except (ValueError, OSError) as error:
            if not (isinstance(error, FileExistsError) or "already exists" in str(error)):
                raise RunError(f"could not create {place}: {error}") from None
    raise ConfigError(f"--dataset: {place} exists already. Give another name or version.")


def _recoverable(registration: Any) -> Any:
    """Minari stores it as JSON, which cannot hold an entry point that is a class."""
    try:
        return registration if registration and registration.to_json() else None
    except (TypeError, ValueError):
        return None


def _episode(episodes: Episodes, index: int, spec: EnvSpec, space: gym.Space) -> dict[str, Any]:
    """Minari has one more observation than steps."""
    length = episodes.lengths[index]

    def with_final(now: np.ndarray, then: np.ndarray) -> np.ndarray:
        return np.concatenate([now[:1, index], then[:length, index]])

    def leaf(path: trees.Path, _: gym.Space) -> np.ndarray:
        now, then = episodes.observation, episodes.next_observation
        for key in path:
            now, then = now[key], then[key]
        return with_final(now, then)

    masks = with_final(episodes.action_mask, episodes.next_action_mask).astype(np.int8)
    return {
        "observations": trees.build(space, leaf),
        "actions": episodes.action[:length, index],
        "rewards": episodes.reward[:length, index],
        "terminations": episodes.terminated[:length, index],
        "truncations": episodes.truncated[:length, index],
        "infos": {MASK: masks} if spec.mask_source == "info" else {},
    }
