"""The load-time check: which family's parts, if any, add up to this model's own output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.families import FAMILIES, Family
from mechx.core.hooks import borrowed, eager_attention, fast_kernels, hooked
from mechx.core.layout import Layout
from mechx.core.network import Network

PROBE_TOKENS = 8
TOLERANCE, HALF_TOLERANCE = 2e-4, 0.02  # relative; in fp64 too, transformers takes a softmax in fp32
WRONG_PARTS = (AttributeError, TypeError, ValueError, IndexError, RuntimeError)


@dataclass(frozen=True)
class Anatomy:
    family: Family | None = None
    causal: bool = False
    problem: str = ""


def examine(hf: Any, device: torch.device) -> Anatomy:
    if hf.config.is_encoder_decoder:
        return Anatomy(problem="it is an encoder-decoder")
    problem = "its blocks are laid out like no family that mechx knows"
    for name, family in FAMILIES.items():
        try:
            network = Network(hf, family, device)
        except WRONG_PARTS:
            continue
        try:
            # On the same kernels, since some models magnify a difference in rounding.
            with borrowed(hf), fast_kernels(hf), eager_attention(hf), torch.no_grad():
                error, causal = _compare(network)
        except WRONG_PARTS as failure:
            problem = f"it looks like {name}, but does not run like it ({failure})"
            continue
        if error <= (TOLERANCE if hf.dtype.itemsize >= 4 else HALF_TOLERANCE):
            return Anatomy(family, causal)
        problem = f"it looks like {name}, but its parts do not add up to its own output (off by {error:.2g})"
    return Anatomy(problem=problem)


def signature(hf: Any) -> tuple[Any, ...]:
    """Changes when the model has to be examined again: new modules, hooks, device or dtype."""
    modules = [(id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in hf.modules()]
    return hf.dtype, hf.device, modules


def _compare(network: Network) -> tuple[float, bool]:
    """The worst error of any block, given that block's true input, and of the logits."""
    vocabulary = network.hf.get_input_embeddings().weight.shape[0]
    ids = [(7 + 37 * index) % vocabulary for index in range(PROBE_TOKENS)]
    true: list[Tensor] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        true.append((output[0] if isinstance(output, tuple) else output).to(network.device))

    with hooked(after=dict.fromkeys(network.modules, keep)):
        logits = network.hf(input_ids=torch.tensor([ids], device=network.device), use_cache=False).logits
    frame = network.frame([ids], Layout([ids], network.device))
    taps = {("resid_pre", layer + 1): lambda _, x=x: x for layer, x in enumerate(true[:-1])}
    trace = network.record(frame, network.every("resid_post", "z", "attention"), taps, reads_only=False)
    errors = []
    for layer, block in enumerate(network.blocks):
        errors.append(_error(trace["resid_post", layer], true[layer]))
        if block.attention.coupled:
            shares = block.attention.shares(trace["z", layer], range(network.heads))
            errors.append(_error(shares.sum(dim=0), trace["attention", layer]))
    mask = frame.positions[0].mask
    causal = mask is not None and bool(mask[0, 0, 0, -1] < 0)
    read = true[-1] if logits.ndim == 3 else true[-1][:, -1 if causal else 0]
    errors.append(_error(network.logits(read), logits.to(network.device)))
    return float(torch.stack(errors).max()), causal


def _error(ours: Tensor, true: Tensor) -> Tensor:
    return (wide(ours - true).norm(dim=-1) / wide(true).norm(dim=-1).clamp_min(1e-12)).mean()
