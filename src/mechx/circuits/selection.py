"""From a score for every edge to a set of edges."""

import heapq
from bisect import bisect_right
from typing import Literal

import numpy as np

from mechx.circuits.graph import Graph
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice

Ranking = Literal["magnitude", "value"]
Selection = Literal["top", "greedy"]
Choice = tuple[np.ndarray, np.ndarray, dict[str, dict[int, float]]]  # a mask, its effects, and the neurons


def graph_of_scores(scores: Scores) -> Graph:
    if not isinstance(scores, Scores) or "graph" not in scores.info:
        raise MechxError("A circuit is chosen from the scores that mechx.eap or mechx.necessity gives.")
    return Graph(**scores.info["graph"])


def score_matrix(scores: Scores) -> np.ndarray:
    """Edge scores as [receiver, sender]; NaN where there is no edge or no score."""
    graph = graph_of_scores(scores)
    matrix = np.full(graph.full.shape, np.nan)
    if scores.labels == graph.edges:
        matrix[graph.full] = scores.values
    else:
        for edge, value in zip(scores.labels, scores.values, strict=True):
            matrix[graph.locate(edge)] = value
    return matrix


def ranked(values: np.ndarray, by: Ranking) -> np.ndarray:
    check_choice("ranking", by, ("magnitude", "value"))
    return np.abs(values) if by == "magnitude" else values


def top(merit: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` highest entries. NaN is never chosen."""
    mask = np.zeros(merit.size, bool)
    mask[np.argsort(-merit.ravel(), kind="stable")[:count]] = True
    return mask.reshape(merit.shape) & ~np.isnan(merit)


def greedy(graph: Graph, merit: np.ndarray, count: int) -> np.ndarray:
    """Grow from the logits, each time by the best edge into a node that is already in."""
    mask = np.zeros_like(graph.full)
    offered: list[tuple[float, int, int]] = []
    admitted: set[int] = set()
    node = len(graph.senders)
    for _ in range(count):
        if node not in admitted:
            admitted.add(node)
            for receiver in np.flatnonzero(graph.owner == node).tolist():
                for sender in np.flatnonzero(~np.isnan(merit[receiver])).tolist():
                    heapq.heappush(offered, (-merit[receiver, sender], receiver, sender))
        if not offered:
            break
        _, receiver, node = heapq.heappop(offered)
        mask[receiver, node] = True
    return mask


def choose(scores: Scores, count: int, by: Ranking, select: Selection = "top") -> Choice:
    """The best `count` of whatever was scored, before pruning."""
    graph = graph_of_scores(scores)
    if scores.options.get("nodes"):
        return _among_nodes(graph, scores, top(ranked(scores.values, by), count))
    effects = score_matrix(scores)
    merit = ranked(effects, by)
    return top(merit, count) if select == "top" else greedy(graph, merit, count), effects, {}


def _among_nodes(graph: Graph, scores: Scores, chosen: np.ndarray) -> Choice:
    """Every edge between the chosen nodes, each with its sender's score; and the chosen neurons."""
    present = np.zeros(len(graph.senders) + 1, bool)
    present[[0, -1]] = True
    effects = np.zeros(len(graph.senders))
    neurons: dict[str, dict[int, float]] = {}
    for index in np.flatnonzero(chosen):
        node, _, neuron = scores.labels[index].partition(".n")
        present[graph.sender_index[node]] = True
        effects[graph.sender_index[node]] += scores.values[index]
        if neuron:
            neurons.setdefault(node, {})[int(neuron)] = scores.values[index]
    mask = graph.full & present[:-1] & present[graph.owner, None]
    return mask, np.broadcast_to(effects, mask.shape), neurons


def fill(graph: Graph, merit: np.ndarray, count: int) -> np.ndarray:
    """As many of the highest edges as leave at most `count` once those that dangle are dropped."""

    def connected(taken: int) -> np.ndarray:
        return graph.prune(top(merit, taken))

    sizes = range(int((~np.isnan(merit)).sum()) + 1)
    return connected(bisect_right(sizes, count, key=lambda taken: connected(taken).sum()) - 1)
