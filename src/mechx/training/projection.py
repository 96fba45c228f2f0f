"""Gradients compressed to the leading Kronecker directions of each layer, and whitened there."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mechx.core.batching import check_finite
from mechx.core.kernels import linear
from mechx.errors import MechxError
from mechx.training.curvature import Fit
from mechx.training.examples import Example
from mechx.training.gradients import Engine
from mechx.training.matrices import Factored, Gradient
from mechx.training.parameters import Layer

OVERSAMPLING = 4  # candidate directions for each one that is kept


@dataclass(frozen=True)
class Projection:
    """For each layer, G becomes gains ⊙ (left · G · rightᵀ). The dot product of two is their influence."""

    lefts: list[Tensor]
    rights: list[Tensor]
    gains: list[Tensor]

    def __call__(self, gradients: Iterable[Gradient]) -> Tensor:
        """[example, value], on the first layer's device."""
        layers = zip(gradients, self.lefts, self.rights, self.gains, strict=True)
        parts = [g.rotated(left, right).written_out() * gains for g, left, right, gains in layers]
        return torch.cat([part.flatten(1).to(parts[0].device) for part in parts], 1).float()

    def directions(self, vector: Tensor) -> list[Gradient]:
        """The matrices whose inner product with a gradient is that of `vector` with its projection."""
        parts = vector.split([gains.numel() for gains in self.gains])
        return [
            Factored(left[None], ((part.to(gains).view_as(gains) * gains) @ right)[None])
            for part, left, right, gains in zip(parts, self.lefts, self.rights, self.gains, strict=True)
        ]

    def tensors(self, layers: Sequence[Layer]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for layer, left, right, gains in zip(layers, self.lefts, self.rights, self.gains, strict=True):
            parts = {"left": left.half(), "right": right.half(), "gains": gains.float()}
            found |= {f"{layer.name}/{role}": part.cpu().contiguous() for role, part in parts.items()}
        return found

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], engine: Engine) -> "Projection":
        roles = ("left", "right", "gains")
        return cls(
            *(
                [tensors[f"{x.name}/{role}"].to(x.device, engine.dtype) for x in engine.layers]
                for role in roles
            )
        )


def ranks(layers: Sequence[Layer], size: int) -> list[tuple[int, int]]:
    """Directions on each side of each layer. Layers share `size` evenly, as far as they can use it."""
    if size < len(layers):
        raise MechxError(f"size={size} is less than one value for each of {len(layers)} layers. Raise it.")
    found = {}
    for done, layer in enumerate(sorted(layers, key=lambda layer: math.prod(layer.shape))):
        share = size // (len(layers) - done)
        narrow = min(*layer.shape, math.isqrt(share))
        broad = min(max(layer.shape), share // narrow)
        found[layer] = (narrow, broad) if layer.shape[0] <= layer.shape[1] else (broad, narrow)
        size -= narrow * broad
    return [found[layer] for layer in layers]


def fit_projection(
    engine: Engine, sample: Sequence[Example], size: int, fit: Fit, advance: Callable[..., None]
) -> Projection:
    """Two passes, as in a randomised eigensolver, so that no covariance is ever held at full width."""
    kept, generator = ranks(engine.layers, size), torch.Generator().manual_seed(fit.seed)
    bases = [
        torch.randn(min(width, OVERSAMPLING * rank), width, generator=generator).to(
            layer.device, engine.dtype
        )
        for layer, pair in zip(engine.layers, kept, strict=True)
        for width, rank in zip(layer.shape, pair, strict=True)
    ]
    for draw in range(2):
        bases = [torch.linalg.qr(basis.T).Q.T.contiguous() for basis in bases]
        tried, (bases, squares) = (
            bases,
            _apply_moments(engine, sample, bases, fit.sampling_seed(draw), advance),
        )
    sides = map(_leading, tried, bases, (rank for pair in kept for rank in pair))
    lefts, rights, gains = [], [], []
    for layer, square in zip(engine.layers, squares, strict=True):
        (left, output_shares), (right, input_shares) = next(sides), next(sides)
        eigenvalues = torch.outer(output_shares, input_shares) + fit.damping / math.prod(layer.shape)
        lefts.append(left)
        rights.append(right)
        gains.append(torch.where(square > 0, (eigenvalues * square / len(sample)).rsqrt(), 0))
    return Projection(lefts, rights, gains)


def _apply_moments(
    engine: Engine,
    sample: Sequence[Example],
    bases: list[Tensor],
    seed: int | None,
    advance: Callable[..., None],
) -> tuple[list[Tensor], list[Tensor]]:
    """Each side's basis times its second moment over that moment's trace, and each layer's Σ |G|²."""
    images = [torch.zeros_like(basis) for basis in bases]
    traces = [basis.new_zeros(()) for basis in bases]
    squares = [basis.new_zeros(()) for basis in bases[::2]]
    for batch in engine.run(sample, seed):
        for place, gradient in enumerate(batch):
            squares[place] += gradient.square_norms().sum()
            for side, rows in enumerate(gradient.sides(), 2 * place):
                images[side] += linear(linear(rows, bases[side]).T, rows.T)
                traces[side] += torch.linalg.vector_norm(rows) ** 2
        advance(sum(len(sample[row]) for row in batch.rows), "curvature")
    for image, trace in zip(images, traces, strict=True):
        check_finite(image.div_(torch.where(trace > 0, trace, 1)), "the covariances of the index")
    return images, squares


def _leading(basis: Tensor, image: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The best `rank` directions in the basis's span, and their shares of the trace."""
    values, vectors = torch.linalg.eigh((image @ basis.T).double())
    return vectors[:, -rank:].T.to(basis) @ basis, values[-rank:].clamp(min=0).to(basis)
