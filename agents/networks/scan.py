"""The linear recurrence hₜ = aₜ·hₜ₋₁ + bₜ over the first axis, in about 2·log₂(time) rounds."""

from typing import Any

import torch
from torch import Tensor


def linear_scan(decays: Tensor, inputs: Tensor, before: Tensor) -> Tensor:
    """Every hₜ, for `[time, ...]` decays a and inputs b, and the `[...]` h before the first."""
    if len(inputs) == 1:  # acting, and the ONNX graph
        return torch.addcmul(inputs, decays, before)
    return _Scan.apply(decays, inputs, before)


class _Scan(torch.autograd.Function):
    """Its gradient is the same recurrence backwards, so none of the rounds is recorded."""

    @staticmethod
    def forward(ctx: Any, decays: Tensor, inputs: Tensor, before: Tensor) -> Tensor:
        values = inputs.clone()
        values[0].addcmul_(decays[0], before)
        _scan_in_place(decays.clone(), values)
        ctx.save_for_backward(decays, values, before)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decays, values, before = ctx.saved_tensors
        total = gradients[0].flip(0)
        _scan_in_place(decays.roll(-1, 0).flip(0), total)
        total = total.flip(0)
        return total * torch.cat([before[None], values[:-1]]), total, total[0] * decays[0]


def _scan_in_place(decays: Tensor, values: Tensor) -> None:
    """From a state of 0. Spans are joined in pairs up a tree, and filled in on the way down
    (Brent and Kung 1982)."""
    time, span = len(values), 1
    while 2 * span <= time:
        ends, middles = slice(2 * span - 1, None, 2 * span), slice(span - 1, time - span, 2 * span)
        values[ends].addcmul_(decays[ends], values[middles])
        decays[ends].mul_(decays[middles])
        span *= 2
    while span := span // 2:
        ends, done = slice(3 * span - 1, None, 2 * span), slice(2 * span - 1, time - span, 2 * span)
        values[ends].addcmul_(decays[ends], values[done])
