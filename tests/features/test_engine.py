"""Masked texts, targets and generation against the plain model."""

import json
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from tiny import DECODERS, ENCODERS, pretrained, snapshot, tiny_hf, tiny_model, tokenizer

import mechx
from mechx import MechxError
from mechx.features import prefixes
from mechx.features.datasets import METHODS
from mechx.features.tail import tail_layers

WORDS = ["This", "movie", "was", "not", "bad"]
TEXT = " ".join(WORDS)


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS, "t5"])
def test_exact_shapley_equals_brute_force_on_every_family(family, monkeypatch):
    monkeypatch.setattr(prefixes, "CPU_PACK", 12)  # so that the cache carries prefixes between packs
    monkeypatch.setattr(prefixes, "LEAST_FOR_TAIL", 0)
    model = tiny_model(family)
    ending = " [MASK]" if model.kind == "masked" else ""
    target, foil = {"classifier": ([1], [0]), "masked": ([300], [301])}.get(
        model.kind, ([300, 7, 9], [301, 7])
    )

    def game(kept):
        text = (" ".join(WORDS[unit] for unit in kept) + ending).strip()
        return plain.value(model, text, target) - plain.value(model, text, foil)

    given = {"target": 1, "foil": 0} if model.kind == "classifier" else {"target": target, "foil": foil}
    expected = plain.shapley(game, 4)
    for batch_size in (None, 3):
        scores = mechx.shap(model, " ".join(WORDS[:4]) + ending, **given, batch_size=batch_size)
        assert scores.values == pytest.approx(expected, abs=2e-5)
        assert scores.exact and not scores.errors.any()


def test_the_last_layer_runs_only_where_it_is_read():
    model = tiny_model("distilbert-classifier")
    before, last = snapshot(model), model.hf.distilbert.transformer.layer[-1]
    with torch.inference_mode(), model.session():
        found = tail_layers(model)
    assert set(found) == {last.attention.q_lin, last.attention.out_lin, last.ffn.lin1, last.ffn.lin2}
    assert snapshot(model) == before


def test_shared_prefixes_are_run_once():
    model, seen = tiny_model("llama"), []
    mechx.occlusion(model, TEXT, target=" at")  # settles that this model can share them
    model.hf.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0].numel()))
    mechx.occlusion(model, "When Mary and John went to the store", target=" at", units=["the", "store"])
    assert sum(seen) <= len(model.encode("When Mary and John went to the store")) + 3


