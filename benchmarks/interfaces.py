"""Start-up times, and the views.

python benchmarks/interfaces.py [startup] [views]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import measure

import mechx
from mechx.circuits.graph import Graph

MODEL = "distilgpt2"
PROMPT = "The Louvre is in the city of"
# Each frame moves the slider across a twentieth of the edges, and waits until the browser has painted.
DRAG = """async () => {
  const slider = document.getElementById("threshold"), times = [];
  for (let step = 0; step < 80; step++) {
    const start = performance.now();
    slider.value = slider.max * Math.abs(1 - (step % 40) / 20);
    slider.dispatchEvent(new Event("input"));
    await new Promise(requestAnimationFrame);
    times.push(performance.now() - start);
  }
  return times;
}"""


def process_seconds(*arguments, repeats=3):
    run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    return measure(run, repeats).seconds


def startup(_folder):
    print("| start-up | time |\n|---|---|")
    print(f"| `mechx --help` | {process_seconds('-m', 'mechx', '--help', repeats=5):.2f} s |")
    print(f"| `python -c 'import mechx'` | {process_seconds('-c', 'import mechx', repeats=5):.2f} s |")
    timed = (
        "from time import perf_counter as now; start = now(); import torch; middle = now();"
        "from mechx import *; print(middle - start, now() - middle)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", timed]).split() for _ in range(3)]
    torch_alone, ours = np.median(np.array(runs, dtype=float), axis=0)
    print(f"| `import torch` | {torch_alone:.2f} s |")
    print(f"| every public name of mechx, after torch | {ours:.2f} s |")
    script = f"import mechx; print(mechx.shap(mechx.Model({MODEL!r}), {PROMPT!r}, target=' Paris'))"
    print(f"| `shap` as a Python script | {process_seconds('-c', script, repeats=1):.1f} s |")
    command = ["-m", "mechx", "explain", MODEL, PROMPT, "--target", " Paris"]
    print(f"| the same as `mechx explain` | {process_seconds(*command, repeats=1):.1f} s |")


def views(folder):
    from playwright.sync_api import sync_playwright

    print("| edges | SVG drawing | explorer file | a frame while sliding, median | slowest frame |")
    print("|---" * 5 + "|")
    graph, random = Graph(12, 12), np.random.default_rng(0)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1400, "height": 1000})
        for count in (30, 300, 1000):
            edges = {
                str(edge): random.normal() ** 3 for edge in random.choice(graph.edges, count, replace=False)
            }
            circuit = mechx.Circuit(edges, graph)
            svg, html = (
                measure(partial(circuit.save, folder / name)).seconds for name in ("c.svg", "c.html")
            )
            page.goto((folder / "c.html").as_uri())
            frames = page.evaluate(DRAG)
            sliding = f"{statistics.median(frames):.0f} ms | {max(frames):.0f} ms"
            print(f"| {count:,} | {svg:.2f} s | {html:.2f} s | {sliding} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (startup, views):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(Path(scratch))
                print()
