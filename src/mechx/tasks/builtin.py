"""The tasks of the circuits literature, with words chosen to suit the model's tokenizer."""

import random
from collections.abc import Iterator
from typing import Any

from mechx.core.model import Model, check_model
from mechx.errors import MechxError, check_count
from mechx.tasks.task import Task, even_pairs

NAMES = """Adam Alice Amy Andrew Anna Anthony Ben Brian Charles Chris Dan Daniel David Edward Elizabeth Emily
Emma Eric Frank George Grace Harry Helen Henry Jack James Jane Jason Jennifer Jessica Joe John Joseph Kate
Kevin Laura Lisa Luke Maria Mark Martin Mary Matthew Michael Paul Peter Rachel Richard Robert Ryan Sam Sarah
Scott Simon Steve Susan Thomas Tim Tom William"""
PLACES = "store garden restaurant school hospital office house station park market beach library"
OBJECTS = "ring kiss bone basketball computer necklace drink snack book ball letter key"
IOI_FRAMES = (
    "Then, {first} and {second} went to the {{place}}. {giver} gave a {{object}} to",
    "When {first} and {second} went to the {{place}}, {giver} gave a {{object}} to",
    "After {first} and {second} went to the {{place}}, {giver} handed a {{object}} to",
    "While {first} and {second} were working at the {{place}}, {giver} gave a {{object}} to",
)
EVENTS = """war expedition dynasty siege campaign journey reign conflict famine voyage occupation rebellion
construction negotiation partnership marriage feud strike tour trial truce alliance blockade drought epidemic
project program rivalry friendship decline"""
ITEMS = """apple river stone window music paper tiger cloud bread chair doctor engine forest glass horse
island jacket kitchen lemon mirror night ocean pencil queen road silver table uncle village water yellow
animal bridge candle desert flower gold hammer iron king letter money number orange plant rain salt train
voice wheel"""


def ioi(model: Model, *, n: int = 100, seed: int = 0) -> Task:
    """Indirect-object identification (Wang et al. 2022). The corrupt prompt has three new names."""
    orders = [{"first": "{name1}", "second": "{name2}"}, {"first": "{name2}", "second": "{name1}"}]
    others = {"first": "{name3}", "second": "{name4}", "giver": "{name5}"}
    return Task.from_template(
        model,
        clean=[frame.format(**order, giver="{name2}") for frame in IOI_FRAMES for order in orders],
        corrupt=[frame.format(**others) for frame in IOI_FRAMES for _ in orders],
        answer=" {name1}",
        wrong=" {name2}",
        words={
            "name": _single(model, NAMES, 5),
            "place": _single(model, PLACES),
            "object": _single(model, OBJECTS),
        },
        n=n,
        seed=seed,
        name="ioi",
    )


def greater_than(model: Model, *, n: int = 100, seed: int = 0) -> Task:
    """The war lasted from the year 1732 to 17 → 33…99 (Hanna et al. 2023). The corrupt year ends in 01."""
    check_count("n", n)
    events, rng = _single(model, EVENTS), random.Random(seed)
    endings = [f"{year:02}" for year in range(100)]

    def splits(century: int, ending: str) -> bool:
        whole, first = _pieces(model, f"{century}{ending}"), _pieces(model, str(century))
        return whole[: len(first)] == first and len(whole) > len(first)

    centuries = [century for century in range(11, 18) if splits(century, "01")]
    years = [
        (century, year) for century in centuries for year in range(2, 99) if splits(century, endings[year])
    ]
    if not years:
        raise MechxError(
            f"The tokenizer of {model.name} splits no year after its century, as greater_than needs."
        )

    def draws() -> Iterator[dict[str, Any]]:
        while True:
            (century, year), event = rng.choice(years), rng.choice(events)
            clean, corrupt = (
                f"The {event} lasted from the year {century}{y:02} to {century}" for y in (year, 1)
            )
            yield {
                "clean": clean,
                "corrupt": corrupt,
                "answer": endings[year + 1 :],
                "wrong": endings[: year + 1],
            }

    return Task(even_pairs(model, draws(), n, "greater_than"), name="greater_than")


def induction(model: Model, *, n: int = 100, seed: int = 0, length: int = 8) -> Task:
    """`length` random words, then their first half again → the next. Corrupt starts with other words."""
    check_count("length", length, least=2, most=len(ITEMS.split()) // 2)
    first, other = ([f" {{item{i}}}" for i in range(start, start + length)] for start in (0, length))
    repeated = "".join(first[: length // 2])
    return Task.from_template(
        model,
        clean=f"Words:{''.join(first)}{repeated}",
        corrupt=f"Words:{''.join(other)}{repeated}",
        answer=first[length // 2],
        wrong=other[length // 2],
        words={"item": _single(model, ITEMS, 2 * length)},
        n=n,
        seed=seed,
        name="induction",
    )


def _pieces(model: Model, word: str) -> list[int]:
    """A word's tokens in the middle of a text."""
    before, after = model.tokenizer(["the", f"the {word}"], add_special_tokens=False)["input_ids"]
    return after[len(before) :]


def _single(model: Model, words: str, least: int = 1) -> list[str]:
    """The words that are one token; or, if too few are, those of the commonest length."""
    check_model(model)
    if model.kind != "causal":
        raise MechxError(
            f"The built-in tasks are for causal language models, and {model.name} is {model.kind}."
        )
    by_length: dict[int, list[str]] = {}
    for word in words.split():
        by_length.setdefault(len(_pieces(model, word)), []).append(word)
    return by_length[1] if len(by_length.get(1, [])) >= least else max(by_length.values(), key=len)
