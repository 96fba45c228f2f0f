"""Mistakes that every kind of method must name in the same way."""

import copy

import pytest
from tiny import tiny_hf, tiny_model, tiny_task, tokenizer
from tokenizers.processors import TemplateProcessing

import mechx
from mechx import MechxError

PROMPT = "The capital of France is"


def patch(model, prompt, answer):
    task = mechx.Task([{"clean": prompt, "corrupt": prompt, "answer": answer}])
    return mechx.patch(model, task, "mlp", metric="logprob")


def occlusion(model, prompt, answer):
    return mechx.occlusion(model, prompt, target=answer)


def influence(model, prompt, answer):
    return mechx.influence(model, prompt, ["a school"], target=answer, method="dot")


def test_a_bare_model_or_a_name(tmp_path):
    for model in (tiny_hf("gpt2"), "gpt2"):
        for function, *arguments in [
            (mechx.influence, PROMPT, [PROMPT]),
            (mechx.GradientIndex.build, [PROMPT], tmp_path),
            (mechx.GradientIndex, tmp_path),
            (mechx.tasks.ioi,),
            (mechx.logit_lens, PROMPT),
            (mechx.Circuit.from_edges, []),
            (mechx.assess, tiny_task(), None),
            (mechx.tasks.greater_than,),
            (mechx.check_task, tiny_task()),
            (mechx.compare_methods, [PROMPT]),
        ]:
            with pytest.raises(MechxError, match="Wrap it"):
                function(model, *arguments)


@pytest.mark.parametrize("method", [patch, occlusion, influence])
def test_added_tokens_without_embeddings(method):
    words = copy.deepcopy(tokenizer())
    words.add_tokens([f"<x{number}>" for number in range(40)])
    for prompt, answer in [("a <x39> b", " Paris"), (PROMPT, "<x39>")]:
        with pytest.raises(MechxError, match="resize_token_embeddings"):
            method(mechx.Model(tiny_hf("gpt2"), words), prompt, answer)


def test_a_tokenizer_that_ends_every_text():
    words = copy.deepcopy(tokenizer())
    words.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    model = mechx.Model(tiny_hf("gpt2"), words)
    for method in (patch, occlusion):
        with pytest.raises(MechxError, match="add_eos_token=False"):
            method(model, PROMPT, " Paris")
    assert influence(model, PROMPT, " Paris").values.all()  # it reads the prompt and answer as one text


@pytest.mark.parametrize("values", [[1, 2], ["high"]])
def test_scores_that_do_not_fit_their_labels(values):
    with pytest.raises(MechxError, match="label"):
        mechx.Scores(values, ["a"], "mine")


@pytest.mark.parametrize("method", [patch, occlusion, influence])
def test_one_rule_for_the_leading_space(method):
    model = tiny_model()
    for prompt in ("Answer:", "the year 1732", "(a)", 'He said "no."', "यह है"):
        with pytest.raises(MechxError, match="Write ' Paris'"):
            method(model, prompt, "Paris")
    for prompt, answer in [("It is 3.", "14"), ("東京", "は"), ("Answer:\n", "Paris"), ("a[MASK]", "Paris")]:
        method(model, prompt, answer)


def test_a_tilde_is_the_home_folder_everywhere(tmp_path, monkeypatch):
    model, home = tiny_model(), tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    (home / "texts.csv").write_text("text\na school\nthe park\n")
    mechx.GradientIndex.build(model, "~/texts.csv", "~/gradients")
    mechx.TextIndex.build("~/texts.csv", "~/words")
    mechx.acdc(model, tiny_task(), threshold=0.1, checkpoint="~/search.json").save("~/circuit.json")
    assert len(mechx.GradientIndex(model, "~/gradients")) == len(mechx.TextIndex("~/words")) == 2
    assert mechx.load("~/circuit.json").method == "acdc" and list(tmp_path.iterdir()) == [home]
    with pytest.raises(MechxError, match="another threshold"):
        mechx.acdc(model, tiny_task(), threshold=0.2, checkpoint="~/search.json")
