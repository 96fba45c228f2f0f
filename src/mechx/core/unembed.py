"""The model's own forward pass, with only the wanted positions going through its output layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mechx.core.hooks import hooked
from mechx.core.model import Model


def narrowed_logits(model: Model, run: Callable[[], Any], rows: Tensor, positions: Tensor) -> Tensor:
    """[place, vocabulary or class] from `run`, which calls `model.hf`."""
    if model.kind == "classifier":
        return run().logits[rows]
    narrowed = []

    def narrow(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return (args[0][rows, positions][None], *args[1:])

    head = model.hf.get_output_embeddings()
    with hooked(before={} if head is None else {head: narrow}):
        logits = run().logits
    return logits.squeeze(0) if narrowed else logits[rows, positions]  # a few heads bypass their module
