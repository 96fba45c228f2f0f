"""The files of a gradient index. A part is one corpus; a shard is some of its examples and their vectors."""

import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mechx import files
from mechx.errors import MechxError
from mechx.training import folders
from mechx.training.corpus import Document
from mechx.training.examples import NO_LOSS, Example

PLAN, PLAN_KIND, FORMAT_VERSION = "plan.json", "gradient-index-part", 1
SHARD_EXAMPLES = 2048  # at most; shards are otherwise cut by their tokens
LEVELS = 127
MOST_VALUES = 131_072  # a sum of that many products of two bytes fits 32 bits


@dataclass(frozen=True)
class Shard:
    stem: Path
    examples: int
    tokens: int
    checksum: int  # CRC-32 of the examples' file

    @property
    def vectors(self) -> Path:
        return self.stem.with_suffix(".safetensors")

    def lines(self) -> list[bytes]:
        path = self.stem.with_suffix(".jsonl")
        with files.reading(path):
            content = path.read_bytes()
        if zlib.crc32(content) != self.checksum:
            raise MechxError(
                f"{path} is damaged. Delete the folder {path.parent} and index its corpus again."
            )
        return content.splitlines()

    def documents(self) -> Iterator[Document]:
        return map(folders.from_line, self.lines())

    def write(self, codes: Tensor, scales: Tensor, projection: int) -> None:
        tensors = {"codes": codes, "scales": scales, "sums": codes.sum(1, dtype=torch.int32)}
        write_tensors(self.vectors, tensors, self._seal(scales, projection))

    def products(self, probes: "Probes", projection: int) -> Tensor:
        """[example, query], read through a memory map."""
        advice = "Delete it and run the same build or append again."
        try:
            with safe_open(self.vectors, "pt") as stored:
                codes, scales, sums = (stored.get_tensor(name) for name in ("codes", "scales", "sums"))
                sound = stored.metadata() == self._seal(scales, projection)
            sound = sound and codes.dtype == torch.int8 and codes.shape == (self.examples, probes.size)
        except (OSError, SafetensorError) as error:
            raise MechxError(f"{self.vectors} is missing or damaged ({error}). {advice}") from error
        products, found_sums = probes.times(codes) if sound else (None, None)
        if products is None or found_sums is None or not torch.equal(found_sums, sums):
            raise MechxError(f"{self.vectors} is damaged, or belongs to another index. {advice}")
        return products * scales[:, None]

    def _seal(self, scales: Tensor, projection: int) -> dict[str, str]:
        return {"seal": f"{projection:08x}-{self.checksum:08x}-{zlib.crc32(scales.numpy().tobytes()):08x}"}


class Probes:
    """Query vectors as two bytes a value, so that stored bytes are multiplied as they lie."""

    def __init__(self, vectors: Tensor) -> None:
        high, high_scales = quantise(vectors)
        low, low_scales = quantise(vectors - high * high_scales[:, None])
        self.size, self._scales = vectors.shape[1], torch.cat([high_scales, low_scales]).double()
        self._codes = torch.cat([high, low, torch.ones_like(high[:1])])

    def times(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The products, and each row's sum, which tells a damaged row at no cost."""
        exact = torch._int_mm(codes, self._codes.T)
        high, low = (exact[:, :-1] * self._scales).chunk(2, 1)
        return high + low, exact[:, -1]


def quantise(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """One signed byte for each value and a scale for each row."""
    scales = vectors.abs().amax(1) / LEVELS
    return (vectors / torch.where(scales > 0, scales, 1)[:, None]).round_().to(torch.int8), scales


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Call under the file's lock."""
    folders.sweep(path)
    with files.replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def write_part(part: Path, examples: Iterable[Example], shard_tokens: int) -> None:
    """Lay out a corpus as shards that have no vectors yet. Call under the index's lock."""
    scratch, plan, has_loss = part.with_name(".planning"), [], False
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        for number, group in enumerate(_groups(examples, shard_tokens)):
            content = b"".join(folders.to_line(example.document) for example in group)
            with (scratch / f"{number:06}.jsonl").open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            plan.append([len(group), sum(map(len, group)), zlib.crc32(content)])
            has_loss = has_loss or any(example.has_loss for example in group)
        if not has_loss:
            raise MechxError(NO_LOSS)
        files.write_json(scratch / PLAN, PLAN_KIND, FORMAT_VERSION, {"shards": plan})
        scratch.rename(part)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_part(part: Path) -> list[Shard]:
    plan = files.open_document(files.read_json(part / PLAN), PLAN_KIND, FORMAT_VERSION, part / PLAN)
    with files.parsing(part / PLAN):
        return [Shard(part / f"{number:06}", *map(int, shard)) for number, shard in enumerate(plan["shards"])]


def _groups(examples: Iterable[Example], shard_tokens: int) -> Iterator[list[Example]]:
    group, tokens = [], 0
    for example in examples:
        group.append(example)
        tokens += len(example)
        if tokens >= shard_tokens or len(group) == SHARD_EXAMPLES:
            yield group
            group, tokens = [], 0
    if group:
        yield group
