"""A run's folder: its results, the config that replays it, and a record of what is finished."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any

from mechx import files
from mechx.circuits.circuit import Circuit
from mechx.core.scores import Scores, to_csv
from mechx.errors import MechxError
from mechx.experiment.config import replay_text
from mechx.experiment.notation import is_plain
from mechx.experiment.steps import SUFFIXES, Step
from mechx.version import __version__

FORMAT_VERSION = 1
RECORD, REPLAY = "run.json", "config.yaml"


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    record = files.open_document(files.read_json(path), "run", FORMAT_VERSION, path)
    with files.parsing(path):
        shapes = {"key": str, "steps": list, "files": list, "numbers": dict, "finished": bool}
        return {field: shape(record[field]) for field, shape in shapes.items()}


def finished_numbers(folder: Path, key: str) -> dict[str, float] | None:
    """The run's numbers, if it finished with these settings and all its files are still there."""
    record = read_record(folder)
    if record and record["finished"] and record["key"] == key:
        return record["numbers"] if all((folder / str(name)).exists() for name in record["files"]) else None
    return None


def begin(folder: Path, key: str, steps: Mapping[str, Step]) -> None:
    """Claim the folder. Another run's files move to earlier/, and nobody else's are overwritten."""
    record = read_record(folder)
    ours = _outputs(folder, record["steps"]) if record else []
    if foreign := [path for path in _outputs(folder, list(steps)) if path not in ours]:
        raise MechxError(
            f"This run would overwrite {foreign[0]}. Move that, or choose another output folder."
        )
    if record and record["key"] != key and len(ours) > 1:
        earlier = next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())
        try:
            earlier.mkdir(parents=True)
            for path in [*ours, folder / RECORD]:
                path.rename(earlier / path.name)
        except OSError as error:
            raise MechxError(f"Cannot move the earlier results in {folder}: {error.strerror}.") from error
    write_record(folder, key, steps)
    files.write_text(folder / REPLAY, replay_text(steps, folder))


def _outputs(folder: Path, steps: list[str]) -> list[Path]:
    """The files in a folder that a run with these steps may write."""
    found = sorted(folder.glob("*.*"))
    return [
        p for p in found if p.name == REPLAY or (p.name.split(".")[0] in steps and p.suffix[1:] in SUFFIXES)
    ]


def write_record(
    folder: Path, key: str, steps: Mapping[str, Step], numbers: dict[str, float] | None = None
) -> None:
    """With `numbers`, the run counts as finished."""
    record = {
        "key": key,
        "finished": numbers is not None,
        "steps": list(steps),
        "files": [path.name for path in _outputs(folder, list(steps))],
        "numbers": numbers or {},
        "versions": {"mechx": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    }
    files.write_json(folder / RECORD, "run", FORMAT_VERSION, record)


def parts(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A result under its step's name; or each member of a list or mapping of results, as name.member."""
    if isinstance(result, list | tuple | dict) and not is_plain(result):
        members = result.items() if isinstance(result, dict) else enumerate(result)
        for index, (key, member) in enumerate(members):
            yield f"{name}.{key if str(key).isidentifier() else index}", member
    else:
        yield name, result


def usual_suffixes(result: Any) -> list[str]:
    if isinstance(result, Circuit):
        return ["json", "svg", "html"]
    if hasattr(result, "save") and hasattr(result, "_repr_html_"):
        return ["json", "html"] if hasattr(result, "from_document") else ["html"]
    if hasattr(result, "to_csv"):
        return ["csv"]
    return ["json"] if result is not None and is_plain(result) else []


def save(result: Any, path: Path) -> None:
    if hasattr(result, "save"):
        result.save(path)
    elif hasattr(result, "to_csv") and path.suffix == ".csv":
        files.write_text(path, to_csv(result.reset_index(drop=result.index.dtype.kind == "i")))
    elif is_plain(result) and path.suffix == ".json":
        files.write_json(path, "value", FORMAT_VERSION, {"value": result})
    else:
        raise MechxError(f"A {type(result).__name__} cannot be saved as {path.suffix}. Change `save`.")


def numbers_of(name: str, result: Any) -> dict[str, float]:
    """What a result adds to a sweep's table."""
    found: Mapping[str, Any] = {}
    if isinstance(result, Circuit):
        measured = {metric: at["circuit"] for metric, at in result.evidence.get("metrics", {}).items()}
        found = {"edges": len(result), "nodes": len(result.nodes), **measured}
    elif isinstance(result, Scores):
        found = {key: value for key, value in result.info.items() if isinstance(value, float)}
    elif isinstance(result, dict):
        found = result
    labelled = {name: result, **{f"{name}.{key}": value for key, value in found.items()}}
    return {key: value for key, value in labelled.items() if isinstance(value, Real)}  # type: ignore[misc]
