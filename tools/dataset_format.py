"""Observations, episodes and environments in the forms that Minari can store and read back."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..configs.import_paths import ImportPath
from ..core.spec import MASK, EnvSpec
from ..core.trees import map_tree
from ..envs import trees
from ..envs.action_spaces import gymnasium_space
from ..envs.making import modules_of
from ..evaluation.episodes import Episodes
from ..processes.user_code import OwnDirectory, build_afresh

_log = logging.getLogger(__name__)


class EpisodeFormat:
    """The spaces without the parts that are not recorded, and with keys that HDF5 takes.

    `renamed` has the new name of each key that had to change.
    """

    def __init__(self, space: gym.Space, spec: EnvSpec) -> None:
        self.renamed: dict[str, str] = {}
        self._spec = spec
        self.space, self._tree = self._select(space, {one.path: one for one in spec.leaves})
        actions = spec.action_space
        self.action_space, self._action_tree = self._select(
            gymnasium_space(actions), {one.path: one for one in actions.leaves}
        )

    def columns(self, episodes: Episodes, index: int) -> dict[str, Any]:
        """One episode. Minari has one more observation than steps."""
        length = episodes.lengths[index]

        def with_final(now: Any, then: Any, path: trees.Path = ()) -> np.ndarray:
            for key in path:
                now, then = now[key], then[key]
            return np.concatenate([now[:1, index], then[:length, index]])

        seen = episodes.observation, episodes.next_observation
        masks = with_final(episodes.action_mask, episodes.next_action_mask).astype(np.int8)
        return {
            "observations": map_tree(lambda leaf: with_final(*seen, leaf.path), self._tree),
            "actions": map_tree(
                lambda leaf: leaf.of(episodes.action)[:length, index], self._action_tree
            ),
            "rewards": episodes.reward[:length, index],
            "terminations": episodes.terminated[:length, index],
            "truncations": episodes.truncated[:length, index],
            "infos": {MASK: masks} if self._spec.mask_source not in (None, "observation") else {},
        }

    def _select(
        self, space: Any, known: dict[trees.Path, Any], path: trees.Path = ()
    ) -> tuple[Any, Any]:
        """The stored space, and a tree of the same form with the `Leaf` for each array."""
        if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            return space, known.get(path)
        named = isinstance(space, gym.spaces.Dict)
        spaces, tree = {}, {}
        for key, inner in space.items() if named else enumerate(space.spaces):
            stored, leaves = self._select(inner, known, (*path, key))
            if leaves is not None:
                name = _storable_key(key, {*space.keys(), *tree}) if named else key
                if name != key:
                    self.renamed["".join(f"[{one!r}]" for one in (*path, key))] = str(name)
                spaces[name], tree[name] = stored, leaves
        if named:
            return gym.spaces.Dict(list(spaces.items())), tree
        return gym.spaces.Tuple(spaces.values()), tuple(tree.values())


def _storable_key(key: Any, taken: set[Any]) -> str:
    """HDF5 reads a name as a path, which is UTF-8 and ends at a NUL."""
    name = re.sub(r"[/\0\ud800-\udfff]|\A\.?\Z", "_", key if isinstance(key, str) else str(key))
    while name != key and name in taken:
        name += "_"
    return name


def recoverable(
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
