"""One batch's two runs in their roles: the base that is patched, and the donor."""

from collections.abc import Iterable, Mapping
from typing import Literal

from torch import Tensor

from mechx.core.batching import variants_at_once
from mechx.core.network import INPUTS, VECTORS, Network, Point, Tap
from mechx.core.sites import Site
from mechx.errors import check_choice
from mechx.tasks.batch import Batch
from mechx.tasks.study import Runs, Study

Direction = Literal["restore", "corrupt"]


class Transplant:
    def __init__(self, study: Study, batch: Batch, direction: Direction, points: Iterable[Point]) -> None:
        kept = [*points, *study.network.every("resid_pre")]
        self.network, self.runs = study.network, Runs(study, batch, kept, kept)
        runs, restoring = self.runs, is_restoring(direction)
        self.frame = runs.corrupt_frame if restoring else runs.clean_frame
        self.base, self.donor = (runs.corrupt, runs.clean) if restoring else (runs.clean, runs.corrupt)
        self.sign = study.metric.sign * (1 if restoring else -1)
        self._earlier = runs.prefix | {point: self.base[point] for point in study.network.every("resid_pre")}
        self._unpatched = runs.measure(self.base["final", 0])
        width, heads = study.model.config.hidden_size, self.network.heads
        held = 4 * (32 * width + 4 * heads * (width + batch.layout.shape[1]))
        self.at_once = variants_at_once(batch.device, batch.layout.moving, held)

    def written(self, sender: Site, tokens: int) -> Tensor:
        """What a sender adds to the stream at the first `tokens`, donor less base, as [token, width]."""
        kept = cheapest(sender, self.network)
        which = slice(None) if kept.index is None else slice(kept.index, kept.index + 1)
        gap = self.donor[kept.point][which, ..., :tokens, :] - self.base[kept.point][which, ..., :tokens, :]
        if kept.kind == "z":
            attention = self.network.blocks[kept.layer].attention
            gap = attention.shares(gap, range(attention.heads)[which])
        return gap.flatten(0, -3).sum(dim=0)

    def final(self, taps: Mapping[Point, Tap]) -> Tensor:
        """No layer below the first tap is run."""
        if not taps:
            return self.base["final", 0]
        return self.network.forward(self.frame, taps, self._earlier, first=min(layer for _, layer in taps))

    def effects(self, final: Tensor) -> Tensor:
        """[variant, pair], positive where the clean value supports the behaviour."""
        return self.sign * (self.runs.measure(final) - self._unpatched)


def is_restoring(direction: Direction) -> bool:
    check_choice("direction", direction, ("restore", "corrupt"))
    return direction == "restore"


def cheapest(site: Site, network: Network) -> Site:
    """The narrowest site whose patch has the same effect."""
    if site.kind in INPUTS:
        return Site(VECTORS[INPUTS.index(site.kind)], site.layer, site.index)
    return Site("z", site.layer, site.index) if site.kind == "head" and not network.coupled else site
