"""`qtroupe eval`: plays a finished run's policy."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..actors.evaluation.rounds import finish
from ..actors.evaluation.scoring import GameScores, play_episodes
from ..agents.policy_file import read_policy
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.seeds import seed_global_generators
from ..core.spec import EnvSpec
from ..envs.atari import plays_atari
from ..envs.batched import BatchedEnvs
from ..envs.copies import command_copies
from ..envs.opening import open_envs, probe_env
from ..launch.startup import gc_paused
from ..launch.user_modules import find_user_modules
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun

if TYPE_CHECKING:
    from ..agents.runner import PolicyRunner


@dataclass(frozen=True)
class PlayRequest:
    """What a command is asked to play. `path` is a run folder, or a policy file in one."""

    path: Path
    episodes: int
    seed: int
    epsilon: float
    workers: int = 0

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parent if self._names_file else self.path)

    @functools.cached_property
    def run(self) -> StoredRun:
        return StoredRun(self.folder)

    @property
    def file(self) -> Path:
        return self.path if self._names_file else self.run.best_file

    @property
    def spec(self) -> EnvSpec:
        return self.run.spec or read_policy(self.file).agent.env

    @property
    def _names_file(self) -> bool:
        return self.path.is_file() or (
            self.path.suffix == ".safetensors" and not self.path.is_dir()
        )

    def read_config(self) -> Config:
        if math.isnan(self.epsilon):
            raise ConfigError("--epsilon: should be between 0 and 1")
        return self.run.config.current

    def load(self, config: Config) -> "PolicyRunner":
        """Builds the policy. It trusts the classes that the run's config names, as training did."""
        find_user_modules()
        with gc_paused():  # late, so that a wrong folder is named at once
            from ..agents.policy import load_runner

        return load_runner(self.file, trusted=[part for _, part in config.import_paths])

    @contextlib.contextmanager
    def opened(
        self, config: Config, width: int, singly: bool = False
    ) -> Iterator[tuple[BatchedEnvs, "PolicyRunner"]]:
        policy = self.load(config)
        spec = probe_env(config.env, self.seed, config.team, policy.agent.env)
        self.run.check_spec(spec)
        if self.workers and plays_atari(config.env):
            raise ConfigError("--workers: Atari games are played one after the other, in no pool")
        seed_global_generators(self.seed)
        count = command_copies(config, min(width, self.episodes))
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
    return summarise(played) | {
        "returns": played.returns.tolist(),
        "lengths": played.lengths.tolist(),
        "episodes": request.episodes,
        "cut_episodes": int(played.cut.sum()),
        "seed": request.seed,
        "epsilon": request.epsilon,
        "policy": str(request.file),
    }


def summarise(played: GameScores) -> dict[str, Any]:
    """The statistics of the returns, and the share of games with each known outcome."""
    returns = played.returns
    summary = {
        "mean_return": played.mean_return,
        "std_return": float(returns.std()),
        "standard_error": float(returns.std() / math.sqrt(max(1, len(returns) - 1))),
    }
    return summary | {f"{name}_share": float(one.mean()) for name, one in played.outcomes.items()}
