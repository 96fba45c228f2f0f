"""Activation patching, and its estimate from one gradient."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.model import Model
from mechx.core.network import Point, Tap
from mechx.core.scores import Scores
from mechx.core.sites import BY_HEAD
from mechx.errors import MechxError, check_count
from mechx.patching.sweep import Sweep, Sweepable
from mechx.patching.transplant import Direction, Transplant, cheapest, is_restoring
from mechx.progress import progress_bar
from mechx.tasks.gradients import AUTOGRAD_STREAMS, gradients_at
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Runs, Study
from mechx.tasks.tally import Tally
from mechx.tasks.task import Task

MOST_PATCHES = 200_000


def patch(
    model: Model,
    task: Task,
    sites: Sweepable | Sequence[str] = "head",
    *,
    metric: MetricLike = "logit_diff",
    direction: Direction = "restore",
    by_position: bool = False,
    layers: Sequence[int] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """Patch each site in turn: every one of a kind, or those in a list.

    "restore" puts the clean value into the corrupt run and reports the metric's gain.
    "corrupt" puts the corrupt value into the clean run and reports its loss.
    """
    study = Study(model, task, metric, batch_size=batch_size)
    sweep, tally = Sweep.of(study, sites, layers, by_position), Tally()
    places = sweep.positions or 1
    if (count := len(sweep.sites) * places) > MOST_PATCHES:
        raise MechxError(
            f"This sweep takes {count:,} runs of the model, and the limit is {MOST_PATCHES:,}. "
            "Pick layers=, or estimate it with attribution_patch and patch the best sites."
        )
    groups = _by_point(study, sweep)
    with study.running(), progress_bar("Patching", len(sweep.sites) * len(task), progress) as advance:
        for batch in study.batches(streams=_streams(study, groups)):
            transplant = Transplant(study, batch, direction, groups)
            position = sweep.position_of(batch)[: batch.layout.moving] * by_position
            moving = [place for place in position.unique().tolist() if place < places]
            effects = torch.zeros(len(sweep.sites), places, len(batch), device=batch.device).double()
            for point, members in groups.items():
                patches = [(row, index, place) for row, index in members for place in moving]
                for start in range(0, len(patches), transplant.at_once):
                    rows, indices, where = (
                        torch.tensor(patches[start : start + transplant.at_once]).to(batch.device).T
                    )
                    tap = _swap(point[0], transplant.donor[point], indices, position == where[:, None])
                    effects[rows, where] = transplant.effects(transplant.final({point: tap})).double()
                    advance(len(rows) * len(batch) / len(moving))
            tally.add(effects.flatten(0, 1))
    options = {"sites": sites, "direction": direction, "by_position": by_position, "layers": layers}
    return tally.scores(study, "patch", sweep.axes, options, cell=sweep.cell)


def attribution_patch(
    model: Model,
    task: Task,
    sites: Sweepable | Sequence[str] = "head",
    *,
    metric: MetricLike = "logit_diff",
    direction: Direction = "restore",
    by_position: bool = False,
    layers: Sequence[int] | None = None,
    steps: int = 1,
    batch_size: int | None = None,
) -> Scores:
    """`patch` to first order: each site's clean less corrupt value, times the gradient on the patched run.

    With more `steps`, the gradient is averaged along the way to the other run's embedding.
    """
    check_count("steps", steps)
    study = Study(model, task, metric, batch_size=batch_size)
    if study.metric.is_kl and direction == "corrupt" and steps == 1:
        raise MechxError("KL has no gradient on the clean run, so every estimate would be 0. Use steps=5.")
    sweep, tally = Sweep.of(study, sites, layers, by_position), Tally()
    groups, places, restoring = _by_point(study, sweep), sweep.positions or 1, is_restoring(direction)
    points = list(groups)
    members = [torch.tensor(group, device=model.device).T for group in groups.values()]
    with study.running():
        for batch in study.batches(streams=2 * _streams(study, groups) + AUTOGRAD_STREAMS):
            runs = Runs(study, batch, points, points, lead="clean" if restoring else "corrupt")
            donor = runs.clean if restoring else runs.corrupt
            # Fed answer tokens fall in a last, spare place.
            bins = (sweep.position_of(batch) * by_position).clamp(max=places) * len(batch) + batch.token_pair
            effects = torch.zeros(len(sweep.sites), (places + 1) * len(batch), device=batch.device).double()
            for step in range(steps):
                cleanness = step / steps if restoring else 1 - step / steps
                values, gradients = gradients_at(runs, runs.corrupt_frame.embedding, cleanness, points)
                if step == 0:  # this is the run that would be patched
                    gaps = {p: wide(donor[p][..., : x.shape[-2], :]) - x for p, x in values.items()}
                for point, (rows, indices) in zip(points, members, strict=True):
                    by_token = _by_part(point[0], gaps[point] * gradients[point])
                    by_bin = by_token.new_zeros(effects.shape[1], by_token.shape[1])
                    effects[rows] += by_bin.index_add_(0, bins[: len(by_token)], by_token).T[indices]
                del values, gradients
            scale = (1 if restoring else -1) / steps
            tally.add(scale * effects.unflatten(1, (places + 1, -1))[:, :places].flatten(0, 1))
    options = {
        "sites": sites,
        "direction": direction,
        "by_position": by_position,
        "layers": layers,
        "steps": steps,
    }
    return tally.scores(study, "attribution_patch", sweep.axes, options, cell=sweep.cell)


def _by_point(study: Study, sweep: Sweep) -> dict[Point, list[tuple[int, int]]]:
    """Each site's row in the result, and its head or neuron (-1 for the whole)."""
    groups = defaultdict(list)
    for row, named in enumerate(sweep.sites):
        site = cheapest(named, study.network)
        groups[site.point].append((row, -1 if site.index is None else site.index))
    return groups


def _streams(study: Study, groups: dict[Point, list[tuple[int, int]]]) -> int:
    widths = {"head": study.network.heads, "neuron": 4}
    return 4 + 2 * sum(widths.get(kind, 1) for kind in {kind for kind, _ in groups})


def _swap(kind: str, donor: Tensor, indices: Tensor, tokens: Tensor) -> Tap:
    """One variant for each of `indices`, which takes the donor's value at its row of `tokens`."""

    def chosen(count: int) -> Tensor:
        return (indices[:, None] == torch.arange(count, device=indices.device)) | (indices[:, None] < 0)

    def tap(x: Tensor) -> Tensor:
        where = tokens[:, : x.shape[-2], None]
        if kind in BY_HEAD:
            where = where & chosen(len(x)).T[..., None, None]
        elif kind == "neuron":
            where = where & chosen(x.shape[-1])[:, None]
        return torch.where(where, donor[..., : x.shape[-2], :], x)

    return tap


def _by_part(kind: str, products: Tensor) -> Tensor:
    """[token, head or neuron], with the whole as a last column."""
    parts = products[0] if kind == "neuron" else products.sum(dim=-1).flatten(0, -2).T
    return torch.cat([parts, parts.sum(dim=1, keepdim=True)], dim=1)
