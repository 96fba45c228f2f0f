"""What the two kinds of index share: a folder of their own, locks, and telling one corpus from another."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock

from mechx import files
from mechx.errors import MechxError
from mechx.training.corpus import Document

MANIFEST = "index.json"


class Digest:
    """A hash of the records that pass through, wherever their files lie."""

    def __init__(self) -> None:
        self._hash, self.count = hashlib.sha256(), 0

    def watch(self, documents: Iterable[Document]) -> Iterator[Document]:
        for document in documents:
            self._hash.update(json.dumps(document.record, sort_keys=True).encode())
            self.count += 1
            yield document

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def to_line(document: Document) -> bytes:
    entry = {"record": document.record, **document.origin}
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def from_line(line: bytes) -> Document:
    entry = json.loads(line)
    return Document.restore(entry["record"], entry)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MechxError(
            f"Cannot write the index {folder}: {error.strerror or error}. "
            "Nothing finished is lost; run the same call again to go on."
        ) from error


def claim(folder: Path, *own: str) -> None:
    """Make the folder, unless it holds something other than an index with files of these patterns."""
    patterns = (MANIFEST, "locks", ".*", *own)
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    started = "locks" in names or MANIFEST in names
    for name in names:
        if not name.startswith(".") and not (started and any(fnmatchcase(name, p) for p in patterns)):
            raise MechxError(f"{folder} holds other files, such as {name}. Choose a new or empty folder.")
    (folder / "locks").mkdir(parents=True, exist_ok=True)


def lock(folder: Path, name: str) -> FileLock:
    """The system frees it when its process dies."""
    return FileLock(folder / "locks" / name)


def sweep(path: Path) -> None:
    """Remove what killed writers of this file left behind. Call under the file's lock."""
    for abandoned in path.parent.glob(f".{path.name}.*.part"):
        abandoned.unlink()


def write_manifest(folder: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    sweep(folder / MANIFEST)
    files.write_json(folder / MANIFEST, kind, version, body)


def read_manifest(folder: Path, kind: str, newest: int) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.exists():
        raise MechxError(f"{folder} holds no finished index. Build one there first.")
    return files.open_document(files.read_json(path), kind, newest, path)
