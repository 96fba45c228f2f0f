"""What a sender writes where its edge is left out: its output on the corrupt prompt, a mean, or zero."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.network import Point, Tap, Trace
from mechx.errors import check_choice
from mechx.tasks.batch import Batch
from mechx.tasks.study import Runs, Study

AblationName = Literal["corrupt", "mean", "zero"]


class Ablation:
    """Gives each batch the run in which every sender is ablated. Use it while the study is running.

    `split` lists the layers whose neurons are ablated one by one.
    """

    def __init__(self, study: Study, kind: AblationName, split: Iterable[int] = ()) -> None:
        check_choice("ablation", kind, ("corrupt", "mean", "zero"))
        self.study, self.kind, network = study, kind, study.network
        heads = [
            ("head" if block.attention.coupled else "z", layer) for layer, block in enumerate(network.blocks)
        ]
        self.senders: list[Point] = [*network.every("embed", "mlp"), *heads]
        self.split = list(split)
        self.outputs = [*self.senders, *(("neuron", layer) for layer in self.split)]
        self._kept = [*self.outputs, *network.every("resid_pre", "resid_mid")]
        self._means = self._mean_by_position() if kind == "mean" else {}

    def batches(self, streams: int, batch_size: int | None = None) -> Iterable[Batch]:
        return self.study.batches(streams, skip=self.kind == "corrupt", batch_size=batch_size)

    def runs(self, batch: Batch, clean: Iterable[Point] = ()) -> tuple[Runs, Trace]:
        """The batch's own runs, and the ablated one."""
        if self.kind == "corrupt":
            runs = Runs(self.study, batch, self._kept, clean)
            return runs, runs.corrupt
        runs = Runs(self.study, batch, (), clean)

        def replace(point: Point) -> Tap:
            if self.kind == "zero":
                return torch.zeros_like
            return lambda x: self._means[point][..., batch.layout.column[: x.shape[-2]], :].to(x.dtype)

        taps = {point: replace(point) for point in self.outputs}
        return runs, self.study.network.record(runs.clean_frame, self._kept, taps)

    def _mean_by_position(self) -> dict[Point, Tensor]:
        """Over the corrupt prompts that reach each position. A pair counts once, whatever its rows."""
        network, sums = self.study.network, {}
        longest = max(len(p.clean) + max(map(len, p.answer + p.wrong), default=0) for p in self.study.pairs)
        counts = torch.zeros(longest, device=network.device)
        for batch in self.study.batches(streams=8, skip=False):
            column = batch.layout.column
            _, place, rows = (batch.token_pair * longest + column).unique(
                return_inverse=True, return_counts=True
            )
            weight = 1 / rows[place]
            counts.index_add_(0, column, weight)
            trace = network.record(network.frame(batch.corrupt, batch.layout), self.outputs, reads_only=False)
            for point in self.outputs:
                x = wide(trace[point]) * weight[:, None]
                if point not in sums:
                    sums[point] = x.new_zeros(*x.shape[:-2], longest, x.shape[-1])
                sums[point].index_add_(-2, column, x)
        return {point: total / counts.clamp_min(1)[:, None] for point, total in sums.items()}
