"""What a sweep has settled so far, on disk."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mechx import files
from mechx.errors import MechxError
from mechx.tasks.study import Study

FORMAT_VERSION = 1


@dataclass
class Settled:
    receivers: int = 0  # how many, in the order of the sweep
    trials: int = 0
    edges: dict[str, float] = field(default_factory=dict)
    neurons: dict[str, dict[int, float]] = field(default_factory=dict)


class Checkpoint:
    """Refuses to resume a search on another model, task or options."""

    def __init__(self, path: files.PathLike, study: Study, options: dict[str, Any]) -> None:
        self.path = Path(path)
        tokens = hashlib.sha256(repr(study.pairs).encode()).hexdigest()
        search = {"model": study.model.fingerprint(), "task": tokens, **options}
        self.search = json.loads(json.dumps(search, default=files.plain))

    def read(self) -> Settled:
        if not self.path.exists():
            return Settled()
        body = files.open_document(files.read_json(self.path), "checkpoint", FORMAT_VERSION, self.path)
        with files.parsing(self.path):
            if differing := [key for key, value in self.search.items() if body["search"].get(key) != value]:
                raise MechxError(
                    f"{self.path} is from a search with another {', '.join(differing)}. "
                    "Name another checkpoint, or delete this one."
                )
            saved = body["settled"]
            edges = {edge: float(effect) for edge, effect in saved["edges"].items()}
            neurons = {m: {int(n): float(e) for n, e in kept.items()} for m, kept in saved["neurons"].items()}
            return Settled(int(saved["receivers"]), int(saved["trials"]), edges, neurons)

    def write(self, settled: Settled) -> None:
        files.write_json(
            self.path, "checkpoint", FORMAT_VERSION, {"search": self.search, "settled": asdict(settled)}
        )
