"""What a step's result becomes: files, and numbers for a sweep's table."""

from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, get_args

from mechx import files
from mechx.circuits.circuit import Circuit
from mechx.core.scores import Scores, to_csv
from mechx.errors import MechxError
from mechx.experiment.notation import is_plain
from mechx.experiment.signatures import class_of
from mechx.experiment.steps import Step

FORMAT_VERSION = 1


def parts(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A result under its step's name; or each member of a list or mapping of results, as name.member."""
    if isinstance(result, list | tuple | dict) and not is_plain(result):
        members = result.items() if isinstance(result, dict) else enumerate(result)
        for index, (key, member) in enumerate(members):
            yield f"{name}.{key if str(key).isidentifier() else index}", member
    else:
        yield name, result


def file_names(step: Step, label: str, result: Any) -> list[str]:
    usual = ["json"] if result is not None and is_plain(result) else _usual_suffixes(type(result))
    return [f"{label}.{suffix}" for suffix in (usual if step.save is None else step.save)]


def foreseen_names(step: Step, name: str) -> list[str]:
    """The files that the step's annotation shows it will write."""
    returned = step.signature.return_annotation
    if class_of(returned) is list and get_args(returned):
        name, usual = f"{name}.0", _usual_suffixes(class_of(get_args(returned)[0]))
    else:
        usual = ["json"] if returned in (bool, int, float, str) else _usual_suffixes(class_of(returned))
    return [f"{name}.{suffix}" for suffix in (usual if step.save is None or not usual else step.save)]


def _usual_suffixes(kind: type) -> list[str]:
    if issubclass(kind, Circuit):
        return ["json", "svg", "html"]
    if hasattr(kind, "save") and hasattr(kind, "_repr_html_"):
        return ["json", "html"] if hasattr(kind, "from_document") else ["html"]
    return ["csv"] if hasattr(kind, "to_csv") else []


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
