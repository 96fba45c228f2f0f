"""The engine: every example's own gradient, from one forward and backward pass over a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from mechx.core.batching import batches, wide
from mechx.core.hooks import hooked
from mechx.core.model import Model, can_pad
from mechx.errors import check_count
from mechx.training.examples import UNSCORED, Example
from mechx.training.losses import forward
from mechx.training.matrices import Dense, Factored, Gradient
from mechx.training.parameters import Choice, Layer, Stream, choose_layers
from mechx.training.rounding import own_rounding


@dataclass
class Batch:
    rows: list[int]  # the examples' numbers
    lengths: dict[Stream, list[int]]
    layers: list[Layer]
    gradients: list[Tensor]  # at each layer's output, or of the parameter itself
    inputs: dict[nn.Module, Tensor]

    def __iter__(self) -> Iterator[Gradient]:
        """The gradient of each layer in turn, in at least fp32."""
        for layer, gradient in zip(self.layers, self.gradients, strict=True):
            if layer.module is None:
                yield Dense(wide(gradient).reshape(1, *layer.shape))
                continue
            lengths = np.array(self.lengths[layer.stream])
            shape = (len(lengths), lengths.max(), -1)
            delta = wide(gradient).reshape(shape)
            inputs = self.inputs[layer.module].to(delta).reshape(shape)
            if layer.has("bias"):
                inputs = nn.functional.pad(
                    inputs if layer.has("weight") else inputs[..., :0], (0, 1), value=1
                )
            real = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
            padded = lengths.min() < lengths.max()
            yield Factored(delta, inputs, torch.from_numpy(real) if padded else None)


class Engine:
    def __init__(self, model: Model, parameters: Choice = "blocks", batch_size: int | None = None) -> None:
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.model, self.layers = model, choose_layers(model, parameters)
        self.dtype = torch.promote_types(model.dtype, torch.float32)  # of the gradients that it gives
        # Autograd sums a parameter's gradient over the batch, so those that it supplies need batches of one.
        alone = not can_pad(model) or any(layer.module is None for layer in self.layers)
        self.batch_size = 1 if alone else batch_size

    @property
    def names(self) -> list[str]:
        return [name for layer in self.layers for name in layer.parameters]

    def run(self, examples: Sequence[Example], sampling_seed: int | None = None) -> Iterator[Batch]:
        """Batches of all examples that have a loss. With a seed, labels are sampled from the model."""
        scored = [row for row, example in enumerate(examples) if example.has_loss]
        held = sum(sum(layer.shape) for layer in self.layers if layer.module)
        held += 0 if self.model.kind == "classifier" else 2 * self.model.config.vocab_size
        tokens = self.model.token_budget(gradients=True, extra_bytes=4 * held)
        for batch in batches([len(examples[row]) for row in scored], tokens, self.batch_size, tight=True):
            rows = [scored[place] for place in batch]
            draws = None if sampling_seed is None else _draws(examples, rows, sampling_seed)
            yield self._backward(rows, [examples[row] for row in rows], draws)

    def one(self, example: Example) -> list[Gradient]:
        return list(self._backward([0], [example], None))

    def _backward(self, rows: list[int], examples: list[Example], draws: Tensor | None) -> Batch:
        inputs: dict[nn.Module, Tensor] = {}
        edges: dict[nn.Module, Any] = {}

        def tap(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            # The model may change the output in place, which a leaf forbids and a view would hide from us.
            if not output.requires_grad:
                output = output.detach().requires_grad_().clone()
            elif output._is_view():
                output = output.clone()
            inputs[module], edges[module] = args[0].detach(), get_gradient_edge(output)
            return output

        taps = {layer.module: tap for layer in self.layers if layer.module}
        with (
            self.model.session(gradients=True),
            hooked(taps, instead=own_rounding(self.model)),
        ):
            whole = [layer for layer in self.layers if layer.module is None]
            leaves = {layer.name: layer.parameters[layer.name].detach().requires_grad_() for layer in whole}
            outputs = forward(self.model, examples, leaves)
            targets = [edges[layer.module] if layer.module else leaves[layer.name] for layer in self.layers]
            start = get_gradient_edge(outputs.logits)
            found = torch.autograd.grad([start], targets, [outputs.take_gradient(draws)], allow_unused=True)
        gradients = [  # an expert that no token was sent to has none
            torch.zeros_like(leaves[layer.name]) if gradient is None else gradient
            for layer, gradient in zip(self.layers, found, strict=True)
        ]
        lengths: dict[Stream, list[int]] = {
            "input": [len(example.ids) for example in examples],
            "answer": [example.answer_length for example in examples],
            "whole": [1] * len(examples),
        }
        return Batch(rows, lengths, self.layers, gradients, inputs)


def _draws(examples: Sequence[Example], rows: list[int], seed: int) -> Tensor:
    """One uniform number for each scored output, the same however the examples are batched."""
    counts = {row: int((examples[row].labels != UNSCORED).sum()) for row in rows}
    draws = [np.random.default_rng([seed, row]).random(count) for row, count in counts.items()]
    return torch.from_numpy(np.concatenate(draws))
