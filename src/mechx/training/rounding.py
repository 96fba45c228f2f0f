"""Forward passes that round as the user's own do, with the fast kernels kept for the way back.

Some models magnify rounding inside their blocks. In fp32, another order of summation there moves
pythia-70m's gradients by a hundredth, and they would no longer be the ones that autograd gives the user.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mechx.core.kernels import FrozenLinear
from mechx.core.model import Model
from mechx.training.parameters import is_plain_linear


def own_rounding(model: Model) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A `forward` for each linear layer before the output layer that a session would give another kernel."""
    head = model.hf.get_output_embeddings()
    layers: list[Any] = [m for m in model.hf.modules() if is_plain_linear(m) and m is not head]
    return {m: partial(_forward, m) for m in layers if m.weight.is_cpu and "forward" not in vars(m)}


def _forward(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight if isinstance(module, nn.Linear) else module.weight.T, module.bias
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return torch.ops.aten.linear(x, weight, bias)
    # A session redirects only `functional.linear`.
    return FrozenLinear.apply(x, weight, bias, torch.ops.aten.linear)
