"""Every seed of a run, derived from its one `seed`.

Environment seeds are consecutive within a range for each purpose. So no two environments share one,
all fit an int32, and the small seeds that people give to `qtroupe eval` are never seen in a run.
"""

import random
import zlib

import numpy as np

_RANGE = 2**28


def generator(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """An independent random stream for each `purpose` and `index` of one seed."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def seed_global_generators(seed: int) -> None:
    """Seeds `random` and `numpy.random`, for environments that ignore the seed given to `reset`."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def training_seed(seed: int, lease: int, envs: int) -> int:
    """The first of `envs` consecutive seeds, for the actor that holds this lease."""
    return 2 * _RANGE + int(generator(seed, "training").integers(_RANGE)) + lease * envs


def evaluation_seed(seed: int) -> int:
    """The first seed of a run's evaluation episodes, in a range apart from training's."""
    return 6 * _RANGE + int(generator(seed, "evaluation").integers(_RANGE))
