"""Which heads carry the effect of a prompt's key words, and the intervention that checks them."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mechx.core.model import Model
from mechx.core.network import Point
from mechx.core.scores import Scores
from mechx.core.sites import Site, parse_site
from mechx.errors import MechxError
from mechx.patching.transplant import Transplant, cheapest
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.task import Task

COMMON_TOKENS = 6000  # fillers come from the start of the vocabulary
TRIES = 50
GROUP_SIZES = (0, 1, 2, 4, 8, 16)
RANDOM_ORDERS = 4


def key_spans(words: Scores) -> list[tuple[int, int]]:
    """The fewest units that hold half of all the support for the answer."""
    order = np.argsort(-words.values, kind="stable")
    support = np.cumsum(words.values[order].clip(min=0))
    if not support[-1]:
        raise MechxError("No word supports this answer, so none can be traced. Give a corrupt prompt.")
    return [tuple(words.spans[unit]) for unit in order[: np.searchsorted(support, support[-1] / 2) + 1]]


def contrasts(model: Model, text: str, spans: Sequence[tuple[int, int]], count: int, seed: int) -> list[str]:
    """Copies of the text, token for token, in which random words stand at `spans`."""
    length, fillers, rng = len(model.encode(text)), _fillers(model), random.Random(seed)

    def replaced(text: str, start: int, end: int) -> str:
        words = 1
        for _ in range(TRIES if fillers else 0):
            filled = text[:start] + " ".join(rng.choices(fillers, k=words)) + text[end:]
            missing = length - len(model.encode(filled))
            if not missing and filled != text:
                return filled
            words = max(1, words + missing)
        raise MechxError(
            f"No words with as many tokens as {text[start:end]!r} were found. Give a corrupt prompt."
        )

    copies = [text] * count
    for span in sorted(spans, reverse=True):
        copies = [replaced(copy, *span) for copy in copies]
    return copies


def _fillers(model: Model) -> list[str]:
    """Common words that are one token."""
    pieces = map(str.strip, model.tokens(range(min(COMMON_TOKENS, len(model.tokenizer)))))
    words = sorted({piece for piece in pieces if re.fullmatch("[a-z]{3,}", piece)})
    alone, *after = model.tokenizer(["the", *(f"the {word}" for word in words)])["input_ids"]
    return [word for word, ids in zip(words, after, strict=True) if len(ids) == len(alone) + 1]


def knock_out(model: Model, task: Task, heads: Scores, metric: MetricLike, seed: int) -> Scores:
    """The metric's fall on the clean prompt when the best heads, or random ones, are made corrupt."""
    study, rng = Study(model, task, metric), random.Random(seed)
    ranked = [
        cheapest(parse_site(name, study.network), study.network) for name, _ in heads.top(heads.values.size)
    ]
    sizes = [size for size in GROUP_SIZES if size <= len(ranked) / 2]
    orders = [ranked, *(rng.sample(ranked, len(ranked)) for _ in range(RANDOM_ORDERS))]
    groups = [order[:size] for size in sizes for order in orders]
    falls = []
    with study.running():
        for batch in study.batches(streams=4 + 2 * study.network.heads):
            transplant = Transplant(study, batch, "corrupt", {site.point for site in ranked})
            finals = [_patched(transplant, group) for group in groups] + [transplant.donor["final", 0]]
            falls.append(torch.cat([transplant.effects(final) for final in finals]))
    *by_group, gap = torch.cat(falls, dim=1).double().mean(dim=1).tolist()
    table = np.reshape(by_group, (len(sizes), len(orders)))
    best, chance = table[:, 0], table[:, 1:]
    return Scores(
        np.column_stack([best, chance.mean(axis=1)]),
        list(map(str, sizes)),
        "knock_out",
        model.name,
        {"metric": study.metric.name},
        seed,
        axes=[["best heads", "random heads"]],
        cell="{} {}",
        errors=np.column_stack([0 * best, chance.std(axis=1, ddof=1) / RANDOM_ORDERS**0.5]),
        view="curve",
        info={"gap": gap, "x_label": "heads knocked out", "y_label": f"fall in {study.metric.name}"},
    )


def _patched(transplant: Transplant, heads: Sequence[Site]) -> Tensor:
    by_point: dict[Point, list[int | None]] = defaultdict(list)
    for site in heads:
        by_point[site.point].append(site.index)

    def swap(point: Point, x: Tensor) -> Tensor:
        x = x.clone()
        x[by_point[point]] = transplant.donor[point][by_point[point], :, : x.shape[-2]]
        return x

    return transplant.final({point: partial(swap, point) for point in by_point})
