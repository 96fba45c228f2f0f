"""The inputs and jobs of methods.py. None is an input that the methods were tuned on."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import least
import peers
import reference

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRANSLATION = "Das alte Haus am Fluss wurde verkauft"


@dataclass
class Job:
    """One step of a config, and the same as a Python call."""

    name: str
    call: str
    arguments: dict = field(default_factory=dict)
    least: Callable | None = None
    peer: Callable | None = None  # takes the results so far and the arguments; gives a library and seconds
    shown: str = ""


@dataclass
class Case:
    title: str
    model: str
    jobs: list[Job]
    inputs: dict = field(default_factory=dict)  # steps that are not timed
    as_config: bool = True


def step(name: str) -> dict:
    return {"step": name}


def on_tasks(names: str, with_peers: bool = False) -> list[Job]:
    def runs(kind: str) -> Callable:
        return partial(least.passes, kind)

    scores, circuit, search = {"scores": step("eap5")}, {"circuit": step("top")}, least.reached
    jobs = [
        Job("eap1", "eap", {"steps": 1}, runs("three runs"), peers.auto_circuit("eap"), "1 step"),
        Job("eap5", "eap", {}, runs("five gradients"), peers.auto_circuit("eap-ig"), "5 steps"),
        Job("top", "Circuit.from_scores", {**scores, "edges": 1000}),
        Job(
            "evaluate", "evaluate", circuit, runs("three runs"), peers.auto_circuit("evaluate"), "1,000 edges"
        ),
        Job("assess", "assess", circuit, runs("three runs")),
        Job("heads", "patch", {}, runs("heads"), peers.lens_patch, "heads"),
        Job("mlps", "patch", {"sites": "mlp"}, runs("layers"), peers.lens_patch, "MLPs"),
        Job("estimate", "attribution_patch", {"sites": "neuron"}, runs("three runs"), peers.lens_estimate),
        Job("path", "path_patch", {}, runs("both runs")),
        Job("lens", "logit_lens", {"text": step("task")}, runs("one run"), peers.lens_layers),
        Job("direct", "direct_attribution", {}, runs("one run"), peers.lens_heads),
        Job("check", "check_task", {}, runs("both runs")),
        Job("curve", "faithfulness", scores, search),
        Job("acdc", "acdc", {"threshold": 0.0575}, search, peers.auto_circuit("trial"), "0.0575"),
        Job("necessity", "necessity", {"circuit": step("acdc")}, search),
        Job("explore", "explore", {"circuit": step("acdc")}),
        Job("roc", "roc", {"found": step("eap5"), "truth": step("top")}),
        Job("mib", "to_mib", {"result": step("eap5"), "path": {"out": "graph.json"}}),
        *(Job(f"d{n}", "discover", {"edges": n}, search, shown=f"{n:,} edges") for n in (100, 250, 1000)),
    ]
    chosen = [job for job in jobs if names == "all" or job.name in names.split()]
    for job in chosen:
        job.peer = job.peer if with_peers else None
    return chosen


def long_pairs(n: int, words: int) -> list[dict]:
    """IOI after fillers of uneven length, with a difference at the first token."""
    rng, places = random.Random(0), reference.WORDS["place"].split()
    fillers = [" ".join(rng.choices(places, k=words - words // 6 * row)) for row in range(n)]
    story = "When {} and {} went to the store, {} gave a drink to"
    clean, corrupt = story.format("Mary", "John", "John"), story.format("Anna", "Tom", "Paul")
    return [
        {"clean": f"The {f}. {clean}", "corrupt": f"A {f}. {corrupt}", "answer": " Mary", "wrong": " John"}
        for f in fillers
    ]


def on_text(text: str, names: str, budget: int, **shared) -> list[Job]:
    given, forward, backward = {"text": text, **shared}, least.sent, partial(least.sent, gradients=True)
    jobs = [
        Job("occlusion", "occlusion", given, forward, peers.captum_masks("FeatureAblation")),
        Job("shap", "shap", {**given, "budget": budget}, forward, peers.shap, f"{budget} calls"),
        Job(
            "lime",
            "lime",
            {**given, "budget": budget},
            forward,
            peers.captum_masks("Lime"),
            f"{budget} calls",
        ),
        Job("clime", "multilevel", {**given, "units": "phrase"}, forward, shown="C-LIME"),
        Job(
            "lshap", "multilevel", {**given, "units": "phrase", "estimator": "lshap"}, forward, shown="L-SHAP"
        ),
        Job("saliency", "saliency", given, backward, peers.captum_gradients("Saliency")),
        Job("product", "gradient_x_input", given, backward, peers.captum_gradients("InputXGradient")),
        Job(
            "integral",
            "integrated_gradients",
            {**given, "steps": 16},
            backward,
            peers.captum_gradients("IntegratedGradients"),
            "16 steps",
        ),
        Job("attention", "attention", given, forward, peers.attention_weights),
        Job("rollout", "attention_rollout", given, forward, peers.attention_weights),
        Job("flow", "attention_flow", given, forward, peers.networkx_flow),
        Job("deletion", "deletion_curve", {"scores": step("shap")}, forward),
        Job("insertion", "insertion_curve", {"scores": step("shap")}, forward),
        Job("table", "side_by_side", {"scores": [step("shap"), step("lime"), step("saliency")]}),
        Job("agreement", "agreement", {"scores": step("table")}),
    ]
    return [job for job in jobs if names == "all" or job.name in names.split()]


def on_corpus(corpus: list, queries: list, with_peers: bool) -> list[Job]:
    given, passes = {"query": queries, "corpus": corpus}, least.backward_passes
    peer = peers.kronfluence if with_peers else None
    twice = {"method": "tracin", "checkpoints": [step("model")] * 2}
    return [
        Job("dot", "influence", {**given, "method": "dot"}, passes, peer, "dot"),
        Job("cosine", "influence", {**given, "method": "cosine"}, passes, shown="cosine"),
        Job("tracin", "influence", given | twice, passes, shown="TracIn, 2 checkpoints"),
        Job("ekfac", "influence", given, passes, peer, "EK-FAC"),
        Job("retrained", "check_influence", {"scores": step("dot"), "examples": 2}),
        Job("index", "GradientIndex.build", {"corpus": corpus, "path": {"out": "index"}}, passes),
        Job("found", "index.query", {"query": queries}, passes),
    ]


def cases(prose: str, sentences: list[str]) -> dict[str, Case]:
    words = prose.split()
    passages = [" ".join(words[start : start + 12 + start % 29]) for start in range(1000, 60_000, 41)]
    masked = " ".join([*words[:12], "[MASK]", *words[13:20]])
    request = {"target": TRANSLATION, "fixed": ["Translate to German:"]}
    to_translate = "Translate to German: The old house near the river was sold to a young family."
    review = "Is this review positive or negative? The food was awful."
    core, cheap = "eap1 eap5 top evaluate", "estimate path lens direct"

    def ioi(n: int) -> dict:
        return {"task": {"call": "tasks.ioi", "n": n}}

    def over_texts(method: str, count: int, gradients: bool = False) -> Job:
        arguments = {"data": sentences[:count], "method": method}
        work = partial(least.sent, gradients=gradients)
        return Job(method, "explain_all", arguments, work, shown=f"{method}, {count} texts")

    def judged(scalarizer: str) -> Job:
        arguments = {"text": to_translate, "fixed": request["fixed"], "scalarizer": scalarizer}
        return Job(scalarizer, "occlusion", arguments, shown=f"answers judged by {scalarizer}")

    return {
        "pythia": Case("pythia-70m, 32 pairs", PYTHIA, on_tasks("all", with_peers=True), ioi(32)),
        "pythia-320": Case(
            "pythia-70m, 320 pairs",
            PYTHIA,
            on_tasks(f"{core} assess heads {cheap} check curve acdc necessity explore d250"),
            ioi(320),
        ),
        "long": Case(
            "GPT-2, 3 uneven pairs of up to 512 tokens",
            "gpt2",
            on_tasks(f"{core} mlps {cheap}"),
            {"task": {"call": "Task", "pairs": long_pairs(3, 496)}},
        ),
        "smol": Case(
            "SmolLM2-135M, 32 pairs",
            SMOL,
            on_tasks(f"{core} heads mlps {cheap} acdc d100 d250 d1000"),
            ioi(32),
            as_config=False,
        ),
        "smol-320": Case("SmolLM2-135M, 320 pairs", SMOL, on_tasks(core), ioi(320), as_config=False),
        "gpt2-320": Case(
            "GPT-2, 320 pairs", "gpt2", on_tasks(f"{core} heads d250"), ioi(320), as_config=False
        ),
        "bert": Case(
            "BERT, a masked word among 20",
            "google-bert/bert-base-uncased",
            on_text(masked, "all", 200, target="the"),
        ),
        "prompt": Case(
            "pythia-70m, 512 tokens by sentence",
            PYTHIA,
            on_text(" ".join(words[:440]), "all", 72, target=" of", units="sentence"),
        ),
        "t5": Case(
            "Flan-T5, a translation",
            "google/flan-t5-small",
            [
                Job(
                    "shap",
                    "shap",
                    {"text": to_translate, **request, "budget": 128},
                    least.sent,
                    shown="128 calls",
                ),
                *map(judged, ("cosine", "bertscore", "nli")),
            ],
        ),
        "chat": Case(
            "SmolLM2-135M-Instruct, a question",
            f"{SMOL}-Instruct",
            [
                Job("own", "check_self_explanation", {"text": review, "budget": 64, "max_new_tokens": 8}),
                Job("report", "report", {"text": review}),
            ],
        ),
        "texts": Case(
            "DistilBERT, SST-2 sentences",
            SENTIMENT,
            [
                over_texts("occlusion", 20),
                over_texts("saliency", len(sentences), gradients=True),
                over_texts("attention_rollout", len(sentences)),
                Job("words", "by_word", {"scores": step("saliency")}),
                Job("compared", "compare_methods", {"data": sentences[:2]}, shown="2 texts"),
            ],
        ),
        "corpus": Case("pythia-70m, 16 uneven texts", PYTHIA, on_corpus(passages[:16], passages[-2:], True)),
        "corpus-160": Case(
            "pythia-70m, 160 uneven texts",
            PYTHIA,
            [
                *on_corpus(passages[:160], passages[-2:], False),
                Job(
                    "words",
                    "TextIndex.build",
                    {"corpus": passages, "path": {"out": "words"}},
                    shown="1,440 texts",
                ),
                Job("hits", "words.search", {"query": passages[-1]}),
                Job("spans", "verbatim", {"text": " ".join(words[2000:2100]), "corpus": step("words")}),
            ],
        ),
    }
