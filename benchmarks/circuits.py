"""Patching and circuit methods: the reference case, and inputs that they were not tuned on.

    python benchmarks/circuits.py [reference] [fine] [peers] [wide] [--auto-circuit PYTHON]

`peers` needs the `lens` extra. auto-circuit needs an older TransformerLens, so give its own interpreter.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path

import harness
import numpy as np
import reference
import torch
from harness import measure, row

import mechx
from mechx.tasks.study import Study


def least_work(model: mechx.Model, task: mechx.Task, fast_pass: float) -> dict[str, float]:
    """Seconds of model work that each method cannot avoid, from one pass on mechx's kernels.

    Only tokens from the first difference on count, and for a patch only the layers from its own on.
    """
    layouts = [batch.layout for batch in Study(model, task, "kl").batches(streams=1)]
    rerun = fast_pass * sum(layout.moving for layout in layouts) / sum(layout.total for layout in layouts)
    layers, heads, both = model.config.num_hidden_layers, model.config.num_attention_heads, fast_pass + rerun
    return {
        "both runs": both,
        "eap": both + rerun,
        "eap-ig": both + 9 * rerun,
        "layers": both + layers / 2 * rerun,
        "heads": both + heads * layers / 2 * rerun,
    }


def time_lens_patching(task: mechx.Task) -> float:
    """TransformerLens, one head of each layer; every patch is one whole pass, so the rest cost the same."""
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("gpt2", device="cpu")
    clean, corrupt = (
        torch.tensor(bridge.tokenizer([getattr(p, side) for p in task]).input_ids)[:, -14:]
        for side in ("clean", "corrupt")
    )
    with torch.no_grad():
        _, cache = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))

        def patches() -> None:
            for name in (f"blocks.{layer}.attn.hook_z" for layer in range(12)):
                bridge.run_with_hooks(
                    corrupt,
                    fwd_hooks=[
                        (name, lambda z, hook, name=name: torch.cat([cache[name][:, :, :1], z[:, :, 1:]], 2))
                    ],
                )

        return measure(patches).seconds * 12


def time_auto_circuit(python: str) -> dict[str, float]:
    script = Path(__file__).with_name("peer_auto_circuit.py")
    done = subprocess.run(
        [python, script, reference.FOLDER / "ioi32.jsonl"], stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def acdc_row(model: mechx.Model, name: str, plain: float, peer_trial: float | None) -> None:
    task, expected = reference.pairs(), reference.answers(name)
    timing = measure(lambda: mechx.acdc(model, task, threshold=expected["threshold"], progress=False))
    circuit, kl = timing.result, mechx.evaluate(model, task, timing.result)
    shared = len(circuit.edges.keys() & expected["edges"].keys())
    note = f"{len(circuit)} edges, {shared} of the {len(expected['edges'])} expected; KL {kl:.3f}"
    row(
        f"`acdc` at {expected['threshold']}",
        timing,
        plain,
        None,
        peer_trial and peer_trial * expected["trials"],
        note,
    )


def reference_rows(model: mechx.Model, plain: float, fast: float, peers: dict[str, float]) -> None:
    task, expected = reference.pairs(), reference.answers("eap")
    least = least_work(model, task, fast)
    for name, steps in (("eap", 1), ("eap-ig", 5)):
        timing = measure(lambda steps=steps: mechx.eap(model, task, steps=steps, progress=False), repeats=3)
        ours = dict(zip(timing.result.labels, timing.result.values, strict=True))
        error = max(abs(ours[edge] - value) for edge, value in expected[name.replace("-", "_")].items())
        row(f"`eap`, steps={steps}", timing, plain, least[name], peers.get(name), f"within {error:.0e}")
    circuit = mechx.Circuit.from_scores(timing.result, edges=1000)
    once = measure(lambda: mechx.evaluate(model, task, circuit), repeats=3)
    error = abs(once.result - expected["circuits"]["top1000"]["kl"])
    row("`evaluate`, 1,000 edges, from nothing", once, plain, note=f"KL within {error:.0e}")
    more = measure(lambda: mechx.evaluate(model, task, [circuit] * 6))
    more.seconds = (more.seconds - once.seconds) / 5
    row("`evaluate`, one more such circuit", more, plain, least["both runs"] - fast, peers.get("evaluate"))
    timing = measure(lambda: mechx.patch(model, task, "head", progress=False))
    error = np.abs(timing.result.values - reference.answers("heads")["gain"]).max()
    row("`patch`, 144 heads", timing, plain, least["heads"], peers.get("patch"), f"within {error:.0e}")
    acdc_row(model, "acdc", plain, peers.get("trial"))


def long_pairs(model: mechx.Model, tokens: int, n: int) -> mechx.Task:
    """IOI after a different filler of up to `tokens` tokens in each pair, with an early difference."""
    rng, words = random.Random(0), reference.WORDS["place"].split()
    fillers = [" ".join(rng.choices(words, k=int(tokens * rng.uniform(0.6, 1)) - 20)) for _ in range(n)]
    return mechx.Task(
        {
            "clean": f"The {f}. {p.clean}",
            "corrupt": f"A {f}. {p.corrupt}",
            "answer": p.answer,
            "wrong": p.wrong,
        }
        for f, p in zip(fillers, mechx.tasks.ioi(model, n=n), strict=True)
    )


def wide_rows(title: str, model: mechx.Model, task: mechx.Task, methods: str) -> None:
    plain, fast = reference.forward_pass(model, task, repeats=3 if len(task) < 100 else 1)
    least, quiet, found = least_work(model, task, fast), {"progress": False}, {}

    def circuit() -> mechx.Circuit:
        return mechx.Circuit.from_scores(found["eap"], edges=1000)

    jobs = {
        "eap": ("eap", lambda: mechx.eap(model, task, steps=1, **quiet)),
        "eap-ig": ("eap-ig", lambda: mechx.eap(model, task, **quiet)),
        "evaluate": (None, lambda: mechx.evaluate(model, task, circuit())),
        "patch-heads": ("heads", lambda: mechx.patch(model, task, "head", **quiet)),
        "patch-mlps": ("layers", lambda: mechx.patch(model, task, "mlp", **quiet)),
        "attribution_patch": ("eap", lambda: mechx.attribution_patch(model, task, "neuron")),
        "path_patch": ("both runs", lambda: mechx.path_patch(model, task, **quiet)),
        "logit_lens": (None, lambda: mechx.logit_lens(model, task)),
        "direct_attribution": (None, lambda: mechx.direct_attribution(model, task)),
        "faithfulness": (None, lambda: mechx.faithfulness(model, task, found["eap-ig"], **quiet)),
        "acdc": (None, lambda: mechx.acdc(model, task, threshold=0.0575, **quiet)),
        "necessity": (None, lambda: mechx.necessity(model, task, found["acdc"], **quiet)),
        "discover": (None, lambda: mechx.discover(model, task, edges=100, **quiet)),
    }
    least |= {"evaluate": 2 * least["both runs"] - fast, "logit_lens": fast, "direct_attribution": fast}
    for name in methods.split():
        work, job = jobs[name]
        timing = measure(job)
        found[name] = timing.result
        note = f"{timing.result.info['trials']:,} trials" if name == "acdc" else ""
        row(f"{title}: {name}", timing, plain, least.get(work or name), note=note)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["reference", "fine", "wide"])
    parser.add_argument("--auto-circuit")
    arguments = parser.parse_args()
    peers = time_auto_circuit(arguments.auto_circuit) if arguments.auto_circuit else {}
    model = mechx.Model("gpt2", device="cpu")
    plain, fast = reference.forward_pass(model, reference.pairs())
    print(f"F = {plain:.3f} s; on mechx's kernels {fast:.3f} s")
    harness.header()
    if "reference" in arguments.parts:
        if "peers" in arguments.parts:
            peers["patch"] = time_lens_patching(reference.pairs())
        reference_rows(model, plain, fast, peers)
    if "fine" in arguments.parts:
        acdc_row(model, "acdc_fine", plain, peers.get("trial"))
    print(f"Peers, in seconds: {peers}" if peers else "", end="\n" * bool(peers))
    if "wide" in arguments.parts:
        core, small = "eap eap-ig evaluate", "attribution_patch path_patch logit_lens direct_attribution"
        wide_rows("gpt2, 320 pairs", model, reference.more_pairs(model, 320), f"{core} patch-mlps")
        wide_rows(
            "gpt2, 3 uneven pairs of up to 512 tokens", model, long_pairs(model, 512, 3), f"{core} patch-mlps"
        )
        model = mechx.Model("EleutherAI/pythia-70m", device="cpu")
        everything = f"{core} patch-heads {small} faithfulness acdc necessity discover"
        wide_rows("pythia-70m, 32 pairs", model, mechx.tasks.ioi(model, n=32), everything)
        wide_rows(
            "pythia-70m, 320 pairs", model, mechx.tasks.ioi(model, n=320), f"{core} patch-heads discover"
        )
        model = mechx.Model("HuggingFaceTB/SmolLM2-135M", device="cpu")
        wide_rows(
            "SmolLM2-135M, 32 pairs", model, mechx.tasks.ioi(model, n=32), f"{core} patch-heads {small}"
        )


if __name__ == "__main__":
    main()
