"""Path patching: what a sender does through its direct edges to chosen receivers."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from mechx.core.batching import MOST_VARIANTS
from mechx.core.model import Model
from mechx.core.network import INPUTS, Network, Point, Tap
from mechx.core.scores import Scores
from mechx.core.sites import Site, parse_site
from mechx.errors import MechxError
from mechx.patching.sweep import Sweep
from mechx.patching.transplant import Direction, Transplant, cheapest
from mechx.progress import progress_bar
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.tally import Tally
from mechx.tasks.task import Task

RECEIVERS = {"head": INPUTS, "attention": INPUTS, "mlp": ("mlp_in",)} | {
    k: (k,) for k in (*INPUTS, "mlp_in", "logits")
}


def path_patch(
    model: Model,
    task: Task,
    senders: Literal["head", "attention", "mlp"] | Sequence[str] = "head",
    *,
    receivers: str | Sequence[str] = "logits",
    metric: MetricLike = "logit_diff",
    direction: Direction = "corrupt",
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """For each sender, patch what all the `receivers` hear from it, and let the change run on.

    A receiver is "logits", an MLP, a head, or one input of a head, such as "a9.h9.q".
    """
    study = Study(model, task, metric, batch_size=batch_size)
    network, tally = study.network, Tally()
    network.require_additive("path patching")
    sweep = Sweep.of(study, senders, None, by_position=False)
    receivers = [receivers] if isinstance(receivers, str) else list(receivers)
    inputs = _inputs(network, receivers)
    for site in sweep.sites:
        if site.kind not in ("embed", "head", "attention", "mlp"):
            raise MechxError(
                f"{site.name} is not a sender. Senders are the embedding, heads, attention layers and MLPs."
            )
    heard = [
        row for row, site in enumerate(sweep.sites) if any(_feeds(network, site, point) for point in inputs)
    ]
    points = {cheapest(site, network).point for site in sweep.sites}
    with study.running(), progress_bar("Path patching", len(heard) * len(task), progress) as advance:
        for batch in study.batches(streams=8 + 2 * network.heads * network.coupled):
            transplant = Transplant(study, batch, direction, points)
            at_once = transplant.at_once if set(inputs) != {("logits", 0)} else MOST_VARIANTS
            effects = torch.zeros(len(sweep.sites), len(batch), device=batch.device).double()
            for start in range(0, len(heard), at_once):
                rows = heard[start : start + at_once]
                sites = [sweep.sites[row] for row in rows]
                taps = {point: _adding(transplant, sites, point, heads) for point, heads in inputs.items()}
                at_logits = taps.pop(("logits", 0), lambda x: x)
                effects[rows] = transplant.effects(at_logits(transplant.final(taps))).double()
                advance(len(rows) * len(batch))
            tally.add(effects)
    options = {"senders": senders, "receivers": receivers, "direction": direction}
    return tally.scores(study, "path_patch", sweep.axes, options, cell=sweep.cell)


def _inputs(network: Network, receivers: Sequence[str]) -> dict[Point, set[int]]:
    """The inputs that are patched, and of which heads."""
    inputs: dict[Point, set[int]] = {}
    for name in receivers:
        site = parse_site(name, network)
        if site.kind not in RECEIVERS:
            raise MechxError(f"{name} is not a receiver. Name the logits, an MLP, a head, or its q, k or v.")
        heads = range(network.heads) if site.index is None else [site.index]
        for kind in RECEIVERS[site.kind]:
            inputs.setdefault((kind, site.layer), set()).update(heads)
    if not inputs:
        raise MechxError("Name at least one receiver.")
    return inputs


def _feeds(network: Network, sender: Site, receiver: Point) -> bool:
    kind, layer = receiver
    own_mlp = kind == "mlp_in" and sender.kind != "mlp" and not network.parallel
    return kind == "logits" or sender.kind == "embed" or sender.layer < layer + own_mlp


def _adding(transplant: Transplant, senders: Sequence[Site], receiver: Point, heads: set[int]) -> Tap:
    """One variant for each sender."""

    def gap(sender: Site, x: Tensor) -> Tensor:
        feeds = _feeds(transplant.network, sender, receiver)
        return transplant.written(sender, x.shape[-2]) if feeds else x.new_zeros(x.shape[-2:])

    def tap(x: Tensor) -> Tensor:
        gaps = torch.stack([gap(sender, x) for sender in senders])
        if receiver[0] not in INPUTS:
            return x + gaps
        return torch.stack([own + gaps * (head in heads) for head, own in enumerate(x)])

    return tap
