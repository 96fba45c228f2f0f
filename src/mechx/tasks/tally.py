"""Averaging over a task's pairs."""

from typing import Any

import torch
from torch import Tensor

from mechx.core.batching import check_finite
from mechx.core.scores import Scores
from mechx.tasks.study import Study


class Tally:
    """The mean over pairs and its standard error, without keeping each pair."""

    def __init__(self) -> None:
        self.pairs = 0
        self.sums: Tensor | float = 0.0

    def add(self, by_pair: Tensor) -> None:
        """[value, pair]"""
        by_pair = by_pair.cpu().double()
        self.sums = self.sums + torch.stack([by_pair.sum(dim=-1), by_pair.square().sum(dim=-1)])
        self.pairs += by_pair.shape[-1]

    def scores(
        self, study: Study, method: str, axes: list[list[str]], options: dict[str, Any], **more: Any
    ) -> Scores:
        mean, square = check_finite(torch.as_tensor(self.sums) / self.pairs, method).view(2, *map(len, axes))
        errors = (
            ((square - mean**2).clamp_min(0) / (self.pairs - 1)).sqrt().numpy() if self.pairs > 1 else None
        )
        options = {"task": study.task.name, "pairs": self.pairs, "metric": study.metric.name, **options}
        view = "heatmap" if len(axes) > 1 else "bar"
        return Scores(
            mean.numpy(),
            axes[0],
            method,
            study.model.name,
            options,
            axes=axes[1:],
            errors=errors,
            view=view,
            **more,
        )
