"""The metric's gradient inside the model, on runs between an ablated and a clean embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.network import Point, Trace
from mechx.tasks.study import Runs

AUTOGRAD_STREAMS = 28  # what a backward pass holds for each token and layer, in widths of the stream
MOST_PATH_STEPS = 4096


def gradients_at(runs: Runs, start: Tensor, cleanness: float, points: Sequence[Point]) -> tuple[Trace, Trace]:
    """Values and gradients at `points` and the final stream, `cleanness` of the way from `start` to clean.

    The gradient is of the metric summed over pairs, signed so that more is better.
    """
    measure, prefix = runs.measure, runs.prefix

    def blend(clean: Tensor) -> Tensor:
        return (
            torch.lerp(wide(start[:, : clean.shape[1]]), wide(clean), cleanness)
            .to(clean.dtype)
            .requires_grad_()
        )

    # A view gives each site a node of its own, apart from the stream that passes it by.
    taps = {point: lambda x: x.view_as(x) for point in points} | {("embed", 0): blend}
    with torch.enable_grad():
        trace = runs.network.record(runs.clean_frame, points, taps, earlier=prefix)
        objective = runs.study.metric.sign * measure(trace["final", 0]).sum()
        gradients = torch.autograd.grad(objective, list(trace.values()), materialize_grads=True)
    return {point: x.detach() for point, x in trace.items()}, dict(zip(trace, gradients, strict=True))
