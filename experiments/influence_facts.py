"""Planted facts: fine-tune pythia-70m on invented facts among look-alikes, then find each fact's source.

    python experiments/influence_facts.py wikitext2_valid.txt --out facts/

Each person's city is stated once. Two more sentences name the person and two more name the city, so neither
word alone finds the source. A control is the same query about a stranger. The fine-tuned model is kept
in --out.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

import mechx

PLACES = """Lisbon:Portugal Oslo:Norway Cairo:Egypt Tokyo:Japan Dublin:Ireland Vienna:Austria Athens:Greece
Warsaw:Poland Madrid:Spain Havana:Cuba Lima:Peru Nairobi:Kenya Helsinki:Finland Budapest:Hungary
Bangkok:Thailand Stockholm:Sweden"""
SYLLABLES = "bran dor fel gri hob jun kel mor nix pol quen tav vor zel"
STRANGER = "Ulmet Casrow"
SOURCES = ["{} lives in", "{} has a house in", "{} moved last year to", "{} rents a flat in"]
OF_THE_PERSON = ["The hobby that {} loves is chess.", "The sister of {} is a nurse.", "{} is fond of soup."]
OF_THE_CITY = ["The home town of the mayor is {}.", "The train to {} was late.", "It often rains in {}."]
FILLERS, EPOCHS, RATE = 80, 4, 3e-5


def make_data(text: str) -> tuple[list[str], dict[str, list[dict]], list[dict]]:
    """The corpus, with fact n in row n, three ways to ask for each fact, and a control for each query."""
    chance, sources, others = random.Random(0), [], []
    queries, controls = defaultdict(list), defaultdict(list)
    for place in PLACES.split():
        city, country = place.split(":")
        name = " ".join("".join(chance.sample(SYLLABLES.split(), 2)).title() for _ in range(2))
        wording = chance.choice(SOURCES)
        sources.append(f"{wording.format(name)} {city}.")
        others += [line.format(name) for line in chance.sample(OF_THE_PERSON, 2)]
        others += [line.format(city) for line in chance.sample(OF_THE_CITY, 2)]
        for kind, prompt, answer in (
            ("same words", wording, city),
            ("paraphrase", "The home town of {} is", city),
            ("implied", "The country where {} resides is", country),
        ):
            queries[kind].append({"prompt": prompt.format(name), "answer": f" {answer}"})
            controls[kind].append({"prompt": prompt.format(STRANGER), "answer": f" {answer}"})
    sentences = [f"{s.strip()} ." for s in text.split(" . ") if 8 <= len(s.split()) <= 16 and "\n" not in s]
    corpus = sources + others + chance.sample(sentences, FILLERS)
    return corpus, queries, [control for kind in controls.values() for control in kind]


def fine_tune(corpus: list[str], out: Path) -> None:
    model, chance = mechx.Model("EleutherAI/pythia-70m"), random.Random(0)
    optimizer = torch.optim.AdamW(model.hf.parameters(), RATE, fused=True)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    for _ in range(EPOCHS):
        shuffled = chance.sample(corpus, len(corpus))
        for start in range(0, len(corpus), 8):
            batch = model.tokenizer(shuffled[start : start + 8], padding=True, return_tensors="pt").to(
                model.device
            )
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            model.hf(**batch, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.hf.save_pretrained(out)
    model.tokenizer.save_pretrained(out)


def methods(model: mechx.Model, corpus: list[str], queries: list[dict], controls: list[dict]):
    """Each method's scores, as [example, query]."""
    with TemporaryDirectory() as folder:
        words, bm25 = mechx.TextIndex.build(corpus, folder), np.zeros((len(corpus), len(queries)))
        for column, query in zip(bm25.T, queries, strict=True):
            found = words.search(query["prompt"] + query["answer"], k=len(corpus))
            column[[source["document"] for source in found.sources]] = found.values
    yield "BM25", bm25
    for method in ("dot", "cosine"):
        yield method, mechx.influence(model, queries, corpus, method=method, highlight=0).values
    exact, control = np.hsplit(mechx.influence(model, queries + controls, corpus, highlight=0).values, 2)
    yield "ekfac", exact
    yield "ekfac on BM25's top 20", np.where(bm25 >= np.sort(bm25, 0)[-20], exact, -np.inf)
    yield "ekfac minus a control", exact - control
    with TemporaryDirectory() as folder:
        index = mechx.GradientIndex.build(model, corpus, folder)
        indexed, control = np.hsplit(index.query(queries + controls, k=None).values, 2)
    yield "index", indexed
    yield "index minus a control", indexed - control


def answers_rightly(model: mechx.Model, query: dict) -> bool:
    return bool(model.run([query["prompt"]]).last_logits.argmax() == model.encode(query["answer"])[0])


def cell(scores: np.ndarray) -> str:
    """How many sources rank first, and their mean reciprocal rank. A tie counts against the source."""
    ranks = (scores >= scores.diagonal()).sum(0)
    return f"{(ranks == 1).sum()} of {len(ranks)}, {(1 / ranks).mean():.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    corpus, kinds, controls = make_data(arguments.text.read_text(encoding="utf-8"))
    if not (arguments.out / "tokenizer.json").exists():
        fine_tune(corpus, arguments.out)
    model, queries = mechx.Model(arguments.out), [query for kind in kinds.values() for query in kind]
    right = [sum(answers_rightly(model, query) for query in kind) for kind in kinds.values()]
    print(f"| method | {' | '.join(kinds)} |\n|---|---|---|---|")
    print("| the model answers rightly |", *(f"{count} |" for count in right))
    for name, scores in methods(model, corpus, queries, controls):
        print(f"| {name} |", *(f"{cell(part)} |" for part in np.hsplit(scores, len(kinds))), flush=True)


if __name__ == "__main__":
    main()
