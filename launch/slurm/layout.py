"""How many CPUs each role of a Slurm job needs, and on which node it runs.

Slurm gives every task the same number of CPUs. So a role that needs more reserves further tasks,
which stay empty, and the roles on a node share all of the job's CPUs there.
"""

import math
import os
import re
from typing import NamedTuple

from ...configs.schema import Config
from ...processes.machine import GPU_LEARNER_CPUS

_GPU_ROLES = ("learner", "inference")
_GPU_REQUEST = re.compile(r"--gpus\b.*|--gres=(.*,)?gpu.*|SBATCH_GPUS.*|SBATCH_GRES=(.*,)?gpu.*")


class Task(NamedTuple):
    """One process of the run, and the CPUs that it keeps busy."""

    role: str
    number: int  # its index among the role's processes
    cpus: int

    def slots(self, cpus_per_task: int) -> int:
        """How many of Slurm's tasks it reserves."""
        return math.ceil(self.cpus / cpus_per_task)


def learner_has_gpu(config: Config, options: list[str]) -> bool:
    """Whether the learner will have a GPU, in a job with these options of sbatch."""
    requests = [*options, *(f"{name}={value}" for name, value in os.environ.items())]
    asked = any(_GPU_REQUEST.fullmatch(one) for one in requests)
    return config.learner.device.startswith("cuda") or (config.learner.device == "auto" and asked)


def job_tasks(config: Config, gpu_learner: bool) -> list[Task]:
    """All processes but the coordinator, with those that use GPUs first."""
    cpus = {
        "learner": max(GPU_LEARNER_CPUS * gpu_learner, config.learner.threads or 1),
        "inference": config.inference.threads,
        "replay": 1,
        "relay": 1,
        "evaluator": 1,
        "actor": 1 + config.actors.workers,
    }
    counts = config.processes
    return [Task(role, i, each) for role, each in cpus.items() for i in range(counts.get(role, 0))]


def count_slots(config: Config, options: list[str]) -> int:
    """The `--ntasks` of a job with these options of sbatch."""
    given = re.findall(r"^--cpus-per-task=([1-9]\d*)$", "\n".join(options), re.MULTILINE)
    tasks = job_tasks(config, learner_has_gpu(config, options))
    return sum(task.slots(int(given[-1]) if given else 1) for task in tasks)


def parse_slots(text: str) -> list[int]:
    """Slurm's count of tasks on each node, such as `2(x3),1`, as a list."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]


def deal_tasks(
    tasks: list[Task], slots: list[int], cpus_per_task: int, learners_apart: bool = True
) -> list[list[Task]]:
    """Each node's tasks. Those that use GPUs are spread out, and all go where most room is left.

    Without `learners_apart`, the learners fill the largest node.
    """
    nodes: list[list[Task]] = [[] for _ in slots]
    room, gpu_users = list(slots), [0] * len(slots)
    for task in tasks:
        spreads, gathers = task.role in _GPU_ROLES, task.role == "learner" and not learners_apart
        node = min(
            (node for node, count in enumerate(slots) if len(nodes[node]) < count),
            key=lambda node: (
                (0, -slots[node]) if gathers else (gpu_users[node] * spreads, -room[node])
            ),
        )
        nodes[node].append(task)
        room[node] -= task.slots(cpus_per_task)
        gpu_users[node] += spreads
    return nodes


def learner_cpus(on_node: list[Task], cpus: int) -> int:
    """Each learner's part of a node's `cpus`: all that the other roles there leave."""
    learners = sum(task.role == "learner" for task in on_node)
    others = sum(task.cpus for task in on_node if task.role != "learner")
    return max(1, (cpus - others) // learners)
