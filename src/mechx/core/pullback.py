"""The gradient at each head's own copy of the stream, kept in factors.

Written out, a layer's are 3 × heads times the size of the stream. But a norm's Jacobian is diagonal, less a
direction that all heads share, so each is a head-sized vector times fixed weights, less those directions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mechx.core.attention import Attention
from mechx.core.batching import wide
from mechx.core.kernels import linear
from mechx.core.norms import Norm


class Shared(NamedTuple):
    amounts: Tensor  # [input, token], where the inputs are every q, then every k, then every v
    direction: Tensor  # [token, width]


class Pullback:
    def __init__(self, attention: Attention, stream: Tensor) -> None:
        """`stream` gives the width, dtype and device."""
        self.attention, origin = attention, stream.new_zeros(1, stream.shape[-1])
        self.norm = Norm(attention.norm, origin) if attention.family.attention_norm else None
        at_origin = attention.projected(origin)
        self.spanning = {
            kind: Norm(norm, at_origin[kind].flatten(-2)) for kind, norm in attention.spanning_norms.items()
        }
        self.at_origin = torch.cat([attention.by_head(x) for x in at_origin])

    def weights(self) -> Tensor:
        """[input, head width, width]"""
        weights = wide(torch.cat([self.attention.repeated(w) for w, _ in self.attention.head_weights]))
        return self.norm.centred(weights.mul_(self.norm.gain)) if self.norm else weights

    def factors(
        self, stream: Tensor, values: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> tuple[Tensor, list[Shared]]:
        """The gradients are `own @ weights()`, less each shared direction times its amounts.

        `values` and `gradients` are at the tap of `Attention.vectors`, each [head, token, head width].
        """
        attention, own, shared = self.attention, wide(torch.stack(list(gradients))), []
        if self.spanning:
            projected = attention.projected(stream)
            values = [attention.by_head(x) for x in projected]
        for kind, norm in self.spanning.items():
            shape, weight = projected[kind].shape, wide(attention.head_weights[kind][0].flatten(0, 1))
            scale, unit = norm.at(projected[kind].flatten(-2))
            own[kind] *= attention.by_head((norm.gain * scale).view(shape))
            for direction in [unit, *[torch.ones_like(unit) / unit.shape[-1] ** 0.5] * norm.centres]:
                amounts = own.new_zeros(own.shape[:-1])
                amounts[kind] = (own[kind] * attention.by_head(direction.view(shape))).sum(dim=-1)
                shared.append(Shared(amounts.flatten(0, 1), linear(direction, weight.T)))
        own = own.flatten(0, 1)
        if self.norm is None:
            return own, shared
        scale, unit = self.norm.at(stream)
        for _, direction in shared:
            direction.copy_(self.norm.centred(direction * self.norm.gain) * scale)
            direction -= unit * (unit * direction).sum(dim=-1, keepdim=True)
        own *= scale
        # What the projections make of `unit` is already known: it is how far they are from the origin's.
        amounts = (own * (wide(torch.cat(list(values))) - self.at_origin)).sum(dim=-1)
        return own, [*shared, Shared(amounts * stream.shape[-1] ** -0.5, unit)]
