"""What keeps code from being replayed as a CUDA graph, or as a tape on a CPU.

A graph replays kernels and runs no Python. It would silently freeze a counter, a random number
from NumPy or a branch. So all code that is neither ours nor a layer of torch's must opt in.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..algorithm import Algorithm

State = Callable[[], list[Tensor]]  # lists the tensors that a function may change
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_log = logging.getLogger(__name__)


def graph_obstacles(algorithm: Algorithm) -> list[str]:
    """Names for the parts that rule a graph out."""
    found = []
    for module in algorithm.modules():
        name, own = type(module).__name__, vars(module)
        # Not inherited: a subclass may do what its parent does not.
        allowed = own.get("cuda_graphs", vars(type(module)).get("cuda_graphs"))
        if not (_is_known(module) if allowed is None else allowed):
            found.append(name)
        elif not own.get("cuda_graphs") and _has_added_code(module):
            found.append(f"a hook or function added to {name}")
    return list(dict.fromkeys(found))


def replacement(before: list[Tensor], after: list[Tensor]) -> str | None:
    """The obstacle, if a call has replaced a state's tensor: a replay would use the old one."""
    same = list(map(id, before)) == list(map(id, after))
    return None if same else "the code assigns a new tensor to an attribute"


def broken_by(step: str, error: Exception) -> str:
    """The obstacle, if a step that rests on private parts of torch has raised an error."""
    return f"{step} fails in torch {torch.__version__} with {error!r}"


def log_obstacle(obstacle: str, notice: bool = False) -> None:
    """Says in the role's log why there is no graph. A `notice` reaches the terminal too."""
    text = "computing without a graph, which affects only the speed: %s"
    _log.debug(text, obstacle, extra={"notice": notice})


def _is_known(module: nn.Module) -> bool:
    """A scripted or traced module has a class of torch's too, but not from `torch.nn`."""
    known = type(module).__module__.startswith(("qtroupe.", "torch.nn."))
    return known and not isinstance(module, Algorithm)


def _has_added_code(module: nn.Module) -> bool:
    hooks = [getattr(module, kind) for kind in _MODULE_HOOKS]
    hooks += [one._backward_hooks for one in module.parameters(recurse=False)]
    return any(hooks) or "forward" in vars(module)
