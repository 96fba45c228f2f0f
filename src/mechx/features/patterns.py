"""Attention weights, read from the model's own attention modules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mechx.core.batching import check_finite, memory_budget, wide
from mechx.core.hooks import eager_attention, hooked
from mechx.core.model import Model
from mechx.errors import MechxError
from mechx.features.forward import Query, in_batches, picks_of, read_padded
from mechx.features.prompt import Ids
from mechx.features.steps import Runner

MOST_CPU_BYTES = 8_000_000_000


class Patterns(NamedTuple):
    """One query's weights, with the chosen heads combined."""

    layers: np.ndarray  # [layer, from, to]; of the encoder, if there is one
    reading: np.ndarray  # [layer, read, to]: the positions that give the answer; cross-attention if any
    outputs: list[int] | None  # those positions, or None if they lie in a decoder


class Look(NamedTuple):
    query: Query
    summarise: Callable[[Patterns], np.ndarray]  # runs batch by batch, so that the weights need not be kept
    heads: Sequence[int] | None = None
    combine: str = "mean"


def look(runner: Runner, looks: list[Look]) -> list[tuple[np.ndarray, Ids]]:
    """Each look's summary, and its query's picks. They all choose the same heads."""
    model, queries = runner.model, [item.query for item in looks]
    longest = max(query.length for query in queries)
    per_token = 4 * longest * (model.config.num_hidden_layers + 3 * model.config.num_attention_heads)
    most = MOST_CPU_BYTES if model.device.type == "cpu" else 2 * memory_budget(model.device)
    if per_token * longest > most:
        raise MechxError(
            f"The attention weights of {longest:,} tokens take {per_token * longest / 1e9:.0f} GB, and the "
            f"most is {most / 1e9:.0f} GB. Shorten the text, or use saliency or multilevel."
        )
    found = {}
    for batch in in_batches(runner, queries, "attention", extra_bytes=per_token):
        own, cross, picks = _weights(model, [queries[row] for row in batch], looks[0].heads, looks[0].combine)
        for place, row in enumerate(batch):
            query, size = queries[row], len(queries[row].ids)
            layers, outputs = own[:, place, :size, :size], list(query.positions)
            if model.kind == "classifier":
                outputs = [_pooled_position(model, layers)]
            reading = (own if cross is None else cross)[:, place, outputs, :size]
            patterns = Patterns(layers, reading, outputs if cross is None else None)
            found[row] = looks[row].summarise(patterns), picks[place]
    return [found[row] for row in range(len(looks))]


def _pooled_position(model: Model, layers: np.ndarray) -> int:
    """An encoder classifies from its first position, and a decoder from its last."""
    pooling = getattr(model.config, "classifier_pooling", "cls")
    if model.hf.config.is_encoder_decoder or pooling != "cls":
        raise MechxError(f"{model.name} does not classify from one position, so attention cannot explain it.")
    return 0 if layers[:, 0, 1:].any() else layers.shape[1] - 1


def _weights(
    model: Model, queries: list[Query], heads: Sequence[int] | None, combine: str
) -> tuple[np.ndarray, np.ndarray | None, list[Ids]]:
    """[layer, row, from, to] of the self-attention over the prompt and of any cross-attention; the picks."""
    seen: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        weights = output[-1] if isinstance(output, tuple) else None
        if isinstance(weights, Tensor) and weights.ndim == 4:
            chosen = wide(weights if heads is None else weights[:, list(heads)])
            seen[module] = (chosen.mean(dim=1) if combine == "mean" else chosen.amax(dim=1)).cpu()

    def stack(modules: list[nn.Module]) -> np.ndarray:
        if not modules or not all(module in seen for module in modules):
            raise MechxError(f"{type(model.hf).__name__} does not give its attention weights. Use saliency.")
        return check_finite(torch.stack([seen.pop(module) for module in modules]), "attention").numpy()

    if model.hf.config.is_encoder_decoder:
        own = _attention_modules(model.hf.get_encoder())
        cross = _attention_modules(model.hf.get_decoder())[1::2]  # each layer's second
    else:
        own, cross = _attention_modules(model.hf), []
    if len(own) != model.config.num_hidden_layers:
        raise MechxError(f"Not every layer of {model.name} has attention of its own. Use saliency or shap.")
    with model.session(), eager_attention(model.hf), hooked(after=dict.fromkeys(own + cross, record)):
        values, picks = read_padded(model, queries)
    check_finite(values, "the model's output")
    return stack(own), stack(cross) if cross else None, picks_of(queries, picks)


def _attention_modules(part: nn.Module) -> list[nn.Module]:
    """The innermost modules that are named for attention, in order."""

    def attends(module: nn.Module) -> bool:
        return type(module).__name__.endswith("Attention")

    return [m for m in part.modules() if attends(m) and sum(map(attends, m.modules())) == 1]
