"""Every seed of a run, derived from its one `seed`.

Environment seeds are consecutive within a range for each purpose. So no two environments share one,
all fit an int32, and the small seeds that people give to `qtroupe eval` are never seen in a run.
"""

import contextlib
import importlib.machinery
import itertools
import random
import sys
import zlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

_RANGE = 2**28
_STATE_BYTES = 16


def generator(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """An independent random stream for each `purpose` and `index` of one seed."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def torch_seed(seed: int, purpose: str) -> int:
    return int(generator(seed, purpose).integers(2**63))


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
    """Seeds the generators that users' code shares: those of `random`, NumPy and torch.

    It does not import torch, which many processes do without.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    seeder = _TorchSeeder(torch_seed(seed, "global"))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seeder.seed)
    else:
        sys.meta_path.insert(0, seeder)


@contextlib.contextmanager
def seeded_for_now(seed: int) -> Iterator[None]:
    """Seeds `random` and NumPy within a block, for user code that runs in the caller's process."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


class _TorchSeeder:
    """An import hook that seeds torch as soon as something imports it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                module.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed
        return spec


def role_seed(seed: int, role: str, lease: int) -> int:
    """The seed of a role's global generators. A restarted role does not repeat its draws."""
    return int(generator(seed, role, lease).integers(2**32))


def training_seed(seed: int, lease: int, envs: int) -> int:
    """The first of `envs` consecutive seeds, for the actor that holds this lease."""
    return 2 * _RANGE + int(generator(seed, "training").integers(_RANGE)) + lease * envs


def later_training_seeds(seed: int, lease: int) -> Iterator[int]:
    """Seeds with which an actor takes its environment back after each evaluation."""
    return itertools.count(4 * _RANGE + int(generator(seed, "later", lease).integers(_RANGE)))


def teaching_seed(seed: int) -> int:
    """The first seed of the episodes that a teacher demonstrates."""
    return 5 * _RANGE + int(generator(seed, "teaching").integers(_RANGE))


def evaluation_seed(seed: int) -> int:
    """The first seed of a run's evaluation episodes, in a range apart from training's."""
    return 6 * _RANGE + int(generator(seed, "evaluation").integers(_RANGE))
