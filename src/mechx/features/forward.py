"""Running the model on rows of token ids, and reading only the outputs that are asked for."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mechx.core.batching import batches, check_finite, pad, wide
from mechx.core.heads import head_of, output_values
from mechx.core.hooks import hooked
from mechx.core.model import Model, can_pad
from mechx.core.unembed import narrowed_logits
from mechx.features.prompt import Ids
from mechx.features.steps import Runner
from mechx.features.tail import only_at
from mechx.progress import progress_bar

Inputs = dict[str, Any]
Places = Sequence[tuple[int, int]]  # (row, position)

LIKELIEST = -1  # as a pick: whichever the model prefers in that same pass


class Query(NamedTuple):
    """One sequence, and the token or class whose log-probability is read at each of some positions."""

    ids: Ids
    positions: Ids  # in the decoder, if there is one; 0 for a classifier
    picks: Ids
    decoder: Ids = ()

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.decoder)


class Reads(NamedTuple):
    values: Tensor
    picks: Tensor  # with LIKELIEST settled


def in_batches(
    runner: Runner, queries: Sequence[Query], title: str, gradients: bool = False, extra_bytes: int = 0
) -> Iterator[list[int]]:
    """The numbers of the queries in each batch, counted on a progress bar."""
    model, size = runner.model, runner.batch_size if can_pad(runner.model) else 1
    lengths = [query.length for query in queries]
    tokens = model.token_budget(gradients, extra_bytes + logit_bytes(model, queries))
    with progress_bar(title, sum(lengths), runner.progress) as advance:
        for batch in batches(lengths, tokens, size, tight=True):
            yield batch
            advance(sum(lengths[row] for row in batch))


def logit_bytes(model: Model, queries: Sequence[Query]) -> int:
    """What the logits and their softmax take, for each token of input."""
    share = max(len(query.positions) / query.length for query in queries)
    return 0 if model.kind == "classifier" else int(8 * model.config.vocab_size * share)


def padded(model: Model, queries: Sequence[Query]) -> Inputs:
    ids, mask = pad([query.ids for query in queries], model.pad_id, model.device)
    inputs: Inputs = {"input_ids": ids, "attention_mask": mask}
    if model.kind == "seq2seq":
        inputs["decoder_input_ids"] = pad([query.decoder for query in queries], model.pad_id, model.device)[0]
    return inputs | ({"use_cache": False} if hasattr(model.config, "use_cache") else {})


def logits_at(model: Model, inputs: Inputs, places: Places, tail: Sequence[nn.Module] = ()) -> Tensor:
    """[place, vocabulary or class]. No other position is unembedded, or goes through the `tail` layers."""
    rows, positions = torch.tensor(places).T
    with hooked(instead=only_at(tail, rows, positions)):
        return wide(narrowed_logits(model, lambda: model.hf(**inputs), rows, positions))


def read(
    model: Model, inputs: Inputs, places: Places, picks: list[int], tail: Sequence[nn.Module] = ()
) -> Reads:
    """The log-probability of each pick at its place."""
    distinct = {place: number for number, place in enumerate(dict.fromkeys(places))}
    logits, rows = logits_at(model, inputs, list(distinct), tail), [distinct[place] for place in places]
    chosen = torch.tensor(picks, device=logits.device)
    if LIKELIEST in picks:
        chosen = chosen.where(chosen != LIKELIEST, logits.argmax(dim=-1)[rows])
    return Reads(output_values(head_of(model.hf), logits)[rows, chosen], chosen)


def read_padded(
    model: Model,
    queries: Sequence[Query],
    adapt: Callable[[Inputs], Inputs] = dict,
    tail: Sequence[nn.Module] = (),
) -> Reads:
    """The reads of all the queries, end to end, from one padded batch."""
    places = [(row, position) for row, query in enumerate(queries) for position in query.positions]
    picks = [pick for query in queries for pick in query.picks]
    return read(model, adapt(padded(model, queries)), places, picks, tail)


def picks_of(queries: Sequence[Query], picks: Tensor) -> list[Ids]:
    """A batch's picks, query by query."""
    rest = iter(picks.tolist())
    return [tuple(islice(rest, len(query.picks))) for query in queries]


def per_query(queries: Sequence[Query], reads: Sequence[Tensor]) -> dict[Query, np.ndarray]:
    """Bring the batches' reads back from the device, all at once."""
    values = check_finite(torch.cat(list(reads)), "the model's output").cpu().double().numpy()
    ends = np.cumsum([len(query.picks) for query in queries])
    return dict(zip(queries, np.split(values, ends[:-1]), strict=True))


def predict(runner: Runner, queries: list[Query]) -> list[Ids]:
    """Each query's picks, with LIKELIEST settled."""
    model, best = runner.model, dict[Query, Ids]()
    with model.session():
        for batch in in_batches(runner, queries, "predicting"):
            chosen = [queries[row] for row in batch]
            values, picks = read_padded(model, chosen)
            check_finite(values, "the model's output")
            best.update(zip(chosen, picks_of(chosen, picks), strict=True))
    return [best[query] for query in queries]
