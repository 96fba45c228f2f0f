"""Faster kernels for the same arithmetic.

PyTorch sends fp32 matrix products on a CPU to MKL, which is slow on processors that are not Intel's.
oneDNN ships in the same wheel and uses the full vector width everywhere.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
LEAST_MULTIPLIES = 4_000_000  # below this, setting up the kernel costs more than it saves
CALLS_BEFORE_COPY = 64
TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")
tanh_gelu = partial(functional.gelu, approximate="tanh")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, differentiable."""
    if not _suits_onednn(x, weight, bias):
        return functional.linear(x, weight, bias)
    if _is_recorded(x):
        return FrozenLinear.apply(x, weight, bias, linear)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class Affine:
    """`linear` with one weight, and then any activation.

    oneDNN reorders a weight at every call. With `may_copy`, one that is used often keeps that copy.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, may_copy: bool) -> None:
        self.weight, self.bias, self.operand = weight, bias, weight
        self.calls_left = CALLS_BEFORE_COPY if may_copy else -1

    def __call__(self, x: Tensor, activation: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        if _is_recorded(x) or not _suits_onednn(x, self.weight, self.bias):
            return activation(linear(x, self.weight, self.bias))
        self.calls_left -= 1
        if self.calls_left == 0:
            self.operand = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), None)
        after: tuple[Any, ...] = ("gelu", [], "tanh") if activation is tanh_gelu else ("none", [], "")
        y = torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.operand, self.bias, *after)
        return y if activation is tanh_gelu else activation(y)


def grouped_linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Each `x[i]` through `weights[i]`."""
    by_row = weights[0].stride(-1) == 1  # copy along the axis that is contiguous in memory
    stacked = stack(weights) if by_row else stack([weight.mT for weight in weights]).mT
    if x[0].numel() * len(weights[0]) >= 4 * LEAST_MULTIPLIES and _suits_onednn(x[0], stacked[0], None):
        return stack([linear(*pair) for pair in zip(x.unbind(), stacked.unbind(), strict=True)])
    return torch.bmm(x.flatten(1, -2), stacked.mT).unflatten(1, x.shape[1:-1])


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` that broadcasts, and does not copy a lone contiguous tensor."""
    return (
        tensors[0].contiguous()[None] if len(tensors) == 1 else torch.stack(torch.broadcast_tensors(*tensors))
    )


def large_zeros(like: Tensor, *shape: int) -> Tensor:
    """In fp32 or fp64. NumPy asks for huge pages, which are several times quicker to touch first."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(shape, f"f{like.itemsize}"))


def _is_recorded(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, torch.nn.Parameter)
        and x.ndim > 1 < weight.ndim
        and x.numel() * len(weight) >= LEAST_MULTIPLIES
        and (weight.is_contiguous() or weight.T.is_contiguous())  # it has no fast kernel for other strides
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (_is_recorded(weight) or _is_recorded(bias))
    )


class FrozenLinear(torch.autograd.Function):
    """Forward on the given kernel, and back on `linear`, with no gradient for the weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: Callable[..., Tensor]
    ) -> Tensor:
        ctx.weight = weight
        return kernel(x, weight, bias).detach()  # then it is no view, and may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return linear(gradient, ctx.weight.T), None, None, None


class Mixture(torch.autograd.Function):
    """`base + weights @ rows`, with gradients for both factors."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(weights, rows)
        return linear(weights, rows.T, base)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        weights, rows = ctx.saved_tensors
        return None, linear(gradient, rows), linear(weights.T, gradient.contiguous().T)


class FastLinear(TorchFunctionMode):
    """While active, the model's own `Linear` and `Conv1D` layers run on `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3 and args[0].ndim == 1:
            bias, x, weight = args
            return linear(x, weight.T, bias)
        return func(*args, **(kwargs or {}))


def fused(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """One kernel for the activations that `transformers` spells out in eight."""
    return tanh_gelu if type(activation).__name__ in TANH_GELUS else activation
