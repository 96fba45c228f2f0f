"""What a set of edges makes it necessary to compute, and at which tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from mechx.circuits.graph import Graph

DEAD, READS, MOVING = range(3)  # a node matters nowhere, only where the output is read, or at every token


@dataclass(frozen=True)
class Stage:
    """Nodes that can be computed together: a layer's heads, its MLP, or the logits."""

    kind: str
    layer: int
    senders: range
    receivers: range  # for attention, every q, then every k, then every v


@cache
def stages_of(graph: Graph) -> list[Stage]:
    heads, stages = graph.heads, []
    for layer in range(graph.layers):
        sender, receiver = 1 + layer * (heads + 1), layer * (3 * heads + 1)
        mlp, mlp_input = sender + heads, receiver + 3 * heads
        stages.append(Stage("attention", layer, range(sender, mlp), range(receiver, mlp_input)))
        stages.append(Stage("mlp", layer, range(mlp, mlp + 1), range(mlp_input, mlp_input + 1)))
    last = len(graph.receivers) - 1
    return [*stages, Stage("logits", graph.layers - 1, range(0), range(last, last + 1))]


class Plan:
    """For a mask on the finest graph, from stage `first` on."""

    def __init__(self, graph: Graph, mask: np.ndarray, coupled: bool, first: int = 0) -> None:
        self.stages = stages_of(graph)[first:]
        self.need = np.zeros(len(graph.senders), np.int8)  # of each sender's output
        self.input_need = np.zeros(len(graph.receivers), np.int8)  # of each receiver's input
        self.sources: dict[int, tuple[int, ...]] = {}  # of each live receiver
        for stage in reversed(self.stages):
            own = self.need[stage.senders.start : stage.senders.stop]
            rows = slice(stage.receivers.start, stage.receivers.stop)
            if stage.kind == "attention":
                if coupled:
                    own[:] = own.max()
                self.input_need[rows] = np.concatenate([own, *[MOVING * (own > DEAD)] * 2])
            else:
                self.input_need[rows] = READS if stage.kind == "logits" else own
            live = stage.receivers.start + np.flatnonzero(self.input_need[rows])
            if len(live):
                np.maximum(self.need, (mask[live] * self.input_need[live, None]).max(axis=0), out=self.need)
            self.rewire(mask, live.tolist())

    def rewire(self, mask: np.ndarray, receivers: Iterable[int]) -> None:
        """Take these live receivers' edges from `mask`. After a removal, the needs are still enough."""
        self.sources.update({r: tuple(np.flatnonzero(mask[r]).tolist()) for r in receivers})
