"""The circuits that people found by hand in GPT-2, and how well a search recovers them."""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

import numpy as np

from mechx.circuits import selection
from mechx.circuits.circuit import Circuit, named
from mechx.circuits.graph import Graph
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice

PublishedName = Literal["ioi", "greater_than"]
MOST_PLOTTED = 200


def published_circuit(name: PublishedName) -> Circuit:
    """The IOI circuit of Wang et al. 2022, or the greater-than circuit of Hanna et al. 2023, as edges."""
    published = json.loads(files("mechx.circuits").joinpath("published.json").read_text(encoding="utf-8"))
    check_choice("published circuit", name, published)
    groups, graph = published[name]["groups"], Graph(layers=12, heads=12)

    def nodes(names: str) -> list[str]:
        return [node for each in names.split() for node in groups.get(each, each).split()]

    mask = np.zeros_like(graph.full)
    for senders, receivers, inputs in published[name]["links"]:
        rows = [
            graph.receiver_index[f"{node}.{x}" if x else node]
            for node in nodes(receivers)
            for x in inputs or [""]
        ]
        mask[np.ix_(rows, [graph.sender_index[node] for node in nodes(senders)])] = True
    edges = named(graph, mask & graph.full, np.ones(mask.shape))
    return Circuit(edges, graph, "published", "gpt2", info={"source": published[name]["source"]})


def roc(
    found: Scores | Circuit | Sequence[Circuit],
    truth: PublishedName | Circuit,
    *,
    level: Literal["edge", "node"] = "edge",
) -> Scores:
    """True against false positive rate, for each threshold on the scores' magnitude or for each circuit.

    `.auc` is the area under the lower staircase through the points that no other one beats.
    """
    check_choice("level", level, ("edge", "node"))
    reference = truth if isinstance(truth, Circuit) else published_circuit(truth)
    results: Sequence[Scores | Circuit] = found if isinstance(found, Sequence) else [found]
    if not results:
        raise MechxError("roc needs scores or at least one circuit.")
    graph, *others = (r.graph if isinstance(r, Circuit) else selection.graph_of_scores(r) for r in results)
    if any(other != graph for other in others) or graph.finest != reference.graph.finest:
        raise MechxError(
            f"These were not all found on the graph of the reference circuit, {reference.graph}."
        )

    def items(matrix: np.ndarray) -> np.ndarray:
        """Each edge's value, or for each head and MLP the largest among its edges."""
        if level == "edge":
            return matrix[graph.full]
        nodes = np.append(matrix.max(axis=0), 0)
        np.maximum.at(nodes, graph.owner, matrix.max(axis=1))
        return nodes[1:-1]

    def merit_of(result: Scores | Circuit) -> np.ndarray:
        if isinstance(result, Circuit):
            return items(graph.mask(result.edges) * 1.0)
        if not result.options.get("nodes"):
            return items(np.nan_to_num(np.abs(selection.score_matrix(result))))
        if level == "edge":
            raise MechxError("These scores are by node, so give level='node'.")
        owners = [graph.sender_index[label.partition(".n")[0]] for label in result.labels]
        return np.abs(np.bincount(owners, result.values, len(graph.senders)))[1:]

    true = items(graph.coarsen(reference.graph.refine(reference.graph.mask(reference.edges)) * 1.0)) > 0
    if true.all() or not true.any():
        raise MechxError(f"The reference circuit has every {level} or none, so the rates are not defined.")
    points = [(0.0, 0.0), (1.0, 1.0)]
    for result in results:
        merit = merit_of(result)
        order = np.argsort(-merit)
        ends = np.flatnonzero(np.diff(merit[order], append=-1))
        false_rate, true_rate = (np.cumsum(kind[order])[ends] / kind.sum() for kind in (~true, true))
        points += zip(false_rate.tolist(), true_rate.tolist(), strict=True)
    x, y = np.array(sorted(points)).T
    y = np.maximum.accumulate(y)
    steps = np.flatnonzero(np.diff(y, prepend=-1))
    shown = np.unique([*steps[:: 1 + len(steps) // MOST_PLOTTED], len(x) - 1])
    info = {"auc": float(np.diff(x) @ y[:-1]), "x": x[shown].tolist()}
    info |= {"x_label": "false positive rate", "y_label": "true positive rate"}
    options = {"truth": truth if isinstance(truth, str) else truth.method, "level": level}
    labels, first = [f"{rate:.4g}" for rate in x[shown]], results[0]
    return Scores(
        y[shown, None], labels, "roc", first.model, options, axes=[[first.method]], view="curve", info=info
    )
