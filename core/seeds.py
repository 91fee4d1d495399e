"""Every seed of a run, derived from its one `seed`.

Environment seeds are consecutive within a range for each purpose. So no two environments share one,
all fit an int32, and the small seeds that people give to `qtroupe eval` are never seen in a run.
"""

import itertools
import random
import zlib
from collections.abc import Iterator

import numpy as np

_RANGE = 2**28
_STATE_BYTES = 16


def generator(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """An independent random stream for each `purpose` and `index` of one seed."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def torch_seed(seed: int, purpose: str, index: int = 0) -> int:
    return int(generator(seed, purpose, index).integers(2**63))


def dump_generator(rng: np.random.Generator) -> bytes:
    """The state of one of our generators, with which another process can go on drawing."""
    state = rng.bit_generator.state
    numbers = *state["state"].values(), state["has_uint32"], state["uinteger"]
    return b"".join(number.to_bytes(_STATE_BYTES) for number in numbers)


def load_generator(rng: np.random.Generator, dumped: bytes) -> None:
    starts = range(0, len(dumped), _STATE_BYTES)
    state, step, has_rest, rest = (int.from_bytes(dumped[at : at + _STATE_BYTES]) for at in starts)
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": step},
        "has_uint32": has_rest,
        "uinteger": rest,
    }


def seed_global_generators(seed: int) -> None:
    """Seeds `random` and `numpy.random`, for environments that ignore the seed given to `reset`."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def training_seed(seed: int, lease: int, envs: int) -> int:
    """The first of `envs` consecutive seeds, for the actor that holds this lease."""
    return 2 * _RANGE + int(generator(seed, "training").integers(_RANGE)) + lease * envs


def later_training_seeds(seed: int, lease: int) -> Iterator[int]:
    """Seeds with which an actor takes its environment back after each evaluation."""
    return itertools.count(4 * _RANGE + int(generator(seed, "later", lease).integers(_RANGE)))


def evaluation_seed(seed: int) -> int:
    """The first seed of a run's evaluation episodes, in a range apart from training's."""
    return 6 * _RANGE + int(generator(seed, "evaluation").integers(_RANGE))
