"""What a sweep has settled so far, on disk."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from mechx import files
from mechx.errors import MechxError
from mechx.tasks.study import Study

FORMAT_VERSION = 1
OFFLOADED = "model on disk"  # a field that files may lack, as is the probe
PROBE_PAIRS, PROBE_SLACK = 8, 1e-3


@dataclass
class Settled:
    receivers: int = 0  # how many, in the order of the sweep
    trials: int = 0
    edges: dict[str, float] = field(default_factory=dict)
    neurons: dict[str, dict[int, float]] = field(default_factory=dict)


class Checkpoint:
    """Refuses to resume a search on another model, task or options."""

    def __init__(self, path: files.PathLike, study: Study, options: dict[str, Any]) -> None:
        self.path = files.expand(path)
        tokens = hashlib.sha256(repr(study.pairs).encode()).hexdigest()
        search = {"model": study.model.fingerprint(), "task": tokens, **options}
        search[OFFLOADED] = study.model.fingerprint(offloaded=True)
        self.search = json.loads(json.dumps(search, default=files.plain))
        self.probe = _probe(study) if study.metric.function else []

    def read(self) -> Settled:
        if not self.path.exists():
            return Settled()
        body = files.open_document(files.read_json(self.path), "checkpoint", FORMAT_VERSION, self.path)
        with files.parsing(self.path):
            recorded = {OFFLOADED: self.search[OFFLOADED], **body["search"]}
            differing = [key for key, value in self.search.items() if recorded.get(key) != value]
            if not differing and not np.allclose(
                body.get("probe", self.probe), self.probe, PROBE_SLACK, 1e-6
            ):
                differing = ["metric of that name"]
            if differing:
                raise MechxError(
                    f"{self.path} is from a search with another {', '.join(differing)}. "
                    "Name another checkpoint, or delete this one."
                )
            saved = body["settled"]
            edges = {edge: float(effect) for edge, effect in saved["edges"].items()}
            neurons = {m: {int(n): float(e) for n, e in kept.items()} for m, kept in saved["neurons"].items()}
            return Settled(int(saved["receivers"]), int(saved["trials"]), edges, neurons)

    def write(self, settled: Settled) -> None:
        body = {"search": self.search, "probe": self.probe, "settled": asdict(settled)}
        files.write_json(self.path, "checkpoint", FORMAT_VERSION, body)


def _probe(study: Study) -> list[float]:
    """A function's name does not tell what it computes, so it is known by its values on a made-up stream."""
    batch, width = next(study.batches(streams=1, batch_size=PROBE_PAIRS)), study.model.config.hidden_size
    stream = torch.arange(len(batch) * width, device=batch.device).view(1, -1, width) * 37 % 101 / 50 - 1
    with study.running():
        return study.metric.bind(study.network, batch, None)(stream)[0].nan_to_num().tolist()
