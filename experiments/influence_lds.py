"""The linear datamodeling score: do influence scores predict what retraining on half the data does?

    python experiments/influence_lds.py wikitext2_valid.txt --out lds/

Pre-trains a small GPT-NeoX on most of the text, then fine-tunes it on 512 other passages, and again on each
of 100 random halves of them. The models and their losses are kept in --out. kronfluence is scored too if it
is installed.
"""

import argparse
import copy
import importlib.util
import runpy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr
from tokenizers import ByteLevelBPETokenizer

import mechx

VOCABULARY, LENGTH, EXAMPLES, QUERIES, HALVES = 1024, 32, 512, 128, 100
EPOCHS, RATE = 3, 5e-4


def losses(hf, rows: torch.Tensor) -> torch.Tensor:
    logits = hf(rows).logits[:, :-1]
    each = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="none")
    return each.view(len(rows), -1).sum(1)


def train(start, rows: torch.Tensor, epochs: int, rate: float, seed: int) -> list:
    """AdamW with a rate that falls to zero. Returns the model after each epoch."""
    hf, order, saved = copy.deepcopy(start), torch.Generator().manual_seed(seed), []
    optimizer = torch.optim.AdamW(hf.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * -(-len(rows) // 16))
    for _ in range(epochs):
        for batch in rows[torch.randperm(len(rows), generator=order)].split(16):
            losses(hf, batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        saved.append(copy.deepcopy(hf))
    return saved


def retrain(text: str, out: Path) -> None:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], vocab_size=VOCABULARY, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    torch.manual_seed(0)
    rest, late = rows[: -2 * EXAMPLES], rows[-2 * EXAMPLES :][torch.randperm(2 * EXAMPLES)]
    examples, queries = late[:EXAMPLES], late[-QUERIES:]  # from articles that pre-training does not see
    config = transformers.GPTNeoXConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    start = train(transformers.GPTNeoXForCausalLM(config), rest, 2, 3e-3, 0)[-1]
    for epoch, hf in enumerate(train(start, examples, EPOCHS, RATE, 0)):
        hf.save_pretrained(out / f"epoch{epoch}")
        tokenizer.save_pretrained(out / f"epoch{epoch}")
    halves = torch.stack([torch.randperm(EXAMPLES) < EXAMPLES // 2 for _ in range(HALVES)])
    measured = []
    for seed, half in enumerate(halves):
        hf = train(start, examples[half], EPOCHS, RATE, seed)[-1]
        measured.append(losses(hf, queries).detach())
    np.savez(
        out / "truth.npz", examples=examples, queries=queries, halves=halves, losses=torch.stack(measured)
    )


def lds(scores: np.ndarray, truth) -> np.ndarray:
    """For each query, the rank correlation of each half's measured loss with minus its summed scores."""
    predicted = -(truth["halves"] @ scores)
    return np.array([spearmanr(a, b).statistic for a, b in zip(predicted.T, truth["losses"].T, strict=True)])


def methods(out: Path, truth):
    checkpoints = [out / f"epoch{epoch}" for epoch in range(EPOCHS)]
    model = mechx.Model(checkpoints[-1], device="cpu")
    corpus, queries = (
        [{"input_ids": row} for row in truth[name].tolist()] for name in ("examples", "queries")
    )
    rates = [RATE * (1 - (epoch + 0.5) / EPOCHS) for epoch in range(EPOCHS)]
    for method in ("dot", "cosine", "tracin", "ekfac"):
        options = {"checkpoints": checkpoints, "learning_rates": rates} if method == "tracin" else {}
        yield method, mechx.influence(model, queries, corpus, method=method, highlight=0, **options).values
    for size in (16_384, 4096, 1024):
        with TemporaryDirectory() as folder:
            index = mechx.GradientIndex.build(model, corpus, folder, size=size, progress=False)
            yield f"index of {size:,} bytes", index.query(queries, k=None).values
    if importlib.util.find_spec("kronfluence"):
        peer = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "peer_kronfluence.py"))["scores"]
        modules = [name.removesuffix(".weight") for name in index.settings["parameters"]]
        rows = [torch.from_numpy(truth[name]) for name in ("examples", "queries")]
        torch.manual_seed(0)
        yield "kronfluence's EK-FAC", peer(model.hf, modules, *rows, "ekfac")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if not (arguments.out / "truth.npz").exists():
        retrain(arguments.text.read_text(encoding="utf-8"), arguments.out)
    truth = dict(np.load(arguments.out / "truth.npz"))
    found = {name: lds(scores, truth) for name, scores in methods(arguments.out, truth)}
    print("| method | LDS | minus our EK-FAC |\n|---|---|---|")
    for name, values in found.items():
        cells = [
            f"{x.mean():.3f} ± {x.std(ddof=1) / len(x) ** 0.5:.3f}" for x in (values, values - found["ekfac"])
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
