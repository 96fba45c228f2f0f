"""The reference IOI pairs, more of their kind, and the plain forward pass that times are given in."""

import json
from pathlib import Path

import torch
from harness import measure

import mechx
from mechx.core.batching import pad

FOLDER = Path(__file__).parent.parent / "tests" / "reference"
FRAMES = ("After {} and {} went to the {{place}}, {} handed", "When {} and {} went to the {{place}}, {} gave")
WORDS = {
    "name": "Alice Amy Anna Ben Dan David Emily James John Kate Laura Mark Martin Mary "
    "Paul Peter Rose Sam Sarah Tom",
    "place": "garden hospital house office restaurant school station store",
    "object": "basketball bone computer drink kiss necklace ring snack",
}


def answers(name: str) -> dict:
    return json.loads((FOLDER / f"ioi32_{name}.json").read_text())


def pairs() -> mechx.Task:
    return mechx.Task.from_file(FOLDER / "ioi32.jsonl")


def more_pairs(model: mechx.Model, n: int, seed: int = 1) -> mechx.Task:
    """From the same templates and words."""

    def prompts(*orders: tuple[int, ...]) -> list[str]:
        slots = [[f"{{name{number}}}" for number in order] for order in orders]
        return [f"<|endoftext|>{frame.format(*names)} a {{object}} to" for frame in FRAMES for names in slots]

    return mechx.Task.from_template(
        model,
        clean=prompts((1, 2, 2), (2, 1, 2)),
        corrupt=prompts((3, 4, 5), (3, 4, 5)),
        answer=" {name1}",
        wrong=" {name2}",
        words={key: words.split() for key, words in WORDS.items()},
        n=n,
        seed=seed,
        name="ioi",
    )


def forward_pass(model: mechx.Model, task: mechx.Task, repeats: int = 5) -> tuple[float, float]:
    """Seconds for F, a plain pass over the clean prompts to the last logits; and on mechx's kernels."""
    ids, mask = pad([model.encode(pair.clean) for pair in task], model.pad_id, model.device)

    def forward() -> None:
        with torch.no_grad():
            model.hf(input_ids=ids, attention_mask=mask, logits_to_keep=1, use_cache=False)

    if repeats > 1:
        forward()
    plain = measure(forward, repeats).seconds
    with model.session():
        return plain, measure(forward, repeats).seconds
