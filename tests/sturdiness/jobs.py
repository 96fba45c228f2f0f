"""What the children run: the long jobs, and requests that are too large."""

import os
from functools import cache
from pathlib import Path

from tiny import tiny_hf, tiny_model, tiny_task, tokenizer
from training_oracle import TEXTS

import mechx

model = cache(tiny_model)
TASK, TEXT, HUGE = tiny_task(), "When Mary and John went to", 10**12


def acdc(folder):
    found = mechx.acdc(model(), TASK, threshold=0.003, checkpoint=folder / "search.json", progress=False)
    found.save(folder / "circuit.json")


def index(folder):
    mechx.GradientIndex.build(model(), TEXTS * 2, folder, size=700, shard_tokens=40, progress=False)


def sweep(folder):
    if not (saved := folder.parent / "model").exists():
        tiny_hf("gpt2").save_pretrained(saved)
        tokenizer().save_pretrained(saved)
    steps = {
        "task": {"call": "tasks.induction", "n": 2, "length": 2},
        "circuit": {"call": "acdc", "threshold": 1, "granularity": "head", "save": ["json", "dot"]},
    }
    config = {"model": str(saved), "steps": steps, "sweep": {"circuit.threshold": [1e-4, 1e-3, 1e-2]}}
    mechx.run_experiment(config, folder, progress=False)


def _config(text):
    Path("config.yaml").write_text(text)
    mechx.run_experiment("config.yaml", "out")


def _nested(first, repeat):
    """Twelve anchors, each of which names the one before ten times."""
    later = (f"  a{n + 1}: &a{n + 1} {repeat.format(', '.join([f'*a{n}'] * 10))}\n" for n in range(12))
    return f"steps:\n  a0: &a0 {first}\n" + "".join(later)


def _words(count):
    return " and" * count


def _long():
    return tiny_model("llama", max_position_embeddings=10**6)


def _deep():
    return tiny_model("llama", num_hidden_layers=60, num_attention_heads=128, hidden_size=256)


def _pair(count):
    return mechx.Task([{"clean": _words(count), "corrupt": _words(count - 1) + " to"}])


def _wide():
    return tiny_model("llama", intermediate_size=120_000, hidden_size=8)


def _scores():
    return mechx.occlusion(model(), TEXT, target=" Tom")


SWEEP = "steps:\n  a: {call: published_circuit}\nsweep:\n" + "".join(
    f"  a.x{n}: {list(range(100))}\n" for n in range(5)
)

LISTS, MERGES = _nested("[x]", "[{}]"), _nested("{x: 1}", "{{<<: [{}]}}")
PAIRS = LISTS.replace("steps:", "format_version: !!pairs").replace("  a", "- a")

# Each request, under the size that its refusal must give
TOO_LARGE = {
    f"{2**40:,}": {"subsets": lambda: mechx.shap(model(), _words(40), target=" to", budget=2**40)},
    "50,000": {
        "shap's units": lambda: mechx.shap(len, _words(50_000)),
        "occlusion's units": lambda: mechx.occlusion(len, _words(50_000)),
        "C-LIME's units": lambda: mechx.multilevel(len, _words(50_000), units="word"),
        "L-SHAP's units": lambda: mechx.multilevel(len, _words(50_000), units="word", estimator="lshap"),
    },
    "30,000": {
        "a text to run": lambda: model().run(_words(30_000)),
        "a text to explain": lambda: mechx.saliency(model(), _words(30_000)),
        "a target": lambda: mechx.occlusion(model(), "a", target=_words(30_000)),
        "a pair": lambda: mechx.eap(model(), _pair(30_000), metric="kl"),
        "a query": lambda: mechx.influence(model(), _words(30_000), TEXTS),
        "a report": lambda: mechx.report(model(), _words(30_000)),
        "attention flow": lambda: mechx.attention_flow(_long(), _words(30_000), target=" to"),
        "attention weights": lambda: mechx.attention(_long(), _words(30_000), target=" to"),
    },
    "240,000": {"a sweep of neurons": lambda: mechx.patch(_wide(), TASK, "neuron")},
    "89,397,000": {"a graph": lambda: mechx.eap(_deep(), TASK, granularity="neuron")},
    "000,000,000": {
        "lime's budget": lambda: mechx.lime(model(), TEXT, budget=HUGE),
        "IG's steps": lambda: mechx.integrated_gradients(model(), TEXT, steps=HUGE),
        "a curve's orders": lambda: mechx.deletion_curve(model(), _scores(), random_orders=HUGE),
        "a curve's points": lambda: mechx.deletion_curve(model(), _scores(), per="token", points=HUGE),
        "random sets": lambda: mechx.check_self_explanation(model(), TEXT, random_sets=HUGE),
        "an index's size": lambda: mechx.GradientIndex.build(model(), TEXTS, "index", size=HUGE),
        "a config's sweep": lambda: _config(SWEEP),
    },
    "more than 1,000,000": {
        "aliases of lists": lambda: _config(LISTS),
        "aliases that merge": lambda: _config(MERGES),
        "aliases in pairs": lambda: _config(PAIRS),
        "aliases in a key": lambda: _config(LISTS + "  ? *a12\n  : 1"),
        "aliases of a text": lambda: _config(f"format_version: [&a {'x' * 10**5}{', *a' * 2000}]"),
        "an alias of itself": lambda: _config("steps: &a [*a]"),
    },
}


def too_large(size, name, folder):
    os.chdir(folder)
    TOO_LARGE[size][name]()


def warm_up():
    """Make the imports once, and not in every child."""
    mechx.occlusion(model(), TEXT, max_new_tokens=1)
    tiny_model("llama")
