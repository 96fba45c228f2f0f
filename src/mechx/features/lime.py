"""LIME: a weighted linear model of the value, fitted to randomly masked texts."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice, check_count, check_number
from mechx.features.case import Explained, check_masks, open_case
from mechx.features.prompt import Text, Units
from mechx.features.scalarizers import Scalarizer
from mechx.features.steps import Runner, Steps, method
from mechx.features.targets import Answer

FOLDS = 5
USUAL_ALPHA = {"ridge": 1.0, "lasso": 0.01, "none": 0.0}


@method
def lime(
    model: Explained,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    budget: int = 1000,
    keep: float | None = None,
    kernel: Literal["exponential", "uniform"] = "exponential",
    width: float = 25.0,
    regulariser: Literal["ridge", "lasso", "none"] = "ridge",
    alpha: float | None = None,
    seed: int = 0,
    replacement: str | None = None,
    scalarizer: Scalarizer | None = None,
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The slopes of a linear model fitted to `budget` masked texts. Other options are as for `occlusion`.

    The number of absent units is uniform; with `keep`, each unit stays with that probability. The
    exponential kernel weighs a text by exp(−D² / (2 · width²)), with D = 100 × its cosine distance from the
    whole. `alpha` is scikit-learn's: 1 for ridge and 0.01 for lasso unless given. `.r2` is the weighted fit,
    and `.held_out_r2` the same on masks that the fit has not seen.
    """
    _check_options(budget, keep, kernel, width, regulariser, alpha, seed)
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, replacement, scalarizer
    )
    count, random = len(case.prompt), np.random.default_rng(seed)
    check_masks(budget, count)
    if keep is None:
        sizes = random.integers(0, count, size=(budget, 1))
        masks = random.permuted(np.arange(count) < sizes, axis=1)
    else:
        masks = random.random((budget, count), dtype=np.float32) < keep
    masks[0] = True
    penalty = USUAL_ALPHA[regulariser] if alpha is None else alpha
    if unseen := int(masks.all(axis=0).sum()):
        raise MechxError(f"No sample removes {unseen} of the {count} units. Raise the budget, or lower keep.")
    if (regulariser == "none" or penalty == 0) and np.linalg.matrix_rank(masks[0] ^ masks) < count:
        raise MechxError(f"{budget} samples cannot settle {count} slopes. Raise the budget, or regularise.")
    distance = 100 * (1 - np.sqrt(masks.mean(axis=1)))
    weights = np.exp(-(distance**2) / (2 * width**2)) if kernel == "exponential" else np.ones(budget)
    values = yield from case.values(masks)

    def fit(rows: Any) -> Any:
        return _regression(regulariser, penalty).fit(masks[rows].astype(float), values[rows], weights[rows])

    whole, unseen_fit = fit(slice(None)), np.empty_like(values)
    fold = np.unique(masks, axis=0, return_inverse=True)[1].ravel()
    fold = random.permutation(fold.max() + 1)[fold] % FOLDS  # repeats of a mask stay together
    for held in (fold == number for number in np.unique(fold)):
        unseen_fit[held] = fit(~held).predict(masks[held]).reshape(-1, values.shape[1])
    return case.scores(
        whole.coef_.reshape(-1, count).T,
        value=float(values[0].mean()),
        intercept=float(np.mean(whole.intercept_)),
        r2=_r2(values, whole.predict(masks), weights),
        held_out_r2=_r2(values, unseen_fit, weights),
    )


def _check_options(
    budget: int,
    keep: float | None,
    kernel: str,
    width: float,
    regulariser: str,
    alpha: float | None,
    seed: int,
) -> None:
    check_count("budget", budget, least=2)
    check_count("seed", seed, least=0)
    check_choice("kernel", kernel, ("exponential", "uniform"))
    check_choice("regulariser", regulariser, USUAL_ALPHA)
    for name, number in {"keep": keep, "width": width, "alpha": alpha}.items():
        if number is not None:
            check_number(name, number)
    if keep is not None and not 0 < keep < 1:
        raise MechxError(f"keep is a probability between 0 and 1; got {keep}.")
    if width < 3 or (alpha or 0) < 0:  # a narrower kernel's weights underflow
        raise MechxError(f"width must be 3 or more and alpha 0 or more; got {width} and {alpha}.")


def _regression(regulariser: str, alpha: float) -> Any:
    from sklearn.linear_model import Lasso, LinearRegression, Ridge

    if regulariser == "none" or alpha == 0:
        return LinearRegression()
    return Ridge(alpha) if regulariser == "ridge" else Lasso(alpha, precompute=True, max_iter=10_000)


def _r2(values: np.ndarray, fitted: np.ndarray, weights: np.ndarray) -> float:
    from sklearn.metrics import r2_score

    return float(r2_score(values, fitted, sample_weight=weights, multioutput="variance_weighted"))
