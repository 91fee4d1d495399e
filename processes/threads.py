"""How many threads each process may use."""

import os

from .spares import ONE_THREAD

_MAX_LEARNER_THREADS = 8
_MAX_PREFETCH_THREADS = 4
GPU_LEARNER_CPUS = _MAX_PREFETCH_THREADS  # its own thread mostly waits
LEARNER_CPUS = "QTROUPE_LEARNER_CPUS"  # set by a job that knows who else runs on the node


def start_with_one_thread() -> None:
    """Limits the thread pools of OpenMP and BLAS to one thread each.

    Call it before NumPy or torch is imported. Left alone, each takes every core of the machine.
    """
    os.environ.update(ONE_THREAD)


def learner_threads(cpus: int, neighbours: int, learners: int, heavy: bool) -> int:
    """How many threads each of this host's `learners` should compute on.

    It leaves a CPU to each of the `neighbours`, the host's actor and replay processes, and shares
    out the rest. A network that is not `heavy` gets one thread, since its operations are shorter
    than the handover to another.
    """
    return max(1, min((cpus - neighbours) // learners, _MAX_LEARNER_THREADS)) if heavy else 1


def prefetch_threads(cpus: float, packed: bool, gpu: bool) -> int:
    """How many threads should prepare the learner's batches. With 0, it does that itself.

    One thread decodes far faster than a CPU updates. A GPU can outrun several.
    """
    return int(min(cpus, _MAX_PREFETCH_THREADS)) if packed and gpu else int(packed or gpu)
