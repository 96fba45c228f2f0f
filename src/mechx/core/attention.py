"""One layer's attention, for any subset of its heads, each with inputs of its own.

Tensors are [head, variant, token, width], or the same without the head. Variants are alternative runs
over one layout; a tensor that is the same in all of them has a single one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mechx.core.batching import wide
from mechx.core.families import KEY_NORMS, QUERY_NORMS, Family
from mechx.core.kernels import grouped_linear
from mechx.core.layout import Layout
from mechx.core.parts import Projection, first_of, part, step

QUERY, KEY, VALUE = range(3)


@dataclass
class Positions:
    """What the model itself hands to a block about where its tokens are."""

    layout: Layout
    mask: Tensor | None  # additive, [row, 1, query, key]
    rotary: tuple[Tensor, Tensor] | None  # each [token, width]
    alibi: Tensor | None  # [row, head, 1, key]
    _masks: dict[int, Tensor] = field(default_factory=dict)

    def mask_for(self, queries: int) -> Tensor | None:
        """The mask's rows for the first `queries` tokens, as [row, slot, key]."""
        if self.mask is not None and queries not in self._masks:
            mask = self.mask[:, 0].expand(self.layout.shape[0], -1, -1)
            self._masks[queries] = mask.take_along_dim(self.layout.grid(queries).column[..., None], dim=1)
        return self._masks.get(queries)


