"""Generalising or repeating? The longest spans of a text that stand word for word in a corpus."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import regex

from mechx.core.scores import Scores
from mechx.core.text import LETTER
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.training.corpus import Columns, Corpus, Document, as_record, read_corpus, text_of
from mechx.training.infinigram import Connection, InfiniGram
from mechx.training.search import WORD, TextIndex, temporary_index

CONTEXT_CHARACTERS = 200
MOST_COUNTED = 1000  # documents of a local corpus, for each span


def verbatim(
    text: str,
    corpus: Corpus | InfiniGram,
    *,
    min_words: int = 5,
    max_count: int | None = None,
    documents: int = 3,
    columns: Columns = None,
    progress: bool = True,
) -> Scores:
    """The longest spans of `text` that the corpus holds, with their documents. Values are lengths in words.

    `.coverage` is the share of the text's words in such spans. A span stays within a sentence. Spans of
    fewer than `min_words` words are left out, and so are those found more than `max_count` times.
    """
    import sentencex

    if not isinstance(text, str):
        raise MechxError(f"verbatim(text, corpus) takes the text first; got {type(text).__name__}.")
    as_record(text, "The text")
    check_count("min_words", min_words)
    check_count("documents", documents, least=0)
    if max_count is not None:
        check_count("max_count", max_count)
    words = [word.span() for word in regex.finditer(WORD, text)]
    if not words:
        raise MechxError("The text has no words to look for.")
    ends = np.cumsum([len(sentence) for sentence in sentencex.segment("en", text)])
    sentences = np.searchsorted(ends, [start for start, _ in words], side="right")
    limits = np.searchsorted(sentences, sentences, side="right").tolist()

    def piece(first: int, stop: int) -> str:
        return text[words[first][0] : words[stop - 1][1]]

    spans, covered = [], np.zeros(len(words), bool)
    with ExitStack() as stack:
        finder: Connection | _Local
        if isinstance(corpus, InfiniGram):
            finder = stack.enter_context(corpus.connect())
        else:
            if not isinstance(corpus, TextIndex):
                corpus = stack.enter_context(temporary_index(read_corpus(corpus, columns)))
            finder = _Local(corpus, max(MOST_COUNTED, (max_count or 0) + 1))
        advance = stack.enter_context(progress_bar("Verbatim spans", len(words), progress))
        for first, stop in maximal_spans(limits, min_words, lambda *s: finder.holds(piece(*s)), advance):
            count, found = finder.find(piece(first, stop), text, documents)
            if max_count is None or count <= max_count:
                covered[first:stop] = True
                place = {"start": words[first][0], "end": words[stop - 1][1], "words": stop - first}
                spans.append({**place, "count": count, "documents": found})
    spans.sort(key=lambda span: -span["words"])
    options: dict[str, Any] = {"min_words": min_words, "max_count": max_count}
    return Scores(
        np.array([span["words"] for span in spans]),
        [text[span["start"] : span["end"]] for span in spans],
        "verbatim",
        corpus.index if isinstance(corpus, InfiniGram) else f"{len(corpus):,} documents",
        options,
        view="spans",
        info={"coverage": float(covered.mean()), "text": text, "spans": spans, "y_label": "words"},
    )


def maximal_spans(
    limits: list[int], least: int, holds: Callable[[int, int], bool], advance: Callable[..., None]
) -> Iterator[tuple[int, int]]:
    """Each [first, stop) that is held and lies in no longer one. A span from `first` ends by `limits[first]`.

    Any part of a held span is held, so most starts cost one look-up, and a long span costs its logarithm.
    """
    reached = 0
    for first, limit in enumerate(limits):
        advance()
        stop = max(reached + 1, first + least)
        if stop > limit or not holds(first, stop):
            continue
        jump = 1
        while stop + jump <= limit and holds(first, stop + jump):
            stop, jump = stop + jump, 2 * jump
        while jump := jump // 2:
            if stop + jump <= limit and holds(first, stop + jump):
                stop += jump
        reached = stop
        yield first, stop


@dataclass
class _Local:
    index: TextIndex
    most_counted: int

    def holds(self, span: str) -> bool:
        return next(self._matches(span), None) is not None

    def find(self, span: str, text: str, documents: int) -> tuple[int, list[dict[str, Any]]]:
        """How many documents hold the span, and those of them that match the whole text best."""
        matches = self._matches(span, ranked_by=text)
        shown = [
            {
                **document.origin,
                "start": match.start(),
                "end": match.end(),
                "before": match.string[max(0, match.start() - CONTEXT_CHARACTERS) : match.start()],
                "match": match[0],
                "after": match.string[match.end() : match.end() + CONTEXT_CHARACTERS],
            }
            for document, match in islice(matches, documents)
        ]
        return len(shown) + sum(1 for _ in islice(matches, max(0, self.most_counted - len(shown)))), shown

    def _matches(
        self, span: str, ranked_by: str | None = None
    ) -> Iterator[tuple[Document, regex.Match[str]]]:
        """Exact matches of whole words, except that any run of white space equals any other."""
        before = f"(?<!{LETTER.pattern})" if LETTER.match(span[0]) else ""
        after = f"(?!{LETTER.pattern})" if LETTER.match(span[-1]) else ""
        pattern = regex.compile(before + r"\s+".join(map(regex.escape, regex.split(r"\s+", span))) + after)
        for document in self.index.with_phrase(span, ranked_by):
            if match := pattern.search(text_of(document.record) or ""):
                yield document, match
