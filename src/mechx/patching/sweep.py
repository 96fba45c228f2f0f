"""Which sites a sweep covers, and how its results are laid out."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import torch
from torch import Tensor

from mechx.core.network import Network
from mechx.core.sites import KINDS, Site, parse_site, parts_of
from mechx.errors import MechxError, check_choice
from mechx.tasks.batch import Batch
from mechx.tasks.study import Study

Sweepable = Literal["head", "attention", "mlp", "neuron", "residual", "q", "k", "v", "pattern"]
SWEEPS = {"residual": "resid_pre"} | {
    k: k for k in ("head", "attention", "mlp", "neuron", "q", "k", "v", "pattern")
}
MOST_VALUES = 20_000_000


@dataclass
class Sweep:
    sites: list[Site]  # in the order of the result's values
    axes: list[list[str]]
    cell: str
    positions: int  # 0 if sites are patched whole

    @classmethod
    def of(
        cls, study: Study, what: Sweepable | Sequence[str], layers: Sequence[int] | None, by_position: bool
    ) -> "Sweep":
        if layers is not None and not isinstance(what, str):
            raise MechxError("layers= narrows a kind of site. With a list of sites, name just those wanted.")
        sweep = (
            _of_kind(study.network, what, layers) if isinstance(what, str) else _of_names(study.network, what)
        )
        if by_position:
            sweep.axes.append(_position_labels(study))
            sweep.cell, sweep.positions = sweep.cell + " at {}", len(sweep.axes[-1])
        if (size := prod(map(len, sweep.axes))) > MOST_VALUES:
            raise MechxError(
                f"This sweep has {size:,} values, and the limit is {MOST_VALUES:,}. Pick fewer layers."
            )
        return sweep

    def position_of(self, batch: Batch) -> Tensor:
        """Each token's place on the position axis, where prompts end together; past it for fed answers."""
        lengths = torch.tensor([len(pair.clean) for pair in batch.pairs], device=batch.device)
        return batch.layout.column + self.positions - lengths[batch.token_pair]


def _of_kind(network: Network, what: str, layers: Sequence[int] | None) -> Sweep:
    check_choice("kind of site (for single sites, give a list)", what, SWEEPS)
    kind, every = SWEEPS[what], range(len(network.blocks))
    layers = every if layers is None else layers
    if not isinstance(layers, Sequence) or not layers or not all(layer in every for layer in layers):
        raise MechxError(f"layers must be a list of numbers from 0 to {every[-1]}; got {layers!r}.")
    wholes = [Site(kind, layer) for layer in layers]
    if not (one := KINDS[kind][0]):
        return Sweep(wholes, [[site.name for site in wholes]], "{}", 0)
    if len(counts := {parts_of(site, network) for site in wholes}) > 1:
        raise MechxError(
            "These layers differ in their number of neurons. Sweep them one at a time, with layers=."
        )
    indices, (row, column, *rest) = range(counts.pop()), one.split(".")
    axes = [[row.format(layer=layer) for layer in layers], [column.format(index=index) for index in indices]]
    return Sweep(
        [Site(kind, layer, i) for layer in layers for i in indices], axes, ".".join(["{}", "{}", *rest]), 0
    )


def _of_names(network: Network, names: Sequence[str]) -> Sweep:
    sites = [parse_site(name, network) for name in names]
    if not sites or Site("logits") in sites:
        raise MechxError("Name at least one site to patch, and not the logits themselves.")
    return Sweep(sites, [list(names)], "{}", 0)


def _position_labels(study: Study) -> list[str]:
    longest = max((pair.clean for pair in study.pairs), key=len)
    first = 0 if all(len(pair.clean) == len(longest) for pair in study.pairs) else -len(longest)
    return [f"{first + index}: {token}" for index, token in enumerate(study.model.tokens(longest))]
