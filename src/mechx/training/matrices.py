"""One layer's gradient for each example of a batch, as two factors or written out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechx.core.batching import memory_budget
from mechx.core.kernels import linear

CPU_BLOCK_VALUES = 1 << 20  # a block of written-out gradients that stays in the processor's cache


@dataclass(frozen=True)
class Factored:
    """Σ_t δ_t a_tᵀ."""

    delta: Tensor  # [example, position, output]
    inputs: Tensor  # [example, position, input]
    real: Tensor | None = None  # flat numbers of the positions that are not padding, if some are

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The matrices, a few rows at a time."""
        count, _, columns = self.inputs.shape
        values = CPU_BLOCK_VALUES if self.delta.is_cpu else memory_budget(self.delta.device) // 32
        step = max(16, values // (count * columns))
        for start in range(0, self.delta.shape[2], step):
            rows = slice(start, start + step)
            yield rows, self.delta[:, :, rows].mT @ self.inputs

    def written_out(self) -> Tensor:
        return self.delta.mT @ self.inputs

    def rotated(self, left: Tensor | None, right: Tensor | None) -> "Factored":
        """left · G · rightᵀ, where None leaves a side as it is."""
        return Factored(_times(self.delta, left), _times(self.inputs, right), self.real)

    def sides(self) -> tuple[Tensor, Tensor]:
        """The rows whose second moments are the Kronecker factors of the output and the input side."""
        delta, inputs = self.delta.flatten(0, 1), self.inputs.flatten(0, 1)
        return (delta, inputs) if self.real is None else (delta[self.real], inputs[self.real])

    def square_norms(self) -> Tensor:
        positions, outputs, inputs = *self.delta.shape[1:], self.inputs.shape[2]
        if positions * (outputs + inputs) < outputs * inputs:
            return ((self.delta @ self.delta.mT) * (self.inputs @ self.inputs.mT)).sum((1, 2)).clamp(min=0)
        return torch.stack([block.square_().sum((1, 2)) for _, block in self.blocks()]).sum(0)


@dataclass(frozen=True)
class Dense:
    matrices: Tensor  # [example, output, input]

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), self.matrices

    def written_out(self) -> Tensor:
        return self.matrices

    def rotated(self, left: Tensor | None, right: Tensor | None) -> "Dense":
        return Dense(_times(_times(self.matrices, right).mT, left).mT)

    def sides(self) -> tuple[Tensor, Tensor]:
        return self.matrices.mT.flatten(0, 1), self.matrices.flatten(0, 1)

    def square_norms(self) -> Tensor:
        return self.matrices.square().sum((1, 2))


Gradient = Factored | Dense


def _times(x: Tensor, matrix: Tensor | None) -> Tensor:
    return x if matrix is None else linear(x, matrix)


def combine(gradients: Sequence[Gradient], weights: Sequence[float]) -> Gradient:
    """A weighted sum of the gradients of single examples."""
    factored = [gradient for gradient in gradients if isinstance(gradient, Factored)]
    if not factored:
        return Dense(
            torch.stack([w * g.written_out() for w, g in zip(weights, gradients, strict=True)]).sum(0)
        )
    deltas = [weight * gradient.delta for weight, gradient in zip(weights, factored, strict=True)]
    return Factored(torch.cat(deltas, 1), torch.cat([gradient.inputs for gradient in factored], 1))


def stack(gradients: Sequence[Gradient], keep_factors: bool) -> Gradient:
    """The gradients of single examples as one batch."""
    factored = [gradient for gradient in gradients if isinstance(gradient, Factored)]
    if not (keep_factors and factored):
        return Dense(torch.cat([gradient.written_out() for gradient in gradients]))
    deltas, inputs = [g.delta[0] for g in factored], [g.inputs[0] for g in factored]
    return Factored(pad_sequence(deltas, batch_first=True), pad_sequence(inputs, batch_first=True))


def inner(examples: Gradient, queries: Gradient, by_position: bool) -> Tensor:
    """Inner products as [example, position, query]. There is one position unless more were asked or free."""
    if isinstance(examples, Factored) and isinstance(queries, Factored):
        pairs = linear(examples.delta, queries.delta.flatten(0, 1))
        pairs *= linear(examples.inputs, queries.inputs.flatten(0, 1))
        return pairs.unflatten(2, queries.delta.shape[:2]).sum(3)
    matrices = queries.written_out()
    if isinstance(examples, Factored) and (by_position or len(matrices) == 1):
        source, target = examples.inputs, examples.delta
        if target.shape[2] > source.shape[2]:  # the narrow side makes the smaller temporary
            source, target, matrices = target, source, matrices.mT
        return torch.stack([linear(source, matrix).mul_(target).sum(2) for matrix in matrices], 2)
    products = [block.flatten(1) @ matrices[:, rows].flatten(1).T for rows, block in examples.blocks()]
    return torch.stack(products).sum(0)[:, None]
