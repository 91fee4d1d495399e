"""`qtroupe eval`: plays a finished run's policy."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..actors.evaluation.episodes import Scores
from ..actors.evaluation.rounds import finish
from ..actors.evaluation.scoring import TeamScores, play_episodes
from ..actors.players import BatchPolicy
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from ..envs.batched import BatchedEnvs
from ..envs.opening import open_envs, probe_env
from ..launch.startup import importing
from ..launch.user_modules import find_user_modules
from ..tracking.run_folder import RunFolder

if TYPE_CHECKING:
    from ..agents.policy import NetworkPolicy


class PlayRequest(NamedTuple):
    """What `eval` and `collect` are asked to play. `path` is a run folder, or a policy file in one."""

    path: Path
    episodes: int
    seed: int
    epsilon: float
    workers: int = 0

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parent if self.path.is_file() else self.path)

    @property
    def file(self) -> Path:
        return self.path if self.path.is_file() else self.folder.best

    def read_config(self) -> Config:
        if math.isnan(self.epsilon):
            raise ConfigError("--epsilon: should be between 0 and 1")
        return self.folder.read_config()

    def load(self, config: Config) -> "NetworkPolicy":
        """Trusts the run's config, as training did."""
        find_user_modules()
        with importing():  # late, so that a wrong folder is named at once
            from ..agents.policy import load_network

        return load_network(self.file, trusted=[part for _, part in config.import_paths])

    @contextlib.contextmanager
    def opened(
        self, config: Config, width: int, singly: bool = False
    ) -> Iterator[tuple[BatchedEnvs, BatchPolicy]]:
        policy = self.load(config)
        spec = probe_env(config.env, self.seed, config.team)
        self.folder.check_spec(spec)
        if self.workers and spec.frames_per_step > 1:
            raise ConfigError("--workers: Atari games are played one after the other, in no pool")
        count = min(width, self.episodes)
        envs = open_envs(
            config.env, spec, count, True, self.workers, self.seed, config.cluster.timeout, singly
        )
        with contextlib.closing(envs):
            yield envs, policy


def evaluate_run(request: PlayRequest) -> dict[str, Any]:
    config = request.read_config()
    options = config.evaluation
    with request.opened(config, options.envs) as (envs, policy):
        work = play_episodes(
            envs, policy, request.episodes, request.seed, request.epsilon, options.max_steps
        )
        played = finish(work)
    return summarise(played, policy.blueprint.spec) | {
        "returns": played.returns.tolist(),
        "lengths": played.lengths.tolist(),
        "episodes": request.episodes,
        "cut_episodes": int(played.cut.sum()),
        "seed": request.seed,
        "epsilon": request.epsilon,
        "policy": str(request.file),
    }


def summarise(played: Scores, spec: EnvSpec) -> dict[str, Any]:
    returns = played.returns
    summary = {
        "mean_return": played.mean_return,
        "std_return": float(returns.std()),
        "standard_error": float(returns.std() / math.sqrt(max(1, len(returns) - 1))),
    }
    if isinstance(played, TeamScores) and spec.team and (hanabi := spec.team.hanabi):
        summary["perfect_share"] = float((returns == hanabi.perfect_score).mean())
        summary["lost_share"] = float(played.lost.mean())
    return summary
