"""Which of a host's GPUs each process takes."""

import os

from ..configs.schema import Config

FIRST_GPU = "QTROUPE_FIRST_GPU"  # for a run that shares its host with others of a sweep


def gpu_place(config: Config, role: str, index: int) -> int:
    """A process's turn among those of its host: learners first, and then inference servers."""
    if "LOCAL_RANK" in os.environ:  # from torchrun or a Slurm job, which know who shares a host
        return int(os.environ["LOCAL_RANK"])
    before = 0 if role == "learner" else _taken_by_learners(config)
    return int(os.environ.get(FIRST_GPU, 0)) + before + index


def gpus_wanted(config: Config) -> int:
    """How many GPUs a run would take, if there were enough."""
    servers = config.processes["inference"] * (config.inference.device != "cpu")
    return _taken_by_learners(config) + servers


def _taken_by_learners(config: Config) -> int:
    kind, _, number = config.learner.device.partition(":")
    return 0 if kind == "cpu" else int(number) + 1 if number else config.learner.count
