"""The model as a graph: who writes to the residual stream, who reads it, and the edges between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mechx.errors import MechxError, check_choice, check_count, unknown

Granularity = Literal["layer", "head", "qkv"]
MOST_EDGES = 60_000_000


@dataclass(frozen=True)
class Graph:
    """Senders and receivers in the order that the model computes them.

    A receiver is fed by the first `reach[receiver]` senders. A set of edges is a
    [receiver, sender] matrix, or a vector in the order of `edges`.
    """

    layers: int
    heads: int
    parallel: bool = False  # whether a layer's MLP reads the stream before its own heads write to it
    granularity: Granularity = "qkv"

    def __post_init__(self) -> None:
        check_choice("granularity", self.granularity, ("layer", "head", "qkv"))
        check_count("layers", self.layers)
        check_count("heads", self.heads)
        per_layer = 1 if self.granularity == "layer" else self.heads
        size = self.layers**2 * (per_layer + 1) * (len(self._inputs) * per_layer + 1) // 2
        if size > MOST_EDGES:
            raise MechxError(
                f"This graph has about {size:,} edges, and the limit is {MOST_EDGES:,}. "
                "Use granularity='head' or 'layer'."
            )

    @property
    def _inputs(self) -> tuple[str, ...]:
        return (".q", ".k", ".v") if self.granularity == "qkv" else ("",)

    def _attention(self, layer: int) -> list[str]:
        return [f"a{layer}"] if self.granularity == "layer" else [f"a{layer}.h{h}" for h in range(self.heads)]

    @cached_property
    def senders(self) -> list[str]:
        return ["embed", *(name for i in range(self.layers) for name in [*self._attention(i), f"m{i}"])]

    @cached_property
    def receivers(self) -> list[str]:
        names = []
        for layer in range(self.layers):
            names += [node + part for part in self._inputs for node in self._attention(layer)] + [f"m{layer}"]
        return [*names, "logits"]

    @cached_property
    def sender_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.senders)}

    @cached_property
    def receiver_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.receivers)}

    @cached_property
    def owner(self) -> np.ndarray:
        """The node that each receiver belongs to, as a sender's index; the logits come after them all."""
        return np.array([self.sender_index.get(node_of(name), len(self.senders)) for name in self.receivers])

    @cached_property
    def reach(self) -> np.ndarray:
        per_layer = len(self._attention(0)) + 1
        layer, place = np.divmod(self.owner - 1, per_layer)
        sees_own_heads = (place == per_layer - 1) & (not self.parallel)
        return np.where(sees_own_heads, self.owner, 1 + layer * per_layer)

    @cached_property
    def full(self) -> np.ndarray:
        """Every edge, as a matrix. Indexing another matrix by it gives the vector."""
        return np.arange(len(self.senders)) < self.reach[:, None]

    @cached_property
    def edges(self) -> list[str]:
        pairs = zip(self.receivers, self.reach, strict=True)
        return [f"{sender}->{receiver}" for receiver, reach in pairs for sender in self.senders[:reach]]

    def __len__(self) -> int:
        return int(self.reach.sum())

    def name(self, receiver: int, sender: int) -> str:
        return f"{self.senders[sender]}->{self.receivers[receiver]}"

    def locate(self, edge: str) -> tuple[int, int]:
        """An edge's receiver and sender."""
        if not isinstance(edge, str) or edge.count("->") != 1:
            raise MechxError(f"{edge!r} is not an edge. Write it as sender->receiver, such as 'm0->logits'.")
        sender, receiver = (end.strip() for end in edge.split("->"))
        if sender not in self.sender_index:
            raise unknown(f"sender in {edge!r}:", sender, self.senders)
        if receiver not in self.receiver_index:
            raise unknown(f"receiver in {edge!r}:", receiver, self.receivers)
        if self.sender_index[sender] >= self.reach[self.receiver_index[receiver]]:
            raise MechxError(
                f"There is no edge {edge!r}: {receiver} does not come after {sender} in this model."
            )
        return self.receiver_index[receiver], self.sender_index[sender]

    def mask(self, edges: Iterable[str]) -> np.ndarray:
        mask = np.zeros_like(self.full)
        for edge in edges:
            mask[self.locate(edge)] = True
        return mask

    def prune(self, mask: np.ndarray) -> np.ndarray:
        """Only the edges on a path from the embedding to the logits."""
        fed = np.zeros(len(self.senders) + 1, bool)
        heard = fed.copy()
        fed[0] = heard[-1] = True
        receivers = np.flatnonzero(mask.any(axis=1))
        for receiver in receivers:
            fed[self.owner[receiver]] |= (mask[receiver] & fed[:-1]).any()
        for receiver in receivers[::-1]:
            if heard[self.owner[receiver]]:
                heard[:-1] |= mask[receiver]
        return mask & fed[:-1] & heard[self.owner, None]

    @cached_property
    def finest(self) -> "Graph":
        """The graph with q, k and v apart. An edge of a coarser one is a group of its edges."""
        return self if self.granularity == "qkv" else Graph(self.layers, self.heads, self.parallel)

    @cached_property
    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """For each receiver and each sender of the finest graph, the one here that it is part of."""
        depth = {"layer": 1, "head": 2, "qkv": 3}[self.granularity]

        def within(names: list[str], index: dict[str, int]) -> np.ndarray:
            return np.array([index[".".join(name.split(".")[:depth])] for name in names])

        finest = self.finest
        return within(finest.receivers, self.receiver_index), within(finest.senders, self.sender_index)

    def refine(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.finest is self else matrix[np.ix_(*self.groups)]

    def coarsen(self, finest: np.ndarray) -> np.ndarray:
        """Sum a matrix of the finest graph over each group."""
        if self.finest is self:
            return finest
        matrix = np.zeros(self.full.shape)
        np.add.at(matrix, np.ix_(*self.groups), finest)
        return matrix


def node_of(receiver: str) -> str:
    """'a9.h6' for 'a9.h6.q'; any other name is its own node."""
    return receiver[:-2] if receiver.endswith((".q", ".k", ".v")) else receiver


def members(group_of: np.ndarray) -> list[list[int]]:
    """The inverse of one of `Graph.groups`."""
    found: list[list[int]] = [[] for _ in range(group_of.max() + 1)]
    for member, group in enumerate(group_of.tolist()):
        found[group].append(member)
    return found
