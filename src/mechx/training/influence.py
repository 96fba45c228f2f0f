"""Exact influence of each training example on a query: EK-FAC, gradient similarity and TracIn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Literal

from torch import nn

from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice, check_count, check_number
from mechx.files import PathLike
from mechx.progress import progress_bar
from mechx.training.corpus import Columns, Corpus, read_corpus
from mechx.training.curvature import Fisher, Fit, fit_ekfac
from mechx.training.examples import Example, chunk_limit, examples_of
from mechx.training.gradients import Engine
from mechx.training.parameters import Choice
from mechx.training.queries import Queries, Query, Target, read_queries
from mechx.training.results import SHOWN, extreme_rows, make_scores, token_parts
from mechx.training.scoring import Products, Scorer
from mechx.training.shortlist import shortlisted

Method = Literal["ekfac", "dot", "cosine", "tracin"]
Checkpoint = PathLike | Model | nn.Module


def influence(
    model: Model,
    query: Queries,
    corpus: Corpus,
    *,
    method: Method = "ekfac",
    target: Target = None,
    foil: Target = None,
    parameters: Choice = "blocks",
    shortlist: int | None = None,
    by_token: bool = False,
    by_layer: bool = False,
    highlight: int = SHOWN,
    checkpoints: Sequence[Checkpoint] | None = None,
    learning_rates: Sequence[float] | None = None,
    damping: float = 0.1,
    fit_tokens: int = 100_000,
    fisher: Fisher = "sampled",
    columns: Columns = None,
    chunk_tokens: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Scores:
    """How much training on each example lowers the query's loss. Positive supports the query.

    The values are [example], or [example, query] for a list of queries. With `target`, the query is a
    prompt and only that answer or label is scored. `shortlist` scores only that many BM25 matches for
    each query. `highlight` examples on each side are split by token for the view.
    """
    check_choice("method", method, ("ekfac", "dot", "cosine", "tracin"))
    check_count("highlight", highlight, least=0)
    fit, rates = Fit(damping, fit_tokens, fisher, seed), _rates(method, checkpoints, learning_rates)
    queries, many = read_queries(model, query, target, foil)
    engine, limit = Engine(model, parameters, batch_size), chunk_limit(model, chunk_tokens)
    info: dict[str, Any] = {"layers": [layer.name for layer in engine.layers]}
    if shortlist is None:
        examples = list(examples_of(model, read_corpus(corpus, columns), limit))
        sample = fit.sample(examples)
    else:
        examples, sample = shortlisted(model, queries, corpus, columns, shortlist, limit, fit)
        info["background"] = [{"record": e.document.record, **e.document.origin} for e in sample]

    work = len(rates) * sum(map(len, examples)) + (2 * sum(map(len, sample)) if method == "ekfac" else 0)
    with progress_bar("Influence", work, progress) as advance:
        scorer = Scorer(engine, cosine=method == "cosine")
        if method == "ekfac":
            scorer.curvatures = fit_ekfac(engine, sample, fit, advance)

        def scorers() -> Iterator[Scorer]:
            return _at_checkpoints(engine, checkpoints, rates, batch_size) if checkpoints else iter([scorer])

        split = by_token or (highlight > 0 and scorer.tokens_are_cheap(queries))
        found = Products.zeros(examples, len(queries), len(engine.layers) if by_layer else 1, split)
        for each in scorers():
            each.add_to(found, queries, examples, advance)
        advance(0, "tokens")
        highlights = _highlights(model, scorers, queries, examples, found, highlight)

    totals, pick = found.totals, slice(None) if many else 0
    if by_layer:
        info["by_layer"] = found.by_layer[:, pick].tolist()
    if by_token and found.by_token is not None:
        info["by_token"] = [
            token_parts(model, example, parts[pick], total[pick])
            for example, parts, total in zip(examples, found.by_token, totals, strict=True)
        ]
    options: dict[str, Any] = {"parameters": parameters, "shortlist": shortlist, "chunk_tokens": limit}
    if method == "ekfac":
        options |= {name: value for name, value in asdict(fit).items() if name != "seed"}
    if checkpoints:
        options |= {"checkpoints": list(map(_name, checkpoints)), "learning_rates": rates}
    return make_scores(
        model,
        queries,
        many,
        totals,
        {row: example.document for row, example in enumerate(examples)},
        rows=range(len(examples)),
        highlights=highlights,
        shown=max(SHOWN, highlight),
        info=info,
        method=method,
        options=options,
        seed=seed,
    )


def _highlights(
    model: Model,
    scorers: Callable[[], Iterator[Scorer]],
    queries: Sequence[Query],
    examples: Sequence[Example],
    found: Products,
    count: int,
) -> list[dict[int, dict[str, Any]]]:
    """For each query, the parts by token of its strongest examples, in a second pass if need be."""
    totals = found.totals
    chosen = [[row for rows in extreme_rows(column, count).values() for row in rows] for column in totals.T]
    if found.by_token is not None:
        parts = [[found.by_token[row][place] for row in rows] for place, rows in enumerate(chosen)]
    else:
        subsets = [[examples[row] for row in rows] for rows in chosen]
        again = [Products.zeros(subset, 1, 1, by_token=True) for subset in subsets]
        for scorer in scorers() if count else ():
            for place, (subset, products) in enumerate(zip(subsets, again, strict=True)):
                scorer.add_one(products, queries, place, subset)
        parts = [[tokens[0] for tokens in products.by_token or ()] for products in again]
    return [
        {row: token_parts(model, examples[row], p, column[row]) for row, p in zip(rows, split, strict=True)}
        for rows, split, column in zip(chosen, parts, totals.T, strict=True)
    ]


def _rates(
    method: Method, checkpoints: Sequence[Checkpoint] | None, given: Sequence[float] | None
) -> list[float]:
    if method != "tracin":
        if checkpoints is not None or given is not None:
            raise MechxError(f"checkpoints and learning_rates belong to method='tracin', not {method!r}.")
        return [1.0]
    if not isinstance(checkpoints, list | tuple) or not checkpoints:
        raise MechxError("TracIn needs checkpoints: a list of folders, hub names or models.")
    rates = [1.0] * len(checkpoints) if given is None else given
    if not isinstance(rates, list | tuple) or len(rates) != len(checkpoints):
        raise MechxError(
            f"learning_rates must list one number for each of the {len(checkpoints)} checkpoints."
        )
    for rate in rates:
        check_number("A learning rate", rate)
    return [float(rate) for rate in rates]


def _at_checkpoints(
    final: Engine, checkpoints: Sequence[Checkpoint], rates: list[float], batch_size: int | None
) -> Iterator[Scorer]:
    """Checkpoints are loaded one at a time, where the model is and in its precision."""
    model = final.model
    for checkpoint, rate in zip(checkpoints, rates, strict=True):
        if isinstance(checkpoint, nn.Module):
            checkpoint = Model(checkpoint, model.tokenizer)
        elif not isinstance(checkpoint, Model):
            spread = len({parameter.device for parameter in model.hf.parameters()}) > 1
            device = "auto" if spread else str(model.device)
            checkpoint = Model(checkpoint, model.tokenizer, device=device, dtype=model.dtype)
        if _outline(checkpoint) != _outline(model):
            raise MechxError(f"The checkpoint {checkpoint.name} has other parameters than {model.name}.")
        yield Scorer(Engine(checkpoint, final.names, batch_size), weight=rate)


def _outline(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.hf.named_parameters()}


def _name(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint, nn.Module):
        return getattr(checkpoint, "name_or_path", "") or type(checkpoint).__name__
    return checkpoint.name if isinstance(checkpoint, Model) else str(checkpoint)
