"""EK-FAC: each layer's Fisher matrix as a Kronecker basis with one fitted eigenvalue for each direction."""

import math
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
from mechx.training.examples import NO_LOSS, Example
from mechx.training.gradients import Engine
from mechx.training.matrices import Dense, Gradient

Fisher = Literal["sampled", "empirical"]
GRAM_BLOCK = 512
RESOLUTION = 1e-6  # fp32 cannot tell apart directions below this share of the largest eigenvalue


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

    def sampling_seed(self, draw: int) -> int | None:
        """Each of the two passes has labels of its own, so that the second does not flatter the first."""
        return 2 * self.seed + draw if self.fisher == "sampled" else None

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
            raise MechxError(NO_LOSS)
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
        if len(self.right) == self.right.shape[1]:
            return Dense(core).rotated(self.left.T, self.right.T)
        # A basis from few tokens spans only their inputs. Everywhere else the eigenvalue is zero.
        known = Dense(core * self.eigenvalues).rotated(self.left.T, self.right.T).matrices
        return Dense((gradient.written_out() - known) / self.damping)


def fit_ekfac(
    engine: Engine, sample: Sequence[Example], fit: Fit, advance: Callable[..., None]
) -> list[Curvature]:
    """Two passes over the sample: one for the bases, one for the eigenvalues."""
    _check_memory(engine, sum(map(len, sample)))
    moments = {layer: (_Moment(), _Moment()) for layer in engine.layers if layer.module}
    for batch in engine.run(sample, fit.sampling_seed(0)):
        for layer, gradient in zip(engine.layers, batch, strict=True):
            if layer in moments:
                for moment, rows in zip(moments[layer], gradient.sides(), strict=True):
                    moment.add(rows)
        advance(sum(len(sample[row]) for row in batch.rows), "covariances")
    curvatures, unresolved = [], []
    for layer in engine.layers:
        left, right, count = None, None, 0
        if layer in moments:
            outputs, inputs = moments.pop(layer)
            (left, count), (right, _) = outputs.basis(complete=True), inputs.basis(complete=False)
        shape = (layer.shape[0], layer.shape[1] if right is None else len(right))
        zeros = torch.zeros(shape, dtype=engine.dtype, device=layer.device)
        curvatures.append(Curvature(left, right, zeros, zeros.new_ones(())))
        unresolved.append(count)
        advance(0, "eigenvectors")
    for batch in engine.run(sample, fit.sampling_seed(1)):
        for curvature, gradient in zip(curvatures, batch, strict=True):
            for block_rows, block in gradient.rotated(curvature.left, curvature.right).blocks():
                curvature.eigenvalues[block_rows] += block.square().sum(0)
        advance(sum(len(sample[row]) for row in batch.rows), "eigenvalues")
    for layer, curvature, count in zip(engine.layers, curvatures, unresolved, strict=True):
        eigenvalues = curvature.eigenvalues.div_(len(sample))
        # Output directions that the first pass never met have no basis of their own, so they share a value.
        eigenvalues[:count] = eigenvalues[:count].mean(0)
        mean = eigenvalues.sum() / math.prod(layer.shape)
        curvature.damping.copy_(fit.damping * torch.where(mean > 0, mean, 1))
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

    def basis(self, complete: bool) -> tuple[Tensor, int]:
        """Eigenvectors as rows, weakest first, and how many have no eigenvalue to speak of.

        Unless `complete`, directions that no row reaches may be left out.
        """
        if self.total is not None:
            return _eigenvectors(self.total)
        rows = torch.cat(self.rows)
        span, triangle = torch.linalg.qr(rows.T, mode="complete" if complete else "reduced")
        vectors, count = _eigenvectors(linear(triangle[: len(rows)], triangle[: len(rows)]))
        reached, beyond = span.T[: len(rows)], span.T[len(rows) :]
        return torch.cat([beyond, linear(vectors, reached.T)]), len(beyond) + count


def _eigenvectors(lower: Tensor) -> tuple[Tensor, int]:
    check_finite(lower, "the covariances of EK-FAC")
    scaled = lower / lower.diagonal().max().clamp(min=torch.finfo(lower.dtype).tiny)
    try:
        values, vectors = torch.linalg.eigh(scaled)
    except torch.linalg.LinAlgError:  # fp32 may not converge on many equal eigenvalues
        values, vectors = torch.linalg.eigh(scaled.double())
    return vectors.T.to(lower.dtype).contiguous(), int((values <= RESOLUTION * values[-1]).sum())


def _check_memory(engine: Engine, tokens: int) -> None:
    needs = Counter[torch.device]()
    for layer in engine.layers:
        outputs, inputs = layer.shape
        bases = outputs**2 + inputs * min(inputs, tokens) if layer.module else 0
        needs[layer.device] += 4 * (bases + 3 * outputs * inputs)
    for device, need in needs.items():
        if need > (free := free_bytes(device)):
            raise MechxError(
                f"EK-FAC needs {need / 1e9:,.1f} GB on {device}, which has {free / 1e9:,.1f} GB free. "
                "Choose fewer parameters, such as parameters='*.layers.10.mlp', or build a GradientIndex."
            )
