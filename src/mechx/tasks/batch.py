"""Pairs that run together, with the places where their answers are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mechx.core.batching import batches
from mechx.core.layout import Layout
from mechx.core.model import Model
from mechx.tasks.encoding import Encoded, Ids

CPU_TOKENS = 512


@dataclass(frozen=True)
class Candidates:
    """Each is [pair, answer or wrong, alternative, token of it]."""

    read: Tensor
    token: Tensor
    real: Tensor  # False in padding


class Batch:
    """A pair takes one row, or one for each branch where answers of several tokens are fed back in.

    The first `len(path_pair)` reads lie along the pairs' own answers; the very first are one for each pair.
    """

    def __init__(
        self, model: Model, pairs: Sequence[Encoded], numbers: Sequence[int], branches: bool, skip: bool
    ) -> None:
        self.pairs, self.numbers, self.device = pairs, list(numbers), model.device
        self.clean: list[Ids] = []
        self.corrupt: list[Ids] = []
        starts, owners = [], []
        places: dict[tuple[int, Ids], tuple[int, int]] = {}
        for index, pair in enumerate(pairs):
            for fed in _fed(pair, branches):
                for known in range(len(fed) + 1):
                    places.setdefault((index, fed[:known]), (len(self.clean), pair.read + known))
                self.clean.append(pair.clean + fed)
                self.corrupt.append(pair.corrupt + fed)
                starts.append(first_difference(pair) if skip else 0)
                owners.append(index)

        def off_path(key: tuple[int, Ids]) -> bool:
            return key[1] != _path(pairs[key[0]])[: len(key[1])]

        order = sorted(places, key=lambda key: (bool(key[1]), off_path(key)))
        self._reads = {key: read for read, key in enumerate(order)}
        self.layout = Layout(self.clean, self.device, [places[key] for key in order], starts)
        self.path_pair = torch.tensor([key[0] for key in order if not off_path(key)], device=self.device)
        self.token_pair = torch.tensor(owners, device=self.device)[self.layout.row]

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def candidates(self) -> Candidates:
        sides = [(pair.answer, pair.wrong) for pair in self.pairs]
        most = max(len(side) for both in sides for side in both)
        longest = max(len(ids) for both in sides for side in both for ids in side)
        table = np.zeros((3, len(self), 2, most, longest), np.int64)
        for index, both in enumerate(sides):
            for side, alternatives in enumerate(both):
                for alternative, ids in enumerate(alternatives):
                    for step, token in enumerate(ids):
                        table[:, index, side, alternative, step] = self._reads[index, ids[:step]], token, 1
        read, token, real = torch.from_numpy(table).to(self.device)
        return Candidates(read, token, real.bool())


def make_batches(
    model: Model,
    pairs: Sequence[Encoded],
    *,
    branches: bool,
    skip: bool,
    bytes_per_token: int,
    batch_size: int | None,
) -> Iterator[Batch]:
    """`branches` lets every answer be scored. `skip` fixes the tokens before the first difference."""
    lengths = [sum(len(pair.clean) + len(fed) for fed in _fed(pair, branches)) for pair in pairs]
    longest = max(len(pair.clean) for pair in pairs)
    scratch = 16 * (model.config.vocab_size // 4 + model.config.num_attention_heads * longest)
    tokens = model.token_budget(extra_bytes=bytes_per_token + scratch)
    if model.device.type == "cpu":
        tokens = min(tokens, CPU_TOKENS)
    skip = skip and model.causal
    for numbers in batches(lengths, tokens, batch_size):
        yield Batch(model, [pairs[number] for number in numbers], numbers, branches, skip)


def _path(pair: Encoded) -> Ids:
    """The tokens fed back in on the way through the answer, where there is just one."""
    return pair.answer[0][:-1] if len(pair.answer) == 1 else ()


def _fed(pair: Encoded, branches: bool) -> list[Ids]:
    """The fewest continuations that pass through every answer's every step."""
    others = [ids[:-1] for ids in (*pair.answer, *pair.wrong)] if branches else []
    wanted = dict.fromkeys([_path(pair), *others])
    passed = {fed[:known] for fed in wanted for known in range(len(fed))}
    return [fed for fed in wanted if fed not in passed]


def first_difference(pair: Encoded) -> int:
    return next((i for i in range(pair.read) if pair.clean[i] != pair.corrupt[i]), pair.read)
