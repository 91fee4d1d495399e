"""Games with sides behind the batched interface, with a row for each game."""

from typing import Any

import numpy as np

from ...configs.env import EnvConfig
from ...core.errors import ConfigError
from ...core.experience import REWARD
from ...core.leaves import MASK
from ...core.spec import EnvSpec
from ...core.trees import Tree, at_rows
from ..batched import BatchedEnvs, Options, Seeds, Step, blame_environment, check_step
from .teams import PLAYING, STATUS, Game, joint_record, on_turn, split_joint

# Like `STATUS`, a column of a row's observation for those who seat the players. No network sees it.
MOVING = "moving"


class Tables(BatchedEnvs):
    """Each row has all seats of one game, with each seat's own reward. `spec` is of `all_seats`.

    Only the seats that are `MOVING` have a current observation, and only their actions count.
    """

    def __init__(self, config: EnvConfig, games: BatchedEnvs, spec: EnvSpec) -> None:
        assert spec.team
        self.count, self.time_limit, self.spec = games.count, config.max_episode_steps, spec
        self._id, self._games, self._takes_turns = config.id, games, spec.team.takes_turns
        self.figures, self.set_progress, self.close = games.figures, games.set_progress, games.close
        self.rendered = getattr(games, "rendered", None)
        self._record = joint_record(spec)

    @property
    def cpu_seconds(self) -> float:
        return getattr(self._games, "cpu_seconds", 0)

    def games(self, user: str) -> list[Game]:
        """The games themselves, for a player that reads their state."""
        if not (copies := self._games.copies()):
            raise ConfigError(f"{user} needs the games in its own process, so use no workers")
        games: list[Any] = [one.unwrapped for one in copies]
        return games

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        return self._for_seats(self._games.reset(seed, options))

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        return self._for_seats(self._games.step(envs, at_rows(actions, np.s_[:, None])))

    def _for_seats(self, step: Step) -> Step:
        observation = split_joint(step, self._record)
        rewards, playing = observation.pop(REWARD), observation[STATUS] == PLAYING
        due = on_turn(observation[MASK], self._takes_turns)
        observation[MOVING] = playing & due & ~step.last[:, None]
        ends = step.first, step.last, step.terminated
        step = Step(step.envs, observation, rewards, *ends, team_reward=rewards.mean(1))
        with blame_environment(self._id):
            return check_step(step, self.spec)
