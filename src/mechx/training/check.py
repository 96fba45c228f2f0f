"""Checking an influence result by intervention: really step on its examples, and measure the query's loss."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count, check_number
from mechx.progress import progress_bar
from mechx.training.corpus import Document
from mechx.training.curvature import Fit, fit_ekfac
from mechx.training.examples import encode, label_of
from mechx.training.gradients import Engine
from mechx.training.index import GradientIndex
from mechx.training.losses import forward
from mechx.training.matrices import Gradient, inner
from mechx.training.queries import SIGNS, Query, read_queries
from mechx.training.results import SHOWN, SIDES
from mechx.training.scoring import unit_length

Direction = Callable[[list[Gradient]], Sequence[Gradient]]


def check_influence(
    model: Model,
    scores: Scores,
    *,
    query: int = 0,
    examples: int = SHOWN,
    step: float = 0.01,
    seed: int = 0,
    progress: bool = True,
) -> Scores:
    """How far the query's loss really falls after one small training step on an example.

    Tries the most supporting, the most opposing and random examples, `examples` of each, on a copy of the
    weights. Every step has the method's own curvature and one learning rate, at which the largest is
    predicted to change the loss by the share `step`. `query` picks one of several queries.
    """
    if not isinstance(scores, Scores) or "extremes" not in scores.info:
        raise MechxError("check_influence takes the result of influence() or of GradientIndex.query().")
    check_count("examples", examples)
    check_count("query", query, least=0)
    check_count("seed", seed, least=0)
    check_number("step", step)
    if step <= 0:
        raise MechxError(f"step must be above zero; got {step!r}.")
    if query >= len(scores.extremes):
        raise MechxError(f"There is no query {query}: the result has {len(scores.extremes)}, counted from 0.")
    entry = scores.extremes[query]
    [asked], _ = read_queries(model, entry["record"], None, None)
    with progress_bar("Checking influence", None, progress) as advance:
        engine, direction, others = _setting(
            model, scores, 3 * examples, np.random.default_rng(seed), advance
        )
        tried = [(side, _document(found)) for side in SIDES for found in entry[side][:examples]]
        unpicked = (d for d in others if d.origin not in [picked.origin for _, picked in tried])
        tried += [("random", document) for document in islice(unpicked, examples)]
        encoded = [(group, encode(model, document)) for group, document in tried]
        encoded = [(group, example) for group, example in encoded if example.has_loss]
        # The curvature is symmetric, so it can be applied to the query once for all predictions.
        target = direction(asked.gradient(engine))

        def gradient(place: int) -> list[Gradient]:
            found = engine.one(encoded[place][1])
            return unit_length(found) if scores.method == "cosine" else found

        slopes = np.array([_inner(gradient(place), target) for place in range(len(encoded))])
        if not slopes.any():
            raise MechxError("No example has any influence on this query, so there is nothing to check.")
        weights: dict[str, Tensor] = {  # accelerate loads an offloaded weight only in place of a Parameter
            name: torch.nn.Parameter(wide(parameter.detach()), requires_grad=False)
            for name, parameter in model.hf.named_parameters()
        }
        losses = _losses(model, asked, weights)
        rate = step * losses.sum() / np.abs(slopes).max()
        measured = []
        for place in range(len(encoded)):
            measured.append(_fall(engine, asked, weights, direction(gradient(place)), rate))
            advance(1, f"step {place + 1} of {len(encoded)}")
    values, groups = np.array(measured), np.array([group for group, _ in encoded])
    means = {side: float(values[groups == side].mean()) for side in (*SIDES, "random") if side in groups}
    return Scores(
        values,
        [f"{group}: {label_of(model, example.document.record)}" for group, example in encoded],
        "check_influence",
        model.name,
        {"method": scores.method, "query": entry["query"], "examples": examples, "step": step},
        seed,
        info={
            **means,
            "error": float(np.abs(values - rate * slopes).max() / np.abs(rate * slopes).max()),
            "loss": float(losses @ SIGNS[: len(losses)]),
            "learning_rate": float(rate),
            "predicted": (rate * slopes).tolist(),
            "groups": groups.tolist(),
            "sources": [example.document.origin for _, example in encoded],
            "y_label": "fall in the query's loss after one step",
        },
    )


def _document(entry: dict[str, Any]) -> Document:
    return Document.restore(entry["record"], entry)


def _setting(
    model: Model, scores: Scores, count: int, random: np.random.Generator, advance: Callable[..., None]
) -> tuple[Engine, Direction, list[Document]]:
    """The engine, how the method turns a gradient into a step, and `count` examples from the whole corpus."""
    if scores.method == "index":
        index = GradientIndex(model, scores.index)
        rows = random.choice(len(index), min(count, len(index)), replace=False).tolist()
        found, project = index.documents(rows), index.projection
        return (
            index.engine,
            lambda gradients: project.directions(project(gradients)[0]),
            [found[r] for r in rows],
        )
    engine, options = Engine(model, scores.options["parameters"]), scores.options
    corpus = list(map(_document, scores.info.get("background", ())))
    corpus = corpus or list(map(Document.restore, scores.records, scores.sources))
    others = [corpus[row] for row in random.permutation(len(corpus))[:count]]
    if scores.method != "ekfac":
        return engine, lambda gradients: gradients, others
    fit = Fit(options["damping"], options["fit_tokens"], options["fisher"], scores.seed or 0)
    order = range(len(corpus)) if "background" in scores.info else fit.order(len(corpus))
    curvatures = fit_ekfac(engine, fit.take(encode(model, corpus[row]) for row in order), fit, advance)
    return engine, lambda gradients: [c.solve(g) for c, g in zip(curvatures, gradients, strict=True)], others


def _inner(left: Sequence[Gradient], right: Sequence[Gradient]) -> float:
    return sum(float(inner(a, b, by_position=False).sum()) for a, b in zip(left, right, strict=True))


def _losses(model: Model, query: Query, weights: dict[str, Tensor]) -> np.ndarray:
    with model.session():
        return np.array([float(forward(model, [example], weights).loss()) for example in query.examples])


def _fall(
    engine: Engine, query: Query, weights: dict[str, Tensor], direction: Sequence[Gradient], rate: float
) -> float:
    """Half the gap between a step against the example and a step on it. What any change costs cancels."""
    steps: dict[str, Tensor] = {}
    for layer, gradient in zip(engine.layers, direction, strict=True):
        steps |= layer.unpack(gradient.written_out()[0])
    against, on = (
        _losses(
            engine.model, query, weights | {n: torch.add(weights[n], s, alpha=size) for n, s in steps.items()}
        )
        for size in (rate, -rate)
    )
    return float((against - on) @ SIGNS[: len(on)]) / 2
