"""EK-FAC: each layer's Fisher matrix as a Kronecker basis with one fitted eigenvalue for each direction."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

from mechx.core.batching import check_finite, memory_budget
from mechx.core.kernels import linear
from mechx.errors import MechxError, check_choice, check_count, check_number
from mechx.training.examples import Example
from mechx.training.gradients import Engine
from mechx.training.matrices import Dense, Gradient

Fisher = Literal["sampled", "empirical"]
GRAM_BLOCK = 512


@dataclass(frozen=True)
class Fit:
    """How curvature is estimated."""

    damping: float  # as a share of each layer's mean eigenvalue
    fit_tokens: int
    fisher: Fisher
    seed: int

    def __post_init__(self) -> None:
        check_number("damping", self.damping)
        if self.damping <= 0:
            raise MechxError(f"damping must be above zero; got {self.damping!r}.")
        check_count("fit_tokens", self.fit_tokens)
        check_choice("fisher", self.fisher, ("sampled", "empirical"))
        check_count("seed", self.seed, least=0)

    @property
    def sampling_seed(self) -> int | None:
        return self.seed if self.fisher == "sampled" else None

    def order(self, count: int) -> Iterator[int]:
        return map(int, np.random.default_rng(self.seed).permutation(count))

    def sample(self, examples: Sequence[Example]) -> list[Example]:
        return self.take(examples[row] for row in self.order(len(examples)))

    def take(self, shuffled: Iterable[Example]) -> list[Example]:
        """The first examples that have a loss, until they reach `fit_tokens`."""
        sample, tokens = [], 0
        for example in shuffled:
            if example.has_loss:
                sample.append(example)
                tokens += len(example)
            if tokens >= self.fit_tokens:
                break
        if not sample:
            raise MechxError("No example in the corpus has a loss. A text needs at least two tokens.")
        return sample


@dataclass(frozen=True)
class Curvature:
    """One layer's. A basis holds a direction in each row; None is the standard basis."""

    left: Tensor | None
    right: Tensor | None
    eigenvalues: Tensor
    damping: Tensor

    def solve(self, gradient: Gradient) -> Dense:
        """(H + λ)⁻¹ G."""
        core = gradient.rotated(self.left, self.right).written_out() / (self.eigenvalues + self.damping)
        if self.left is None or self.right is None:
            return Dense(core)
        if all(len(basis) == basis.shape[1] for basis in (self.left, self.right)):
            return Dense(core).rotated(self.left.T, self.right.T)
        # A basis from few tokens spans only what they reach. Everywhere else the eigenvalue is zero.
        known = Dense(core * self.eigenvalues).rotated(self.left.T, self.right.T).matrices
        return Dense((gradient.written_out() - known) / self.damping)


def fit_ekfac(
    engine: Engine, sample: Sequence[Example], fit: Fit, advance: Callable[..., None]
) -> list[Curvature]:
    """Two passes over the sample: one for the bases, one for the eigenvalues."""
    _check_memory(engine, sum(map(len, sample)))
    moments = [(_Moment(), _Moment()) if layer.module else () for layer in engine.layers]
    for batch in engine.run(sample, fit.sampling_seed):
        for pair, gradient in zip(moments, batch, strict=True):
            for moment, rows in zip(pair, gradient.sides() if pair else (), strict=True):
                moment.add(rows)
        advance(sum(len(sample[row]) for row in batch.rows), "covariances")
    bases: list[tuple[Tensor | None, Tensor | None]] = []
    for pair in moments:
        bases.append((pair[0].take_basis(), pair[1].take_basis()) if pair else (None, None))
        advance(0, "eigenvectors")
    squares: list[Tensor] = []
    for batch in engine.run(sample, fit.sampling_seed):
        for place, (layer, sides, gradient) in enumerate(zip(engine.layers, bases, batch, strict=True)):
            for rows, block in gradient.rotated(*sides).blocks():
                if place == len(squares):
                    height = layer.shape[0] if sides[0] is None else len(sides[0])
                    squares.append(block.new_zeros(height, block.shape[2]))
                squares[place][rows] += block.square().sum(0)
        advance(sum(len(sample[row]) for row in batch.rows), "eigenvalues")
    curvatures = []
    for layer, sides, total in zip(engine.layers, bases, squares, strict=True):
        eigenvalues = total.div_(len(sample))
        mean = eigenvalues.sum() / (layer.shape[0] * layer.shape[1])
        curvatures.append(Curvature(*sides, eigenvalues, fit.damping * torch.where(mean > 0, mean, 1)))
    return curvatures


def free_bytes(device: torch.device) -> int:
    return 3 * memory_budget(device) if device.type == "cuda" else psutil.virtual_memory().available


class _Moment:
    """Σ x xᵀ. The rows themselves are kept for as long as they take less room."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self.total: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self.rows.append(rows)
        width = rows.shape[1]
        if self.total is None and sum(map(len, self.rows)) >= width:
            self.total = rows.new_zeros(width, width)
        while self.total is not None and self.rows:
            columns = self.rows.pop().T.contiguous()
            for start in range(0, width, GRAM_BLOCK):  # the lower triangle is enough
                end = start + GRAM_BLOCK
                self.total[start:end, :end] += linear(columns[start:end], columns[:end])

    def take_basis(self) -> Tensor:
        total, rows, self.total, self.rows = self.total, self.rows, None, []
        if total is not None:
            return _eigenvectors(total).contiguous()
        span, coordinates = torch.linalg.qr(torch.cat(rows).T)
        return linear(_eigenvectors(linear(coordinates, coordinates)), span)


def _eigenvectors(lower: Tensor) -> Tensor:
    check_finite(lower, "the covariances of EK-FAC")
    scaled = lower / lower.diagonal().max().clamp(min=torch.finfo(lower.dtype).tiny)
    try:
        return torch.linalg.eigh(scaled).eigenvectors.T
    except torch.linalg.LinAlgError:  # fp32 may not converge on many equal eigenvalues
        return torch.linalg.eigh(scaled.double()).eigenvectors.T.to(lower.dtype)


def _check_memory(engine: Engine, tokens: int) -> None:
    needs = Counter[torch.device]()
    for layer in engine.layers:
        bases = sum(side * min(side, tokens) for side in layer.shape) if layer.module else 0
        needs[layer.device] += 4 * (bases + 3 * layer.shape[0] * layer.shape[1])
    for device, need in needs.items():
        if need > free_bytes(device):
            raise MechxError(
                f"EK-FAC needs {need / 1e9:,.1f} GB on {device}, which has {free_bytes(device) / 1e9:,.1f} GB free. "
                "Choose fewer parameters, such as parameters='*.layers.10.mlp', or build a GradientIndex."
            )
