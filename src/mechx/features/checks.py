"""Is an explanation faithful, and do two explanations agree?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice, check_count, check_number
from mechx.features.case import Case, Explained, check_masks, reopen
from mechx.features.scalarizers import Scalarizer
from mechx.features.steps import Runner, Steps, method

MOST_POINTS = 10_000


@method
def deletion_curve(
    model: Explained,
    scores: Scores,
    *,
    per: Literal["unit", "token"] = "unit",
    up_to: float = 1.0,
    points: int = 32,
    random_orders: int = 8,
    seed: int = 0,
    scalarizer: Scalarizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The target's value as units are removed, highest score first, beside random orders.

    `.auc` and `.random_auc` are the curves' mean heights, and `.gain` is by how much the scores beat chance.
    With `per="token"`, units go by score per token and the axis is the share of tokens. The curve ends at the
    share `up_to` and takes at most `points` steps. Scores from `side_by_side` give a line each. `scalarizer`
    is needed only if the scores came from a function of your own.
    """
    case = reopen(Runner(model, batch_size, progress), scores, scalarizer)
    return (yield from _curve(case, scores, False, per, up_to, points, random_orders, seed))


@method
def insertion_curve(
    model: Explained,
    scores: Scores,
    *,
    per: Literal["unit", "token"] = "unit",
    up_to: float = 1.0,
    points: int = 32,
    random_orders: int = 8,
    seed: int = 0,
    scalarizer: Scalarizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The target's value as units are put back into the empty text; otherwise as `deletion_curve`."""
    case = reopen(Runner(model, batch_size, progress), scores, scalarizer)
    return (yield from _curve(case, scores, True, per, up_to, points, random_orders, seed))


def _curve(
    case: Case, scores: Scores, inserting: bool, per: str, up_to: float, points: int, orders: int, seed: int
) -> Steps[Scores]:
    check_choice("measure", per, ("unit", "token"))
    check_number("up_to", up_to)
    if not 0 < up_to <= 1:
        raise MechxError(f"up_to is a share, above 0 and at most 1; got {up_to}.")
    check_count("points", points, most=MOST_POINTS if per == "token" else None)  # units cap their own
    check_count("random_orders", orders, least=2)
    check_count("seed", seed, least=0)
    names, columns = _columns(scores)
    count, random = len(case.prompt), np.random.default_rng(seed)
    check_masks((len(names) + orders) * (min(points, count) + 2), count)
    sizes = np.maximum(case.prompt.shares.sum(axis=1), 1e-9) if per == "token" else np.ones(count)
    shuffled = random.permutation(count)  # ties must not favour the start of the text
    rankings = [shuffled[np.argsort(-(column / sizes)[shuffled], kind="stable")] for column in columns.T]
    rankings += [random.permutation(count) for _ in range(orders)]

    x = _shares(count, up_to, points, per)
    masks, reached = [], []
    for ranking in rankings:
        shares = np.concatenate([[0], np.cumsum(sizes[ranking])]) / sizes.sum()
        taken = np.unique(np.searchsorted(shares, x - 1e-9))
        masks.append((np.argsort(ranking) < taken[:, None]) == inserting)
        reached.append(shares[taken])
    values = yield from case.values(np.concatenate(masks))
    parts = np.split(values[:, 0], np.cumsum([len(shares) for shares in reached])[:-1])
    lines = np.array([np.interp(x, shares, part) for shares, part in zip(reached, parts, strict=True)])

    ranked, chance = lines[: len(names)], lines[len(names) :]
    areas, chance_areas = (np.trapezoid(group, x) / up_to for group in (ranked, chance))
    gains = (areas - chance_areas.mean()) * (1 if inserting else -1)
    findings: dict[str, Any] = {"auc": float(areas[0]), "gain": float(gains[0])} if len(names) == 1 else {}
    return Scores(
        np.vstack([ranked, chance.mean(axis=0)]).T,
        [f"{share:.4g}" for share in x],
        method="",
        model=case.model_name,
        axes=[[*names, "random"]],
        cell="{} {}",
        errors=np.vstack([0 * ranked, chance.std(axis=0, ddof=1) / np.sqrt(orders)]).T,
        view="curve",
        info={
            **findings,
            "random_auc": float(chance_areas.mean()),
            "gain_error": float(chance_areas.std(ddof=1) / np.sqrt(orders)),
            "aucs": dict(zip(names, areas.tolist(), strict=True)),
            "gains": dict(zip(names, gains.tolist(), strict=True)),
            "x": x.tolist(),
            "x_label": f"share of {per}s {'put back' if inserting else 'removed'}",
            "y_label": "value of the target",
        },
    )


def _shares(count: int, up_to: float, points: int, per: str) -> np.ndarray:
    """Where the curve is measured: at whole numbers of units, if those are what it counts."""
    if per == "token":
        return np.linspace(0, up_to, points + 1)
    whole = np.unique(np.rint(np.linspace(0, up_to * count, min(points, count) + 1))) / count
    return np.append(whole[whole < up_to - 1e-9], up_to)


def _columns(scores: Scores) -> tuple[list[str], np.ndarray]:
    """A name and one score for each unit, for each method in `scores`."""
    if "methods" in scores.info:
        return scores.axes[0], scores.values
    return [scores.method], scores.flat()[1][:, None]


def side_by_side(scores: Sequence[Scores]) -> Scores:
    """Several explanations of one text and target as one result, with a column for each."""
    first = _same_units(scores)
    for other in scores:
        if other.replay != first.replay:
            raise MechxError(
                f"{first.method} explains {first.target!r} and {other.method} explains {other.target!r}, "
                "or they differ in foil, replacement or scalarizer. Give every method the same ones."
            )
    shared = ("target", "foil", "text", "spans", "tokens", "token_ids", "replay")
    return replace(
        first,
        values=np.hstack([_columns(one)[1] for one in scores]),
        method="side_by_side",
        options={},
        seed=None,
        axes=[_names(scores)],
        errors=None,
        info={
            **{key: first.info[key] for key in shared if key in first.info},
            "methods": [about for one in scores for about in _abouts(one)],
        },
    )


def agreement(
    scores: Scores | Sequence[Scores],
    *,
    measure: Literal["spearman", "kendall"] = "spearman",
    by: Literal["value", "magnitude"] | None = None,
) -> Scores:
    """The rank correlation between each two explanations of one text.

    Units are ranked by value; or by magnitude if any method, such as attention, has no sign. A method that
    gives every unit the same score has no ranking, and agrees 0 with the others.
    """
    from scipy.stats import kendalltau, spearmanr

    check_choice("measure", measure, ("spearman", "kendall"))
    group = [scores] if isinstance(scores, Scores) else scores
    first = _same_units(group)
    by = by or ("value" if all(about["signed"] for one in group for about in _abouts(one)) else "magnitude")
    check_choice("order", by, ("value", "magnitude"))
    columns = np.hstack([_columns(one)[1] for one in group]).T
    if min(columns.shape) < 2:
        raise MechxError("Agreement needs two explanations, and two units or more to rank.")
    columns = np.abs(columns) if by == "magnitude" else columns
    correlate, names = spearmanr if measure == "spearman" else kendalltau, _names(group)
    values = np.array(
        [[correlate(a, b).statistic if np.ptp(a) and np.ptp(b) else 0.0 for b in columns] for a in columns]
    )
    np.fill_diagonal(values, 1)
    options = {"measure": measure, "by": by}
    return Scores(
        values, names, "agreement", first.model, options, axes=[names], cell="{} with {}", view="heatmap"
    )


def _same_units(scores: Sequence[Scores]) -> Scores:
    if (
        not isinstance(scores, Sequence)
        or not scores
        or not all("replay" in getattr(s, "info", ()) for s in scores)
    ):
        raise MechxError("This needs a list of scores of a text's units, such as mechx.shap returns.")
    for other in scores:
        if (other.text, other.spans) != (scores[0].text, scores[0].spans):
            raise MechxError(
                f"{scores[0].method} and {other.method} differ in their text or units. "
                "Give each method the same units, as in units=other.labels."
            )
    return scores[0]


def _abouts(scores: Scores) -> list[dict[str, Any]]:
    about = {"method": scores.method, "options": scores.options, "seed": scores.seed}
    return scores.info.get("methods") or [{**about, "signed": scores.info.get("signed", True)}]


def _names(scores: Sequence[Scores]) -> list[str]:
    """Each column's method, numbered where one comes again."""
    names, seen = [], Counter[str]()
    for method_name in (about["method"] for one in scores for about in _abouts(one)):
        seen[method_name] += 1
        names.append(method_name if seen[method_name] == 1 else f"{method_name} {seen[method_name]}")
    return names
