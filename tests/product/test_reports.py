"""The explorer's details and the report, against plain runs of the model."""

import html

import numpy as np
import pytest
import torch
from tiny import snapshot, tiny_model

import mechx
from mechx import Circuit, MechxError

PROMPT, CORRUPT = "When Mary and John went to", "When Tom and Anna went to"
CORPUS = [
    "John gave a drink to Mary",
    "The capital of France is Paris",
    "This movie was not bad",
    "Ben met Kate",
]


def log_probability(run, model):
    return run.last_logits.log_softmax(-1)[0, model.encode(" Mary")[0]].item()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_explorer_shows_the_models_own_attention_and_direct_effects(family):
    model = tiny_model(family)
    task = mechx.Task([{"clean": CORRUPT, "corrupt": PROMPT}, {"clean": PROMPT, "corrupt": CORRUPT}])
    circuit = Circuit.from_edges(model, ["embed->a0.h2.v", "a0.h2->m1", "m1->logits"])
    explorer = mechx.explore(model, task, circuit, example=1)
    run = model.run(PROMPT, cache=["a0.h2", "a0.h2.pattern", "m1"])
    assert "".join(explorer.tokens) == PROMPT
    assert np.allclose(explorer.details["a0.h2"]["pattern"], 100 * run.cache["a0.h2.pattern"][0], atol=0.501)
    for node in ("a0.h2", "m1"):
        fall = (
            run.last_logits
            - model.run(PROMPT, edits={"r1.post": lambda x, n=node: x - run.cache[n]}).last_logits
        )[0]
        token, value = explorer.details[node]["promotes"][0]
        assert [token] == model.tokens([int(fall.argmax())])
        assert value == pytest.approx(float(fall.max() - fall.mean()), abs=1e-3)
    with pytest.raises(MechxError, match="no example 2"):
        mechx.explore(model, task, circuit, example=2)


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_the_check_of_the_heads_is_a_real_intervention(family):
    model = tiny_model(family)
    report = mechx.report(model, PROMPT, target=" Mary", corrupt=CORRUPT)
    best = [name for name, _ in report["heads"].top(4)]
    donor = model.run(CORRUPT, cache=best)
    clean, knocked = (log_probability(model.run(PROMPT, edits=edits), model) for edits in ({}, donor.cache))
    assert report["heads_check"].values[-1, 0] == pytest.approx(clean - knocked, abs=1e-4)
    assert report["heads_check"].gap == pytest.approx(clean - log_probability(donor, model), abs=1e-4)
    assert report["words"].value == pytest.approx(clean, abs=1e-4)


def test_a_whole_report_is_saved_and_read_back(tmp_path):
    model, prompt = tiny_model(), "When <b>Mary</b> and John went to"
    mechx.GradientIndex.build(model, [*CORPUS, "<img src=x>"], tmp_path / "index", size=256)
    before = snapshot(model)
    report = mechx.report(model, prompt, target=" Mary", foil=" John", index=tmp_path / "index")
    assert snapshot(model) == before and report.omitted == {} and len(report.scores) == 7
    key = report["words"].top(1)[0][0]
    for contrast in report.contrasts:
        assert len(model.encode(contrast)) == len(model.encode(prompt)) and contrast != prompt
    assert any(key not in contrast.split() for contrast in report.contrasts)
    report.save(tmp_path / "r.json")
    mechx.load(tmp_path / "r.json").save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert report._repr_html_() in page and page.count("<h2>Check</h2>") == 3
    assert html.escape(prompt) in page and "<img src=x>" not in page


@pytest.mark.parametrize(
    ("family", "text", "missing"),
    [
        ("bert-classifier", PROMPT, {"examples"}),
        ("bert", "[MASK] Mary and John went to", {"examples"}),
        ("t5", PROMPT, {"examples", "heads"}),
    ],
)
def test_other_kinds_of_model_get_the_parts_that_can_be_right(family, text, missing):
    target = None if family.endswith("classifier") else "When"
    report = mechx.report(tiny_model(family), text, target=target)
    assert report.omitted.keys() == missing and repr(report).count("Left out") == len(missing)


def test_half_precision():
    model = tiny_model("llama")
    exact = mechx.report(model, PROMPT, target=" Mary", corrupt=CORRUPT)["heads"].values
    model.hf.to(torch.bfloat16)
    assert np.allclose(
        mechx.report(model, PROMPT, target=" Mary", corrupt=CORRUPT)["heads"].values, exact, atol=0.1
    )


def test_an_uneven_corrupt_prompt_is_refused():
    with pytest.raises(MechxError, match="uneven"):
        mechx.report(tiny_model(), PROMPT, target=" Mary", corrupt="When Tom went")
