"""Running steps, each at most once: a result is kept under a key made of everything that it depends on."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mechx.errors import MechxError
from mechx.experiment import outputs
from mechx.experiment.fingerprints import digest, fingerprint
from mechx.experiment.imports import imported, sources
from mechx.experiment.notation import map_leaves, marker
from mechx.experiment.signatures import choices, takes_paths
from mechx.experiment.steps import UNRECORDED, Step
from mechx.results import Result, load
from mechx.version import __version__

CACHE = ".cache"

Show = Callable[[str, Any], None]


class Executor:
    """Runs one recipe after another. Results that the next recipe shares, such as its model, stay in memory."""

    def __init__(self, out: Path | None, progress: bool, show: Show | None) -> None:
        self.cache = out / CACHE if out else None
        self.progress, self.show = progress, show
        self.held: dict[str, Any] = {}

    def run(self, steps: Mapping[str, Step], folder: Path | None, write: bool = True) -> dict[str, Any]:
        keys = keys_of(steps)
        self.held = {key: result for key, result in self.held.items() if key in keys.values()}
        results: dict[str, Any] = {}
        numbers: dict[str, float] = {}

        def result_of(name: str) -> Any:
            if keys[name] not in self.held:
                self.held[keys[name]] = self._recall_or_call(name, steps[name], keys[name], result_of, folder)
            results[name] = self.held[keys[name]]
            return results[name]

        if folder and write:
            outputs.begin(folder, run_key(steps, keys), steps)
        # Reading the user's files comes first, and a model loads only when a step calls for it.
        for name in sorted(
            steps, key=lambda name: "path" not in steps[name].arguments or bool(steps[name].needs())
        ):
            step = steps[name]
            if step.call == "Model":
                continue
            for label, part in outputs.parts(name, result_of(name)):
                if step.save == []:
                    continue
                numbers |= outputs.numbers_of(label, part)
                if self.show and write:
                    self.show(label, part)
                if folder and write:
                    for suffix in step.save or outputs.usual_suffixes(part):
                        outputs.save(part, folder / f"{label}.{suffix}")
        if folder and write:
            outputs.write_record(folder, run_key(steps, keys), steps, numbers)
        return results

    def _recall_or_call(
        self, name: str, step: Step, key: str, result_of: Callable[[str], Any], folder: Path | None
    ) -> Any:
        kept = self.cache / f"{key}.json" if self.cache else None
        if kept and kept.is_file():
            try:
                return load(kept)
            except MechxError as error:
                raise MechxError(f"{error} Delete it, and step {name!r} will run again.") from error
        arguments = {
            argument: _argument(value, step.annotation(argument), result_of, folder)
            for argument, value in step.arguments.items()
        }
        if "progress" in step.signature.parameters:
            arguments.setdefault("progress", self.progress)
        if "checkpoint" in step.signature.parameters and self.cache:
            arguments.setdefault("checkpoint", self.cache / f"{key}.checkpoint")
        try:
            result = step.function(**arguments)
        except MechxError as error:
            raise MechxError(f"Step {name!r}: {error}" if folder else str(error)) from error
        if kept and isinstance(result, Result):
            result.save(kept)
        return result


def _argument(value: Any, annotation: Any, result_of: Callable[[str], Any], folder: Path | None) -> Any:
    """A path is passed as text, except where text would mean something else, as in a list of texts."""
    if takes_paths(annotation) and (isinstance(value, list | tuple) or str not in choices(annotation)):
        return map_leaves(value, lambda leaf: _value(leaf, result_of, folder, Path))
    return map_leaves(value, lambda leaf: _value(leaf, result_of, folder, str))


def _value(leaf: Any, result_of: Callable[[str], Any], folder: Path | None, as_path: type) -> Any:
    kind, target = marker(leaf) or ("", "")
    if kind == "import":
        return imported(target)
    if kind == "out":
        if folder is None:
            raise MechxError(f"{{out: {target}}} needs an output folder.")
        return as_path(folder / target)
    if kind != "step":
        return as_path(leaf) if isinstance(leaf, Path) else leaf
    name, *parts = target.split(".")
    value = result_of(name)
    for part in parts:
        try:
            if isinstance(value, Mapping | list | tuple):
                value = value[part] if isinstance(value, Mapping) else value[int(part)]
            else:
                value = getattr(value, part)
        except (LookupError, AttributeError, ValueError) as error:
            raise MechxError(f"{{step: {target}}}: a {type(value).__name__} has no {part!r}.") from error
        if callable(value) or inspect.ismodule(value):
            raise MechxError(f"{{step: {target}}} is code and not data. Name functions with {{import: …}}.")
    return value


def keys_of(steps: Mapping[str, Step]) -> dict[str, str]:
    keys: dict[str, str] = {}

    def identity(leaf: Any) -> Any:
        kind, target = marker(leaf) or ("", "")
        if kind == "step":
            name, _, part = target.partition(".")
            return [keys[name], part]
        if kind == "import":
            code = [fingerprint(file) or str(file) for file in sources(target)]
            return [target.rpartition(":")[2], *(code or [target])]
        return [leaf.name, fingerprint(leaf)] if isinstance(leaf, Path) else leaf

    for name, step in steps.items():
        spec = {key: value for key, value in step.resolved().items() if key not in ("save", *UNRECORDED)}
        spec["call"] = step.function.__name__ if "self" in spec else step.call
        keys[name] = digest([__version__, sorted(map_leaves(spec, identity).items())])
    return keys


def run_key(steps: Mapping[str, Step], keys: Mapping[str, str]) -> str:
    return digest([(name, keys[name], step.save) for name, step in steps.items()])
