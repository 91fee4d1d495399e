"""The interface behind which actors step environments."""

import contextlib
import operator
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..core.errors import BadValueError, ConfigError, RunError
from ..core.experience import Arrays
from ..core.figures import Figures
from ..core.leaves import MASK, check_finite
from ..core.spec import WAY_OUT, EnvSpec
from ..core.trees import Tree
from ..processes.user_code import OwnDirectory
from .contract import explain_breach
from .sets import checked_picks

Seeds = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None


def per_env_seeds(seed: Any, options: Options, count: int) -> tuple[list[int | None], list[Any]]:
    """Expands a seed and reset options to one of each per environment.

    A single seed gives environment i the seed `seed + i`.
    """
    if np.ndim(seed) == 0:
        seed = [None] * count if seed is None else range(seed, seed + count)
    seeds = [None if one is None else operator.index(one) for one in seed]
    each = [options] * count if options is None or isinstance(options, dict) else list(options)
    if not len(seeds) == len(each) == count:
        raise ValueError(f"got {len(seeds)} seeds and {len(each)} options, not {count} of each")
    return seeds, each


@dataclass(frozen=True)
class Step:
    """One new row for each of some environments. Its arrays belong to the caller.

    An episode's final observation is a row of its own, whatever the autoreset mode. The action
    given for it is ignored, and that environment's next row starts a new episode.
    """

    envs: np.ndarray  # [batch] indices
    observation: Arrays  # [batch, player, ...], with the action mask if there is one
    reward: np.ndarray  # [batch, player] float64, for the action that led here
    first: np.ndarray  # [batch]
    last: np.ndarray  # [batch], terminated or truncated
    terminated: np.ndarray  # [batch]
    goes_on: bool = False  # these episodes end for learning alone, as at a lost life
    team_reward: np.ndarray | None = None  # [batch], the mean over those who played or were paid
    metered: np.ndarray | None = None  # [batch, 2]: `score` and `input_reward`, if not `reward`
    repeats: bool = False  # the next `Step` shows these rows again, as `resumed`
    resumed: np.ndarray | None = None  # [batch], first for learning, while the memory goes on
    cut: np.ndarray | None = None  # [batch], truncated by us, so the return is only a part

    @property
    def completed(self) -> np.ndarray:
        """`[batch]` flags of the `last` rows that were not `cut`."""
        return self.last if self.cut is None else self.last & ~self.cut

    @property
    def score(self) -> np.ndarray:
        """`[batch]` rewards that count towards the episode's return, in the task's own units."""
        return self.learned_reward if self.metered is None else self.metered[:, 0]

    @property
    def learned_reward(self) -> np.ndarray:
        """`[batch]` rewards in the units that the agent learns: a team's mean, if any."""
        return self.reward[:, 0] if self.team_reward is None else self.team_reward

    @property
    def input_reward(self) -> np.ndarray:
        """`[batch, player]` rewards for an agent with memory to read."""
        return self.reward if self.metered is None else self.metered[:, 1:]

    def select(self, which: np.ndarray) -> "Step":
        """The rows that a `[batch]` mask or an array of positions picks."""
        picked: dict[str, Any] = {
            name: value[which] if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }
        picked["observation"] = {name: column[which] for name, column in self.observation.items()}
        return Step(**picked)


class BatchedEnvs(Protocol):
    """`count` environments that are stepped together and reset by themselves.

    `time_limit` is the most steps that an episode can have, or None if there is no known limit.
    """

    count: int
    time_limit: int | None

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        """Starts an episode in every environment. The first `Step` may cover only some."""
        ...

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        """Takes a run's `[batch, player, ...]` actions for environments of the last `Step`.

        An environment that is left out is of no more interest until the next `reset`.
        """
        ...

    def figures(self, envs: list[int]) -> list[Figures]:
        """The figures from `info` of these environments' episodes, up to the last `Step`."""
        return [{} for _ in envs]

    def set_progress(self, env_steps: int) -> None:
        """Tells the run's steps to the environments and wrappers that have such a method."""

    def copies(self) -> Sequence[Any]:
        """The Gymnasium environments themselves, if they live in this process. Else none."""
        return ()

    def first_alone(self) -> "BatchedEnvs":
        """The same for those who need only the first environment, so a reset may skip the rest."""
        return self

    def close(self) -> None: ...


def check_step(step: Step, spec: EnvSpec) -> Step:
    """Returns the step, or raises BadValueError if it cannot be learned from.

    That is a value which is not finite, a category outside its space, or a mask with no legal
    action before the episode's end. Where the action picks an item, it masks those that are absent.
    """
    for leaf in spec.leaves:
        leaf.check(step.observation[leaf.name])
    check_finite("reward", step.reward)
    if step.metered is not None:
        check_finite("the reward beneath the wrappers", step.metered)
    if spec.mask_source and not (step.observation[MASK].any((1, 2)) | step.last).all():
        raise BadValueError(f"{MASK} allows no action, but the episode has not ended. {WAY_OUT}")
    if spec.picked:
        step.observation[MASK] = checked_picks(spec, step.observation, step.last)
    return step


@contextlib.contextmanager
def blame_environment(env_id: str) -> Iterator[None]:
    """The boundary around every call into an environment.

    The environment runs in its own working directory, and what goes wrong in it becomes an error
    that says so: a ConfigError if it breaks its library's interface, and otherwise a RunError.
    """
    try:
        with OwnDirectory(env_id):
            yield
    except (ConfigError, RunError):
        raise
    except BadValueError as error:
        raise RunError(f"environment {env_id} gave a bad value: {error}") from error
    except (Exception, SystemExit) as error:
        if breach := explain_breach(env_id, error):
            raise breach from None
        trace = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # pyright: ignore
        raise RunError(
            f"environment {env_id} raised an error:\n{''.join(trace).rstrip()}"
        ) from error


def random_steps(
    envs: BatchedEnvs, spec: EnvSpec, seed: int, steps: int = 512, seconds: float = 1.0
) -> Iterator[Step]:
    """Random play: a reset, and then so many steps. If they take too long, it is at least one."""
    rng = np.random.default_rng(seed)
    yield (step := envs.reset(seed))
    deadline = time.monotonic() + seconds
    for _ in range(steps):
        mask, shape = step.observation.get(MASK), (len(step.envs), spec.players)
        yield (step := envs.step(step.envs, spec.action_space.random(mask, shape, rng)))
        if time.monotonic() > deadline:
            return
