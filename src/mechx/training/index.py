"""Compressed, curvature-corrected gradients on disk: built once, then queried without the training passes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechx import files
from mechx.core.batching import check_finite
from mechx.core.model import Model, check_model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.training import folders, shards
from mechx.training.building import KIND, Builder, fetch, read_projection
from mechx.training.corpus import Columns, Corpus, Document, read_corpus
from mechx.training.curvature import Fit
from mechx.training.examples import chunk_limit, encode
from mechx.training.gradients import Engine
from mechx.training.identity import check_same, identify
from mechx.training.parameters import Choice
from mechx.training.projection import ranks
from mechx.training.queries import Queries, Target, read_queries
from mechx.training.results import SHOWN, extreme_rows, make_scores, strongest, token_parts
from mechx.training.scoring import Products, Scorer


class GradientIndex:
    """Opens the index in the folder `path`, which must have been built with this very model."""

    def __init__(self, model: Model, path: files.PathLike, *, batch_size: int | None = None) -> None:
        check_model(model)
        self.model, self.path = model, files.expand(path).absolute()
        manifest = folders.read_manifest(self.path, KIND, shards.FORMAT_VERSION)
        with files.parsing(self.path / folders.MANIFEST):
            self._identity, self.settings = manifest["model"], dict(manifest["settings"])
            check_same(self._identity, identify(model), self.path)
            self.engine = Engine(model, self.settings["parameters"], batch_size)
        self._read_parts()
        self.projection, self._checksum = read_projection(self.path, self.engine)

    @classmethod
    def build(
        cls,
        model: Model,
        corpus: Corpus,
        path: files.PathLike,
        *,
        size: int = 16_384,
        parameters: Choice = "blocks",
        damping: float = 0.1,
        fit_tokens: int | None = None,
        columns: Columns = None,
        chunk_tokens: int | None = None,
        shard_tokens: int = 65_536,
        batch_size: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> "GradientIndex":
        """Index a corpus in the folder `path`, in at most `size` bytes of gradient for each example.

        The same call resumes a build that was stopped, and under `torchrun` the ranks share the work.
        """
        check_model(model)
        check_count("size", size)
        check_count("shard_tokens", shard_tokens)
        if size > shards.MOST_VALUES:
            raise MechxError(f"size is {size:,} and may be at most {shards.MOST_VALUES:,}. Use influence().")
        Fit(damping, 1 if fit_tokens is None else fit_tokens, "sampled", seed)  # checks them
        engine = Engine(model, parameters, batch_size)
        ranks(engine.layers, size)
        settings = {
            "size": size,
            "damping": damping,
            "fit_tokens": fit_tokens,
            "chunk_tokens": chunk_limit(model, chunk_tokens),
            "shard_tokens": shard_tokens,
            "seed": seed,
            "parameters": engine.names,
        }
        Builder(engine, files.expand(path), identify(model), settings, progress).add(
            read_corpus(corpus, columns), True
        )
        return cls(model, path, batch_size=batch_size)

    def append(self, corpus: Corpus, *, columns: Columns = None, progress: bool = True) -> "GradientIndex":
        """Add a corpus, under the curvature of the first. The same corpus is never added twice."""
        builder = Builder(self.engine, self.path, identify(self.model), self.settings, progress)
        builder.add(read_corpus(corpus, columns), False)
        self._read_parts()
        return self

    def query(
        self,
        query: Queries,
        k: int | None = 10,
        *,
        target: Target = None,
        foil: Target = None,
        highlight: int = 0,
    ) -> Scores:
        """The `k` most supporting examples, best first; with `k=None`, every example in the corpus's order.

        `highlight` examples on each side are split by token, at the cost of their gradients.
        """
        if k is not None:
            check_count("k", k)
        check_count("highlight", highlight, least=0)
        check_same(self._identity, {"weights": self.model.fingerprint()}, self.path)
        queries, many = read_queries(self.model, query, target, foil)
        vectors = torch.cat([self.projection(each.gradient(self.engine)) for each in queries]).cpu()
        probes = shards.Probes(check_finite(vectors, "the query's gradient"))
        values = torch.cat([shard.products(probes, self._checksum) for shard in self._shards]).numpy()
        rows: Sequence[int] = range(len(values))
        if k is not None:
            best = list({row: None for column in values.T for row in strongest(column, k)})
            rows = [best[place] for place in strongest(values[best].max(1), len(best))]
        shown = max(SHOWN, highlight)
        extremes = [
            row for column in values.T for side in extreme_rows(column, shown).values() for row in side
        ]
        documents = self.documents([*rows, *extremes])
        return make_scores(
            self.model,
            queries,
            many,
            values,
            documents,
            rows=rows,
            highlights=[
                self._highlights(*pair, documents, highlight) for pair in zip(vectors, values.T, strict=True)
            ],
            shown=shown,
            info={"index": str(self.path)},
            method="index",
            options={"k": k, **{name: value for name, value in self.settings.items() if name != "seed"}},
            seed=self.settings["seed"],
        )

    def documents(self, rows: Iterable[int]) -> dict[int, Document]:
        """The examples at these rows. Documents are numbered on through appended corpora."""
        starts = np.cumsum([0, *(shard.examples for shard in self._shards)])
        return {
            row: replace(
                found, number=found.number + self._offsets[np.searchsorted(starts, row, "right") - 1]
            )
            for row, found in fetch(self._shards, rows).items()
        }

    def __len__(self) -> int:
        return sum(shard.examples for shard in self._shards)

    def __iter__(self) -> Iterator[Document]:
        for shard, offset in zip(self._shards, self._offsets, strict=True):
            yield from (replace(found, number=found.number + offset) for found in shard.documents())

    def __repr__(self) -> str:
        return f"GradientIndex({str(self.path)!r}, {len(self):,} examples, {self.model.name})"

    def _read_parts(self) -> None:
        manifest = folders.read_manifest(self.path, KIND, shards.FORMAT_VERSION)
        self._shards: list[shards.Shard] = []
        self._offsets: list[int] = []  # documents in the parts before each shard's
        documents = 0
        with files.parsing(self.path / folders.MANIFEST):
            for name, count in manifest["parts"].items():
                part = shards.read_part(self.path / name)
                self._shards += part
                self._offsets += [documents] * len(part)
                documents += count
        if not self._shards:
            raise MechxError(
                f"The build of {self.path} has not finished. Run the same build again to resume it."
            )

    def _highlights(
        self, vector: Tensor, values: np.ndarray, documents: dict[int, Document], count: int
    ) -> dict[int, dict[str, Any]]:
        rows = [row for side in extreme_rows(values, count).values() for row in side]
        if not rows:
            return {}
        examples = [encode(self.model, documents[row]) for row in rows]
        found = Products.zeros(examples, 1, 1, by_token=True)
        Scorer(self.engine).add_products(
            found, slice(1), self.projection.directions(vector), examples, lambda _: None
        )
        return {
            row: token_parts(self.model, example, parts[0], values[row])
            for row, example, parts in zip(rows, examples, found.by_token or (), strict=True)
        }
