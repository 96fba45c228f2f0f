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
from torch import Tensor

from mechx.core.model import Model
from mechx.features.forward import Query, in_batches, logit_bytes, per_query, read, read_padded
from mechx.features.steps import Runner
from mechx.progress import progress_bar

CPU_PACK, GPU_PACK = 384, 4096  # tokens in one sequence; attention's cost grows with its square

_packs_rightly: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def log_probs(runner: Runner, queries: list[Query]) -> list[np.ndarray]:
    """The reads of each query."""
    model, distinct = runner.model, sorted(set(queries))
    with model.session():
        if len(distinct) > 1 and can_pack(model, max(query.length for query in distinct)):
            order, reads = distinct, list(_read_packed(runner, distinct))
        else:
            order, reads = [], []
            for batch in in_batches(runner, distinct, "masked texts"):
                order += [distinct[row] for row in batch]
                reads.append(read_padded(model, order[-len(batch) :]))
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
        _packs_rightly[hf] = torch.allclose(packed, read_padded(model, trial), rtol=slack / 4, atol=slack)
    return _packs_rightly[hf]


def _read_packed(runner: Runner, queries: Sequence[Query]) -> Iterator[Tensor]:
    from transformers import DynamicCache

    model, cache = runner.model, DynamicCache()
    keyword = "cache" if "cache" in inspect.signature(model.hf.forward).parameters else "past_key_values"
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
            places, picks = [], []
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
                "use_cache": True,
                keyword: cache,
            }
            yield read(model, inputs, places, picks)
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
