"""Filling a gradient index. Any number of processes may run this at once, and any of them may die."""

import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import Timeout

from mechx import files
from mechx.core.batching import check_finite
from mechx.errors import MechxError
from mechx.progress import progress_bar
from mechx.training import folders, shards
from mechx.training.corpus import Document
from mechx.training.curvature import Fit
from mechx.training.examples import encode, examples_of
from mechx.training.gradients import Engine
from mechx.training.identity import check_same
from mechx.training.projection import Projection, fit_projection, ranks
from mechx.training.shards import Shard

KIND = "gradient-index"
PROJECTION = "projection.safetensors"
FIT_SHARE, FIT_TOKENS = 1 / 16, (4096, 262_144)  # of the corpus, unless the user says; the least and most


@dataclass
class Builder:
    engine: Engine
    folder: Path
    identity: dict[str, Any]
    settings: dict[str, Any]
    progress: bool

    def add(self, documents: Iterable[Document], first: bool) -> None:
        """Index one corpus. Queries see it once all of it is done."""
        with folders.writing(self.folder):
            folders.claim(self.folder, PROJECTION, "part-*")
            if (self.folder / folders.MANIFEST).exists():
                self._manifest()  # refuse another model before reading the corpus
            name, count = self._plan(documents, first)
            part = shards.read_part(self.folder / name)
            missing = [shard for shard in part if not shard.vectors.exists()]
            self._announce(part, missing)
            with progress_bar("Gradient index", sum(s.tokens for s in missing), self.progress) as advance:
                with folders.lock(self.folder, "index"):
                    if not (self.folder / PROJECTION).exists():
                        self._fit(part, first, advance)
                self._fill(part, missing, advance)
            with folders.lock(self.folder, "index"):
                manifest = self._manifest()
                if name not in manifest["parts"]:
                    self._save({**manifest, "parts": {**manifest["parts"], name: count}})

    def _plan(self, documents: Iterable[Document], first: bool) -> tuple[str, int]:
        """Copy the corpus into shards, unless an earlier run has. Gives the part's name and size."""
        digest, model = folders.Digest(), self.engine.model
        with TemporaryFile(dir=self.folder, prefix=".") as spool:  # a corpus may be readable only once
            numbered = (replace(d, number=n) for n, d in enumerate(digest.watch(documents)))
            spool.writelines(map(folders.to_line, numbered))
            spool.seek(0)
            name = f"part-{digest}"
            with folders.lock(self.folder, "index"):
                started = (self.folder / folders.MANIFEST).exists()
                if started and self._manifest()["first"] != name and first:
                    raise MechxError(
                        f"{self.folder} indexes another corpus. Add to it with GradientIndex(model, folder)"
                        ".append(corpus), or choose a new folder."
                    )
                for abandoned in () if started else self.folder.glob("part-*"):
                    shutil.rmtree(abandoned)
                if not (self.folder / name).exists():
                    examples = examples_of(
                        model, map(folders.from_line, spool), self.settings["chunk_tokens"]
                    )
                    shards.write_part(self.folder / name, examples, self.settings["shard_tokens"])
                if not started:
                    self._save(
                        {"model": self.identity, "settings": self.settings, "first": name, "parts": {}}
                    )
        return name, digest.count

    def _manifest(self) -> dict[str, Any]:
        manifest = folders.read_manifest(self.folder, KIND, shards.FORMAT_VERSION)
        with files.parsing(self.folder / folders.MANIFEST):
            check_same(manifest["model"], self.identity, self.folder)
            for name, value in self.settings.items():
                if (built := manifest["settings"][name]) != value:
                    change = (
                        f"other {name}" if isinstance(value, list) else f"{name}={built!r}, not {value!r}"
                    )
                    raise MechxError(
                        f"The index {self.folder} was built with {change}. "
                        "Use the same settings, or choose a new folder."
                    )
            return {**manifest, "first": str(manifest["first"]), "parts": dict(manifest["parts"])}

    def _save(self, manifest: dict[str, Any]) -> None:
        folders.write_manifest(self.folder, KIND, shards.FORMAT_VERSION, manifest)

    def _announce(self, part: Sequence[Shard], missing: Sequence[Shard]) -> None:
        each = sum(a * b for a, b in ranks(self.engine.layers, self.settings["size"])) + 8
        need, free = each * sum(s.examples for s in missing), shutil.disk_usage(self.folder).free
        if need > free:
            raise MechxError(
                f"The index needs {need / 1e9:,.2f} GB more in {self.folder}, which has {free / 1e9:,.2f} GB "
                "free. Make room, or build in a new folder with a smaller size."
            )
        if self.progress and missing:
            examples, tokens = sum(s.examples for s in part), sum(s.tokens for s in part)
            size = f"{examples:,} examples, {tokens:,} tokens, {each * examples / 1e6:,.1f} MB of vectors"
            print(f"Gradient index: {size}; {len(missing):,} of {len(part):,} shards to do.", file=sys.stderr)

    def _fit(self, part: Sequence[Shard], first: bool, advance: Callable[..., None]) -> None:
        if not first:
            raise MechxError(f"{self.folder / PROJECTION} is missing. Run the first build again.")
        settings, tokens = self.settings, sum(shard.tokens for shard in part)
        wanted = settings["fit_tokens"] or int(np.clip(FIT_SHARE * tokens, *FIT_TOKENS))
        fit = Fit(settings["damping"], wanted, "sampled", settings["seed"])
        documents = (fetch(part, [row])[row] for row in fit.order(sum(shard.examples for shard in part)))
        sample = fit.take(encode(self.engine.model, document) for document in documents)
        advance(0, total=tokens + 2 * sum(map(len, sample)))
        projection = fit_projection(self.engine, sample, settings["size"], fit, advance)
        shards.write_tensors(self.folder / PROJECTION, projection.tensors(self.engine.layers))

    def _fill(self, part: Sequence[Shard], missing: Sequence[Shard], advance: Callable[..., None]) -> None:
        """This rank's shards, then any that nobody has begun, then those of ranks that are slow or dead."""
        projection, checksum = read_projection(self.folder, self.engine)
        rank, processes = _rank()
        own = part[rank::processes]
        waiting = {shard.stem for shard in missing}
        for shard, wait in chain(((s, False) for s in [*own, *part[::-1]]), ((s, True) for s in part)):
            if shard.stem not in waiting:
                continue
            try:
                with folders.lock(self.folder, shard.stem.name).acquire(blocking=wait):
                    if shard.vectors.exists():
                        advance(shard.tokens)
                    else:
                        shard.write(*self._vectors(shard, projection, advance), checksum)
                    waiting.remove(shard.stem)
            except Timeout:
                continue

    def _vectors(
        self, shard: Shard, projection: Projection, advance: Callable[..., None]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        examples = [encode(self.engine.model, document) for document in shard.documents()]
        codes = torch.zeros(len(examples), sum(gains.numel() for gains in projection.gains), dtype=torch.int8)
        scales = torch.zeros(len(examples), dtype=torch.float32)
        for batch in self.engine.run(examples):
            found = shards.quantise(projection(batch))
            codes[batch.rows], scales[batch.rows] = found[0].cpu(), found[1].cpu()
            advance(sum(len(examples[row]) for row in batch.rows), "gradients")
        return codes, check_finite(scales, "the training gradients")


def read_projection(folder: Path, engine: Engine) -> tuple[Projection, int]:
    """The projection, and the checksum by which shards name it."""
    path = folder / PROJECTION
    with files.reading(path):
        content = path.read_bytes()
    try:
        return Projection.from_tensors(safetensors.torch.load(content), engine), zlib.crc32(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise MechxError(f"{path} is damaged ({error}). Delete it and run the first build again.") from error


def fetch(part: Sequence[Shard], rows: Iterable[int]) -> dict[int, Document]:
    """The documents at these rows, counted through the shards. Each file is read once."""
    starts = np.cumsum([0, *(shard.examples for shard in part)])
    found, lines, opened = {}, [], -1
    for row in sorted(set(rows)):
        number = int(np.searchsorted(starts, row, side="right")) - 1
        if number != opened:
            lines, opened = part[number].lines(), number
        found[row] = folders.from_line(lines[row - starts[number]])
    return found


def _rank() -> tuple[int, int]:
    """This process's place among those that build, as torch.distributed or torchrun gives it."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
