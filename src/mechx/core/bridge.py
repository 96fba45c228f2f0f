"""TransformerLens habits: its bridge as a model, and its hook names as sites."""

import copy
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from mechx.core.hooks import borrowed
from mechx.core.loading import load_tokenizer
from mechx.errors import MechxError, unknown

if TYPE_CHECKING:
    from mechx.core.network import Network

# What follows "blocks.L." → the kind of site that holds the same tensor
HOOKS = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "hook_q_input": "q",
    "hook_k_input": "k",
    "hook_v_input": "v",
    "attn.hook_pattern": "pattern",
    "attn.hook_z": "z",
    "attn.hook_result": "head",
    "hook_attn_out": "attention",
    "hook_resid_mid": "resid_mid",
    "hook_mlp_in": "mlp_in",
    "mlp.hook_post": "neuron",
    "hook_mlp_out": "mlp",
    "hook_resid_post": "resid_post",
    "hook_out": "resid_post",
}


def hooks_of(network: "Network") -> dict[str, str]:
    """The hooks that mean exactly what one of our sites means in this model."""
    config, attention = network.config, network.blocks[0].attention
    rotary = any(getattr(config, name, None) for name in ("rope_parameters", "rotary_dim"))
    hooks = dict(HOOKS, **{"attn.hook_v": "value"})
    if rotary:
        hooks |= {"attn.hook_rot_q": "query", "attn.hook_rot_k": "key"}
    else:
        hooks |= {"attn.hook_q": "query", "attn.hook_k": "key"}
    differing: set[str] = set()
    if (getattr(config, "num_key_value_heads", None) or network.heads) != network.heads:
        differing |= {"k", "v", "key", "value"}  # ours have an entry for each query head
    if attention.coupled or attention.multiplier != 1:
        differing.add("head")  # ours include the norm or the factor that follows
    if network.parallel:
        differing.add("resid_mid")
    if not network.additive:
        differing |= {"attention", "mlp", "resid_mid", "mlp_in"}
    return {hook: kind for hook, kind in hooks.items() if kind not in differing}


def hook_point(name: object, network: "Network") -> tuple[str, int] | None:
    """The kind and the layer of a hook name; None for a name of any other style."""
    if not isinstance(name, str) or "hook_" not in name:
        return None
    hooks = hooks_of(network)
    match = re.fullmatch(r"blocks\.([0-9]{1,9})\.(.+)", name)
    if match and match[2] in hooks:
        return hooks[match[2]], int(match[1])
    layer = match[1] if match else 0
    error = unknown("hook", name, [f"blocks.{layer}.{hook}" for hook in hooks])
    raise MechxError(f"{error} These are the hooks for which mechx has the same tensor in this model.")


def is_bridge(model: object) -> bool:
    return any(cls.__name__ == "TransformerBridge" for cls in type(model).__mro__)


def unbridged(bridge: Any) -> nn.Module:
    """A plain `transformers` model on the bridge's own tensors; the one that it wraps is rewired."""
    problem = (
        "This TransformerBridge does not compute what a plain transformers model on its weights does. "
        "Use one without compatibility mode or active hooks, or give mechx the model's name."
    )
    try:
        wrapped = bridge.original_model
        tensors = [
            *wrapped.named_parameters(remove_duplicate=False),
            *wrapped.named_buffers(remove_duplicate=False),
        ]
        theirs = {name.replace("._original_component", ""): tensor for name, tensor in tensors}
        config = copy.deepcopy(wrapped.config)
        config.output_attentions = False  # which the bridge turns on
        with torch.device("meta"):
            plain = type(wrapped)(config)
        for name, _ in [*plain.named_parameters(remove_duplicate=False), *plain.named_buffers()]:
            owner, _, attribute = name.rpartition(".")
            setattr(plain.get_submodule(owner), attribute, theirs[name])
        ids = torch.arange(3, 9, device=plain.device)[None]
        with borrowed(wrapped), torch.no_grad():
            ours, expected = (hf(input_ids=ids).logits.float() for hf in (plain.eval(), wrapped))
    except (AttributeError, KeyError, TypeError, RuntimeError, ValueError) as error:
        raise MechxError(f"{problem} ({type(error).__name__}: {error})") from error
    if (
        not (ours - expected).abs().max()
        <= max(1e-3, 8 * torch.finfo(plain.dtype).eps) * expected.abs().max()
    ):
        raise MechxError(problem)
    return plain


def own_tokenizer(bridge: Any, hub: dict[str, Any]) -> Any:
    """The tokenizer as it was saved, because TransformerLens sets its copy to add a start token."""
    if name := getattr(bridge.tokenizer, "name_or_path", None):
        saved = load_tokenizer(name, hub)
        if len(saved) == len(bridge.tokenizer):
            return saved
    return bridge.tokenizer
