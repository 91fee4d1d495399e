"""Whether an algorithm's code may be captured as a CUDA graph, or as a tape on a CPU.

A graph replays kernels and runs no Python. It would silently freeze a counter, a random number
from NumPy or a branch. So all code that is neither ours nor a layer of torch's must opt in.
"""

from torch import nn

from ..algorithm import Algorithm

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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


def _is_known(module: nn.Module) -> bool:
    """A scripted or traced module has a class of torch's too, but not from `torch.nn`."""
    known = type(module).__module__.startswith(("qtroupe.", "torch.nn."))
    return known and not isinstance(module, Algorithm)


def _has_added_code(module: nn.Module) -> bool:
    hooks = [getattr(module, kind) for kind in _MODULE_HOOKS]
    hooks += [one._backward_hooks for one in module.parameters(recurse=False)]
    return any(hooks) or "forward" in vars(module)
