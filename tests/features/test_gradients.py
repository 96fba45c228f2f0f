import numpy as np
import plain
import pytest
import torch
from tiny import DECODERS, ENCODERS, pretrained, tiny_model

import mechx
from mechx import MechxError

TEXT = "When Mary and John went to the store, John gave a drink"


def setting(family):
    model = tiny_model(family)
    text = "Tom went [MASK] the park" if model.kind == "masked" else TEXT
    answer, foil = {"classifier": ([1], [0]), "masked": ([300], [301])}.get(
        model.kind, ([300, 7], [301, 8, 9])
    )
    options = {"target": 1, "foil": 0} if model.kind == "classifier" else {"target": answer, "foil": foil}
    ids = model.encode(text)

    def gradient(embeddings):
        point = embeddings.detach().requires_grad_()
        value = (
            plain.log_probs(model, ids, answer, point).mean()
            - plain.log_probs(model, ids, foil, point).mean()
        )
        return torch.autograd.grad(value, point)[0][0]

    return model, text, options, torch.tensor([ids]), gradient


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS, "t5"])
@pytest.mark.parametrize("fix_the_start", [False, True])
def test_gradients_equal_autograd(family, fix_the_start):
    model, text, options, ids, gradient = setting(family)
    moving = ids[0] != model.tokenizer.mask_token_id
    if fix_the_start:  # long enough for a causal model to run it only once
        start = text.removesuffix(" a drink").removesuffix(" the park")
        options["fixed"], moving[: len(model.encode(start))] = [start], False
    table = model.hf.get_input_embeddings()
    embedded = table(ids).detach()
    options["units"], at_input = "token", gradient(embedded)[moving]
    close = {"rel": 1e-3, "abs": 1e-5}
    assert mechx.saliency(model, text, **options).values == pytest.approx(at_input.norm(dim=1), **close)
    expected = (at_input * embedded[0, moving]).sum(dim=1)
    assert mechx.gradient_x_input(model, text, **options).values == pytest.approx(expected, **close)

    path = (embedded - table(torch.tensor([model.encode(" the")])).detach()) * moving[:, None]
    nodes = 0.5 + np.array([-1, 1]) / np.sqrt(12)
    expected = sum(gradient(embedded - (1 - alpha) * path) * path[0] / 2 for alpha in nodes).sum(dim=1)[
        moving
    ]
    scores = mechx.integrated_gradients(model, text, baseline=" the", steps=2, **options)
    assert scores.values == pytest.approx(expected, **close)


@pytest.mark.parametrize(
    ("family", "baseline"),
    [("gpt2", None), ("gpt2", "zero"), ("llama", None), ("bert", "zero"), ("distilbert-classifier", None)],
)
def test_adaptive_steps_agree_with_many_fixed_ones(family, baseline):
    model, text, options, *_ = setting(family)
    scores = mechx.integrated_gradients(model, text, baseline=baseline, tolerance=1e-3, **options)
    gap = scores.value - scores.baseline_value
    assert scores.completeness_error == pytest.approx(abs(scores.values.sum() / gap - 1), abs=1e-6)
    assert scores.completeness_error < 1.1e-3
    many = mechx.integrated_gradients(model, text, baseline=baseline, steps=300, **options).values
    assert scores.values == pytest.approx(many, abs=0.02 * np.abs(many).max())


def test_adaptive_steps_find_a_spike_that_fixed_ones_miss():
    model, text, options, *_ = setting("llama")
    loose, tight, fixed = (
        mechx.integrated_gradients(model, text, baseline="zero", **options, **more)
        for more in ({}, {"tolerance": 1e-3}, {"steps": 300})
    )
    assert loose.steps < 300 and loose.completeness_error < 0.01 < 0.5 < fixed.completeness_error
    assert loose.values == pytest.approx(tight.values, abs=0.01)


def test_columns_by_token_and_words_add_up():
    model = tiny_model()
    options = {"target": " at all", "foil": " to the store", "steps": 4}
    tokens = mechx.integrated_gradients(model, "Xq went", units="token", **options)
    words = mechx.integrated_gradients(model, "Xq went", by_token=True, **options)
    assert words.values.mean(axis=1) == pytest.approx([tokens.values[:2].sum(), tokens.values[2]], abs=1e-5)
    first = mechx.integrated_gradients(model, "Xq went", **options | {"target": " at"})
    assert words.values[:, 0] == pytest.approx(first.values, abs=1e-5)


def test_a_masked_word_of_several_tokens_keeps_later_words_in_place():
    model = tiny_model("bert")
    one, two = (
        mechx.saliency(model, f"Tom {masks} the park", target=[300, 7])
        for masks in ("[MASK]", "[MASK][MASK]")
    )
    assert one.values == pytest.approx(two.values)


def test_steps_rise_until_the_sum_is_the_gap():
    model = pretrained(plain.SENTIMENT)
    options = {"target": "POSITIVE", "baseline": "[PAD]"}
    scores = mechx.integrated_gradients(model, "not bad at all", **options)
    gap = plain.value(model, "not bad at all", [1]) - plain.value(model, "[PAD] [PAD] [PAD] [PAD]", [1])
    assert scores.values.sum() == pytest.approx(gap, rel=0.01)
    assert (
        scores.completeness_error
        < 0.01
        < mechx.integrated_gradients(model, "not bad at all", steps=8, **options).completeness_error
    )


def test_refusals():
    with pytest.raises(MechxError, match="did not settle"):
        mechx.integrated_gradients(tiny_model("mixtral"), TEXT, target=" to", tolerance=1e-4)
    with pytest.raises(MechxError, match="one token"):
        mechx.integrated_gradients(tiny_model(), TEXT, target=" to", baseline="two words")
    with pytest.raises(MechxError, match="the most is 4,096"):
        mechx.integrated_gradients(tiny_model(), TEXT, steps=10**9)


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("method", ["saliency", "gradient_x_input", "attention", "attention_rollout"])
def test_the_prediction_is_explained_in_one_pass(family, method):
    model, passes = tiny_model(family), []
    texts = ["Tom went [MASK] the park", "[MASK] and Mary met at a [MASK] today", "The year [MASK]"]
    with model.hf.register_forward_pre_hook(lambda *_: passes.append(1)):
        found = mechx.explain_all(model, texts, method=method)
    assert len(passes) == 1
    for text, scores in zip(texts, found, strict=True):
        ids = torch.tensor([model.encode(text)])
        best = model.hf(ids).logits.argmax(dim=-1)
        target = best[ids == model.tokenizer.mask_token_id].tolist() if model.kind == "masked" else int(best)
        expected = getattr(mechx, method)(model, text, target=target)
        assert scores.replay == expected.replay and scores.values == pytest.approx(expected.values, abs=1e-4)
