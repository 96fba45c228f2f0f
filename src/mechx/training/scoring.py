"""Inner products of training gradients with query directions, and their parts by layer and token."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mechx.core.batching import check_finite
from mechx.training.curvature import Curvature, free_bytes
from mechx.training.examples import Example
from mechx.training.gradients import Engine
from mechx.training.matrices import Dense, Gradient, combine, inner, stack
from mechx.training.parameters import Layer
from mechx.training.queries import Query

PAIR_LIMIT = 16_384  # query tokens that are compared with a batch's tokens pair by pair


@dataclass
class Products:
    by_layer: np.ndarray  # [example, query, layer], or one sum in place of the layers
    by_token: list[np.ndarray] | None  # [query, token] for each example

    @classmethod
    def zeros(cls, examples: Sequence[Example], queries: int, layers: int, by_token: bool) -> "Products":
        tokens = [np.zeros((queries, len(example)), np.float32) for example in examples] if by_token else None
        return cls(np.zeros((len(examples), queries, layers)), tokens)

    @property
    def totals(self) -> np.ndarray:
        return self.by_layer.sum(2)


@dataclass
class Scorer:
    """One model's way to score: a whole method, or one checkpoint of TracIn."""

    engine: Engine
    curvatures: list[Curvature] | None = None
    cosine: bool = False
    weight: float = 1.0
    solved: list[Gradient] | None = None  # the directions of all the queries, where they were costly

    def tokens_are_cheap(self, queries: Sequence[Query]) -> bool:
        """Whether splitting every score by token costs about as much as the scores alone."""
        costs = [
            [self._cost(layer, queries, split) for layer in self.engine.layers] for split in (True, False)
        ]
        return sum(costs[0]) <= 1.5 * sum(costs[1])

    def add_to(
        self,
        found: Products,
        queries: Sequence[Query],
        examples: Sequence[Example],
        advance: Callable[..., None],
    ) -> None:
        """One pass over the examples for each group of queries that fits in memory."""
        groups = list(self._groups(queries))
        for group in groups:
            directions = self._directions(queries[group], found.by_token is not None)
            self.add_products(
                found, group, directions, examples, lambda n: advance(n / len(groups), "scores")
            )
            if self.curvatures and len(groups) == 1:
                self.solved = directions

    def add_one(
        self, found: Products, queries: Sequence[Query], place: int, examples: Sequence[Example]
    ) -> None:
        """For one of the queries that were last scored."""
        if self.solved is None:
            directions = self._directions(queries[place : place + 1], found.by_token is not None)
        else:
            directions = [Dense(direction.written_out()[place : place + 1]) for direction in self.solved]
        self.add_products(found, slice(None), directions, examples, lambda _: None)

    def add_products(
        self,
        found: Products,
        group: slice,
        directions: Sequence[Gradient],
        examples: Sequence[Example],
        advance: Callable[[int], None],
    ) -> None:
        device = self.engine.model.device
        for batch in self.engine.run(examples):
            layers, squares = [], []
            streams: dict[str, torch.Tensor] = {}
            for layer, gradient, direction in zip(self.engine.layers, batch, directions, strict=True):
                products = inner(gradient, direction, found.by_token is not None).to(device, torch.float64)
                layers.append(products.sum(1))
                if found.by_token is not None and layer.stream != "whole":
                    streams[layer.stream] = products + streams.get(layer.stream, 0)
                if self.cosine:
                    squares.append(gradient.square_norms().to(device))
            scale = self.weight * (_inverse_norm(squares).cpu().numpy()[:, None, None] if self.cosine else 1)
            parts = scale * check_finite(torch.stack(layers, 2), "the training gradients").cpu().numpy()
            found.by_layer[batch.rows, group] += (
                parts if found.by_layer.shape[2] > 1 else parts.sum(2)[..., None]
            )
            for stream, products in streams.items():
                assert found.by_token is not None
                for row, values in zip(batch.rows, scale * products.cpu().numpy(), strict=True):
                    split = len(examples[row].ids)
                    places = found.by_token[row][
                        group, slice(split) if stream == "input" else slice(split, None)
                    ]
                    places += values[: places.shape[1]].T
            advance(sum(len(examples[row]) for row in batch.rows))

    def _directions(self, queries: Sequence[Query], by_token: bool) -> list[Gradient]:
        """For each layer, what a training gradient is multiplied with."""
        paired = [self._pairs_are_cheaper(layer, queries, by_token) for layer in self.engine.layers]
        columns: list[list[Gradient]] = [[] for _ in self.engine.layers]
        for query in queries:
            gradients = query.gradient(self.engine)
            if self.cosine:
                gradients = unit_length(gradients)
            if self.curvatures:
                gradients = [c.solve(g) for c, g in zip(self.curvatures, gradients, strict=True)]
            for column, gradient, keep in zip(columns, gradients, paired, strict=True):
                column.append(gradient if keep else Dense(gradient.written_out()))
        return [stack(columns.pop(0), keep) for keep in paired]

    def _pair_cost(self, layer: Layer, queries: Sequence[Query]) -> float:
        """Multiplications for each training token, if the queries stay as factors."""
        tokens = len(queries) * max(map(len, queries))
        return (
            np.inf
            if self.curvatures or not layer.module or tokens > PAIR_LIMIT
            else tokens * sum(layer.shape)
        )

    def _cost(self, layer: Layer, queries: Sequence[Query], by_token: bool) -> float:
        passes = len(queries) if by_token else min(len(queries), 1.5 + len(queries) / 64)
        return min(self._pair_cost(layer, queries), passes * layer.shape[0] * layer.shape[1])

    def _pairs_are_cheaper(self, layer: Layer, queries: Sequence[Query], by_token: bool) -> bool:
        return self._pair_cost(layer, queries) == self._cost(layer, queries, by_token)

    def _groups(self, queries: Sequence[Query]) -> Iterator[slice]:
        layers = self.engine.layers
        values = sum(
            min(self._pair_cost(layer, queries) / len(queries), math.prod(layer.shape)) for layer in layers
        )
        size = max(1, int(free_bytes(layers[0].device) / 3 / (4 * values)))
        return (slice(start, start + size) for start in range(0, len(queries), size))


def unit_length(gradients: list[Gradient]) -> list[Gradient]:
    """One example's gradient over all layers, scaled to length one."""
    scale = float(_inverse_norm([gradient.square_norms().cpu() for gradient in gradients]))
    return [combine([gradient], [scale]) for gradient in gradients]


def _inverse_norm(squares: list[torch.Tensor]) -> torch.Tensor:
    total = torch.stack(squares).double().sum(0)
    return torch.where(total > 0, total.rsqrt(), 0)
