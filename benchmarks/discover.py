"""`discover` beside ACDC and EAP-IG at the same size, by held-out KL; and ROC against published circuits.

    python benchmarks/discover.py [ioi] [greater_than] [--keep FOLDER]

ACDC takes a threshold, not a size, so its KL is read off the line through the nearest runs, on log axes.
Those runs take over an hour on two cores; `--keep` holds their checkpoints for the next time.
"""

import argparse
from pathlib import Path

import numpy as np
import reference
from harness import measure
from scipy.interpolate import make_interp_spline

import mechx
from mechx.circuits import selection
from mechx.circuits.circuit import named

SIZES = (100, 250, 1000)
THRESHOLDS = {
    "ioi": (0.0575, 0.022, 0.01, 0.0009, 0.0004),
    "greater_than": (0.004, 0.002, 0.0005, 0.0001, 0.00002),
}


def best_of_scores(model: mechx.Model, held_out: mechx.Task, every: list[mechx.Scores], size: int) -> float:
    """On either metric, by greedy search or by the top edges, topped up for those that dangle."""
    circuits = []
    for scores in every:
        graph, matrix = selection.graph_of_scores(scores), selection.score_matrix(scores)
        circuits.append(
            mechx.Circuit(named(graph, selection.fill(graph, np.abs(matrix), size), matrix), graph)
        )
        circuits.append(mechx.Circuit.from_scores(scores, edges=size, select="greedy"))
    return min(mechx.evaluate(model, held_out, circuits))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(THRESHOLDS))
    parser.add_argument("--keep", type=Path, default=Path("runs/acdc"))
    parser.add_argument("--only", choices=["baselines", "discover"])
    arguments = parser.parse_args()
    model = mechx.Model("gpt2", device="cpu")
    tasks = {
        "ioi": (reference.pairs(), reference.more_pairs(model, 100)),
        "greater_than": mechx.tasks.greater_than(model, n=132).split(100, seed=None),
    }
    for name in arguments.tasks:
        task, held_out = tasks[name]
        if arguments.only != "discover":
            baselines(model, name, task, held_out, arguments.keep)
        if arguments.only != "baselines":
            plain = reference.forward_pass(model, task)[0]
            for size in SIZES:
                timing = measure(
                    lambda size=size, task=task: mechx.discover(model, task, edges=size, progress=False)
                )
                kl = [mechx.evaluate(model, pairs, timing.result) for pairs in (held_out, task)]
                cost = f"{timing.seconds:.0f} s, {timing.seconds / plain:.0f} F, {timing.peak_gb:.1f} GB"
                found = f"KL {kl[0]:.4f} ({kl[1]:.4f} on its own pairs)"
                margin = mechx.evaluate(model, held_out, timing.result, metric="logit_diff")
                print(f"{name}, {size} edges: {found}, logit difference {margin:.2f}; {cost}", flush=True)


def baselines(model: mechx.Model, name: str, task: mechx.Task, held_out: mechx.Task, keep: Path) -> None:
    found = [
        mechx.acdc(model, task, threshold=threshold, checkpoint=keep / f"{name}-{threshold}.json").pruned()
        for threshold in THRESHOLDS[name]
    ]
    sizes, kl = [len(circuit) for circuit in found], mechx.evaluate(model, held_out, found)
    print(f"{name}: ACDC's sizes {sizes}, KL {np.round(kl, 4)}")
    scores = [mechx.eap(model, task, metric=metric) for metric in ("kl", "logit_diff")]
    for size in SIZES:
        acdc = np.exp(make_interp_spline(np.log(sizes), np.log(kl), k=1)(np.log(size)))
        scored = best_of_scores(model, held_out, scores, size)
        print(f"{name}, {size} edges: ACDC {acdc:.4f}, EAP-IG {scored:.4f}")
    ranked = {f"ACDC down to {least}": found[:runs] for runs, least in enumerate(THRESHOLDS[name], 1)}
    ranked |= {"EAP-IG, KL": scores[0], "EAP-IG, logit difference": scores[1]}
    for method, result in ranked.items():
        areas = [f"{mechx.roc(result, name, level=level).auc:.3f}" for level in ("edge", "node")]
        print(f"{name}, {method}: edge / node AUC {' / '.join(areas)}", flush=True)


if __name__ == "__main__":
    main()
