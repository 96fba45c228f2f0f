"""Word-level explanations beside shap, captum and inseq, which must be installed.

python benchmarks/features.py exact   --sentences sst2.tsv    every subset of each sentence, kept in runs/
python benchmarks/features.py shapley --sentences sst2.tsv
python benchmarks/features.py context gradients
"""

import argparse
import hashlib
import json
import math
from functools import partial
from pathlib import Path

import least
import numpy as np
import torch
from harness import header, measure, row

import mechx
from mechx.tables import read_table

ROOT = Path(__file__).parents[1]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOG_ODDS = {"target": "POSITIVE", "foil": "NEGATIVE", "progress": False}
CALLS = 512


def reference(name):
    return json.loads((ROOT / "tests/reference" / name).read_text())


def read_sentences(arguments):
    return [line.cells["text"] for line in read_table(arguments.sentences, ["text"], ["label"])]


def plain_log_odds(model, words, masks):
    """What a user of shap or captum writes: one padded batch through the plain model."""
    texts = [" ".join(word for word, kept in zip(words, mask, strict=True) if kept) for mask in masks]
    with torch.no_grad():
        logits = model.hf(**model.tokenizer(texts, padding=True, return_tensors="pt")).logits
    return logits[:, 1] - logits[:, 0]


def every_subset(model, sentence):
    """The value of each subset of the words, by its bits, and the Shapley values that follow."""
    words = sentence.split()
    count, file = (
        len(words),
        ROOT / "runs/features" / f"{hashlib.sha256(sentence.encode()).hexdigest()[:16]}.npy",
    )
    masks = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with model.session():
            np.save(file, torch.cat([plain_log_odds(model, words, part) for part in np.split(masks, 64)]))
    values = np.load(file).astype(float)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    return np.array([weights[masks[~has].sum(axis=1)] @ (values[has] - values[~has]) for has in masks.T])


def exact(arguments):
    model = mechx.Model(SENTIMENT)
    for sentence in read_sentences(arguments):
        if 12 <= len(sentence.split()) <= 14:
            every_subset(model, sentence)
    for case in reference("sentiment_shapley.json")["cases"]:
        text = " ".join(case["words"])
        shapley = mechx.shap(model, text, budget=2 ** len(case["words"]), **LOG_ODDS).values
        left_out = mechx.occlusion(model, text, **LOG_ODDS).values
        misses = np.abs(shapley - case["shapley"]).max(), np.abs(left_out - case["leave_one_out"]).max()
        print(f"{len(case['words'])} words: Shapley ±{misses[0]:.0e}, leave-one-out ±{misses[1]:.0e}")


def shapley(arguments):
    import shap
    from captum.attr import KernelShap

    model = mechx.Model(SENTIMENT)

    def with_shap(words):
        np.random.seed(0)
        explainer = shap.KernelExplainer(
            lambda masks: plain_log_odds(model, words, masks).numpy(), np.zeros((1, len(words)))
        )
        return explainer.shap_values(np.ones(len(words)), nsamples=CALLS - 2, l1_reg=False, silent=True)

    def with_captum(words):
        torch.manual_seed(0)
        explainer = KernelShap(partial(plain_log_odds, model, words))
        return explainer.attribute(torch.ones(1, len(words)), n_samples=CALLS, perturbations_per_eval=128)[
            0
        ].numpy()

    def with_mechx(budget, words):
        return mechx.shap(model, " ".join(words), budget=budget, **LOG_ODDS).values

    rivals = {f"mechx, {calls} calls": partial(with_mechx, calls) for calls in (CALLS, 256)}
    rivals |= {f"shap, {CALLS} calls": with_shap, f"captum, {CALLS} calls": with_captum}
    cases = [
        (s.split(), every_subset(model, s)) for s in read_sentences(arguments) if 12 <= len(s.split()) <= 14
    ]
    hard = reference("sentiment_shapley.json")["cases"][2]
    with_mechx(CALLS, hard["words"])
    print(f"| estimator | median error, {len(cases)} sentences | median time | reference sentence |")
    print("|---" * 4 + "|")
    for name, explain in rivals.items():
        errors, times = [], []
        for words, truth in [*cases, (hard["words"], hard["shapley"])]:
            timing = measure(partial(explain, words))
            errors.append(np.linalg.norm(timing.result - truth) / np.linalg.norm(truth))
            times.append(timing.seconds)
        print(
            f"| {name} | {np.median(errors[:-1]):.3f} | {np.median(times[:-1]):.2f} s | {errors[-1]:.3f} |",
            flush=True,
        )