class Attention:
    def __init__(self, block: nn.Module, family: Family, config: Any, home: torch.device) -> None:
        module = part(block, family.attention)
        self.family, self.heads = family, config.num_attention_heads
        self.norm = step(block, family.attention_norm)
        self.projections = [Projection(part(module, path), home) for path in family.qkv]
        self.out = Projection(part(block, family.out), home)
        self.width = self.out.inputs // self.heads
        found = {QUERY: first_of(module, QUERY_NORMS), KEY: first_of(module, KEY_NORMS)}
        norms = {kind: norm for kind, norm in found.items() if norm is not None}
        self.head_norms = {kind: norm for kind, norm in norms.items() if norm.weight.numel() == self.width}
        self.spanning_norms = {kind: norm for kind, norm in norms.items() if kind not in self.head_norms}
        self.scale = getattr(module, "scaling", self.width**-0.5)
        self.cap = getattr(module, "attn_logit_softcapping", None)
        self.clip = getattr(config, "clip_qkv", None)
        self.multiplier = getattr(block, "residual_multiplier", 1.0)
        self.out_norm = step(block, family.attention_out_norm)
        # A norm on the heads' sum makes each head's share depend on all the others.
        self.coupled = family.attention_out_norm is not None
        self._epsilon = _epsilon(part(block, family.attention_out_norm)) if family.attention_out_norm else 0

    def projected(self, stream: Tensor) -> Sequence[Tensor]:
        """q, k and v as the projections give them, each [..., head, width]."""
        normed = self.norm(stream)
        return self._split([projection(normed) for projection in self.projections])

    def vectors(
        self, stream: Tensor, positions: Positions, taps: Sequence[Callable[[Tensor], Tensor] | None]
    ) -> list[Tensor]:
        """Every head's query, key and value from one input. `taps` see them where the heads part ways."""
        vectors = []
        for kind, (x, tap) in enumerate(zip(self.projected(stream), taps, strict=True)):
            x = self._norm_across(kind, x)
            x = tap(self.by_head(x)) if tap else x.movedim(-2, 0)
            vectors.append(self.repeated(self._finish(kind, x, positions)))
        return vectors

    def by_head(self, x: Tensor) -> Tensor:
        """[..., head, width] as [head, ..., width], `repeated`."""
        return self.repeated(x.movedim(-2, 0))

    def repeated(self, x: Tensor) -> Tensor:
        """Shared keys or values, once for each head that uses them."""
        return x if len(x) == self.heads else x.repeat_interleave(self.heads // len(x), dim=0)

    def project(self, kind: int, inputs: Tensor, heads: Sequence[int], positions: Positions) -> Tensor:
        """The query, key or value of each of `heads`, each from its own input."""
        weights, biases = self.head_weights[kind]
        shared = [head * len(weights) // self.heads for head in heads]
        normed = self.norm(inputs.to(weights.dtype))
        if kind in self.spanning_norms:
            x = self._norm_across(kind, self.projections[kind](normed).unflatten(-1, (-1, self.width)))
            x = torch.stack([x[index, ..., head, :] for index, head in enumerate(shared)])
        else:
            x = grouped_linear(normed, [weights[head] for head in shared])
            if biases is not None:
                x = x + torch.stack([biases[head] for head in shared])[:, None, None]
        return self._finish(kind, x, positions)

    def attend(
        self,
        vectors: Sequence[Tensor],
        heads: Sequence[int],
        positions: Positions,
        on_pattern: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """z for the tokens that have queries. Keys and values cover the whole layout."""
        layout, queries = positions.layout, vectors[QUERY].shape[-2]
        asking, asked = layout.grid(queries), layout.grid(layout.total).token
        scores = _by_row(vectors[QUERY], asking.token) @ _by_row(vectors[KEY], asked).mT * self.scale
        if self.cap:
            scores = torch.tanh(scores / self.cap) * self.cap
        if positions.alibi is not None:
            scores = scores + torch.stack([positions.alibi[:, head] for head in heads])[:, None]
        if (mask := positions.mask_for(queries)) is not None:
            scores = scores + mask
        pattern = wide(scores).softmax(dim=-1).to(scores.dtype)
        if on_pattern:
            pattern = _by_row(on_pattern(_by_token(pattern, asking.slot)), asking.token)
        return _by_token(pattern @ _by_row(vectors[VALUE], asked), asking.slot)

    def output(self, z: Tensor) -> Tensor:
        """What the layer adds to the stream, bias included."""
        return self._scaled(self.out_norm(self.out(z.movedim(0, -2).flatten(-2))))

    def shares(self, z: Tensor, heads: Sequence[int]) -> Tensor:
        """What each head adds to the stream. A coupled layer needs all its heads."""
        weights = self.out.weight.unflatten(1, (self.heads, -1))
        shares = grouped_linear(z, [weights[:, head] for head in heads])
        if self.coupled:
            shares = wide(shares if self.out.bias is None else shares + self.out.bias / self.heads)
            gain = self.out_norm(z.new_ones(1, shares.shape[-1])) * (1 + self._epsilon) ** 0.5
            size = shares.sum(dim=0).square().mean(dim=-1, keepdim=True)
            shares = (shares * (gain * (size + self._epsilon).rsqrt())).to(z.dtype)
        return self._scaled(shares)

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.multiplier == 1 else x * self.multiplier

    def _split(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The projections' outputs as q, k and v, each [..., head, width]."""
        if self.family.fused_by_head:
            return outputs[0].unflatten(-1, (self.heads, 3, self.width)).unbind(-2)
        by_head = [output.unflatten(-1, (-1, self.width)) for output in outputs]
        if len(by_head) == 3:
            return by_head
        shared = (by_head[0].shape[-2] - self.heads) // 2
        return by_head[0].split([self.heads, shared, shared], dim=-2)

    @cached_property
    def head_weights(self) -> list[tuple[Tensor, Tensor | None]]:
        """For q, k and v: the weights as [head, head width, width], and the biases."""
        weights = [w.permute(1, 2, 0) for w in self._split([p.weight.T for p in self.projections])]
        if all(p.bias is None for p in self.projections):
            return [(weight, None) for weight in weights]
        biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in self.projections]
        return list(zip(weights, self._split(biases), strict=True))

    def _norm_across(self, kind: int, x: Tensor) -> Tensor:
        norm = self.spanning_norms.get(kind)
        return x if norm is None else norm(x.flatten(-2)).to(x.device).reshape(x.shape)

    def _finish(self, kind: int, x: Tensor, positions: Positions) -> Tensor:
        if kind in self.head_norms:
            x = self.head_norms[kind](x).to(x.device)
        if self.clip:
            x = x.clamp(-self.clip, self.clip)
        if kind == VALUE or positions.rotary is None:
            return x
        cos, sin = (table[: x.shape[-2]] for table in positions.rotary)
        turning, still = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if self.family.rotary == "pairs":
            across = torch.stack([-turning[..., 1::2], turning[..., ::2]], dim=-1).flatten(-2)
        else:
            first, second = turning.chunk(2, dim=-1)
            across = torch.cat([-second, first], dim=-1)
        turned = (turning * cos + across * sin).to(x.dtype)
        return torch.cat([turned, still], dim=-1) if still.numel() else turned


def with_prefix(vectors: Tensor, prefix: Tensor) -> Tensor:
    """Keys or values of the moving tokens, followed by those of the fixed ones."""
    return torch.cat([vectors, prefix.expand(*vectors.shape[:-2], -1, -1)], dim=-2)


def _by_row(x: Tensor, token: Tensor) -> Tensor:
    return x.index_select(-2, token.flatten()).unflatten(-2, token.shape)


def _by_token(x: Tensor, slot: Tensor) -> Tensor:
    return x.flatten(-3, -2).index_select(-2, slot)


def _epsilon(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
