"""MExGen (Paes et al. 2024): score large units with a linear number of calls, then refine the top ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Literal

import numpy as np

from mechx.core.scores import Scores
from mechx.errors import check_choice, check_count, check_number
from mechx.features.case import Case, Explained, check_masks, open_case
from mechx.features.prompt import Text, Units
from mechx.features.scalarizers import Scalarizer
from mechx.features.steps import Runner, Steps, method
from mechx.features.targets import Answer
from mechx.features.units import LEVELS, Span, split

CALLS_PER_UNIT = 10  # C-LIME's budget
RADIUS, MOST_NEIGHBOURS = 2, 2  # L-SHAP looks this far each way, and removes this many at once


@method
def multilevel(
    model: Explained,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "paragraph",
    fixed: Sequence[str] = (),
    down_to: Literal["message", "paragraph", "sentence", "phrase", "word"] = "word",
    estimator: Literal["clime", "lshap"] = "clime",
    top: int = 3,
    threshold: float = 1 / 3,
    seed: int = 0,
    replacement: str | None = None,
    scalarizer: Scalarizer | None = None,
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """Scores for a mix of units: fine where the text matters, and coarse elsewhere.

    It starts from `units`. Each round scales the scores to [−1, 1], divides the `top` units that reach
    `threshold`, and explains the mixed list again, until `down_to`. With `top=0` it is plain C-LIME or
    L-SHAP. `.levels` names each unit's kind and `.rounds` holds the earlier scores. Other options are as for
    `occlusion`.
    """
    check_choice("level", down_to, LEVELS)
    check_choice("estimator", estimator, ("clime", "lshap"))
    check_count("top", top, least=0)
    check_count("seed", seed, least=0)
    check_number("threshold", threshold)
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, replacement, scalarizer
    )
    random, rounds = np.random.default_rng(seed), []
    start = "word" if units == "token" else units if isinstance(units, str) else LEVELS[0]
    finer = LEVELS[LEVELS.index(start) + 1 : LEVELS.index(down_to) + 1] if top else ()
    parts = [(span, case.prompt.level) for span in sorted(case.prompt.spans)]
    if len(parts) == 1:  # nothing to choose from yet
        parts = _divide(case.prompt.text, parts[0], finer)
    for left in range(len(finer), -1, -1):
        case.prompt = replace(case.prompt, spans=[span for span, _ in parts])
        values, whole = yield from (_clime(case, random) if estimator == "clime" else _lshap(case))
        chosen = _strongest(values.mean(axis=1), top, threshold) if left else []
        divided = [
            piece
            for unit, part in enumerate(parts)
            for piece in (_divide(case.prompt.text, part, finer) if unit in chosen else [part])
        ]
        if divided == parts:
            break
        rounds.append({"labels": case.prompt.labels, "values": values.mean(axis=1).tolist()})
        parts = divided
    return case.scores(values, value=whole, levels=[level for _, level in parts], rounds=rounds)


def _divide(text: str, part: tuple[Span, str], levels: Sequence[str]) -> list[tuple[Span, str]]:
    """A unit's pieces at the first level that has more than one."""
    for level in levels:
        if len(spans := split(text, level, [part[0]])) > 1:
            return [(span, level) for span in spans]
    return [part]


def _strongest(values: np.ndarray, top: int, threshold: float) -> list[int]:
    if np.ptp(values) == 0:
        return []
    scaled = 2 * (values - values.min()) / np.ptp(values) - 1
    return [unit for unit in np.argsort(-scaled, kind="stable")[:top].tolist() if scaled[unit] >= threshold]


def _masks(removals: Sequence[Sequence[int]], count: int) -> np.ndarray:
    check_masks(len(removals), count)
    masks = np.ones((len(removals), count), dtype=bool)
    for mask, removed in zip(masks, removals, strict=True):
        mask[list(removed)] = False
    return masks


def _clime(case: Case, random: np.random.Generator) -> Steps[tuple[np.ndarray, float]]:
    """Least squares on texts that lack at most two units; each number of absences weighs the same."""
    count = len(case.prompt)
    check_masks(CALLS_PER_UNIT * count, count)
    pairs = np.column_stack(np.triu_indices(count, 1))
    pairs = random.choice(pairs, min(len(pairs), (CALLS_PER_UNIT - 1) * count - 1), replace=False)
    removals = [(), *combinations(range(count), 1), *pairs.tolist()]
    masks = _masks(removals, count)
    values = yield from case.values(masks)
    of_size = Counter(map(len, removals))
    root = np.array([[of_size[len(removed)] ** -0.5] for removed in removals])
    design = np.column_stack([masks - 1.0, np.ones(len(masks))])
    return np.linalg.lstsq(root * design, root * values)[0][:-1], float(values[0].mean())


def _lshap(case: Case) -> Steps[tuple[np.ndarray, float]]:
    """Each unit's effect, averaged over the ways in which a few of its neighbours may be absent."""
    count = len(case.prompt)
    rows: dict[tuple[int, ...], int] = {(): 0}
    terms = []
    for unit in range(count):
        near = [
            other for other in range(max(0, unit - RADIUS), min(count, unit + RADIUS + 1)) if other != unit
        ]
        sizes = range(min(MOST_NEIGHBOURS, len(near)) + 1)
        for sets in (list(combinations(near, size)) for size in sizes):
            for absent in sets:
                present = rows.setdefault(absent, len(rows))
                missing = rows.setdefault(tuple(sorted((*absent, unit))), len(rows))
                terms.append((unit, present, missing, 1 / (len(sizes) * len(sets))))
    values = yield from case.values(_masks(list(rows), count))
    effects = np.zeros((count, values.shape[1]))
    for unit, present, missing, weight in terms:
        effects[unit] += weight * (values[present] - values[missing])
    return effects, float(values[0].mean())
