"""Patching and circuit methods on the reference case, beside its right answers and the peers.

    python benchmarks/circuits.py [reference] [fine] [peers]

`peers` needs the `lens` extra, and AUTO_CIRCUIT_PYTHON (see peers.py).
"""

import argparse

import harness
import numpy as np
import peers as others
import reference
from harness import measure, row
from least import on_task

import mechx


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
    least = on_task(model, task, fast)
    for name, steps, work in (("eap", 1, "three runs"), ("eap-ig", 5, "five gradients")):
        timing = measure(lambda steps=steps: mechx.eap(model, task, steps=steps, progress=False), repeats=3)
        ours = dict(zip(timing.result.labels, timing.result.values, strict=True))
        error = max(abs(ours[edge] - value) for edge, value in expected[name.replace("-", "_")].items())
        row(f"`eap`, steps={steps}", timing, plain, least[work], peers.get(name), f"within {error:.0e}")
    circuit = mechx.Circuit.from_scores(timing.result, edges=1000)
    once = measure(lambda: mechx.evaluate(model, task, circuit), repeats=3)
    error = abs(once.result - expected["circuits"]["top1000"]["kl"])
    row("`evaluate`, 1,000 edges, from nothing", once, plain, note=f"KL within {error:.0e}")
    more = measure(lambda: mechx.evaluate(model, task, [circuit] * 6))
    more.seconds = (more.seconds - once.seconds) / 5
    row("`evaluate`, one more such circuit", more, plain, least["both runs"] - fast, peers.get("trial"))
    timing = measure(lambda: mechx.patch(model, task, "head", progress=False))
    error = np.abs(timing.result.values - reference.answers("heads")["gain"]).max()
    row("`patch`, 144 heads", timing, plain, least["heads"], note=f"within {error:.0e}")
    acdc_row(model, "acdc", plain, peers.get("trial"))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["reference", "fine"])
    parts, peers = parser.parse_args().parts, {}
    model, task = mechx.Model("gpt2", device="cpu"), reference.pairs()
    if "peers" in parts:
        peers = others.auto_circuit_seconds("gpt2", others.as_lines(task))
    plain, fast = reference.forward_pass(model, task)
    print(f"F = {plain:.3f} s; on mechx's kernels {fast:.3f} s")
    harness.header()
    if "reference" in parts:
        reference_rows(model, plain, fast, peers)
    if "fine" in parts:
        acdc_row(model, "acdc_fine", plain, peers.get("trial"))
    if "peers" in parts:
        peers["TransformerLens, 144 heads"] = others.lens_patch({"model": model, "task": task}, {})[1]
        print(f"Peers, in seconds: {peers}")


if __name__ == "__main__":
    main()