def test_a_decoder_that_counts_positions_its_own_way_is_not_packed():
    import transformers

    config = tiny_hf("roberta-classifier", is_decoder=True).config
    torch.manual_seed(0)
    config.initializer_range = 0.3
    model = mechx.Model(transformers.RobertaForCausalLM(config).eval(), tokenizer())
    scores = mechx.occlusion(model, TEXT, target=[300])
    assert scores.value == pytest.approx(plain.value(model, TEXT, [300]), abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_default_target_is_the_greedy_answer_alone_or_in_a_batch(family):
    model, texts = tiny_model(family), ["Mary went to the store", "Tom", "The capital of France is Paris."]
    model.hf.generation_config.update(do_sample=True, repetition_penalty=3.0)
    for text, scores in zip(
        texts, mechx.explain_all(model, texts, method="occlusion", max_new_tokens=4), strict=True
    ):
        answer = []
        for _ in range(4):
            ids = torch.tensor([model.encode(text) + (answer if family != "t5" else [])])
            decoder = {"decoder_input_ids": torch.tensor([[1, *answer]])} if family == "t5" else {}
            answer.append(model.hf(ids, **decoder).logits[0, -1].argmax().item())
        assert scores.replay["target"]["answer"] == answer
        assert scores.value == pytest.approx(plain.value(model, text, answer), abs=1e-5)


def test_by_token_has_a_column_for_each_answer_token():
    model = tiny_model()
    answer = model.encode(" at all,")
    scores = mechx.occlusion(model, TEXT, target=" at all,", by_token=True)
    whole, less = (
        plain.log_probs(model, model.encode(text), answer) for text in (TEXT, "This movie was bad")
    )
    assert scores.axes == [[" at", " all", ","]]
    assert scores.values[3] == pytest.approx((whole - less).tolist(), abs=1e-5)


def test_masked_word_among_mask_replacements_and_of_several_tokens():
    model = tiny_model("bert")
    scores = mechx.occlusion(model, "Tom went [MASK] the park", target=[300], replacement="[MASK]")
    ids = torch.tensor([model.encode("[MASK] went [MASK] the park")])
    logits = model.hf(ids).logits[ids == tokenizer().mask_token_id]
    assert scores.labels == ["Tom", "went", "the", "park"]
    assert scores.value - scores.values[0] == pytest.approx(logits[1].log_softmax(0)[300].item(), abs=1e-5)
    longer = mechx.occlusion(model, "Tom went [MASK] the park", target=[300, 301])
    assert longer.value == pytest.approx(
        plain.value(model, "Tom went [MASK][MASK] the park", [300, 301]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "squash"),
    [
        ({"num_labels": 1}, lambda x: x),
        ({"problem_type": "multi_label_classification"}, torch.nn.LogSigmoid()),
    ],
)
def test_regression_and_multi_label_heads_get_no_softmax(overrides, squash):
    model = tiny_model("bert-classifier", **overrides)
    expected = squash(model.hf(torch.tensor([model.encode(TEXT)])).logits)[0, 0].item()
    assert mechx.occlusion(model, TEXT, target=0).value == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("pad", [1, None])
def test_a_decoder_classifier_reads_its_last_token(pad):
    import transformers

    config = tiny_hf("gpt2", pad_token_id=pad, initializer_range=0.3).config
    model = mechx.Model(transformers.GPT2ForSequenceClassification(config).eval(), tokenizer())
    rest = [" ".join(WORDS[:unit] + WORDS[unit + 1 :]) for unit in range(5)]
    expected = [
        plain.value(model, TEXT + " Xq", [1]) - plain.value(model, text + " Xq", [1]) for text in rest
    ]
    assert mechx.occlusion(model, TEXT + " Xq", target=1).values[:5] == pytest.approx(expected, abs=1e-5)
    assert mechx.attention(model, TEXT).values[-1] > 0


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("family", ["gpt2", "bert-classifier", "t5"])
def test_every_method_leaves_the_model_alone_and_batches_across_texts(name, family):
    model, texts = tiny_model(family), ["Mary went to the store", "not bad"]
    model.hf.train()
    before, options = snapshot(model), {"max_new_tokens": 2} | ({"steps": 5} if "integrated" in name else {})
    for text, batched in zip(texts, mechx.explain_all(model, texts, method=name, **options), strict=True):
        alone = METHODS[name](model, text, batch_size=2, **options)
        assert batched.values == pytest.approx(alone.values, abs=1e-4)
        assert (batched.method, batched.labels) == (name, alone.labels)
    assert snapshot(model) == before
    with model.hf.get_input_embeddings().register_forward_hook(lambda *_: 1 / 0):
        if family != "t5":
            with pytest.raises(ZeroDivisionError):
                METHODS[name](model, texts[0], target=1 if model.kind == "classifier" else [300])
    assert snapshot(model) == before


@pytest.mark.parametrize("name", METHODS)
def test_half_precision_is_close_and_nan_is_an_error(name):
    options = {"target": " at all"} | ({"units": "word"} if name == "multilevel" else {})
    half = mechx.Model(tiny_hf("neox").bfloat16(), tokenizer())
    expected = METHODS[name](tiny_model("neox"), TEXT, **options).values
    assert METHODS[name](half, TEXT, **options).values == pytest.approx(expected, abs=0.05, rel=0.1)
    half.hf.get_input_embeddings().weight.data[:] = torch.nan
    with pytest.raises(MechxError, match="NaN or infinity in"):
        METHODS[name](half, TEXT, **options)


@pytest.mark.parametrize(
    ("family", "text", "options", "message"),
    [
        ("gpt2", "Mary " * 300, {}, "reads at most 256"),
        ("gpt2", " Mary" * 255, {"target": " at all,"}, "with its answer has 257"),
        ("gpt2", TEXT, {"target": ""}, "no tokens"),
        ("gpt2", TEXT, {"target": [999]}, "token ids"),
        ("gpt2", TEXT, {"target": " at", "foil": " at"}, "is the target"),
        ("gpt2", TEXT, {"batch_size": 0}, "batch_size"),
        ("gpt2", TEXT, {"scalarizer": "cosin"}, "Did you mean 'cosine'"),
        ("gpt2", [{"role": "user", "content": "Hi"}], {}, "no chat template"),
        ("bert", TEXT, {}, r"Put \[MASK\]"),
        ("bert-classifier", TEXT, {"target": "LABEL_7"}, "Unknown label"),
        ("bert-classifier", TEXT, {"scalarizer": "cosine"}, "writes no text"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_bad_input_is_refused(family, text, options, message):
    with pytest.raises(MechxError, match=message):
        mechx.occlusion(tiny_model(family), text, **options)


def test_a_bare_transformers_model_is_refused():
    with pytest.raises(MechxError, match=r"mechx\.Model"):
        mechx.shap(tiny_hf("gpt2"), TEXT)


def test_no_start_token_is_added_and_the_tokens_are_shown():
    model = pretrained("gpt2")
    scores = mechx.occlusion(model, "2 + 2 =", target=" 4")
    assert scores.tokens == ["2", " +", " 2", " ="]
    assert scores.value == pytest.approx(plain.value(model, "2 + 2 =", model.encode(" 4")), abs=1e-4)


def test_answers_are_spaced_and_scored_whole():
    model, prompt = pretrained("gpt2"), "The capital of France is"
    for text in (prompt, prompt + " "):
        with pytest.raises(MechxError, match="' Paris'"):
            mechx.occlusion(model, text, target="Paris")
    paris, other = (plain.value(model, prompt, model.encode(city)) for city in (" Paris", " Ouagadougou"))
    scores = mechx.occlusion(model, prompt, target=" Paris", foil=" Ouagadougou")
    assert scores.value == pytest.approx(paris - other, abs=1e-4)
    assert scores.top(1)[0][0] == "France"
    assert mechx.occlusion(model, "from 1732 to 17", target="45").target == "45"


def test_sentiment_reference_values():
    model = pretrained(plain.SENTIMENT)
    for case in json.loads((Path(__file__).parents[1] / "reference/sentiment_shapley.json").read_text())[
        "cases"
    ]:
        text, options = " ".join(case["words"]), {"target": "POSITIVE", "foil": "NEGATIVE"}
        assert mechx.occlusion(model, text, **options).values == pytest.approx(
            case["leave_one_out"], abs=1e-3
        )
        scores = mechx.shap(model, text, budget=512, **options)
        assert (scores.value, scores.empty_value) == pytest.approx((case["full"], case["empty"]), abs=1e-3)
        if scores.exact:
            assert scores.values == pytest.approx(case["shapley"], abs=1e-3)
        else:
            assert np.linalg.norm(scores.values - case["shapley"]) < 0.08 * np.linalg.norm(case["shapley"])


def test_the_planted_sentence_comes_first():
    case = json.loads((Path(__file__).parents[1] / "reference/context_qa.json").read_text())
    sentences = case["sentences"][5:10]
    prompt = " ".join(sentences) + case["question"]
    scores = mechx.occlusion(pretrained(case["model"]), prompt, target=case["answer"], units=sentences)
    assert scores.top(1)[0][0] == case["sentences"][case["cause"]]


def test_a_real_encoder_decoder():
    model = pretrained("google/flan-t5-small")
    scores = mechx.occlusion(model, "Translate to German: The house is old.", fixed=["Translate to German:"])
    answer = model.tokenizer(scores.target, add_special_tokens=False)["input_ids"]
    assert scores.value == pytest.approx(plain.value(model, scores.text, answer), abs=1e-4)
    assert scores.top(1)[0][0] == "house"
