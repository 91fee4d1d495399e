"""A first convolution on a CPU that skips the patches in which images equal their background.

Its kernel is as wide as its stride, so it multiplies each patch by a matrix, and an unchanged patch
gives only the bias. How many patches have changed depends on the values. So both directions are
operators of their own, with results of fixed shapes, which a tape replays whole.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

SIDES = 4, 8  # of a patch whose lines of bytes are one integer each
_CROWDED = 0.35  # the share of changed patches above which a plain convolution is quicker
_SAMPLE = 4  # images, or a few more, that tell that share


def convolve_patches(images: Tensor, background: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(images - background, weight, bias, stride=kernel)`, with the channels innermost.

    images: `[n, channels, height, width]` bytes.
    background: `[channels, height, width]` whole numbers.
    """
    images = images if images.stride(-1) == 1 else images.contiguous()
    background = background.to(torch.uint8, memory_format=torch.contiguous_format)
    return _Convolution.apply(images, background, weight, bias)


def _forward(
    images: Tensor, background: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The `[n, row, column, out]` results, which patches have changed, and the differences.

    Those are the changed patches, with room to spare, or whole images if all count as changed.
    """
    out, channels, side, _ = weight.shape
    shape = channels, images.shape[2] // side, side, -1
    ours = images.numpy().view(f"u{side}").reshape(len(images), *shape)
    theirs = background.numpy().view(f"u{side}").reshape(shape)
    differences = bias.new_empty(len(images), *images.shape[2:], channels)

    def changes(lines: np.ndarray) -> np.ndarray:
        return (lines != theirs).any(1).any(2)

    if changes(ours[:: max(1, len(ours) // _SAMPLE)]).mean() > _CROWDED:
        differences.copy_(torch.stack(images.unbind(1), -1))
        differences.sub_(background.movedim(0, -1).contiguous().float())
        results = torch.conv2d(differences.movedim(-1, 1), weight, bias, side).movedim(1, -1)
        changed = torch.ones(results.shape[:3], dtype=torch.bool)
        return results.contiguous(), changed, differences

    def rows(patches: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(patches).view(np.uint8).reshape(-1, channels * side**2)

    changed, still = changes(ours), rows(theirs.transpose(1, 3, 0, 2))
    places = np.flatnonzero(changed)
    patches = rows(ours.transpose(0, 2, 4, 1, 3)[np.unravel_index(places, changed.shape)])
    some = differences.view(changed.size, -1)[: len(places)]
    some.numpy()[:] = patches.astype(np.int16) - still.take(places % len(still), 0)
    # MKL takes half as long with the thin side first.
    products = torch.addmm(bias[:, None], weight.flatten(1), some.T)
    results = bias.expand(len(still), out).flatten().expand(len(images), -1).clone()
    results.view(-1, out).index_copy_(0, torch.from_numpy(places), products.T.contiguous())
    return results.view(*changed.shape, out), torch.tensor(changed), differences


def _backward(upstream: Tensor, changed: Tensor, differences: Tensor) -> Tensor:
    """The weight's gradient, from the `[n, row, column, out]` gradient of the results."""
    places = torch.from_numpy(np.flatnonzero(changed.numpy()))
    side = differences.shape[1] // changed.shape[1]
    shape = upstream.shape[3], differences.shape[3], side, side
    if len(places) == changed.numel():  # so the sample was crowded too
        whole = conv2d_weight(differences.movedim(-1, 1), shape, upstream.movedim(-1, 1), side)
        return whole.contiguous()
    some = differences.view(changed.numel(), -1)[: len(places)]
    return (upstream.flatten(0, 2).index_select(0, places).T @ some).view(shape)


for _kernel in (_forward, _backward):  # `custom_op` would import the compiler, which takes seconds
    _name = f"qtroupe::patches{_kernel.__name__}"
    torch.library.define(_name, torch.library.infer_schema(_kernel, mutates_args=()))
    torch.library.impl(_name, "cpu", _kernel)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # as it is in a replay
            results, *saved = torch.ops.qtroupe.patches_forward(*inputs)
        ctx.save_for_backward(*saved)
        return results.movedim(-1, 1).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, None, Tensor, Tensor]:
        given = upstream[0].movedim(1, -1)
        # For second derivatives, autograd must see the operator's parts.
        backward = _backward if torch.is_grad_enabled() else torch.ops.qtroupe.patches_backward
        return None, None, backward(given, *ctx.saved_tensors), given.flatten(0, 2).sum(0)
