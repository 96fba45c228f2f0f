"""The model's forward pass, step by step, with a tap at every site.

The model itself supplies the embedding, masks, position signals, norms and weights.
`verify.py` checks that the steps reproduce it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mechx.core.attention import KEY, QUERY, VALUE, Attention, Positions, with_prefix
from mechx.core.batching import pad
from mechx.core.families import FINAL_NORMS, Family
from mechx.core.hooks import Stop, eager_attention, hooked
from mechx.core.kernels import linear
from mechx.core.layout import Layout
from mechx.core.parts import Mlp, Projection, first_of, part, step
from mechx.errors import MechxError

Point = tuple[str, int]  # a kind of site (see sites.KINDS) and its layer
Tap = Callable[[Tensor], Tensor]
Trace = dict[Point, Tensor]
INPUTS = ("q", "k", "v")
PROJECTED = ("projected_q", "projected_k", "projected_v")  # before rotation and any norm of one head
VECTORS = ("query", "key", "value")


@dataclass
class Frame:
    """One batch, ready to run."""

    layout: Layout
    embedding: Tensor  # [1, token, width]
    positions: list[Positions]  # for each layer


class Block:
    def __init__(self, module: nn.Module, family: Family, config: Any, home: torch.device) -> None:
        self.attention = Attention(module, family, config, home)
        self.mlp = Mlp(module, family, config.num_hidden_layers, home)
        self.after_attention, self.after_mlp = (
            step(module, path) for path in family.stream_norms or (None, None)
        )


class Network:
    """Holds views of the weights, so it is made anew for each call."""

    def __init__(self, hf: Any, family: Family, home: torch.device) -> None:
        self.hf, self.family, self.device = hf, family, home
        self.config = hf.config.get_text_config()
        owner, self.modules = find_blocks(hf)
        self.blocks = [Block(module, family, self.config, home) for module in self.modules]
        self.heads: int = self.config.num_attention_heads
        self.parallel: bool = family.parallel or getattr(self.config, "use_parallel_residual", False)
        self.additive = family.stream_norms is None
        self.coupled = family.attention_out_norm is not None
        self.final_norm = first_of(owner, FINAL_NORMS)
        head = hf.get_output_embeddings() or getattr(hf, "score", None)
        self.unembedding = Projection(head, home) if self.additive and self.final_norm and head else None
        self.logit_cap = getattr(self.config, "final_logit_softcapping", None)
        self.logit_scale = 1 / getattr(self.config, "logits_scaling", 1)

    def require_additive(self, what: str) -> None:
        if not self.additive:
            raise MechxError(
                f"{type(self.hf).__name__} normalises its residual stream after each sublayer, so the stream "
                f"is not a sum of parts and {what} cannot be right on it. Use mechx.patch."
            )

    def frame(self, rows: Sequence[Sequence[int]], layout: Layout) -> Frame:
        ids, mask = pad(rows, getattr(self.config, "pad_token_id", None) or 0, self.device)
        seen: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

        def note(*args: Any, **kwargs: Any) -> Tensor:
            seen.append((args, kwargs))
            if len(seen) == len(self.modules):
                raise Stop
            return seen[0][0][0]

        with eager_attention(self.hf), hooked(instead=dict.fromkeys(self.modules, note)):
            self.hf(input_ids=ids, attention_mask=mask, use_cache=False)
        shared: dict[tuple[int, int], Positions] = {}
        positions = []
        for args, kwargs in seen:
            given = (x for x in (kwargs.get("attention_mask"), *args[1:]) if isinstance(x, Tensor))
            causal_mask = next((x for x in given if x.ndim == 4), None)
            key = (id(causal_mask), id(kwargs.get("position_embeddings")))
            if key not in shared:
                shared[key] = self._positions(layout, causal_mask, kwargs)
            positions.append(shared[key])
        return Frame(layout, layout.pack(seen[0][0][0].to(self.device))[None], positions)

    def _positions(self, layout: Layout, mask: Tensor | None, given: Mapping[str, Any]) -> Positions:
        rotary, alibi = given.get("position_embeddings"), given.get("alibi")
        if rotary is None and self.family.rotary == "pairs":  # earlier transformers keep it in the layer
            rotary = part(self.modules[0], self.family.attention).embed_positions[None].chunk(2, dim=-1)
        if rotary is not None:
            rotary = tuple(table.to(self.device)[0, layout.column] for table in rotary)
            if self.family.rotary == "pairs":  # given as (sin, cos), one entry for each pair
                rotary = tuple(table.repeat_interleave(2, dim=-1) for table in reversed(rotary))
        if alibi is not None:
            alibi = alibi.to(self.device).unflatten(0, (-1, self.heads))
        return Positions(layout, mask if mask is None else mask.to(self.device), rotary, alibi)

    def forward(
        self,
        frame: Frame,
        taps: Mapping[Point, Tap] | None = None,
        earlier: Trace | None = None,
        first: int = 0,
        reads_only: bool = True,
    ) -> Tensor:
        """The final stream, before the last norm, as [variant, token, width].

        With the trace of an `earlier` run that had the same fixed tokens, only the moving ones are
        computed. With `first`, the layers below it are taken from that run too.
        """
        taps, layout = taps or {}, frame.layout
        count = layout.total if earlier is None else layout.moving
        if earlier is not None and first:
            stream = earlier["resid_pre", first][:, :count]
        else:
            stream = frame.embedding[:, :count]
            stream = taps["embed", 0](stream) if ("embed", 0) in taps else stream
        for layer in range(first, len(self.blocks)):
            outputs = layout.reads if reads_only and layer == len(self.blocks) - 1 else count
            here = {kind: tap for (kind, at), tap in taps.items() if at == layer}
            prefix = prefix_of(earlier, layer, layout) if earlier else []
            stream = self._block(self.blocks[layer], stream, frame.positions[layer], here, prefix, outputs)
        return stream

    def _block(
        self,
        block: Block,
        stream: Tensor,
        positions: Positions,
        taps: Mapping[str, Tap],
        prefix: list[Tensor],
        outputs: int,
    ) -> Tensor:
        def tap(kind: str, x: Tensor) -> Tensor:
            return taps[kind](x) if kind in taps else x

        attention, heads = block.attention, range(self.heads)
        stream = tap("resid_pre", stream)
        vectors = attention.vectors(stream, positions, [taps.get(kind) for kind in PROJECTED])
        for kind in (QUERY, KEY, VALUE):
            if INPUTS[kind] in taps:
                inputs = taps[INPUTS[kind]](stream.expand(self.heads, -1, -1, -1))
                vectors[kind] = attention.project(kind, inputs, heads, positions)
            vectors[kind] = tap(VECTORS[kind], vectors[kind])
            if prefix and kind != QUERY:
                vectors[kind] = with_prefix(vectors[kind], prefix[kind - 1])
        stream, vectors[QUERY] = stream[:, :outputs], vectors[QUERY][..., :outputs, :]
        z = tap("z", attention.attend(vectors, heads, positions, taps.get("pattern")))
        added = attention.output(z)
        if "head" in taps:
            shares = attention.shares(z, heads)
            added = added + (taps["head"](shares) - shares).sum(dim=0)
        middle = tap("resid_mid", block.after_attention(stream + tap("attention", added)))
        neurons = tap("neuron", block.mlp.neurons(tap("mlp_in", stream if self.parallel else middle)))
        return tap("resid_post", block.after_mlp(middle + tap("mlp", block.mlp.output(neurons))))

    def record(
        self, frame: Frame, points: Iterable[Point], taps: Mapping[Point, Tap] | None = None, **how: Any
    ) -> Trace:
        """The values at `points`, after any of `taps`, and the final stream under ("final", 0)."""
        trace: Trace = {}
        given = taps or {}

        def recorder(point: Point) -> Tap:
            def keep(x: Tensor) -> Tensor:
                trace[point] = given[point](x) if point in given else x
                return trace[point]

            return keep

        trace["final", 0] = self.forward(
            frame, {**given, **{point: recorder(point) for point in points}}, **how
        )
        return trace

    def every(self, *kinds: str) -> list[Point]:
        """These kinds of site in every layer."""
        return [
            (kind, layer) for kind in kinds for layer in range(1 if kind == "embed" else len(self.blocks))
        ]

    def logits(self, stream: Tensor, tokens: Tensor | None = None) -> Tensor:
        """What the model makes of a final stream: for the whole vocabulary, or for `tokens` alone."""
        return self.reader(tokens)(stream)

    def reader(self, tokens: Tensor | None) -> Tap:
        """`logits` as a function of the stream, for repeated use."""
        head = self.unembedding
        weight = bias = None
        if head and head.plain:
            weight, bias = (p if p is None or tokens is None else p[tokens] for p in (head.weight, head.bias))

        def read(stream: Tensor) -> Tensor:
            stream = stream.to(self.hf.dtype)
            if head is None:
                logits = self._own_head(stream)
            else:
                normed = self.final_norm(stream).to(self.device)
                logits = head(normed) if weight is None else linear(normed, weight, bias)
                logits = logits if self.logit_scale == 1 else logits * self.logit_scale
                logits = torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits
            return logits if tokens is None or weight is not None else logits[..., tokens]

        return read

    def _own_head(self, stream: Tensor) -> Tensor:
        """Run the model on one-token texts, with each block answering the given stream."""
        rows = stream.reshape(-1, 1, stream.shape[-1])
        with hooked(instead=dict.fromkeys(self.modules, lambda *_, **__: rows)):
            logits = self.hf(input_ids=torch.zeros_like(rows[..., 0], dtype=torch.long)).logits
        return logits.to(self.device).reshape(*stream.shape[:-1], -1)


def prefix_of(trace: Trace, layer: int, layout: Layout) -> list[Tensor]:
    """The keys and values of the fixed tokens, if there are any."""
    kinds = ("key", "value") if layout.moving < layout.total else ()
    return [trace[kind, layer][..., layout.moving :, :] for kind in kinds]


def find_blocks(hf: Any) -> tuple[nn.Module, list[nn.Module]]:
    """The transformer blocks, and the module that holds them."""
    layers = hf.config.get_text_config().num_hidden_layers
    for owner in hf.get_decoder().modules() if hf.can_generate() else hf.modules():
        for child in owner.children():
            if isinstance(child, nn.ModuleList) and len(child) == layers:
                return owner, list(child)
    raise AttributeError(f"no list of {layers} blocks")
