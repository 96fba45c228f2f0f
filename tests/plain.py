"""Oracles: what the plain transformers model gives for one text, and brute-force Shapley values."""

from itertools import combinations
from math import comb

import numpy as np
import torch

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def log_probs(model, ids, answer, embeddings=None):
    """Of each token of `answer` (a list of ids, or of one class), with no batching, cache or hook."""
    hf, answer = model.hf, list(answer)
    rest = torch.tensor([answer[:-1]], dtype=torch.long)
    tokens = torch.tensor([list(ids)])
    embeddings = hf.get_input_embeddings()(tokens) if embeddings is None else embeddings
    if model.kind == "classifier":
        logits = hf(inputs_embeds=embeddings).logits
    elif model.kind == "masked":
        logits = hf(inputs_embeds=embeddings).logits[tokens == model.tokenizer.mask_token_id]
    elif model.kind == "seq2seq":
        logits = hf(inputs_embeds=embeddings, labels=torch.tensor([answer])).logits[0]
    else:
        whole = torch.cat([embeddings, hf.get_input_embeddings()(rest)], dim=1)
        logits = hf(inputs_embeds=whole).logits[0, len(ids) - 1 :]
    return logits.log_softmax(dim=-1)[range(len(answer)), answer]


def value(model, text, answer):
    ids = model.encode(text) or [model.tokenizer.eos_token_id]
    with torch.no_grad():
        return log_probs(model, ids, answer).mean().item()


def shapley(game, count):
    """`game` takes the tuple of present units."""
    worth = {kept: game(kept) for size in range(count + 1) for kept in combinations(range(count), size)}
    return np.array(
        [
            sum(
                (worth[tuple(sorted((*kept, unit)))] - worth[kept]) / (count * comb(count - 1, len(kept)))
                for kept in worth
                if unit not in kept
            )
            for unit in range(count)
        ]
    )
