"""Answers compared as text, from functions and from models."""

import numpy as np
import pytest
import torch
import transformers
from tiny import tiny_hf, tiny_model, tokenizer

import mechx
from mechx import MechxError
from mechx.features.scalarizers import JUDGES, similarity

MINILM = JUDGES["cosine"]


def hosted(text):
    return "The keeper is Orla Finch." if "Orla" in text else "Sorry, I do not know."


def same(answer, reference):
    return answer == reference


@pytest.mark.parametrize("scalarizer", [None, f"bertscore:{MINILM}", same])
def test_a_text_function_is_explained(scalarizer):
    scores = mechx.shap(hosted, "Ask Orla today", scalarizer=scalarizer)
    assert scores.target == "The keeper is Orla Finch." and scores.value == pytest.approx(1, abs=1e-5)
    assert scores.values[1] > 0.3 and scores.values[[0, 2]] == pytest.approx(0, abs=1e-5)


def test_target_and_foil_as_text():
    scores = mechx.occlusion(hosted, "Ask Orla", target=hosted(""), foil=hosted("Orla"), scalarizer=same)
    assert scores.values.tolist() == [0, -2]


def test_a_function_gets_messages_if_given_messages():
    seen, messages = [], [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Ask Orla"}]
    scores = mechx.occlusion(
        lambda given: seen.append(given) or hosted(str(given)), messages, scalarizer=same
    )
    assert scores.top(1) == [("Orla", 1)] and len(seen) == 5
    assert [messages[0], {"role": "user", "content": "Ask"}] in seen


def test_a_models_fresh_answers_are_compared():
    model = tiny_model("llama")

    def answer(text):
        ids = torch.tensor([model.encode(text)])
        return model.tokenizer.decode(
            model.hf.generate(ids, max_new_tokens=3)[0, ids.shape[1] :], skip_special_tokens=True
        )

    def overlap(a, b):
        return len(set(a) & set(b))

    text = "Mary went to the store"
    ours = mechx.occlusion(model, text, scalarizer=overlap, max_new_tokens=3)
    assert (
        ours.values.any() and (ours.values == mechx.occlusion(answer, text, scalarizer=overlap).values).all()
    )


def test_cosine_and_bertscore_follow_their_definitions():
    words, encoder = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    pair = ("A cat sat on the old mat.", "Cats sit.")
    with torch.no_grad():
        a, b = (
            encoder(**words(text, return_tensors="pt"), output_hidden_states=True).hidden_states
            for text in pair
        )
    assert similarity("cosine", [pair]) == pytest.approx(
        torch.cosine_similarity(a[6].mean(1), b[6].mean(1)), abs=1e-5
    )
    alike = torch.cosine_similarity(a[4][0, :, None], b[4][0, None], dim=-1)
    precision, recall = alike[1:-1].amax(1).mean(), alike[:, 1:-1].amax(0).mean()
    expected = [2 / (1 / precision + 1 / recall).item(), 0]
    assert similarity(f"bertscore:{MINILM}", [pair, ("", "Cats")]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(MechxError, match="reads at most 512"):
        similarity("cosine", [("cat " * 600, "cat")])


def test_nli_is_the_log_odds_of_entailment_both_ways(tmp_path):
    judge = tiny_hf("bert-classifier", id2label={0: "neutral", 1: "ENTAILMENT", 2: "contradiction"})
    judge.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    pairs = [("Mary went to the store", "Tom"), ("not bad", "wonderful")]

    def odds(a, b):
        return judge(**tokenizer()(a, b, return_tensors="pt")).logits.softmax(1)[0, 1].logit().item()

    expected = [np.mean([odds(a, b), odds(b, a)]) for a, b in pairs]
    assert similarity(f"nli:{tmp_path}", pairs) == pytest.approx(expected, abs=1e-4)


def test_bad_replies_are_refused():
    with pytest.raises(MechxError, match="string or a number; got None"):
        mechx.occlusion(lambda text: None, "a b")
    with pytest.raises(MechxError, match="always text"):
        mechx.occlusion(lambda text: text if "a" in text else 0, "a b")
    with pytest.raises(MechxError, match="finite number"):
        mechx.occlusion(hosted, "a b", scalarizer=lambda a, b: "close")
    with pytest.raises(MechxError, match="function must return a finite"):
        mechx.shap(lambda text: float("nan"), "a b")
