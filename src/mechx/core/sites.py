"""Names for the places in a model that can be read, edited and differentiated."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mechx.core.bridge import hook_point
from mechx.errors import MechxError, unknown

if TYPE_CHECKING:
    from mechx.core.network import Network

HEAD_PARTS = ("q", "k", "v", "query", "key", "value", "pattern", "z")
# kind: (the name of one head or neuron, the name of the whole)
KINDS: dict[str, tuple[str | None, str]] = {
    "embed": (None, "embed"),
    "resid_pre": (None, "r{layer}.pre"),
    **{part: (f"a{{layer}}.h{{index}}.{part}", f"a{{layer}}.{part}") for part in HEAD_PARTS},
    "head": ("a{layer}.h{index}", "a{layer}.heads"),
    "attention": (None, "a{layer}"),
    "resid_mid": (None, "r{layer}.mid"),
    "mlp_in": (None, "m{layer}.in"),
    "neuron": ("m{layer}.n{index}", "m{layer}.neurons"),
    "mlp": (None, "m{layer}"),
    "resid_post": (None, "r{layer}.post"),
    "logits": (None, "logits"),
}
BY_HEAD = (*HEAD_PARTS, "head")
_NUMBER = "(?P<{}>0|[1-9][0-9]{{0,8}})"
_PATTERNS = [
    (kind, re.compile(name.replace(".", r"\.").format(**{n: _NUMBER.format(n) for n in ("layer", "index")})))
    for kind, names in KINDS.items()
    for name in names
    if name
]


@dataclass(frozen=True)
class Site:
    kind: str
    layer: int = 0
    index: int | None = None  # one head or neuron

    @property
    def point(self) -> tuple[str, int]:
        return self.kind, self.layer

    @property
    def name(self) -> str:
        one, whole = KINDS[self.kind]
        return (one if one and self.index is not None else whole).format(layer=self.layer, index=self.index)


def parse_site(name: str, network: "Network") -> Site:
    layers = len(network.blocks)
    if point := hook_point(name, network):
        name = Site(*point).name
    for kind, pattern in _PATTERNS:
        if isinstance(name, str) and (match := pattern.fullmatch(name)):
            site = Site(kind, **{key: int(number) for key, number in match.groupdict().items()})
            if site.layer >= layers:
                raise _beyond(name, Site(kind, layers - 1, site.index), f"layers 0 to {layers - 1}")
            count = parts_of(site, network)
            if site.index is not None and site.index >= count:
                plural = "neurons" if kind == "neuron" else "heads"
                raise _beyond(name, Site(kind, site.layer, count - 1), f"{plural} 0 to {count - 1}")
            return site
    numbers = [int(number) for number in re.findall("[0-9]{1,9}", str(name))] + [0, 0]
    near = [
        Site(kind, min(numbers[0], layers - 1), index).name for kind in KINDS for index in (numbers[1], None)
    ]
    raise unknown("site", name, near)


def parts_of(site: Site, network: "Network") -> int:
    """How many heads or neurons there are at a site's place."""
    if site.kind != "neuron":
        return network.heads if site.kind in BY_HEAD else 1
    if not (width := network.blocks[site.layer].mlp.width):
        raise MechxError(f"m{site.layer} is a mixture of experts, which is one node and has no neuron sites.")
    return width


def _beyond(name: str, nearest: Site, extent: str) -> MechxError:
    return MechxError(f"Unknown site {name!r}: this model has {extent}. Did you mean {nearest.name!r}?")
