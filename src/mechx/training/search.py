"""A BM25 index over a corpus's words, on tantivy. It needs no model."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mechx import files
from mechx.core.scores import Scores
from mechx.core.text import UNSPACED
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.training import folders
from mechx.training.corpus import Columns, Corpus, Document, Record, read_corpus, text_of

KIND, FORMAT_VERSION = "text-index", 1
WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"  # in scripts without spaces, each character
WRITER_BYTES = 128_000_000


class TextIndex:
    """Word search over a corpus, kept in a folder. It also serves as that corpus."""

    def __init__(self, path: files.PathLike) -> None:
        import tantivy

        self.path = files.expand(path)
        manifest = folders.read_manifest(self.path, KIND, FORMAT_VERSION)
        with files.parsing(self.path):
            self._digest, self._count = manifest["corpus"], manifest["documents"]
            index = tantivy.Index.open(str(self.path / "tantivy"))
            index.config_reader("manual")
            self._schema, self._searcher, self._analyzer = index.schema, index.searcher(), _analyzer()
        if self._searcher.num_docs != self._count:
            raise MechxError(f"{self.path} is damaged: documents are missing. Delete it and build it again.")

    @classmethod
    def build(
        cls, corpus: Corpus, path: files.PathLike, *, columns: Columns = None, progress: bool = True
    ) -> "TextIndex":
        """Index a corpus in the folder `path`, or open the index that is already there for it."""
        return _build(read_corpus(corpus, columns), files.expand(path), text_of, progress)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Document]:
        return map(self.document, range(len(self)))

    def __repr__(self) -> str:
        return f"TextIndex({str(self.path)!r}, {len(self):,} documents)"

    def search(self, query: str, k: int = 10) -> Scores:
        """The `k` documents with the highest BM25 score. The query is plain words, with no operators."""
        check_count("k", k)
        if not isinstance(query, str):
            raise MechxError(f"A search takes a text; got {type(query).__name__}.")
        hits = self.ranked(query, k)
        return Scores(
            np.array([score for score, _ in hits]),
            [text_of(document.record) or "" for _, document in hits],
            "bm25",
            options={"query": query, "k": k},
            info={"sources": [document.origin for _, document in hits]},
        )

    def document(self, number: int) -> Document:
        import tantivy

        return next(self._hits(tantivy.Query.term_query(self._schema, "number", number), 1))[1]

    def ranked(self, text: str, k: int) -> list[tuple[float, Document]]:
        return list(self._hits(self._any_word(text), k))

    def with_phrase(self, phrase: str, ranked_by: str | None = None) -> Iterator[Document]:
        """Documents with the phrase's words in a row, whatever their case and the marks between them."""
        import tantivy

        words: list[Any] = self._analyzer.analyze(phrase)
        query = (
            tantivy.Query.phrase_query(self._schema, "words", words) if words[1:] else self._any_word(phrase)
        )
        if ranked_by is not None:
            clauses = [(tantivy.Occur.Must, query), (tantivy.Occur.Should, self._any_word(ranked_by))]
            query = tantivy.Query.boolean_query(clauses)
        seen = 0
        while seen < len(self):
            page, before = max(16, 8 * seen), seen
            for _, document in self._hits(query, page, seen):
                seen += 1
                yield document
            if seen - before < page:
                return

    def _any_word(self, text: str) -> Any:
        import tantivy

        words = self._analyzer.analyze(text.encode(errors="replace").decode())
        terms = [tantivy.Query.term_query(self._schema, "words", word, "freq") for word in words]
        return tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms])

    def _hits(self, query: Any, limit: int, offset: int = 0) -> Iterator[tuple[float, Document]]:
        with files.parsing(self.path):
            found = self._searcher.search(query, min(limit, len(self)), count=False, offset=offset)
            for score, address in found.hits:
                yield score, folders.from_line(self._searcher.doc(address)["entry"][0])


@contextmanager
def temporary_index(
    documents: Iterable[Document], words: Callable[[Record], str | None] = text_of
) -> Iterator[TextIndex]:
    with TemporaryDirectory(prefix="mechx-", ignore_cleanup_errors=True) as folder:
        yield _build(documents, Path(folder), words, progress=False)


def _build(
    documents: Iterable[Document], folder: Path, words: Callable[[Record], str | None], progress: bool
) -> TextIndex:
    digest = folders.Digest()
    with folders.writing(folder):
        folders.claim(folder, "tantivy")
        with folders.lock(folder, "build"):
            if (folder / folders.MANIFEST).exists():
                index = TextIndex(folder)
                sum(1 for _ in digest.watch(documents))
                if index._digest != str(digest):
                    raise MechxError(
                        f"{folder} indexes another corpus. Choose a new folder, or delete this one."
                    )
                return index
            shutil.rmtree(folder / "tantivy", ignore_errors=True)  # of a build that did not finish
            (folder / "tantivy").mkdir()
            _write(digest.watch(documents), folder / "tantivy", words, progress)
            manifest = {"corpus": str(digest), "documents": digest.count}
            folders.write_manifest(folder, KIND, FORMAT_VERSION, manifest)
    return TextIndex(folder)


def _write(
    documents: Iterable[Document], folder: Path, words: Callable[[Record], str | None], progress: bool
) -> None:
    import tantivy

    fields = tantivy.SchemaBuilder()
    fields.add_text_field("words", tokenizer_name="words")
    fields.add_integer_field("number", indexed=True)
    fields.add_bytes_field("entry", stored=True)
    with _as_write_error():
        index = tantivy.Index(fields.build(), str(folder))
        index.register_tokenizer("words", _analyzer())
        writer = index.writer(WRITER_BYTES, 1)  # one thread, so that equal scores keep their order
    with progress_bar("Text index", None, progress) as advance:
        for number, document in enumerate(documents):
            if (text := words(document.record)) is None:
                raise MechxError(f"{document.source} has token ids and no text to search. Decode them first.")
            entry = tantivy.Document(words=text)
            entry.add_integer("number", number)
            entry.add_bytes("entry", folders.to_line(replace(document, number=number)))
            with _as_write_error():
                writer.add_document(entry)
            if number % 1000 == 0:
                advance(1000, f"{number:,} documents")
    with _as_write_error():
        writer.commit()
        writer.wait_merging_threads()


@contextmanager
def _as_write_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # all that tantivy raises, for a full disk too
        raise OSError(str(error)) from error


def _analyzer() -> Any:
    import tantivy

    return (
        tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(WORD)).filter(tantivy.Filter.lowercase()).build()
    )
