"""Shapley values: exact if the budget covers every subset, and otherwise from a surrogate of the game."""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.features.case import Explained, check_masks, open_case
from mechx.features.prompt import Text, Units
from mechx.features.scalarizers import Scalarizer
from mechx.features.steps import Runner, Steps, method
from mechx.features.surrogate import Kernel, Posterior, most_telling
from mechx.features.targets import Answer

Game = Callable[[np.ndarray], Steps[np.ndarray]]  # [mask, unit] → [mask, column]

USUAL_BUDGET, USUAL_CALLS_PER_UNIT = 512, 8
MOST_UNITS = 2048
MOST_CHOSEN = 512  # pairs picked one by one; further ones are random
MOST_FITTED = 2048  # pairs in the surrogate; further ones correct it
PILOT_SHARE = 0.4  # of the chosen pairs, picked before anything is known of the game
CANDIDATES_EACH = 4


class Estimate(NamedTuple):
    values: np.ndarray  # [unit, column]
    errors: np.ndarray
    whole: np.ndarray  # [column]: the value with every unit
    empty: np.ndarray
    exact: bool


@method
def shap(
    model: Explained,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    budget: int | None = None,
    seed: int = 0,
    replacement: str | None = None,
    scalarizer: Scalarizer | None = None,
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """Each unit's Shapley value, with its standard error. They sum to `.value` − `.empty_value`.

    `budget` is the most masked texts to run: by default 512, or 8 for each unit if that is more. With 2ⁿ or
    more for n units, the values are `.exact`. Other options are as for `occlusion`.
    """
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, replacement, scalarizer
    )
    found = yield from shapley_values(case.values, len(case.prompt), budget, seed)
    whole, empty = float(found.whole.mean()), float(found.empty.mean())
    return case.scores(found.values, found.errors, value=whole, empty_value=empty, exact=found.exact)


def shapley_values(game: Game, units: int, budget: int | None, seed: int) -> Steps[Estimate]:
    budget = max(USUAL_BUDGET, USUAL_CALLS_PER_UNIT * units) if budget is None else budget
    check_count("budget", budget)
    check_count("seed", seed, least=0)
    if units > MOST_UNITS:
        raise MechxError(
            f"shap takes at most {MOST_UNITS:,} units; got {units:,}. Use larger ones, or multilevel."
        )
    check_masks(min(budget, 2**units), units)
    if budget >= 2**units:
        return (yield from _exact(game, units))
    if budget < (least := min(2 * units + 2, 2**units)):
        raise MechxError(f"A budget of {budget} cannot tell {units} units apart. Give {least} or more.")
    return (yield from _estimate(game, units, budget // 2, np.random.default_rng(seed)))


def _exact(game: Game, units: int) -> Steps[Estimate]:
    subsets = np.arange(2**units)
    masks = np.column_stack([subsets >> unit & 1 == 1 for unit in range(units)])
    values = yield from game(masks)
    weights, sizes = (
        np.array([1 / (units * comb(units - 1, size)) for size in range(units)]),
        masks.sum(axis=1),
    )
    shapley = np.array([weights[sizes[~has]] @ (values[has] - values[~has]) for has in masks.T])
    return Estimate(shapley, 0 * shapley, values[-1], values[0], exact=True)


def _estimate(game: Game, units: int, pairs: int, random: np.random.Generator) -> Steps[Estimate]:
    """A pilot sample shows which units matter; the rest is picked to pin down their values."""
    picked = min(pairs, MOST_CHOSEN)
    pool = _draw_pairs(units, max(pairs, CANDIDATES_EACH * picked), random)
    candidates = 2.0 * pool[: CANDIDATES_EACH * picked] - 1
    rows = most_telling(
        Kernel.of(np.ones(units)), candidates, [0], min(picked, max(units + 1, int(PILOT_SHARE * picked)))
    )
    present, absent = np.split((yield from game(np.vstack([pool[rows], ~pool[rows]]))), 2)
    whole, empty, odd = present[0], absent[0], (present - absent) / 2
    if len(rows) < picked:
        rows = most_telling(Posterior.likeliest(candidates[rows], odd).kernel, candidates, rows, picked)
    pool = np.vstack([pool[rows], np.delete(pool, rows, axis=0)])[:pairs]
    if pairs > len(odd):
        present, absent = np.split((yield from game(np.vstack([pool[len(odd) :], ~pool[len(odd) :]]))), 2)
        odd = np.vstack([odd, (present - absent) / 2])

    fitted = max(MOST_FITTED, 2 * units)
    fitted = pairs if pairs < 1.5 * fitted else fitted
    surrogate = Posterior.likeliest(2.0 * pool[:fitted] - 1, odd[:fitted])
    values, variances = surrogate.shapley()
    if fitted < pairs:
        shift, doubt = _correction(pool, odd[fitted:] - surrogate.predict(2.0 * pool[fitted:] - 1))
        trust = variances.sum(axis=0) / np.maximum((variances + doubt).sum(axis=0), np.finfo(float).tiny)
        values, variances = values + trust * shift, (1 - trust) ** 2 * variances + trust**2 * doubt
    values += (whole - empty - values.sum(axis=0)) / units  # only rounding is left to share out
    return Estimate(values, np.sqrt(variances), whole, empty, exact=False)


def _pairs_of_size(units: int, size: int) -> int:
    """How many subsets and their complements have `size` units on the smaller side."""
    return comb(units, size) // (2 if 2 * size == units else 1)


def _draw_pairs(units: int, count: int, random: np.random.Generator) -> np.ndarray:
    """The whole text, then distinct subsets in random order, as many of each size as there can be."""
    drawn, left = [], count - 1
    for size in range(1, units // 2 + 1):
        total = _pairs_of_size(units, size)
        share = 1 if 2 * size >= units - 1 else 1 / ((units + 1) / 2 - size)
        wanted = min(total, left, int(left * share + random.random()))
        left -= wanted
        drawn.append(_draw_subsets(units, size, wanted, total, random))
    return np.vstack([np.ones(units, dtype=bool), random.permutation(np.vstack(drawn))])


def _draw_subsets(units: int, size: int, wanted: int, total: int, random: np.random.Generator) -> np.ndarray:
    masks = np.zeros((total if total <= 2 * wanted else 0, units), dtype=bool)
    for mask, members in zip(masks, combinations(range(units), size), strict=False):
        mask[list(members)] = True  # of halves, just those with the first unit come before `masks` ends
    while len(masks) < wanted:
        more = random.permuted(np.tile(np.arange(units) < size, (wanted, 1)), axis=1)
        masks = np.unique(np.vstack([masks, more == more[:, :1] if 2 * size == units else more]), axis=0)
    return random.permutation(masks)[:wanted]


def _correction(pool: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Shapley values of the surrogate's errors, from those at `pool`'s last rows, and their variance."""
    units, sizes, fitted = pool.shape[1], pool.sum(axis=1), len(pool) - len(residuals)
    shift, variance = np.zeros((2, units, residuals.shape[1]))
    for size in np.unique(sizes[fitted:]).tolist():
        rows, unfitted = (
            sizes[fitted:] == size,
            _pairs_of_size(units, size) - int((sizes[:fitted] == size).sum()),
        )
        count = int(rows.sum())
        weight = 2 * units * unfitted / (count * size * (units - size) * comb(units, size))
        terms = weight * (pool[fitted:][rows] - size / units)
        shift += terms.T @ residuals[rows]
        variance += (1 - count / unfitted) * (terms**2).T @ residuals[rows] ** 2
    return shift, variance
