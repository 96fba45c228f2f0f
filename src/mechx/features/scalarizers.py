"""How alike two answers are, judged from their text alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechx.core.batching import batches, check_finite, pad, wide
from mechx.core.hooks import fast_kernels
from mechx.core.loading import load_model, load_tokenizer
from mechx.core.model import Model
from mechx.errors import MechxError, check_choice, check_number

Scalarizer = str | Callable[[str, str], float]  # a name, "name:model", or function(answer, reference)
Pairs = Sequence[tuple[str, str]]

JUDGES = {
    "bertscore": "google-bert/bert-base-uncased",
    "cosine": "sentence-transformers/all-MiniLM-L6-v2",
    "nli": "facebook/bart-large-mnli",
}
BERTSCORE_DEPTH = 0.75  # layer 9 of 12, which BERTScore uses for BERT
BATCH_TOKENS = 2048


class Judge(NamedTuple):
    name: str
    device: str | None


def check_scalarizer(scalarizer: Scalarizer) -> None:
    if not callable(scalarizer):
        check_choice("scalarizer", str(scalarizer).partition(":")[0], ("log_prob", *JUDGES))


def similarity(scalarizer: Scalarizer, pairs: Pairs, device: str | None = None) -> np.ndarray:
    """A number for each (answer, reference); higher is more alike. A judge runs on `device`."""
    distinct = list(dict.fromkeys(pairs))
    if callable(scalarizer):
        values = [scalarizer(*pair) for pair in distinct]
        for value in values:
            check_number("What the scalarizer returns", float(value) if isinstance(value, bool) else value)
    else:
        name, _, judge = scalarizer.partition(":")
        compare = {"bertscore": _bertscore, "cosine": _cosine, "nli": _entailment}[name]
        with torch.no_grad():
            values = check_finite(compare(Judge(judge or JUDGES[name], device), distinct), name).tolist()
    found = dict(zip(distinct, values, strict=True))
    return np.array([found[pair] for pair in pairs], dtype=float)


def _cosine(judge: Judge, pairs: Pairs) -> Tensor:
    means = {text: states.mean(dim=0) for text, states, _ in _token_states(judge, pairs, 1.0)}
    return torch.stack([torch.cosine_similarity(means[a], means[b], dim=0) for a, b in pairs])


def _bertscore(judge: Judge, pairs: Pairs) -> Tensor:
    """F1 of each token's best match in the other text. Start and end tokens may match but do not count."""
    seen = {
        text: (torch.nn.functional.normalize(states, dim=-1), counted)
        for text, states, counted in _token_states(judge, pairs, BERTSCORE_DEPTH)
    }
    scores = []
    for (answer, in_answer), (reference, in_reference) in ((seen[a], seen[b]) for a, b in pairs):
        matches = answer @ reference.T
        precision, recall = matches.amax(dim=1)[in_answer].mean(), matches.amax(dim=0)[in_reference].mean()
        scores.append(2 * precision * recall / (precision + recall))
    return torch.stack(scores).nan_to_num(0.0)  # an empty answer matches nothing


def _token_states(judge: Judge, pairs: Pairs, depth: float) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each text with its tokens' hidden states, and which of the tokens are its own."""
    encoder, tokenizer = _encoder(judge)
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    encoded = tokenizer(texts, return_special_tokens_mask=True, verbose=False)
    rows, layer = encoded["input_ids"], round(depth * encoder.config.num_hidden_layers)
    limit = min(tokenizer.model_max_length, getattr(encoder.config, "max_position_embeddings", 1e9))
    if (longest := max(map(len, rows))) > limit:
        raise MechxError(
            f"An answer has {longest:,} tokens, and {judge.name} reads at most {limit:,}. "
            "Ask for shorter answers, or name another judge, as in scalarizer='cosine:MODEL'."
        )
    for batch in batches(list(map(len, rows)), BATCH_TOKENS):
        ids, mask = pad([rows[row] for row in batch], tokenizer.pad_token_id or 0, encoder.device)
        with fast_kernels(encoder):
            states = encoder(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        for row, state in zip(batch, wide(states[layer]).cpu(), strict=True):
            yield texts[row], state[: len(rows[row])], torch.tensor(encoded["special_tokens_mask"][row]) == 0


@lru_cache(maxsize=2)
def _encoder(judge: Judge) -> tuple[Any, Any]:
    hub = {"trust_remote_code": False}
    return load_model(judge.name, judge.device, None, hub, headless=True), load_tokenizer(judge.name, hub)


@lru_cache(maxsize=1)
def _classifier(judge: Judge) -> Model:
    return Model(judge.name, device=judge.device)


def _entailment(judge: Judge, pairs: Pairs) -> Tensor:
    """The log-odds that one answer entails the other, averaged over both directions."""
    model = _classifier(judge)
    labels = [n for n, name in model.config.id2label.items() if str(name).lower().startswith("entail")]
    if model.kind != "classifier" or not labels:
        raise MechxError(
            f"{judge.name} has no 'entailment' label. Name an NLI model, such as {JUDGES['nli']}."
        )
    first, second = map(list, zip(*pairs, strict=True))
    encoded = model.tokenizer(first + second, second + first, verbose=False)
    lengths = list(map(len, encoded["input_ids"]))
    model.check_length(max(lengths), "A pair of answers")
    odds = torch.empty(len(lengths))
    with model.session():
        for batch in batches(lengths, BATCH_TOKENS):
            fill = {"input_ids": model.pad_id}
            inputs = {
                k: pad([v[row] for row in batch], fill.get(k, 0), model.device)[0] for k, v in encoded.items()
            }
            logits = wide(model.hf(**inputs).logits).cpu()
            others = logits.index_fill(1, torch.tensor(labels[:1]), -torch.inf)
            odds[batch] = logits[:, labels[0]] - others.logsumexp(dim=1)
    return odds.view(2, -1).mean(dim=0)
