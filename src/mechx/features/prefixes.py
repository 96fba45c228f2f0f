"""Log-probabilities of many queries. A causal model reads what they begin with in common only once.

Sorted, each query shares with earlier ones only a prefix of the one just before it. So the new tokens of
several queries go through the model as one sequence, under a mask that shows each its own prefix, and the
cache need only hold the path of the last query.
"""

import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from mechx.core.model import Model
from mechx.features.forward import Inputs, Query, in_batches, logit_bytes, per_query, read, read_padded
from mechx.features.steps import Runner
from mechx.features.tail import tail_layers
from mechx.progress import progress_bar

CPU_PACK, GPU_PACK = 256, 4096  # tokens in one sequence; attention's cost grows with its square

LEAST_FOR_TAIL = 1000  # tokens; a smaller job does not repay the trial that finds those layers
LEAST_PREFIX = 8  # tokens; a shorter one is not worth a pass of its own

_packs_rightly: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def log_probs(runner: Runner, queries: list[Query]) -> list[np.ndarray]:
    """The reads of each query."""
    model, distinct = runner.model, sorted(set(queries))
    with model.session():
        tail = tail_layers(model) if sum(query.length for query in distinct) >= LEAST_FOR_TAIL else []
        if len(distinct) > 1 and can_pack(model, max(query.length for query in distinct)):
            order, reads = distinct, list(_read_packed(runner, distinct, tail))
        else:
            order, reads = [], []
            for batch in in_batches(runner, distinct, "masked texts"):
                order += [distinct[row] for row in batch]
                reads.append(read_padded(model, order[-len(batch) :], tail=tail).values)
    found = per_query(order, reads)
    return [found[query] for query in queries]


def can_pack(model: Model, longest: int) -> bool:
    """Whether every layer is plain attention that obeys a given mask and given positions."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    hf = model.hf
    if model.kind != "causal" or not hf._supports_attention_backend:
        return False
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return False
    for layer in DynamicCache(config=hf.config).layers:
        plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        if not plain or getattr(layer, "sliding_window", longest) < longest:
            return False
    if hf not in _packs_rightly:
        trial = [Query((11, 12, 13), (2,), (14,)), Query((11, 15, 16), (2,), (17,))]
        packed = torch.cat(list(_read_packed(Runner(model), trial)))
        slack = max(1e-3, 8 * torch.finfo(model.dtype).eps)
        _packs_rightly[hf] = torch.allclose(
            packed, read_padded(model, trial).values, rtol=slack / 4, atol=slack
        )
    return _packs_rightly[hf]


def _read_packed(
    runner: Runner, queries: Sequence[Query], tail: Sequence[nn.Module] = ()
) -> Iterator[Tensor]:
    model, cache = runner.model, _empty_cache()
    shared = [0, *(_reusable(before, query) for before, query in pairwise(queries))]
    fresh = [query.length - count for query, count in zip(queries, shared, strict=True)]
    most = CPU_PACK if model.device.type == "cpu" else GPU_PACK
    most = min(most, model.token_budget(extra_bytes=logit_bytes(model, queries)))
    path = np.arange(0)  # the cache's slot for each token of the latest query
    with progress_bar("masked texts", sum(fresh), runner.progress) as advance:
        for pack in _packs(fresh, most, runner.batch_size):
            cached, size = shared[pack[0]], sum(fresh[row] for row in pack)
            kept = torch.from_numpy(path[:cached])
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
            path, visible = np.arange(cached), np.zeros((size, cached + size), dtype=bool)
            ids: list[int] = []
            positions: list[int] = []
            places, picks = [], list[int]()
            for row in pack:
                query, start = queries[row], len(ids)
                path = np.concatenate([path[: shared[row]], cached + start + np.arange(fresh[row])])
                visible[start : start + fresh[row], path] = np.tri(fresh[row], len(path), shared[row], bool)
                ids += query.ids[shared[row] :]
                positions += range(shared[row], query.length)
                places += [(0, start + position - shared[row]) for position in query.positions]
                picks += query.picks
            hidden = torch.from_numpy(~visible).to(model.device)[None, None]
            inputs = {
                "input_ids": torch.tensor([ids], device=model.device),
                "position_ids": torch.tensor([positions], device=model.device),
                "attention_mask": hidden.to(model.dtype) * torch.finfo(model.dtype).min,
                **_using(model, cache),
            }
            yield read(model, inputs, places, picks, tail).values
            advance(size)


def _reusable(before: Query, query: Query) -> int:
    """How many tokens they share. A position that is read is run again, as the cache holds no outputs."""
    most = min(len(before.ids), *query.positions)
    return next((place for place in range(most) if before.ids[place] != query.ids[place]), most)


def _packs(sizes: Sequence[int], tokens: int, batch_size: int | None) -> Iterator[range]:
    """Runs of consecutive queries, each of about `tokens` new tokens."""
    start, total = 0, 0
    for row, size in enumerate(sizes):
        if row > start and (total + size / 2 > tokens or row - start == batch_size):
            yield range(start, row)
            start, total = row, 0
        total += size
    yield range(start, len(sizes))


class SharedPrefix:
    """Up to `most` tokens that all the queries start with, such as a chat template's, run only once."""

    def __init__(self, model: Model, queries: Sequence[Query], most: int) -> None:
        self.model, self.length, self.bytes_per_token = model, 0, 0
        length = min(most, *(_reusable(queries[0], query) for query in queries))
        with torch.no_grad():
            if length < LEAST_PREFIX or not can_pack(model, max(query.length for query in queries)):
                return
            self.length, self.cache = length, _empty_cache()
            ids = torch.tensor([queries[0].ids[:length]], device=model.device)
            read(model, {"input_ids": ids, **_using(model, self.cache)}, [(0, 0)], [0])
        each_row = (
            8 * length * model.config.num_hidden_layers * model.config.hidden_size * model.dtype.itemsize
        )
        self.bytes_per_token = each_row // (min(query.length for query in queries) - length)

    def after(self, query: Query) -> Query:
        positions = tuple(position - self.length for position in query.positions)
        return query._replace(ids=query.ids[self.length :], positions=positions)

    def continued(self, inputs: Inputs) -> Inputs:
        """The inputs of a padded batch of what comes after the prefix, with the prefix before each row."""
        if not self.length:
            return inputs
        mask, cache = (
            torch.nn.functional.pad(inputs["attention_mask"], (self.length, 0), value=1),
            _empty_cache(),
        )
        for number, layer in enumerate(self.cache.layers):
            cache.update(*(part.expand(len(mask), -1, -1, -1) for part in (layer.keys, layer.values)), number)
        return {**inputs, "attention_mask": mask, **_using(self.model, cache)}


def _empty_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()


def _using(model: Model, cache: Any) -> Inputs:
    renamed = "cache" in inspect.signature(model.hf.forward).parameters  # in newer transformers
    return {"use_cache": True, "cache" if renamed else "past_key_values": cache}
