"""What the drawing and the explorer of a circuit share: rows, colours, widths and the caption."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from mechx.errors import MechxError

if TYPE_CHECKING:
    from mechx.circuits.circuit import Circuit

INPUT_COLOURS = {"q": "#d55e00", "k": "#009e73", "v": "#0072b2", "in": "#57606a"}  # safe for colour blindness
INPUT_NAMES = {"q": "query", "k": "key", "v": "value", "in": "whole input"}
NODE_COLOURS = {"attention": "#e3eefa", "mlp": "#fdf0d5", "end": "#e8e8e8"}
METRIC_NAMES = {"kl": "KL", "logit_diff": "logit difference", "prob_diff": "probability difference"}
MOST_EDGES = 50_000
COLUMN, ROW = 76, 44  # points between nodes


@dataclass(frozen=True)
class Edge:
    name: str
    sender: str
    receiver: str  # the node, without its input
    input: str  # a key of INPUT_NAMES
    effect: float


def edges_of(circuit: "Circuit") -> list[Edge]:
    """Weakest first, so that the strong are drawn on top."""
    if len(circuit) > MOST_EDGES:
        raise MechxError(
            f"This circuit has {len(circuit):,} edges, and at most {MOST_EDGES:,} can be drawn. "
            "Save it as .json, or draw a smaller one."
        )
    edges = []
    for name, effect in circuit.edges.items():
        sender, receiver = name.split("->")
        node, _, part = receiver.rpartition(".")
        end = (node, part) if part in INPUT_NAMES else (receiver, "in")
        edges.append(Edge(name, sender, *end, effect))
    return sorted(edges, key=lambda edge: abs(edge.effect))


def kind(node: str) -> str:
    return {"a": "attention", "m": "mlp"}.get(node[0], "end")


def label(circuit: "Circuit", node: str) -> str:
    return f"{node} ({len(circuit.neurons[node]):,} neurons)" if node in circuit.neurons else node


def rows(nodes: Iterable[str]) -> list[list[str]]:
    """The embedding, each layer's heads and then its MLP, and the logits."""

    def place(node: str) -> tuple[int, bool, int]:
        layer, _, head = node[1:].partition(".h")
        return int(layer), kind(node) == "mlp", int(head or 0)

    inner = sorted({node for node in nodes if kind(node) != "end"}, key=place)
    return [["embed"], *(list(row) for _, row in groupby(inner, lambda node: place(node)[:2])), ["logits"]]


def positions(nodes: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Fixed places, upwards from the embedding. MLPs stand on an arc, so that their edges do not overlap."""
    layers = rows(nodes)
    width = COLUMN * max(7, *map(len, layers))
    places: dict[str, tuple[float, float]] = {}
    for level, row in enumerate(layers):
        for index, node in enumerate(row):
            x = width * (index + 0.5) / len(row)
            if kind(node) == "mlp":
                x = -2 * COLUMN * math.sin(math.pi * level / (len(layers) - 1))
            elif kind(node) == "attention":
                x += 0.3 * (width / len(row) - COLUMN) * math.sin(2.4 * level)  # out of line with other rows
            places[node] = (round(x, 1), ROW * level)
    return places


def stroke(effect: float, largest: float) -> tuple[float, float]:
    """An edge's width and opacity."""
    share = abs(effect) / largest if largest else 0.0
    return round(0.45 + 5 * share**0.6, 2), round(min(1, 0.3 + 1.2 * share**0.5), 2)


def caption(circuit: "Circuit") -> list[str]:
    """Sentences that say what the circuit is and how much of the behaviour it keeps."""
    size = f"{len(circuit):,} of {len(circuit.graph):,} edges"
    threshold = f" at threshold {circuit.options['threshold']}" if "threshold" in circuit.options else ""
    sentences = [f"{circuit.method}{threshold} on {circuit.model or 'a model'}: {size}."]
    if not circuit.evidence:
        return [*sentences, "How much of the behaviour it keeps has not been measured."]
    sentences.append(f"On {circuit.evidence['pairs']} pairs, with {circuit.evidence['ablation']} ablation:")
    for metric, at in circuit.evidence["metrics"].items():
        gap = at["full"] - at["empty"]
        kept = f", {(at['circuit'] - at['empty']) / gap:.0%} of the way to the full model" if gap else ""
        ends = f"full {at['full']:.3f}, no edges {at['empty']:.3f}"
        sentences.append(f"{METRIC_NAMES.get(metric, metric)} {at['circuit']:.3f} ({ends}){kept}.")
    return sentences
