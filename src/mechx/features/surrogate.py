"""A Gaussian process over subsets, whose Shapley values and their errors have a closed form.

A subset is a row of signs, +1 for a present unit. Shapley values depend only on the odd part of a game,
(v(S) − v(not S)) / 2, so that is what is modelled, and one row stands for a subset and its complement.
The kernel is linear plus sinh(Σ aᵢ sᵢ s′ᵢ), which is the odd part of Π (1 + tanh(aᵢ) sᵢ s′ᵢ). It covers
interactions of every order, and more so among the units with large aᵢ. The Shapley value of such a product
is an integral along the diagonal of the cube, which Gauss-Legendre points give to rounding error. A last
term lets a unit's effect depend on how many others are present, as deletion shifts positions.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

ROUGHNESS = (0.5, 1.0, 2.0, 4.0)  # Σ aᵢ: the values that are tried
LINEAR_VARIANCES = (3.0, 100.0, 1e6)  # of the additive part, where the interactions have 1
SCALES = ((1.0, 1.0), (0.3, 4.0))  # (variance, times as rough) of the two sinh terms
IMPORTANCE_FLOOR = 0.8  # aᵢ is in proportion to this plus the unit's |value| over the mean |value|
BY_SIZE = 0.03  # the variance of the part that is additive among subsets of one size
NOISE = 1e-3
NODES, WEIGHTS = np.polynomial.legendre.leggauss(16)


@dataclass(frozen=True)
class Kernel:
    rates: np.ndarray  # aᵢ
    linear: float

    @classmethod
    def of(cls, importance: np.ndarray, roughness: float = 1.5, linear: float = 30.0) -> "Kernel":
        rates = importance / (importance.mean() or 1) + IMPORTANCE_FLOOR
        return cls(roughness * rates / rates.sum(), linear / len(rates))

    def __call__(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        alike, total = (rows * self.rates) @ others.T, self.rates.sum()
        inner, (tilt, other_tilt) = rows @ others.T, (rows.mean(axis=1)[:, None], others.mean(axis=1))
        same_size = np.abs(tilt) == np.abs(other_tilt)  # or each the size of the other's complement
        covariance = self.linear * inner + BY_SIZE * same_size * (inner / len(self.rates) - tilt * other_tilt)
        for variance, times in SCALES:
            covariance += variance / np.sinh(times * total) * np.sinh(times * alike)
        return covariance

    def _products(self) -> list[tuple[float, np.ndarray]]:
        """Each sinh term as (c, t): the odd part of c · Π (1 + tᵢ sᵢ s′ᵢ)."""
        terms = [(variance, times * self.rates) for variance, times in SCALES]
        return [(variance * np.cosh(a).prod() / np.sinh(a.sum()), np.tanh(a)) for variance, a in terms]

    def with_shapley(self, rows: np.ndarray) -> np.ndarray:
        """[row, unit]: the covariance of the game at each row with each Shapley value."""
        slopes = np.full(rows.shape, 2 * self.linear)
        for (factor, t), (node, weight) in product(self._products(), zip(NODES, WEIGHTS, strict=True)):
            terms = 1 + node * t * rows
            slopes += factor * weight * t * terms.prod(axis=1, keepdims=True) / terms
        units, tilt = len(self.rates), rows.mean(axis=1, keepdims=True)
        return slopes * rows + BY_SIZE * np.where(tilt, 4, 2) * (rows - tilt) / (units * (units - 1))

    def shapley_variance(self) -> np.ndarray:
        units = len(self.rates)
        by_size = BY_SIZE * (16 * ((units - 1) // 2) + 4 * (units % 2 == 0)) / (units**2 * (units - 1))
        variance = np.full(units, 4 * self.linear + by_size)
        for factor, t in self._products():
            terms = 1 + np.outer(NODES, NODES).reshape(-1, 1) * t
            variance += (
                factor * t * (np.outer(WEIGHTS, WEIGHTS).ravel() @ (terms.prod(1, keepdims=True) / terms))
            )
        return variance


class Posterior:
    """The process given [row, column] `values`. The first row is the whole text, which is matched exactly."""

    def __init__(self, kernel: Kernel, rows: np.ndarray, values: np.ndarray) -> None:
        from scipy.linalg import cholesky

        self.kernel, self.rows = kernel, rows
        covariance = kernel(rows, rows)
        covariance[np.diag_indices(len(rows))] += NOISE * (np.arange(len(rows)) > 0)
        self._root = cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
        self._whitened = self._whiten(values)
        self._scale = np.mean(self._whitened**2, axis=0)
        self.surprise = len(rows) * np.log(self._scale.sum() + 1e-300) + 2 * np.log(np.diag(self._root)).sum()

    @classmethod
    def likeliest(cls, rows: np.ndarray, values: np.ndarray) -> "Posterior":
        """With the kernel that makes the values likeliest, judged on the first rows."""
        first = slice(max(256, 2 * rows.shape[1]))
        even = cls(Kernel.of(np.ones(rows.shape[1])), rows[first], values[first])
        importance = np.abs(even.shapley()[0]).mean(axis=1)
        kernels = (Kernel.of(importance, *choice) for choice in product(ROUGHNESS, LINEAR_VARIANCES))
        best = min((cls(kernel, rows[first], values[first]) for kernel in kernels), key=lambda p: p.surprise)
        return best if len(best.rows) == len(rows) else cls(best.kernel, rows, values)

    def _whiten(self, matrix: np.ndarray, trans: str = "N") -> np.ndarray:
        from scipy.linalg import solve_triangular

        return solve_triangular(self._root, matrix, trans, lower=True, check_finite=False)

    def shapley(self) -> tuple[np.ndarray, np.ndarray]:
        """[unit, column] Shapley values, and their variances."""
        explained = self._whiten(self.kernel.with_shapley(self.rows))
        left = np.maximum(self.kernel.shapley_variance() - (explained**2).sum(axis=0), 0)
        return explained.T @ self._whitened, np.outer(left, self._scale)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        weights = self._whiten(self._whitened, "T")
        parts = np.array_split(rows, 1 + len(rows) // 1024)
        return np.concatenate([self.kernel(part, self.rows) @ weights for part in parts])


def most_telling(kernel: Kernel, pool: np.ndarray, known: list[int], count: int) -> list[int]:
    """`known` rows of `pool`, then up to `count`, each the one that leaves the least Shapley variance."""
    covariance = kernel.with_shapley(pool)
    variance = kernel(pool[:1], pool[:1]).item() + BY_SIZE * (1 - pool.mean(axis=1) ** 2) + NOISE
    factors, chosen = np.empty((count, len(pool))), list(known)
    for step in range(count):  # a pivoted Cholesky factorisation
        if step == len(chosen):
            gain = np.einsum("ij,ij->i", covariance, covariance) / variance
            gain[chosen] = -1
            chosen.append(int(gain.argmax()))
        row, spread = chosen[step], np.sqrt(variance[chosen[step]])
        factors[step] = (kernel(pool[row : row + 1], pool)[0] - factors[:step, row] @ factors[:step]) / spread
        covariance -= np.outer(factors[step], covariance[row] / spread)
        variance -= factors[step] ** 2
    return chosen
