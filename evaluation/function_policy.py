"""A user's function from one observation to one action, such as a rule of thumb, as a policy."""

import copy
import traceback
from typing import Any

import numpy as np

from ..configs.import_paths import ImportPath
from ..core.errors import BadValueError, ConfigError
from ..core.spec import EnvSpec
from ..core.trees import at_rows, map_tree
from ..envs.batched import BatchedEnvs
from ..envs.serial import SerialEnvs
from ..processes.user_code import OwnDirectory
from .episodes import Choice, Turn


class FunctionPolicy:
    """An `EpisodePolicy` that calls the function for each episode. Errors name `key`.

    Without `clip`, an action outside its bounds is an error.
    """

    def __init__(
        self, key: str, path: ImportPath, envs: BatchedEnvs, spec: EnvSpec, clip: bool = True
    ) -> None:
        spec.require_one_player(key)
        self._clip = clip
        self._name, self._function = f"{key}: {path.id}", path.bind(key)
        self._module, self._envs, self._space = path.module, envs, spec.action_space

    def __call__(self, turn: Turn) -> Choice:
        with OwnDirectory(self._module):
            actions = [self._act(turn, row) for row in range(len(turn.episodes))]
        return Choice(self._space.to_env(map_tree(lambda *rows: np.stack(rows), *actions)))

    def _act(self, turn: Turn, row: int) -> Any:
        if isinstance(self._envs, SerialEnvs):  # with its text and its mask too
            observation = copy.deepcopy(self._envs.shown[turn.episodes[row]])
        else:
            observation = at_rows(turn.observation, row)
        try:
            given = self._function(observation)
        except (Exception, SystemExit) as error:
            trace = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # pyright: ignore
            raise ConfigError(
                f"{self._name} raised an error:\n{''.join(trace).rstrip()}"
            ) from error
        if self._space.is_discrete and isinstance(given, bool | np.bool_):  # as from a comparison
            given = int(given)
        try:
            action = map_tree(np.asarray, self._space.from_env(given, (), clip=self._clip))
        except BadValueError as error:
            raise ConfigError(f"{self._name} should return one action, but its {error}") from None
        if not self._space.allows(action, turn.action_mask[row]):
            raise ConfigError(f"{self._name} chose {given!r:.200}, which is no legal action there")
        return action
