"""The gradient of a query's value at its token embeddings, in batches."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechx.core.batching import check_finite, wide
from mechx.core.hooks import hooked
from mechx.core.model import Model
from mechx.features.forward import Query, in_batches, picks_of, read_padded
from mechx.features.prefixes import SharedPrefix
from mechx.features.prompt import Ids
from mechx.features.steps import Runner


class Probe(NamedTuple):
    """A query whose `moving` tokens lie a fraction `alpha` of the way from a baseline to themselves."""

    query: Query
    weights: np.ndarray  # [read, column]
    moving: np.ndarray  # a flag for each token
    alpha: float = 1.0
    baseline: int | None = None  # a token; None is the zero vector


class Slope(NamedTuple):
    value: np.ndarray  # [column]
    tokens: np.ndarray  # [token, column]: the gradient · (embedding − baseline); or [token, column, width]
    picks: Ids = ()


def along_path(runner: Runner, probes: list[Probe]) -> list[Slope]:
    return _slopes(runner, probes, contract=True)


def whole_gradient(runner: Runner, probes: list[Probe]) -> list[Slope]:
    return _slopes(runner, probes, contract=False)


def _slopes(runner: Runner, probes: list[Probe], contract: bool) -> list[Slope]:
    model, found = runner.model, []
    with model.session(gradients=True):
        still = min(int(probe.moving.argmax()) for probe in probes)
        prefix = SharedPrefix(model, [probe.query for probe in probes], still)
        rest = [p._replace(query=prefix.after(p.query), moving=p.moving[prefix.length :]) for p in probes]
        for batch in in_batches(runner, [p.query for p in rest], "gradients", True, prefix.bytes_per_token):
            found.append((batch, *_backward(model, prefix, [rest[row] for row in batch], contract)))
    slopes = {}
    for batch, values, tokens, picks in found:
        values, tokens = check_finite(values, "the model's output").cpu().double(), tokens.cpu()
        picked = picks_of([probes[row].query for row in batch], picks)
        for row, value, slope, own in zip(batch, values.numpy(), tokens.numpy(), picked, strict=True):
            columns = probes[row].weights.shape[1]
            slope = np.concatenate([np.zeros((prefix.length, *slope.shape[1:]), slope.dtype), slope])
            slopes[row] = Slope(value[:columns], slope[: len(probes[row].moving), :columns], own)
    return [slopes[row] for row in range(len(probes))]


def _backward(
    model: Model, prefix: SharedPrefix, probes: list[Probe], contract: bool
) -> tuple[Tensor, Tensor, Tensor]:
    reader = model.hf.get_encoder() if model.kind == "seq2seq" else model.hf
    table = reader.get_input_embeddings()
    baselines = table(torch.tensor([[probe.baseline or 0] for probe in probes], device=model.device))
    baselines = wide(baselines) * _stack([[[probe.baseline is not None]] for probe in probes], baselines)
    seen: dict[str, Tensor] = {}

    def move(_: Any, __: Any, embedded: Tensor) -> Tensor:
        if seen:  # a decoder that shares the table
            return embedded
        seen["direction"] = wide(embedded) - baselines
        moving = _stack([probe.moving[:, None] for probe in probes], baselines) > 0
        alphas = _stack([[[probe.alpha]] for probe in probes], baselines).where(moving, 1)
        seen["point"] = torch.lerp(baselines, wide(embedded), alphas).requires_grad_()
        return seen["point"].to(embedded.dtype, copy=True)

    with hooked(after={table: move}):
        reads, picks = read_padded(model, [probe.query for probe in probes], prefix.continued)
    by_probe = torch.nn.utils.rnn.pad_sequence(
        list(reads.split([len(probe.weights) for probe in probes])), batch_first=True
    )
    values = (by_probe[:, :, None] * _stack([probe.weights for probe in probes], reads)).sum(dim=1)
    columns = []
    for number, total in enumerate(values.sum(dim=0), 1):
        (gradient,) = torch.autograd.grad(total, seen["point"], retain_graph=number < values.shape[1])
        columns.append((gradient * seen["direction"]).sum(dim=-1) if contract else gradient)
    return values.detach(), torch.stack(columns, dim=2), picks


def _stack(matrices: list[Any], like: Tensor) -> Tensor:
    """Matrices of different shapes in one tensor, filled out with zeros."""
    stacked = np.zeros((len(matrices), *np.max([np.shape(matrix) for matrix in matrices], axis=0)))
    for place, matrix in zip(stacked, matrices, strict=True):
        place[: len(matrix), : len(matrix[0])] = matrix
    return torch.from_numpy(stacked).to(like.device, wide(like).dtype)
