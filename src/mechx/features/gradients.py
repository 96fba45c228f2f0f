"""Saliency, gradient × input and integrated gradients, all at the token embeddings."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from mechx.core.batching import check_finite
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count, check_number
from mechx.features.backward import Probe, Slope, along_path, whole_gradient
from mechx.features.case import Case, open_case
from mechx.features.prompt import Text, Units
from mechx.features.steps import Request, Runner, Steps, method
from mechx.features.targets import Answer

FIRST_PANELS = 2
SIMPSON = np.array([[1, 4, 2, 4, 1], [2, 0, 8, 0, 2]]) / 12  # on five points, and on three of them
MOST_STEPS = 4096
NARROWEST_PANEL = 2**-20  # of its distance from the baseline; float32 cannot tell nearer points apart


@method
def saliency(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The L2 norm of the gradient at each token, summed over a unit. It has no sign.

    The options are as for `occlusion`.
    """
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, one_pass=True
    )
    (slope,) = yield from _slopes(case, whole_gradient, [1.0], None)
    norms = case.prompt.shares @ np.linalg.norm(slope.tokens, axis=-1)
    return case.scores(norms, value=float(slope.value.mean()), signed=False)


@method
def gradient_x_input(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The gradient at each token times its embedding, summed over a unit. Options are as for `occlusion`."""
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, one_pass=True
    )
    (slope,) = yield from _slopes(case, along_path, [1.0], None)
    return case.scores(case.prompt.shares @ slope.tokens, value=float(slope.value.mean()))


@method
def integrated_gradients(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    baseline: str | None = None,
    tolerance: float = 0.01,
    steps: int | None = None,
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The gradient summed along the straight path from a baseline to the units' embeddings.

    `baseline` is one token or "zero": by default an encoder's mask token, and otherwise a space. Fixed tokens
    do not move. The scores sum to `.value` − `.baseline_value`, and `.completeness_error` is what is missing,
    as a share of that gap. Steps are added where the path is rough until the error is within `tolerance`; or
    `steps` fixes the number of Gauss-Legendre points. Other options are as for `occlusion`.
    """
    check_number("tolerance", tolerance)
    if tolerance <= 0:
        raise MechxError(f"tolerance must be above 0; got {tolerance}.")
    if steps is not None:
        check_count("steps", steps)
        if steps > MOST_STEPS:
            raise MechxError(f"steps is {steps:,}, and the most is {MOST_STEPS:,}. Leave it out to adapt.")
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(runner, text, target, foil, units, fixed, by_token, max_new_tokens)
    token = _baseline_token(model, baseline)
    if steps is None:
        per_token, start, end = yield from _adaptive(case, token, tolerance)
    else:
        per_token, start, end = yield from _gauss_legendre(case, token, steps)
    values = case.prompt.shares @ per_token
    return case.scores(
        values,
        value=float(end.mean()),
        baseline_value=float(start.mean()),
        completeness_error=float(
            np.abs(values.sum(axis=0) - (end - start)).max() / _scale(per_token, end - start)
        ),
        steps=steps or case.calls,
    )


def _baseline_token(model: Model, baseline: str | None) -> int | None:
    if baseline == "zero":
        return None
    words = model.tokenizer
    ids = words(" " if baseline is None else str(baseline), add_special_tokens=False)["input_ids"]
    if baseline is None:  # padding is often an end token too, and the path from that is far rougher
        usual = (
            [*ids[-1:], words.pad_token_id] if model.hf.can_generate() else [words.mask_token_id, *ids[-1:]]
        )
        return next((token for token in usual if token is not None), None)
    if len(ids) != 1:
        raise MechxError(f"The baseline must be 'zero' or one token; {baseline!r} is {model.tokens(ids)}.")
    return ids[0]


def _slopes(
    case: Case, run: Callable[..., list[Slope]], alphas: Sequence[float], baseline: int | None
) -> Steps[list[Slope]]:
    """At each point of the path, the value and what `run` finds for each token of the prompt."""
    queries = case.queries(case.prompt.ids)
    weights = np.split(case.target.weights(case.by_token), [len(queries[0].picks)])
    in_a_unit = case.prompt.shares.sum(axis=0) > 0
    probes = []
    for query, weight in zip(queries, weights, strict=False):
        moving = np.zeros(len(query.ids), dtype=bool)
        moving[case.places(query)] = in_a_unit
        probes += [Probe(query, weight, moving, alpha, baseline) for alpha in alphas]
    found = yield Request(run, case.runner, probes)
    case.calls += len(alphas)
    case.settle(found[0].picks)
    tokens = [slope.tokens[case.places(probe.query)] for probe, slope in zip(probes, found, strict=True)]
    moved = in_a_unit.reshape(-1, *[1] * (tokens[0].ndim - 1))
    points = (slice(point, None, len(alphas)) for point in range(len(alphas)))  # the target's and the foil's
    return [
        Slope(np.sum([s.value for s in found[at]], axis=0), np.where(moved, sum(tokens[at]), 0))
        for at in points
    ]


def _scale(per_token: np.ndarray, gap: np.ndarray) -> float:
    """What errors are measured against: the gap, unless the scores nearly cancel."""
    return float(max(np.abs(gap).max(), 0.01 * np.abs(per_token).sum(axis=0).max(), np.finfo(float).tiny))


def _gauss_legendre(case: Case, baseline: int | None, steps: int) -> Steps[tuple[np.ndarray, ...]]:
    from scipy.special import roots_sh_legendre

    alphas, weights = roots_sh_legendre(steps)
    start, *inner, end = yield from _slopes(case, along_path, [0.0, *alphas, 1.0], baseline)
    return np.tensordot(weights, [slope.tokens for slope in inner], axes=1), start.value, end.value


def _adaptive(case: Case, baseline: int | None, tolerance: float) -> Steps[tuple[np.ndarray, ...]]:
    """Simpson's rule on panels of five points. The roughest panels are halved until two errors are small.

    One is how far a panel's sum misses its own change in value. The other is how far any token's share moves
    between three points and five, since errors of different tokens can cancel in the sum.
    """
    edges: list[float] = np.linspace(0, 1, FIRST_PANELS + 1).tolist()
    at: dict[float, Slope] = {}
    while len(at) < MOST_STEPS and (np.diff(edges) > NARROWEST_PANEL * np.maximum(edges[1:], 1e-4)).all():
        panels = np.linspace(edges[:-1], edges[1:], 5, axis=1)
        new = sorted(set(panels.flat) - set(at))
        at |= zip(new, (yield from _slopes(case, along_path, new, baseline)), strict=True)
        slopes = np.array([[at[alpha].tokens for alpha in panel] for panel in panels], dtype=float)
        if baseline is None:  # a norm layer's gradient at the zero vector means nothing
            slopes[0, 0] = 2 * slopes[0, 1] - slopes[0, 2]
        check_finite(torch.from_numpy(slopes), "the gradient")
        sums, coarse = np.einsum("rk,pktc,p->rptc", SIMPSON, slopes, np.diff(edges))
        heights, per_token = np.array([at[edge].value for edge in edges]), sums.sum(axis=0)
        misses = sums.sum(axis=1) - np.diff(heights, axis=0)
        errors = np.maximum(np.abs(misses).max(axis=1), np.abs(sums - coarse).max(axis=(1, 2)) / 4)
        rounding = torch.finfo(case.model.dtype).eps * max(1, np.abs(heights).max())
        allowed = tolerance * _scale(per_token, heights[-1] - heights[0]) + rounding
        if max(np.linalg.norm(np.maximum(errors - rounding, 0)), np.abs(misses.sum(axis=0)).max()) <= allowed:
            return per_token, heights[0], heights[-1]
        edges = sorted(edges + panels[errors >= errors.max() / 3, 2].tolist())
    raise MechxError(
        f"Integrated gradients did not settle within {tolerance:g} after {len(at):,} steps: the output jumps "
        "along the path, as in a mixture of experts. Try another baseline, float32 or a larger tolerance; "
        "or use shap."
    )
