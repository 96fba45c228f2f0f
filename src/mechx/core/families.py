"""All that differs between model families: where a block keeps its parts.

A model is matched by these paths, not by its name, and is accepted only if the parts reproduce it.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    """Paths are relative to one block."""

    attention: str
    qkv: tuple[str, ...]  # within the attention module: three projections, or a fused one
    out: str
    up: str
    down: str
    activation: str
    attention_norm: str | None = None  # before the sublayer
    mlp_norm: str | None = None
    attention_out_norm: str | None = None  # after it, before its output joins the stream
    mlp_out_norm: str | None = None
    stream_norms: tuple[str, str] | None = None  # on the stream itself, after each sublayer
    gate: str | None = None  # the same as `up` where the two are fused
    fused_by_head: bool = False  # a fused projection is ordered q k v q k v …, not q q … k k … v v …
    parallel: bool = False  # also read from the config's use_parallel_residual
    rotary: Literal["halves", "pairs"] = "halves"


LLAMA = Family(
    attention="self_attn",
    qkv=("q_proj", "k_proj", "v_proj"),
    out="self_attn.o_proj",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    activation="mlp.act_fn",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
)
GPT2 = Family("attn", ("c_attn",), "attn.c_proj", "mlp.c_fc", "mlp.c_proj", "mlp.act", "ln_1", "ln_2")
NEOX = replace(
    LLAMA,
    attention="attention",
    qkv=("query_key_value",),
    fused_by_head=True,
    out="attention.dense",
    gate=None,
    up="mlp.dense_h_to_4h",
    down="mlp.dense_4h_to_h",
    activation="mlp.act",
)
OUT_NORMS = replace(
    LLAMA, attention_out_norm="post_attention_layernorm", mlp_out_norm="post_feedforward_layernorm"
)
OPT = Family("self_attn", LLAMA.qkv, "self_attn.out_proj", "fc1", "fc2", "activation_fn")

FAMILIES = {
    "GPT-2": GPT2,
    "GPT-NeoX": NEOX,
    "Gemma 2": replace(OUT_NORMS, mlp_norm="pre_feedforward_layernorm"),
    "Llama": LLAMA,
    "OLMo 2": replace(OUT_NORMS, attention_norm=None, mlp_norm=None),
    "Phi": replace(
        LLAMA,
        out="self_attn.dense",
        gate=None,
        up="mlp.fc1",
        down="mlp.fc2",
        activation="mlp.activation_fn",
        mlp_norm="input_layernorm",
        parallel=True,
    ),
    "Phi-3": replace(
        LLAMA,
        qkv=("qkv_proj",),
        gate="mlp.gate_up_proj",
        up="mlp.gate_up_proj",
        activation="mlp.activation_fn",
    ),
    "GPT-J": replace(
        GPT2,
        qkv=LLAMA.qkv,
        out="attn.out_proj",
        up="mlp.fc_in",
        down="mlp.fc_out",
        mlp_norm="ln_1",
        parallel=True,
        rotary="pairs",
    ),
    "OPT": replace(OPT, attention_norm="self_attn_layer_norm", mlp_norm="final_layer_norm"),
    "OPT-350m": replace(OPT, stream_norms=("self_attn_layer_norm", "final_layer_norm")),
    "BLOOM": replace(
        NEOX, attention="self_attention", out="self_attention.dense", activation="mlp.gelu_impl"
    ),
    "BERT": Family(
        attention="attention.self",
        qkv=("query", "key", "value"),
        out="attention.output.dense",
        up="intermediate.dense",
        down="output.dense",
        activation="intermediate.intermediate_act_fn",
        stream_norms=("attention.output.LayerNorm", "output.LayerNorm"),
    ),
    "DistilBERT": Family(
        attention="attention",
        qkv=("q_lin", "k_lin", "v_lin"),
        out="attention.out_lin",
        up="ffn.lin1",
        down="ffn.lin2",
        activation="ffn.activation",
        stream_norms=("sa_layer_norm", "output_layer_norm"),
    ),
}

# Optional parts, found by name in any family.
QUERY_NORMS = ("q_norm", "q_layernorm")
KEY_NORMS = ("k_norm", "k_layernorm")
FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")
EXPERT_BLOCKS = ("mlp", "block_sparse_moe")
