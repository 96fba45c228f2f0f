"""The methods, the kinds of query, and the check by intervention."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import pretrained, snapshot, tiny_hf, tiny_model
from training_oracle import TEXTS, assert_close, block_weights, dots, ekfac, flat, gradients, loss, records

import mechx
from mechx import MechxError
from mechx.training import curvature, scoring
from mechx.training.losses import Outputs

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.mark.parametrize("count", [8, 2], ids=["more tokens than width", "fewer tokens than width"])
def test_ekfac_equals_the_written_out_matrix(count):
    model, examples = tiny_model("llama", num_hidden_layers=1), TEXTS[-count:]
    for query in (TEXTS[0], examples[0]):
        found = mechx.influence(model, query, examples, fisher="empirical", damping=0.3)
        assert_close(found.values, ekfac(model, query, examples, damping=0.3), 1e-3)


def test_ekfac_is_diagonal_for_parameters_that_are_not_linear_layers(model):
    rows = flat(model, TEXTS, ["model.norm.weight"])
    squares = rows.square().mean(0)
    found = mechx.influence(model, TEXTS[0], TEXTS, parameters="model.norm", fisher="empirical")
    assert_close(found.values, rows @ (rows[0] / (squares + 0.1 * squares.mean())))


def test_labels_are_sampled_from_the_model():
    chances, count = torch.tensor([0.5, 0.0, 0.3, 0.2]), 1000
    outputs = Outputs(chances.log().repeat(count, 1), torch.zeros(count, dtype=torch.long))
    one_hot = chances - outputs.take_gradient((torch.arange(count) + 0.5) / count)
    assert_close(one_hot.mean(0), chances)


@pytest.mark.parametrize("family", ["gpt2", "lora", "mixtral", "bert-classifier", "t5"])
def test_a_copy_of_the_query_ranks_first_and_positive(family):
    model = tiny_model(family)
    examples, before = records(model), snapshot(model)
    values = mechx.influence(model, examples, examples, fisher="empirical").values
    assert values.argmax(0).tolist() == list(range(8)) and (values.diagonal() > 0).all()
    assert snapshot(model) == before


def test_a_pretrained_model_finds_the_copy_and_shows_each_character_once():
    model, corpus = pretrained("EleutherAI/pythia-70m"), [*TEXTS[:7], "I love 🦜 and 東京"]
    scores = mechx.influence(model, TEXTS[1], corpus, by_token=True)
    assert scores.top(1)[0][0] == TEXTS[1] and scores.values[1] > 0
    assert ["".join(parts["tokens"]) for parts in scores.by_token] == corpus


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.sampled_from(["ekfac", "dot", "cosine"]), st.integers(0, 7))
def test_batch_size_and_other_queries_change_nothing(model, batch_size, method, place):
    together = mechx.influence(model, TEXTS, TEXTS, method=method, batch_size=batch_size, highlight=2)
    alone = mechx.influence(model, TEXTS[place], TEXTS, method=method, highlight=2)
    assert_close(together.values[:, place], alone.values, 1e-3)
    first, second = (found["supporting"][0] for found in (together.extremes[place], alone.extremes[0]))
    assert_close(first["values"], second["values"], 1e-3)
    assert abs(first["rest"]) < 1e-3 * first["value"]


def test_queries_that_do_not_fit_memory_together_run_in_groups(model, monkeypatch):
    wanted = mechx.influence(model, TEXTS[:3], TEXTS, by_token=True)
    monkeypatch.setattr(scoring, "free_bytes", lambda device: 1)
    found = mechx.influence(model, TEXTS[:3], TEXTS, by_token=True)
    assert_close(found.values, wanted.values)
    assert_close(found.by_token[2]["values"], wanted.by_token[2]["values"])


def test_curvature_that_cannot_fit_is_refused_with_its_size(model, monkeypatch):
    monkeypatch.setattr(curvature, "free_bytes", lambda device: 1000)
    with pytest.raises(MechxError, match=r"needs .* GB.*GradientIndex"):
        mechx.influence(model, TEXTS[0], TEXTS)


def test_the_seed_decides_the_sampled_labels(model):
    first, again, other = (mechx.influence(model, TEXTS[0], TEXTS, seed=seed).values for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_whole_answers_and_foils(model):
    answer, foil = ({"prompt": PROMPT, "answer": text} for text in (" Paris", " Ouagadougou"))
    corpus = [*TEXTS, answer]
    wanted = dots(model, [answer, foil], corpus)
    found = mechx.influence(model, [answer, {**answer, "foil": " Ouagadougou"}], corpus, method="dot")
    assert_close(found.values, wanted @ [[1, 1], [0, -1]])
    short = mechx.influence(model, PROMPT, corpus, target=" Paris", foil=" Ouagadougou", method="dot")
    assert_close(short.values, found.values[:, 1])


def test_a_classifier_explains_its_own_prediction_unless_told():
    model = tiny_model("bert-classifier", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    corpus = records(model)
    wanted = dots(model, [{"text": TEXTS[3], "label": label} for label in (0, 1)], corpus)
    predicted = int(model.hf(torch.tensor([model.encode(TEXTS[3])])).logits.argmax())
    assert_close(mechx.influence(model, TEXTS[3], corpus, method="dot").values, wanted[:, predicted])
    found = mechx.influence(model, TEXTS[3], corpus, target="POSITIVE", foil=0, method="dot")
    assert_close(found.values, wanted[:, 1] - wanted[:, 0])
    with pytest.raises(MechxError, match=r"corpus\[0\] has no label"):
        mechx.influence(model, TEXTS[3], TEXTS)
    with pytest.raises(MechxError, match="Did you mean 'POSITIVE'"):
        mechx.influence(model, TEXTS[3], corpus, target="POSITIV")


def test_a_chat_is_rendered_by_its_template_and_scored_on_the_last_answer():
    import copy

    model = tiny_model("llama")
    words = copy.deepcopy(model.tokenizer)
    words.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    model, asked = mechx.Model(model.hf, words), [{"role": "user", "content": PROMPT}]
    chat = {"messages": [*asked, {"role": "assistant", "content": " Paris"}]}
    prompt = f"<user>{PROMPT}<|endoftext|><assistant>"
    wanted = dots(
        model, [{"prompt": prompt, "answer": " Paris"}], [{"prompt": prompt, "answer": " Paris<|endoftext|>"}]
    )
    assert_close(mechx.influence(model, asked, [chat], target=" Paris", method="dot").values, wanted[:, 0])
    with pytest.raises(MechxError, match="must end with the assistant"):
        mechx.influence(model, asked, [chat])


def test_tracin_sums_checkpoints_and_keeps_weights_tied(tmp_path):
    early, late = tiny_model("gpt2", seed=1), tiny_model("gpt2", seed=2)
    early.hf.save_pretrained(tmp_path)
    names, before = [name for name, _ in late.hf.named_parameters()], snapshot(late)
    options = {"checkpoints": [tmp_path, late.hf], "learning_rates": [0.3, 0.1], "parameters": "all"}
    found = mechx.influence(late, TEXTS[:2], TEXTS[:4], method="tracin", **options)
    wanted = 0.3 * dots(early, TEXTS[:2], TEXTS[:4], names) + 0.1 * dots(late, TEXTS[:2], TEXTS[:4], names)
    assert_close(found.values, wanted)
    assert late.hf.lm_head.weight is late.hf.transformer.wte.weight and snapshot(late) == before
    with pytest.raises(MechxError, match="has other parameters"):
        mechx.influence(late, TEXTS[0], TEXTS, method="tracin", checkpoints=[tiny_hf("llama")])


def test_the_top_share_is_that_of_the_top_hundredth(model):
    corpus = [f"{TEXTS[number % 8]} {number}" for number in range(150)]
    scores = mechx.influence(model, TEXTS[1], corpus, method="dot")
    assert scores.top_share == pytest.approx(np.sort(scores.values)[-2:].sum() / scores.values.clip(0).sum())


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        (PROMPT, {"target": "Paris"}, "Write ' Paris'"),
        (PROMPT, {"foil": " Rome"}, "foil and no answer"),
        (PROMPT, {"target": " Paris", "foil": " Paris"}, "foil is the same"),
        (PROMPT, {"target": ""}, "no token to predict"),
        ("a", {}, "no token to predict"),
        ([], {}, "empty"),
        (3, {}, "not a text"),
        ({"prompt": PROMPT, "anser": " Paris"}, {}, "Did you mean 'answer'"),
        ({"text": PROMPT, "label": 1}, {}, "no classifier"),
        (" Paris" * 300, {}, "300 tokens.*at most 256"),
        (PROMPT, {"method": "ekfak"}, "Did you mean 'ekfac'"),
        (PROMPT, {"method": "tracin"}, "needs checkpoints"),
        (PROMPT, {"method": "tracin", "checkpoints": ["a"], "learning_rates": [1, 2]}, "one number for each"),
        (PROMPT, {"checkpoints": ["a"]}, "belong to method='tracin'"),
        (PROMPT, {"parameters": "*.mpl.*"}, "Unknown parameters"),
        (PROMPT, {"damping": 0}, "above zero"),
        (PROMPT, {"batch_size": 0}, "batch_size"),
        (PROMPT, {"chunk_tokens": 1000}, "at most 256"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input(model, query, options, message):
    with pytest.raises(MechxError, match=message):
        mechx.influence(model, query, TEXTS, **options)


def test_the_check_measures_what_real_training_steps_do():
    model, query = tiny_model("gpt2"), {"prompt": PROMPT, "answer": " Paris"}
    model.hf.double()
    scores, before = mechx.influence(model, query, TEXTS, method="dot"), snapshot(model)
    check = mechx.check_influence(model, scores, examples=2, step=0.3)
    assert snapshot(model) == before
    names = block_weights(model)
    for source, measured in zip(check.sources, check.values, strict=True):
        after = []
        for sign in (1, -1):
            stepped = tiny_model("gpt2")
            stepped.hf.double()
            for name, gradient in zip(names, gradients(model, TEXTS[source["document"]], names), strict=True):
                stepped.hf.get_parameter(name).data += sign * check.learning_rate * gradient
            after.append(loss(stepped, query).item())
        assert measured == pytest.approx((after[0] - after[1]) / 2, abs=1e-6)
    assert check.groups == ["supporting"] * 2 + ["opposing"] + ["random"] * 2
    assert len({source["document"] for source in check.sources}) == 5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"parameters": "*.mlp", "fit_tokens": 40}),
        ("neox", {"method": "cosine"}),
        ("mixtral", {}),
        ("llama", {"shortlist": 3}),
        ("bert-classifier", {}),
        ("t5", {}),
    ],
)
def test_the_check_of_a_saved_result_predicts_by_its_scores(family, options, tmp_path):
    model = tiny_model(family)
    mechx.influence(model, records(model)[:2], records(model), **options).save(tmp_path / "scores.json")
    scores = mechx.load(tmp_path / "scores.json")
    check = mechx.check_influence(
        model, scores, query=1, examples=2, step=1e-4
    )  # too small to change an expert
    by_document = {
        source["document"]: row[1] for source, row in zip(scores.sources, scores.values, strict=True)
    }
    listed = [
        (p, by_document[s["document"]])
        for p, s, g in zip(check.predicted, check.sources, check.groups, strict=True)
        if g != "random"
    ]
    predicted, values = np.array(listed).T
    assert_close(predicted / predicted[0], values / values[0], 1e-3)
    assert check.error < 0.05 and check.supporting > 0
    json.dumps(check.info)


def test_the_check_steps_in_full_precision_on_a_half_precision_model():
    model = tiny_model("llama")
    model.hf.to(torch.bfloat16)
    assert mechx.check_influence(model, mechx.influence(model, TEXTS[0], TEXTS, method="dot")).error < 0.05
