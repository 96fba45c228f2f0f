"""The first of two stages for a large corpus: BM25 picks the examples that gradients then rank."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from mechx.core.model import Model
from mechx.errors import MechxError, check_count
from mechx.training.corpus import Columns, Corpus, Document, read_corpus
from mechx.training.curvature import Fit
from mechx.training.examples import Example, examples_of, label_of
from mechx.training.queries import Query
from mechx.training.search import TextIndex, temporary_index

POOL = 8  # curvature is sampled from this many times its tokens, so that one long document cannot fill it


def shortlisted(
    model: Model, queries: Sequence[Query], corpus: Corpus, columns: Columns, count: int, limit: int, fit: Fit
) -> tuple[list[Example], list[Example]]:
    """The `count` best matches of each query in the corpus's order, and a sample of the whole corpus."""
    check_count("shortlist", count)
    words = partial(label_of, model)
    texts = [f"{words(query.record)} {query.record.get('foil', '')}" for query in queries]

    def matches(index: TextIndex) -> list[Document]:
        found = {document.number: document for text in texts for _, document in index.ranked(text, count)}
        return [found[number] for number in sorted(found)]

    with ExitStack() as stack:
        if not isinstance(corpus, TextIndex):
            corpus = stack.enter_context(temporary_index(read_corpus(corpus, columns), words))
        examples = list(examples_of(model, matches(corpus), limit))
        shuffled = examples_of(model, map(corpus.document, fit.order(len(corpus))), limit)
        pool = replace(fit, fit_tokens=POOL * fit.fit_tokens).take(shuffled)
    if not examples:
        raise MechxError(
            "No document shares a word with the query. Leave out shortlist, or use a GradientIndex."
        )
    if any(example.document.span for example in examples):  # a long document may match in one chunk only
        numbered = (replace(example.document, number=row) for row, example in enumerate(examples))
        with temporary_index(numbered, words) as chunks:
            examples = [examples[document.number] for document in matches(chunks)]
    return examples, fit.sample(sorted(pool, key=lambda example: example.document.number))
