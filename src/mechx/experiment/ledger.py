"""A run's folder: which files in it are the run's own, and whether the run has finished."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from mechx import files
from mechx.errors import MechxError
from mechx.experiment.config import replay_text
from mechx.experiment.fingerprints import fingerprint
from mechx.experiment.notation import marker
from mechx.experiment.outputs import foreseen_names
from mechx.experiment.steps import SUFFIXES, Step
from mechx.experiment.traffic import action
from mechx.version import __version__

FORMAT_VERSION = 2
RECORD, REPLAY = "run.json", "config.yaml"


class Ledger:
    """A file is entered in the record before it is written, so a killed run still knows its own."""

    def __init__(self, folder: Path, key: str, steps: Mapping[str, Step]) -> None:
        self.folder, self.key, self.steps = folder, key, steps
        self._owned: set[str] = set()  # also those of an earlier attempt
        self._written: set[str] = set()

    def finished_numbers(self) -> dict[str, float] | None:
        """The run's numbers, if it finished with these settings and all its files are still there."""
        record = self._read()
        if not (record and record["finished"] and record["key"] == self.key):
            return None
        if record["version"] == 1 and any(step.save == [] for step in self.steps.values()):
            return None  # format 1 lacks the numbers of those steps
        return record["numbers"] if all((self.folder / name).exists() for name in record["files"]) else None

    def begin(self) -> None:
        """Claim the folder. Another run's files move to earlier/, and nobody else's are overwritten."""
        record = self._read()
        self._owned = (
            {name for name in record["files"] if (self.folder / name).is_file()} if record else set()
        )
        foreseen = [file for name, step in self.steps.items() for file in foreseen_names(step, name)]
        self._refuse_others([REPLAY, *self._exports(), *foreseen])
        if record:
            hashes = {name: was for name, was in record["hashes"].items() if name in self._owned}
            edited = any(fingerprint(self.folder / name) != was for name, was in hashes.items())
            if edited or (record["key"] != self.key and self._owned - {REPLAY}):
                self._move_aside()
        self._written = {REPLAY, *self._exports()}
        self._owned |= self._written
        self._write(self._owned)
        files.write_text(self.folder / REPLAY, replay_text(self.steps, self.folder))

    def claim(self, names: list[str]) -> None:
        """Call before writing these files."""
        self._refuse_others(names)
        self._written.update(names)
        if not self._owned.issuperset(names):
            self._owned.update(names)
            self._write(self._owned)

    def finish(self, numbers: dict[str, float]) -> None:
        self._write(self._written, numbers)

    def _exports(self) -> list[str]:
        """The files that steps such as `to_mib` write to {out: …}."""
        paths = (step.arguments.get("path") for step in self.steps.values() if action(step) == "overwrite")
        return [target for kind, target in filter(None, map(marker, paths)) if kind == "out"]

    def _refuse_others(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._owned and (path := self.folder / name).exists():
                raise MechxError(
                    f"This run would overwrite {path}. Move that, or choose another output folder."
                )

    def _move_aside(self) -> None:
        earlier = next_earlier(self.folder)
        try:
            for name in [*self._owned, RECORD]:
                (earlier / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).rename(earlier / name)
        except OSError as error:
            raise MechxError(
                f"Cannot move the earlier results in {self.folder}: {error.strerror}."
            ) from error
        self._owned = set()

    def _read(self) -> dict[str, Any] | None:
        path = self.folder / RECORD
        if not path.is_file():
            return None
        document = files.read_json(path)
        body = {"hashes": {}, **files.open_document(document, "run", FORMAT_VERSION, path)}
        with files.parsing(path):
            shapes = {
                "key": str,
                "steps": list,
                "files": list,
                "hashes": dict,
                "numbers": dict,
                "finished": bool,
            }
            record = {field: shape(body[field]) for field, shape in shapes.items()}
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in record["files"]):
                raise ValueError("it lists a file outside its folder")
        record["version"] = document["format_version"]
        if record["version"] == 1:  # it listed no exports, and its results only once it had finished
            record["files"] += [name for name in self._exports() if (self.folder / name).is_file()]
            record["files"] += [] if record["finished"] else _named_after(self.folder, record["steps"])
        return record

    def _write(self, names: set[str], numbers: dict[str, float] | None = None) -> None:
        """With `numbers`, the run counts as finished."""
        hashed = [] if numbers is None else sorted(names)
        record = {
            "key": self.key,
            "finished": numbers is not None,
            "steps": list(self.steps),
            "files": sorted(names),
            "hashes": {name: fingerprint(self.folder / name) for name in hashed},
            "numbers": numbers or {},
            "versions": {"mechx": __version__, **{name: version(name) for name in ("torch", "transformers")}},
        }
        files.write_json(self.folder / RECORD, "run", FORMAT_VERSION, record)


def next_earlier(folder: Path) -> Path:
    return next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())


def _named_after(folder: Path, steps: list[str]) -> list[str]:
    found = (path for path in folder.glob("*.*") if path.suffix[1:] in SUFFIXES)
    return [REPLAY, *(path.name for path in found if path.name.split(".")[0] in steps)]
