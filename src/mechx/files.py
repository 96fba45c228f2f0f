"""Files that are written whole or not at all, and JSON that says which format and version it is."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mechx.errors import MechxError

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """The path that a user means: `~` is the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once the block ends without error."""
    target = expand(path)
    scratch = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise MechxError(f"Cannot write {target}: {error.strerror or error}.") from error


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Report a file that cannot be opened, or that is not text."""
    try:
        yield
    except OSError as error:
        raise MechxError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise MechxError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: PathLike) -> str:
    with reading(path):
        return expand(path).read_text(encoding="utf-8-sig")


def write_json(path: PathLike, kind: str, version: int, body: dict[str, Any]) -> None:
    document = {"format": f"mechx.{kind}", "format_version": version, **body}
    write_text(path, json.dumps(document, indent=1, default=plain) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise MechxError(f"{path} is damaged or not JSON: {error}.") from error


def open_document(document: Any, kind: str, newest: int, path: PathLike) -> dict[str, Any]:
    """The body of a file that `write_json` wrote, if this release can read it."""
    if not isinstance(document, dict) or document.get("format") != f"mechx.{kind}":
        raise MechxError(f"{path} is not a mechx {kind} file.")
    version = document.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise MechxError(f"{path} is damaged: its format_version is {version!r}.")
    if version > newest:
        raise MechxError(
            f"{path} has {kind} format {version}, and this mechx reads up to {newest}. Upgrade mechx."
        )
    return {key: value for key, value in document.items() if key not in ("format", "format_version")}


@contextmanager
def parsing(path: PathLike) -> Iterator[None]:
    """Report a missing or mistyped field as damage to the file."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise MechxError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def plain(value: Any) -> Any:
    """What stands in JSON for an array, a function or another object."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range | set):
        return sorted(value)
    return getattr(value, "__name__", None) or str(value)
