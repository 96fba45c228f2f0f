"""More prompts like a task's own, so that a search does not fit the accidents of a few pairs."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch.nn.functional import normalize

from mechx.core.batching import wide
from mechx.core.kernels import linear
from mechx.core.model import Model
from mechx.tasks.encoding import Encoded, Ids

ENOUGH_TOKENS = 4096  # of prompts, a task's own and its variants together
OPEN_SLOT = 4  # a slot that was seen with this many words takes new ones too
CANDIDATES, NEIGHBOURS = 40, 6


def variants_of(model: Model, pairs: Sequence[Encoded], seed: int) -> list[Encoded]:
    """Pairs that follow one template trade the words of its slots, or take similar words.

    A word changes everywhere in its pair at once, so what was equal or different stays so.
    """
    spare = ENOUGH_TOKENS - sum(len(pair.clean) for pair in pairs)
    templates = _templates(pairs) if spare > 0 else []
    if not templates:
        return []
    open_slots = (slot for _, slots in templates for slot in slots if len(set(slot)) >= OPEN_SLOT)
    similar, rng = _similar(model, {token for slot in open_slots for token in slot}), random.Random(seed)
    variants: list[Encoded] = []
    while spare > 0:
        pair, slots = templates[len(variants) % len(templates)]
        swaps = {token: token for token in _tokens(pair)}
        for token, slot in dict(zip(_tokens(pair), slots, strict=True)).items():
            drawn = rng.choice(slot)
            if len(set(slot)) >= OPEN_SLOT and rng.random() < 0.5:
                drawn = rng.choice(similar[drawn])
            if drawn not in swaps.values():
                swaps[token] = drawn
        clean, corrupt, *answer = (
            tuple(swaps.get(token, token) for token in ids)
            for ids in (pair.clean, pair.corrupt, *pair.answer)
        )
        variants.append(replace(pair, clean=clean, corrupt=corrupt, answer=tuple(answer)))
        spare -= len(clean)
    return variants


def _tokens(pair: Encoded) -> Ids:
    return pair.clean + pair.corrupt


def _templates(pairs: Sequence[Encoded]) -> list[tuple[Encoded, list[list[int]]]]:
    """Each pair that others resemble, with the tokens that they have at each of its positions.

    They resemble it if tokens repeat at the same places, and at least half are the same.
    """
    shapes = defaultdict(list)
    for pair in pairs:
        shapes[pair.read, *map(_tokens(pair).index, _tokens(pair))].append(pair)
    found = []
    for group in shapes.values():
        tokens = np.unique([_tokens(pair) for pair in group], axis=0)
        for pair in group:
            kin = tokens[(tokens == _tokens(pair)).mean(axis=1) >= 0.5]
            if len(kin) > 1:
                found.append((pair, kin.T.tolist()))
    return found


def _similar(model: Model, tokens: Iterable[int]) -> dict[int, list[int]]:
    """Each token and its nearest neighbours by embedding that are alike in spacing, capitals and digits."""
    table, tokens = model.hf.get_input_embeddings().weight, sorted(tokens)
    if table.is_meta or not tokens:
        return {token: [token] for token in tokens}
    directions = normalize(wide(table[: len(model.tokenizer)] - table.mean(dim=0)), dim=-1)
    nearest = linear(directions[tokens], directions).topk(min(CANDIDATES, len(directions))).indices.tolist()
    special = set(model.tokenizer.all_special_ids)

    def look(token: int) -> tuple[bool, ...]:
        text = model.tokenizer.decode([tokens[0], token]).removeprefix(model.tokenizer.decode(tokens[:1]))
        return text[:1].isspace(), text.strip()[:1].isupper(), text.strip().isdigit(), token in special

    return {
        token: [other for other in dict.fromkeys([token, *others]) if look(other) == look(token)][:NEIGHBOURS]
        for token, others in zip(tokens, nearest, strict=True)
    }
