"""Influence as `Scores`, with the examples that its view and its check start from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.training.corpus import Document
from mechx.training.examples import Example, label_of, token_texts
from mechx.training.queries import Query

SIDES = {"supporting": 1, "opposing": -1}
SHOWN = 5  # examples on each side that a result lists, at least


def strongest(values: np.ndarray, count: int) -> list[int]:
    """The rows of the `count` highest values, highest first; among equals, the earliest."""
    if count == 0:
        return []
    least = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    rows = np.flatnonzero(values >= least)
    return rows[np.argsort(-values[rows], kind="stable")][:count].tolist()


def extreme_rows(values: np.ndarray, count: int) -> dict[str, list[int]]:
    """One query's most supporting and most opposing rows."""
    return {
        side: [row for row in strongest(sign * values, count) if sign * values[row] > 0]
        for side, sign in SIDES.items()
    }


def top_share(values: np.ndarray) -> float:
    """The share of all positive influence that the top 1% of examples hold."""
    positive = values.clip(min=0)
    top = positive[strongest(positive, math.ceil(len(values) / 100))]
    return float(top.sum() / positive.sum()) if positive.any() else 0.0


def token_parts(model: Model, example: Example, parts: np.ndarray, total: np.ndarray) -> dict[str, Any]:
    """`rest` is what no position can be named for, so that the parts always sum to the score."""
    values = parts.astype(np.float64)
    rest = total - values.sum(-1)
    return {"tokens": token_texts(model, example), "values": values.tolist(), "rest": rest.tolist()}


def make_scores(
    model: Model,
    queries: Sequence[Query],
    many: bool,
    values: np.ndarray,
    documents: Mapping[int, Document],
    *,
    rows: Sequence[int],
    highlights: Sequence[Mapping[int, dict[str, Any]]],
    shown: int,
    info: dict[str, Any],
    **settings: Any,
) -> Scores:
    """`values` is [example, query] over everything that was scored; `rows` are the ones to return."""
    extremes = []
    for query, column, parts in zip(queries, values.T, highlights, strict=True):
        entry: dict[str, Any] = {"query": query.label, "record": query.record, "top_share": top_share(column)}
        for side, found in extreme_rows(column, shown).items():
            entry[side] = [
                {
                    "label": label_of(model, documents[row].record),
                    "value": float(column[row]),
                    "record": documents[row].record,
                    **documents[row].origin,
                    **parts.get(row, {}),
                }
                for row in found
            ]
        extremes.append(entry)
    info = {
        "top_share": float(np.mean([entry["top_share"] for entry in extremes])),
        "scored": len(values),
        "sources": [documents[row].origin for row in rows],
        "records": [documents[row].record for row in rows],
        "extremes": extremes,
        **info,
    }
    return Scores(
        values[list(rows)] if many else values[list(rows), 0],
        [label_of(model, documents[row].record) for row in rows],
        model=model.name,
        axes=[[query.label for query in queries]] if many else [],
        view="examples",
        info=info,
        **settings,
    )
