"""Influence on pythia-70m: 256 texts of 64 tokens and 8 queries, beside kronfluence if it is installed.

python benchmarks/influence.py wikitext2_valid.txt [--parts dot ekfac index memory] [--no-peer]
"""

import argparse
import copy
import importlib.util
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peer_kronfluence
import torch
from harness import header, measure, row
from scipy.stats import spearmanr

import mechx
from mechx.training.gradients import Engine
from mechx.training.queries import read_queries

LENGTH, QUERIES, LARGE = 64, 8, 100_000
PARTS = ("dot", "ekfac", "index", "memory")


def records(rows: torch.Tensor) -> list[dict]:
    return [{"input_ids": ids} for ids in rows.tolist()]


def training_pass(hf, rows: torch.Tensor) -> None:
    for batch in rows.to(hf.device).split(16):
        hf(batch, labels=batch).loss.backward()
    hf.zero_grad()


def autograd_dots(hf, names: list[str], rows: torch.Tensor, queries: torch.Tensor) -> np.ndarray:
    def gradient(ids: torch.Tensor) -> torch.Tensor:
        ids = ids[None].to(hf.device)
        loss = torch.nn.functional.cross_entropy(hf(ids).logits[0, :-1], ids[0, 1:], reduction="sum")
        found = torch.autograd.grad(loss, [*map(hf.get_parameter, names)])
        return torch.cat([part.flatten() for part in found]).double()

    asked = torch.stack([gradient(ids) for ids in queries])
    return torch.stack([asked @ gradient(ids) for ids in rows]).cpu().numpy()


def rank_correlations(ours: np.ndarray, theirs: np.ndarray) -> str:
    each = [spearmanr(a, b).statistic for a, b in zip(ours.T, theirs.T, strict=True)]
    return f"{np.mean(each):.3f} (lowest query {min(each):.3f})"


def size_of(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def enlarge(index: mechx.GradientIndex) -> mechx.GradientIndex:
    """Copies of the first part, up to LARGE examples. A query reads them as it would any others."""
    manifest = json.loads((index.path / "index.json").read_text())
    for number in range(LARGE // len(index)):
        shutil.copytree(index.path / manifest["first"], index.path / f"part-{number}")
        manifest["parts"][f"part-{number}"] = len(index)
    (index.path / "index.json").write_text(json.dumps(manifest))
    return mechx.GradientIndex(index.model, index.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--examples", type=int, default=256)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    model, count = mechx.Model("EleutherAI/pythia-70m"), arguments.examples
    ids = torch.tensor(model.encode(arguments.text.read_text(encoding="utf-8")))
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    train, queries = rows[:count], rows[-QUERIES:]
    engine, with_peer = Engine(model), not arguments.no_peer and importlib.util.find_spec("kronfluence")
    layers = [layer.name for layer in engine.layers]  # with their biases, which kronfluence always takes

    def build(folder: str, texts: torch.Tensor) -> mechx.GradientIndex:
        return mechx.GradientIndex.build(model, records(texts), folder, progress=False)

    header()
    if "memory" in arguments.parts:
        for texts in (train, rows[: 10 * count]):
            with TemporaryDirectory() as folder:
                row(f"index build, {len(texts):,} texts", measure(lambda: build(folder, texts)))  # noqa: B023
    if arguments.parts == ["memory"]:
        return

    training_pass(model.hf, train[:16])  # warm up
    plain = measure(lambda: training_pass(model.hf, train))
    row("T: one plain training pass", plain)
    examples = [query.examples[0] for query in read_queries(model, records(train), None, None)[0]]
    least = measure(lambda: sum(1 for _ in engine.run(examples)))
    row("a pass without weight gradients, on mechx's kernels", least, plain.seconds)

    def ours(method: str):
        options = {"method": method, "parameters": layers, "progress": False}
        return measure(lambda: mechx.influence(model, records(queries), records(train), **options))

    def theirs(strategy: str):
        hf = copy.deepcopy(model.hf)
        torch.manual_seed(0)
        found = measure(lambda: peer_kronfluence.scores(hf, layers, train, queries, strategy))
        row(f"kronfluence, {strategy}", found, plain.seconds)
        return found

    if "index" in arguments.parts:
        with TemporaryDirectory() as folder:
            built = measure(lambda: build(folder, train))
            sizes = [size / count / 1e3 for size in (size_of(Path(folder), "0*"), size_of(Path(folder)))]
            note = f"{sizes[0]:.1f} kB an example; {sizes[1]:.1f} kB with the projection"
            row("index build", built, plain.seconds, least.seconds, note=note)
            indexed = built.result.query(records(queries), k=None).values
            large, [query] = enlarge(built.result), records(queries[:1])
            [asked], _ = read_queries(model, query, None, None)
            own = measure(lambda: asked.gradient(engine), repeats=5)
            whole = measure(lambda: large.query(query), repeats=5)
            note = f"{whole.seconds - own.seconds:.2f} s beyond its own gradient"
            row(f"a query on {len(large):,} examples", whole, note=note)
    if "dot" in arguments.parts:
        dot, peer = ours("dot"), theirs("identity") if with_peer else None
        names, double = Engine(model, layers).names, copy.deepcopy(model.hf).double()
        wanted, true = (autograd_dots(hf, names, train[:4], queries[:4]) for hf in (model.hf, double))
        ours64 = mechx.influence(
            mechx.Model(double, model.tokenizer),
            records(queries[:4]),
            records(train[:4]),
            method="dot",
            parameters=layers,
        )
        pairs = ((dot.result.values[:4, :4], wanted), (ours64.values, true), (wanted, true))
        errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]
        note = "off autograd by {:.1e}, in fp64 by {:.1e}; autograd's fp32 is off its fp64 by {:.1e}".format(
            *errors
        )
        del double, ours64
        row("exact dot products", dot, plain.seconds, least.seconds, peer and peer.seconds, note)
    if "ekfac" in arguments.parts:
        ekfac, peer = ours("ekfac"), theirs("ekfac") if with_peer else None
        others = {"kronfluence": peer.result} if peer else {}
        others |= {"the index": indexed} if "index" in arguments.parts else {}
        others |= {"dot products": dot.result.values} if "dot" in arguments.parts else {}
        notes = [f"{name} {rank_correlations(ekfac.result.values, other)}" for name, other in others.items()]
        note = "rank correlation with " + ", ".join(notes) if notes else ""
        row("EK-FAC, fit and score", ekfac, plain.seconds, 3 * least.seconds, peer and peer.seconds, note)


if __name__ == "__main__":
    main()
