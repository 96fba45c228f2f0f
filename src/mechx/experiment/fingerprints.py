"""Short values that change when data or a file does."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from mechx import files
from mechx.errors import MechxError

MOST_HASHED_BYTES = 100_000_000  # a larger input is known by its size and time of change


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, default=files.plain).encode()).hexdigest()[:20]


def fingerprint(path: Path) -> Any:
    try:
        if path.is_dir():
            found = (file for file in sorted(path.rglob("*")) if file.is_file())
            return [
                (str(file.relative_to(path)), file.stat().st_size, file.stat().st_mtime_ns) for file in found
            ]
        return _contents(path, path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
    except OSError as error:
        raise MechxError(f"Cannot read {path}: {error.strerror}.") from error


@lru_cache(256)
def _contents(path: Path, size: int, changed: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if size <= MOST_HASHED_BYTES else f"{size} {changed}"
