"""Curves, agreement, data sets and a model's own explanation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import plain
import pytest
from scipy.stats import spearmanr
from tiny import pretrained, tiny_model

import mechx
from mechx import MechxError
from mechx.features.self_report import listed_words

WORTH = {"a": 1.0, "b": 4.0, "c": -2.0, "d": 3.0}
TEXT = "This movie was not bad at all"


def total(text):
    return sum(WORTH[word] for word in text.split())


def test_curves_and_their_areas():
    scores = mechx.occlusion(total, "a b c d")
    deletion, insertion = (
        f(total, scores, random_orders=400) for f in (mechx.deletion_curve, mechx.insertion_curve)
    )
    assert deletion.values[:, 0].tolist() == [6, 2, -1, -2, 0] and deletion.auc == pytest.approx(0.5)
    assert insertion.values[:, 0].tolist() == [0, 4, 7, 8, 6] and insertion.auc == pytest.approx(5.5)
    for curve in (deletion, insertion):
        assert abs(curve.random_auc - 3) < 3 * curve.gain_error
        assert curve.gain == pytest.approx(abs(curve.auc - curve.random_auc))
    assert mechx.deletion_curve(total, replace(scores, values=-scores.values)).gain < 0
    assert mechx.deletion_curve(total, scores, points=2).values[:, 0].tolist() == [6, -1, 0]
    early = mechx.deletion_curve(total, scores, up_to=0.375)
    assert early.x == [0, 0.25, 0.375] and early.values[:, 0].tolist() == [6, 2, 0.5]


def test_curve_per_token_ranks_by_score_per_token():
    model = tiny_model()
    scores = replace(mechx.occlusion(model, "Xqz went", target=[300]), values=np.array([2.0, 1.0]))
    curve = mechx.deletion_curve(model, scores, per="token", points=4)
    assert curve.values[1, 0] == pytest.approx(plain.value(model, "Xqz", [300]), abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "bert", "bert-classifier", "t5"])
@pytest.mark.parametrize(
    "options", [{"units": "token"}, {"replacement": "_", "by_token": True}, {"units": ["bad", "This"]}]
)
def test_saved_scores_give_the_same_curve(family, options, tmp_path):
    model = tiny_model(family)
    scores = mechx.occlusion(model, TEXT + " [MASK]" * (family == "bert"), max_new_tokens=2, **options)
    scores.save(tmp_path / "scores.json")
    loaded = mechx.load(tmp_path / "scores.json")
    curve = mechx.deletion_curve(model, loaded)
    assert (curve.values == mechx.deletion_curve(model, scores).values).all()
    assert curve.values[:2, 0] == pytest.approx([scores.value, scores.value - scores.top(1)[0][1]], abs=1e-5)
    assert mechx.side_by_side([scores, loaded])._repr_html_()


def test_curves_refuse_what_they_cannot_replay():
    scores = mechx.occlusion(tiny_model(), TEXT, target=" at")
    with pytest.raises(MechxError, match="other tokens"):
        mechx.deletion_curve(pretrained("gpt2"), scores)
    with pytest.raises(MechxError, match="scores of a text's units"):
        mechx.deletion_curve(tiny_model(), mechx.by_word([scores]))
    with pytest.raises(MechxError, match="damaged"):
        mechx.deletion_curve(tiny_model(), replace(scores, info={**scores.info, "replay": {}}))
    own = mechx.occlusion(str.upper, "a b", scalarizer=lambda a, b: len(a))
    with pytest.raises(MechxError, match="Pass it again"):
        mechx.deletion_curve(str.upper, own)
    assert mechx.deletion_curve(str.upper, own, scalarizer=lambda a, b: len(a)).values[:, 0].tolist() == [
        3,
        1,
        0,
    ]


def test_agreement_and_side_by_side():
    model = tiny_model("bert-classifier")
    shap, left_out, looked = (f(model, TEXT) for f in (mechx.shap, mechx.occlusion, mechx.attention))
    assert mechx.agreement([shap, left_out]).values[0, 1] == pytest.approx(
        spearmanr(shap.values, left_out.values)[0]
    )
    together = mechx.side_by_side([shap, looked, shap])
    assert together.axes == [["shap", "attention", "shap 2"]]
    assert mechx.agreement(together).values[0] == pytest.approx(
        [1, spearmanr(abs(shap.values), looked.values)[0], 1]
    )
    curves = mechx.deletion_curve(model, together)
    assert curves.gains["attention"] == pytest.approx(mechx.deletion_curve(model, looked).gain, abs=1e-6)
    with pytest.raises(MechxError, match="differ in their text or units"):
        mechx.agreement([shap, mechx.shap(model, TEXT, units=["bad", "not"])])
    with pytest.raises(MechxError, match="same ones"):
        mechx.side_by_side([mechx.shap(model, TEXT, target=label) for label in (0, 1)])


def test_by_word_averages_over_texts():
    results = mechx.explain_all(lambda text: len(text), ["Good, good", "a GOOD", "a"], method="occlusion")
    words = mechx.by_word(results)
    assert dict(words.top()) == pytest.approx({"good": 16 / 3, "a": 1.5}) and words.counts == [3, 2]
    assert words.errors[1] == pytest.approx(0.5)
    assert mechx.by_word(results, min_count=3).labels == ["good"]


def test_a_file_is_explained_in_shared_batches_and_errors_name_the_row(tmp_path):
    model, file, passes = tiny_model("bert-classifier"), tmp_path / "texts.csv", []
    file.write_text('text,label\n"not bad, Mary",1\nthe ending,LABEL_0\nwonderful movie,0\n')
    model.hf.register_forward_hook(lambda *_: passes.append(1))
    results = mechx.explain_all(model, file, method="occlusion", use_labels=True)
    assert [scores.target for scores in results] == ["LABEL_1", "LABEL_0", "LABEL_0"] and len(passes) == 1
    file.write_text("text,label\nfine,1\nfine,great\n")
    with pytest.raises(MechxError, match=r"texts\.csv, line 3: Unknown label 'great'"):
        mechx.explain_all(model, file, use_labels=True)
    with pytest.raises(MechxError, match="Did you mean 'budget'"):
        mechx.explain_all(model, file, bugdet=3)


def test_compare_methods_averages_the_single_checks():
    model, texts = tiny_model("bert-classifier"), [TEXT, "Mary went to the store", "Tom"]
    table = mechx.compare_methods(model, texts, methods=["shap", "attention"])
    rows = []
    for text in texts:
        label = model.config.label2id[mechx.occlusion(model, text).target]
        both = [f(model, text, target=label, foil=1 - label) for f in (mechx.shap, mechx.attention)]
        gains = [
            f(model, both[1], random_orders=4).gain for f in (mechx.deletion_curve, mechx.insertion_curve)
        ]
        rows.append([*gains, mechx.agreement(both).values[0, 1] if text != "Tom" else np.nan])
    assert table.values[1] == pytest.approx(np.nanmean(rows, axis=0), abs=1e-5)
    assert table.most_faithful == "shap" and table.lead > 0
    assert (
        mechx.compare_methods(
            tiny_model(), texts[:2], methods=["occlusion", "saliency"], max_new_tokens=2
        ).texts
        == 2
    )


def test_the_worked_experiment_runs_on_a_users_file(tmp_path):
    file = tmp_path / "mine.tsv"
    file.write_text("0\ta dull film\n1\tnot bad at all\n0\tsimply wonderful\n")
    config = Path(__file__).parents[2] / "experiments/attention_vs_shap.yaml"
    mechx.run_experiment(config, tmp_path / "out", changes={"comparison.data": str(file)})
    table = mechx.load(tmp_path / "out/comparison.json")
    assert table.accuracy == pytest.approx(2 / 3) and table.values[0, 0] > 0


@pytest.mark.parametrize(
    "reply",
    [
        'The 2 words were "Awful" and **food**.',
        "The words are:\n1. awful\n2. food",
        "awful,food",
        "Awful food.",
    ],
)
def test_only_the_listed_words_of_a_reply_count(reply):
    assert listed_words(reply) == ["awful", "food"]


def test_a_chat_models_own_words_are_removed_and_measured():
    model, text = pretrained(plain.CHAT), "Name the capital of France"
    question = "Repeat my message."
    result = mechx.check_self_explanation(
        model, text, target="Paris", words=1, question=question, random_sets=4
    )

    def value(absent):
        content = " ".join(word for word in text.split() if word.lower() not in absent)
        chat = model.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        return plain.value(model, chat, model.encode("Paris"))

    assert result.removed["own"][0] in result.reply.lower() and result.removed["shap"] == ["france"]
    falls = [value([]) - value(result.removed[kind]) for kind in ("own", "shap")]
    assert result.values[:2] == pytest.approx(falls, abs=1e-3)
    assert "Paris" not in result.answers["shap"]


def test_a_data_frame_is_read_by_its_columns():
    model, table = (
        tiny_model("bert-classifier"),
        {"Text": ["not bad", None, "a school"], "label": [1, None, 0]},
    )
    found = mechx.explain_all(model, pandas.DataFrame(table), method="occlusion", use_labels=True)
    assert [(s.text, s.target) for s in found] == [("not bad", "LABEL_1"), ("a school", "LABEL_0")]
    for data, message in [
        (table, "got dict"),
        (pandas.DataFrame({"a": ["b"]}), "no column"),
        (["a.csv"], "file names"),
    ]:
        with pytest.raises(mechx.MechxError, match=message):
            mechx.explain_all(model, data)


def test_a_curve_names_the_model_that_it_ran_on():
    scores, other = mechx.occlusion(tiny_model(), "When Mary", target=" went"), tiny_model("llama")
    assert mechx.deletion_curve(other, scores).model == other.name != scores.model
