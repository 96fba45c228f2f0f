"""The model's own modules as plain functions: projections, norms and MLPs."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from mechx.core.batching import CPU_BATCH_BYTES
from mechx.core.families import EXPERT_BLOCKS, Family
from mechx.core.kernels import Affine, fused


def part(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module)


def first_of(module: nn.Module, names: Iterable[str]) -> Any:
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def step(block: nn.Module, path: str | None) -> Callable[[Tensor], Tensor]:
    """The module at `path`, answering on its input's device; without a path, the identity."""
    if path is None:
        return lambda x: x
    module = part(block, path)
    return lambda x: module(x).to(x.device)


class Projection:
    """A linear map. One that is more than a matrix (adapted, quantised, offloaded) is called as it is."""

    def __init__(self, module: Any, home: torch.device, copies: int = 0) -> None:
        """`copies` is how many such weights would be copied for speed, if memory allows."""
        self.module, self.home, self.copies = module, home, copies
        self.transposed = type(module).__name__ == "Conv1D"
        self.inputs: int = module.nx if self.transposed else module.in_features
        self.plain = (
            (self.transposed or type(module) is nn.Linear)
            and module.weight.device == home
            and not (module._forward_hooks or module._forward_pre_hooks)
        )

    def __call__(self, x: Tensor, activation: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        return self._affine(x, activation) if self.plain else activation(self.module(x).to(self.home))

    @cached_property
    def _affine(self) -> Affine:
        return Affine(self.weight, self.bias, 0 < self.copies * self.weight.nbytes <= CPU_BATCH_BYTES)

    @cached_property
    def bias(self) -> Tensor | None:
        return self.module.bias if self.plain else self(self._identity(1) * 0)[0]

    @cached_property
    def weight(self) -> Tensor:
        """[output, input]"""
        if self.plain:
            return self.module.weight.T if self.transposed else self.module.weight
        assert self.bias is not None
        return (self(self._identity(self.inputs)) - self.bias).T

    def _identity(self, rows: int) -> Tensor:
        dtype = next(p.dtype for p in self.module.parameters() if p.is_floating_point())
        return torch.eye(
            rows, self.inputs, dtype=getattr(self.module, "compute_dtype", dtype), device=self.home
        )


class Mlp:
    """`output(neurons(stream))`. A mixture of experts is one step, and has no neurons to name."""

    def __init__(self, block: nn.Module, family: Family, layers: int, home: torch.device) -> None:
        self.norm, self.out_norm = step(block, family.mlp_norm), step(block, family.mlp_out_norm)
        self.multiplier = getattr(block, "residual_multiplier", 1.0)
        self.experts = first_of(block, EXPERT_BLOCKS)
        self.width = 0
        if not hasattr(self.experts, "experts"):
            projection = partial(Projection, home=home, copies=3 * layers)
            self.up, self.down = projection(part(block, family.up)), projection(part(block, family.down))
            self.gate = projection(part(block, family.gate)) if family.gate else None
            self.activation = fused(part(block, family.activation))
            self.width = self.down.inputs

    def neurons(self, stream: Tensor) -> Tensor:
        normed = self.norm(stream)
        if not self.width:
            return normed
        if self.gate is None:
            return self.up(normed, self.activation)
        up = self.up(normed)
        gate, up = up.chunk(2, dim=-1) if self.gate.module is self.up.module else (self.gate(normed), up)
        return self.activation(gate) * up

    def output(self, neurons: Tensor) -> Tensor:
        output = self.down(neurons) if self.width else self.experts(neurons)
        output = self.out_norm((output[0] if isinstance(output, tuple) else output).to(neurons.device))
        return output if self.multiplier == 1 else output * self.multiplier