def context(arguments):
    from captum.attr import FeatureAblation, LLMAttribution, TextTemplateInput

    case = reference("context_qa.json")
    model, sentences = mechx.Model(case["model"]), case["sentences"]
    prompt = " ".join(sentences) + case["question"]
    mechx.occlusion(model, "A short one", target=" too")
    given = TextTemplateInput(lambda *parts: " ".join(filter(None, parts)) + case["question"], sentences)
    ablation = LLMAttribution(FeatureAblation(model.hf), model.tokenizer)
    with torch.no_grad():
        captum = measure(partial(ablation.attribute, given, target=case["answer"], forward_in_tokens=False))

    def note(scores):
        gap = np.abs(captum.result.seq_attr.numpy() / len(model.encode(case["answer"])) - scores.values).max()
        return f"first: sentence {scores.values.argmax()}, planted: {case['cause']}; captum within {gap:.0e}"

    header()
    job = partial(mechx.occlusion, model, prompt, target=case["answer"], units=sentences, progress=False)
    with least.sent({"model": model}) as work:
        ours = measure(job)
    ids = torch.tensor([model.encode(prompt + case["answer"])])
    with torch.no_grad():
        plain = measure(partial(model.hf, ids, logits_to_keep=1), repeats=3).seconds
    row("leave one of 16 sentences out", ours, plain, work(), captum.seconds, note(ours.result))


def gradients(arguments):
    """All three use the same Gauss-Legendre points and a space as the baseline."""
    import inseq
    from captum.attr import LayerIntegratedGradients, LLMGradientAttribution, TextTokenInput

    model, steps = mechx.Model("gpt2"), 24
    prompt = "The Eiffel Tower, which was finished in 1889, is located in the city of"
    explain = partial(mechx.integrated_gradients, model, prompt, units="token", progress=False)
    answer = explain(max_new_tokens=10, steps=1).target
    space, count = model.encode(" ")[0], len(model.encode(answer))
    ours = measure(partial(explain, target=answer, steps=steps))
    gap = ours.result.value - ours.result.baseline_value

    table = model.hf.get_input_embeddings()
    other = inseq.load_model("gpt2", "integrated_gradients", model_kwargs={"attn_implementation": "sdpa"})
    for hf in (model.hf, other.model):
        hf.requires_grad_(False)
    attribution = LLMGradientAttribution(LayerIntegratedGradients(model.hf, table), model.tokenizer)
    captum = measure(
        partial(
            attribution.attribute,
            TextTokenInput(prompt, model.tokenizer, baselines=space),
            target=answer,
            n_steps=steps,
        )
    )
    other.tokenizer.unk_token = model.tokenizer.convert_ids_to_tokens(space)  # its baseline
    from_inseq = measure(
        partial(
            other.attribute,
            prompt,
            prompt + answer,
            n_steps=steps,
            show_progress=False,
            return_convergence_delta=True,
            attributed_fn="probability",
            attributed_fn_args={"logprob": True},
        )
    )
    inseq_error = abs(
        from_inseq.result[0].step_scores["deltas"].sum() / from_inseq.result[0].target_attributions.nansum()
    )
    captum_error = abs(captum.result.seq_attr.sum().item() / count / gap - 1)
    fastest = min(captum.seconds, from_inseq.seconds)
    header()
    row(f"captum, {steps} steps", captum, note=f"completeness error {captum_error:.4f}")
    row(
        f"inseq, {steps} steps",
        from_inseq,
        note=f"completeness error {inseq_error:.4f}; its path also moves the answer",
    )
    for name, options in {
        f"mechx, {steps} steps": {"steps": steps},
        "mechx, adaptive": {},
        f"mechx, {steps} steps, by token": {"steps": steps, "by_token": True},
    }.items():
        timing = measure(partial(explain, target=answer, **options))
        scores = timing.result
        error = abs(scores.flat()[1].sum() / gap - 1)
        row(name, timing, peer=fastest, note=f"completeness error {error:.4f}, {scores.steps} steps")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (exact, shapley, context, gradients)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sentences", help="a file with a text column, such as a sample of SST-2")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)
