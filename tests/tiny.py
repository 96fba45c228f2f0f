"""Tiny random models of every family, and a snapshot of everything that a call must leave alone."""

import random
from functools import cache

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import mechx

TEXT = """\
When Mary and John went to the store, John gave a drink to Mary. After Tom and Anna went to the park,
Anna gave a ball to Tom. The war lasted from the year 1732 to 1745. The capital of France is Paris.
This movie was not bad at all, and the ending is wonderful. Ben Dan Kate Paul met at a school."""
VOCABULARY = 400
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SIZED = {"intermediate_size": 24, "max_position_embeddings": 256}
GROUPED = {**SIZED, "num_key_value_heads": 2}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}

DECODERS = {
    "gpt2": ("gpt2", {"n_inner": 24, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True}),
    "neox": ("gpt_neox", SIZED),
    "neox-serial": ("gpt_neox", {**SIZED, "use_parallel_residual": False}),
    "llama": ("llama", GROUPED),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 4}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 16}),
    "gemma2": (
        "gemma2",
        {
            **GROUPED,
            "head_dim": 8,
            "sliding_window": 4,
            "attn_logit_softcapping": 0.1,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **GROUPED,
            "head_dim": 8,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "olmo2": ("olmo2", GROUPED),
    "olmoe": ("olmoe", {**EXPERTS, "num_experts": 4, "clip_qkv": 1.5}),
    "granite": (
        "granite",
        {**GROUPED, "residual_multiplier": 0.6, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
    ),
    "phi": ("phi", SIZED),
    "phi3": ("phi3", GROUPED),
    "gptj": ("gptj", {"rotary_dim": 4, "n_inner": 24, "n_positions": 256}),
    "opt": ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 32, "max_position_embeddings": 256}),
    "bloom": ("bloom", {}),
    "mixtral": ("mixtral", {**EXPERTS, "num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8}),
    "lora": ("llama", GROUPED),
    "unlisted": ("stablelm", GROUPED),
}
MIXTURES = ("mixtral", "qwen3-moe", "olmoe")
ENCODERS = {
    "bert": ("bert", SIZED),
    "bert-classifier": ("bert", SIZED),
    "roberta-classifier": ("roberta", SIZED),
    "distilbert-classifier": ("distilbert", {"hidden_dim": 24}),
}
OTHERS = {"t5": ("t5", {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 1})}


@cache
def tokenizer():
    """Byte-level BPE in which every word of TEXT is one token."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = {"eos_token": "<|endoftext|>", "pad_token": "<pad>", "mask_token": "[MASK]"}
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(specials.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([TEXT], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bpe, **specials)


def tiny_hf(family, seed=0, **overrides):
    """Random weights, biases and norm gains, large enough for every part to matter."""
    model_type, options = {**DECODERS, **ENCODERS, **OTHERS}[family]
    config = tf.AutoConfig.for_model(model_type, **{**SHAPE, **options, **overrides})
    auto = {"bert": tf.AutoModelForMaskedLM, "t5": tf.AutoModelForSeq2SeqLM}.get(
        family, tf.AutoModelForCausalLM
    )
    if family.endswith("classifier"):
        auto = tf.AutoModelForSequenceClassification
    hf = auto.from_config(config, **({"attn_implementation": "eager"} if family == "gemma2" else {}))
    if family == "lora":
        import peft

        hf = peft.get_peft_model(hf, peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in hf.parameters():
            noise = 0.2 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(
                parameter + noise if parameter.ndim == 1 and len(parameter.unique()) == 1 else noise
            )
    return hf.eval()


def tiny_model(family="gpt2", seed=0, **overrides):
    return mechx.Model(tiny_hf(family, seed, **overrides), tokenizer())


@cache
def pretrained(name):
    """A hub model, loaded once for the whole test run."""
    return mechx.Model(name, device="cpu")


def snapshot(model):
    modules = [
        (
            name,
            m.training,
            list(m._forward_hooks),
            list(m._forward_pre_hooks),
            list(m._backward_hooks),
            vars(m).get("forward"),
        )
        for name, m in model.hf.named_modules()
    ]
    parameters = [
        (name, p.requires_grad, p.grad is None, p.detach().sum().item())
        for name, p in model.hf.named_parameters()
    ]
    words = model.tokenizer
    return (
        modules,
        parameters,
        model.hf.config._attn_implementation,
        words.pad_token,
        words.padding_side,
        len(words),
    )


def tiny_task(n=4, uneven=False, seed=0):
    """IOI-like pairs in the tiny tokenizer's words. Uneven ones differ in length and where they diverge."""
    rng, pairs = random.Random(seed), []
    for index in range(n):
        a, b, c, d = rng.sample([" Mary", " John", " Tom", " Anna", " Ben", " Dan", " Kate", " Paul"], 4)
        start = "When" + " the" * (index % 3 if uneven else 0)
        end = " gave" + " a" * (index % 2 if uneven else 0) + " to"
        pairs.append(
            {
                "clean": f"{start}{a} and{b},{b}{end}",
                "corrupt": f"{start}{c} and{d},{a}{end}",
                "answer": a,
                "wrong": b,
            }
        )
    return mechx.Task(pairs)
