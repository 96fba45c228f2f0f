"""Every method reads a classifier's outputs and labels alike."""

import pytest
import torch
from tiny import tiny_model

import mechx
from mechx import MechxError
from mechx.core.heads import class_number

PAIR = {"clean": " not bad at all", "corrupt": " was bad at all", "answer": 0}


def test_a_multi_label_head_has_a_probability_for_each_label():
    model = tiny_model("bert-classifier", num_labels=3, problem_type="multi_label_classification")
    check = mechx.check_task(model, mechx.Task([{**PAIR, "wrong": 2}]))
    p, q = model.run([PAIR["clean"], PAIR["corrupt"]]).logits.double().sigmoid()
    kl = torch.distributions.kl_divergence(*map(torch.distributions.Bernoulli, (p, q))).sum()
    expected = {"kl": kl, "logit_diff": (q[0] / q[2]).log(), "logprob": q[0].log(), "prob_diff": q[0] - q[2]}
    assert check.corrupt == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)
    words = mechx.occlusion(model, PAIR["clean"], target=0, foil=2)
    assert words.value == pytest.approx(check.clean["logit_diff"], abs=1e-5)
    with pytest.raises(MechxError, match="do not add up"):
        mechx.patch(model, mechx.Task([{**PAIR, "answer": [0, 1]}]), metric="logprob")


def test_a_regression_head_has_no_probabilities():
    model, task = tiny_model("bert-classifier", num_labels=1), mechx.Task([PAIR])
    for metric in ("kl", "logprob", "logit_diff"):
        with pytest.raises(MechxError, match="regression head"):
            mechx.patch(model, task, metric=metric)
    with pytest.raises(MechxError, match="regression head"):
        mechx.check_task(model, task)
    assert mechx.patch(model, task, "mlp", metric=lambda logits, pairs: logits[:, 0]).values.any()
    report = mechx.report(model, PAIR["clean"])
    assert "regression head" in report.omitted["heads"] and "The output is" in report._repr_html_()
    two = tiny_model("bert-classifier", problem_type="regression")
    assert list(mechx.check_task(two, mechx.Task([{**PAIR, "wrong": 1}])).clean) == ["logit_diff"]


def test_classes_named_by_numbers_go_by_name_alone(tmp_path):
    model = tiny_model("bert-classifier", id2label={0: "1", 1: "2"})
    assert [class_number(model.hf, label) for label in (1, "1", 1.0, " 2")] == [0, 0, 0, 1]
    with pytest.raises(MechxError, match="Unknown label 0"):
        mechx.occlusion(model, "not bad", target=0)
    (tmp_path / "t.jsonl").write_text('{"text": "not bad", "label": 1}\n{"text": "a school", "label": 2}')
    found = mechx.explain_all(model, tmp_path / "t.jsonl", method="occlusion", use_labels=True)
    assert [scores.target for scores in found] == ["1", "2"]
    assert mechx.compare_methods(model, tmp_path / "t.jsonl", methods=["occlusion", "saliency"]).texts == 2
    assert mechx.influence(model, "not bad", tmp_path / "t.jsonl", method="dot").values.all()
