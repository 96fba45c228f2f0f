"""Per-example gradients against autograd, on every family."""

import numpy as np
import pytest
import torch
import transformers as tf
from tiny import (
    DECODERS,
    ENCODERS,
    MIXTURES,
    OTHERS,
    SHAPE,
    pretrained,
    snapshot,
    tiny_hf,
    tiny_model,
    tokenizer,
)
from training_oracle import TEXTS, assert_close, block_weights, dots, flat, records

import mechx
from mechx import MechxError
from mechx.training.gradients import Engine

FAMILIES = [family for family in (*DECODERS, *ENCODERS, *OTHERS) if family != "bert"]


def dot(model, query, corpus, **options):
    return mechx.influence(model, query, corpus, method="dot", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_gradient_in_an_uneven_batch_equals_autograd(family):
    model = tiny_model(family)
    examples, before = records(model)[:4], snapshot(model)
    scores = dot(model, examples, examples, by_token=True, by_layer=True)
    assert snapshot(model) == before
    assert_close(scores.values, dots(model, examples, examples))
    assert_close(np.sum(scores.by_layer, -1), scores.values)
    tokens = np.array([np.sum(parts["values"], -1) for parts in scores.by_token])
    rests = np.array([parts["rest"] for parts in scores.by_token])
    assert_close(tokens + rests, scores.values)
    if family not in MIXTURES:  # experts are not split by token
        assert_close(tokens, scores.values)
        assert all(layer.module for layer in Engine(model).layers)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma2", "bloom", "bert-classifier", "t5"])
def test_all_parameters_with_tied_ones_counted_once(family):
    model = tiny_model(family)
    examples, names = records(model)[:3], [name for name, _ in model.hf.named_parameters()]
    before = snapshot(model)
    assert_close(
        dot(model, examples, examples, parameters="all").values, dots(model, examples, examples, names)
    )
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("family", "choice", "wanted"),
    [
        ("gpt2", "*.mlp", lambda name: ".mlp." in name),
        (
            "gpt2",
            ["*.c_attn.bias", "*.1.mlp.c_fc.weight"],
            lambda n: n.endswith(("c_attn.bias", "1.mlp.c_fc.weight")),
        ),
        ("gpt2", "lm_head", lambda name: "wte" in name),
        ("lora", "trainable", lambda name: "lora_" in name),
        (
            "bert-classifier",
            ["classifier", "*.pooler"],
            lambda name: "classifier" in name or "pooler" in name,
        ),
    ],
)
def test_chosen_parameters(family, choice, wanted):
    model = tiny_model(family)
    examples, names = records(model)[:3], [name for name, _ in model.hf.named_parameters() if wanted(name)]
    assert_close(
        dot(model, examples, examples, parameters=choice).values, dots(model, examples, examples, names)
    )


def test_a_model_that_magnifies_rounding_gives_autograd_s_own_numbers():
    model, examples = pretrained("EleutherAI/pythia-70m"), [" ".join(TEXTS[n:] + TEXTS[:n]) for n in range(2)]
    assert_close(dot(model, examples[0], examples).values, dots(model, examples[:1], examples)[:, 0], 5e-4)


def test_a_layer_that_runs_twice_and_an_output_changed_in_place():
    shared = tf.AlbertConfig(**SHAPE, embedding_size=16, intermediate_size=24)
    falcon = tf.FalconConfig(**SHAPE)
    for hf in (tf.AlbertForSequenceClassification(shared), tf.FalconForCausalLM(falcon)):
        model = mechx.Model(hf.eval(), tokenizer())
        examples = records(model)[:3]
        assert_close(dot(model, examples, examples).values, dots(model, examples, examples))


@pytest.mark.parametrize("pad", [None, 1])
def test_a_classifier_on_a_decoder(pad):
    config = tiny_hf("llama", pad_token_id=pad).config
    model = mechx.Model(tf.LlamaForSequenceClassification(config).eval(), tokenizer())
    examples, names = records(model)[:3], [*block_weights(model), "score.weight"]
    assert_close(
        dot(model, examples, examples, parameters=names).values, dots(model, examples, examples, names)
    )


@pytest.mark.parametrize("family", ["neox", "mixtral"])
def test_cosine(family):
    model = tiny_model(family)
    rows = torch.nn.functional.normalize(flat(model, TEXTS), dim=1)
    scores = mechx.influence(model, TEXTS[1], [*TEXTS, "", "a"], method="cosine", by_layer=True)
    assert_close(scores.values, [*(rows @ rows[1]), 0, 0])
    assert_close(np.sum(scores.by_layer, -1), scores.values)


def test_token_parts_are_the_terms_of_the_gradient():
    model, name = tiny_model("llama"), "model.layers.0.mlp.up_proj"
    seen = {}

    def keep(_, args, output):
        seen["input"] = args[0][0].detach()
        output.register_hook(lambda delta: seen.update(delta=delta[0]))

    query = flat(model, TEXTS[:1], [f"{name}.weight"]).view(24, 32).float()
    with model.hf.get_submodule(name).register_forward_hook(keep):
        flat(model, TEXTS[1:2], [f"{name}.weight"])
    [parts] = dot(model, TEXTS[0], TEXTS[1:2], parameters=name, by_token=True).by_token
    assert_close(parts["values"], torch.einsum("to,oi,ti->t", seen["delta"], query, seen["input"]))
    assert parts["tokens"] == model.tokens(model.encode(TEXTS[1]))


def test_a_model_in_training_mode_under_no_grad_or_inference_mode():
    model = tiny_model("gpt2")
    wanted = dots(model, TEXTS[:1], TEXTS)[:, 0]
    model.hf.train()
    before = snapshot(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(dot(model, TEXTS[0], TEXTS).values, wanted)
    assert snapshot(model) == before


def test_the_model_is_restored_after_a_failure_in_its_forward_pass():
    model = tiny_model("mixtral")

    def fail_on_long_texts(_, args):
        if args[0].shape[1] > 10:
            raise KeyboardInterrupt

    model.hf.model.norm.register_forward_pre_hook(fail_on_long_texts)
    before, weights = snapshot(model), list(model.hf.parameters())
    with pytest.raises(KeyboardInterrupt):
        dot(model, TEXTS[1], TEXTS)
    assert snapshot(model) == before
    assert all(a is b for a, b in zip(weights, model.hf.parameters(), strict=True))


@pytest.mark.parametrize("method", ["dot", "ekfac"])
def test_half_precision_follows_full_precision(method):
    model = tiny_model("llama")
    options = {"method": method, "fisher": "empirical"}
    wanted = mechx.influence(model, TEXTS[0], TEXTS, **options).values
    model.hf.to(torch.bfloat16)
    assert_close(mechx.influence(model, TEXTS[0], TEXTS, **options).values, wanted, 0.05)


@pytest.mark.parametrize(("method", "step"), [("dot", "training gradients"), ("ekfac", "covariances")])
def test_nan_is_an_error_that_names_the_step(method, step):
    model = tiny_model("llama")
    model.hf.model.norm.weight.data[0] = torch.nan
    with pytest.raises(MechxError, match=f"NaN.*{step}"):
        mechx.influence(model, TEXTS[0], TEXTS, method=method)


def test_models_without_a_loss_in_the_corpus_are_refused_by_name():
    with pytest.raises(MechxError, match="BertForMaskedLM, a masked language model"):
        dot(tiny_model("bert"), TEXTS[0], TEXTS)
    with pytest.raises(MechxError, match="regression"):
        dot(tiny_model("bert-classifier", problem_type="regression"), TEXTS[0], TEXTS)
