"""Running steps, each at most once."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mechx.errors import MechxError
from mechx.experiment import outputs
from mechx.experiment.imports import imported
from mechx.experiment.keys import Keys
from mechx.experiment.ledger import Ledger
from mechx.experiment.notation import map_leaves, marker
from mechx.experiment.signatures import choices, takes_paths
from mechx.experiment.steps import Step
from mechx.results import Result, load

Show = Callable[[str, Any], None]


class Executor:
    """Runs recipes in turn. Results that the next one shares, such as its model, stay in memory."""

    def __init__(self, progress: bool, show: Show | None) -> None:
        self.progress, self.show = progress, show
        self.held: dict[str, Any] = {}

    def run(self, keys: Keys, folder: Path | None, write: bool = True) -> dict[str, Any]:
        traffic, steps = keys.traffic, keys.traffic.steps
        shared = {keys.of[name] for name in steps if traffic.is_shared(name)}
        self.held = {key: result for key, result in self.held.items() if key in shared}
        results: dict[str, Any] = {}
        numbers: dict[str, float] = {}

        def result_of(name: str) -> Any:
            if keys.of[name] not in self.held:
                self.held[keys.of[name]] = self._recall_or_call(name, keys, result_of, folder)
            results[name] = self.held[keys.of[name]]
            return results[name]

        if ledger := Ledger(folder, keys.run, steps) if folder and write else None:
            ledger.begin()
        for name in traffic.order():
            step = steps[name]
            if step.call == "Model":  # it loads only when a step calls for it
                continue
            try:
                parts = dict(outputs.parts(name, result_of(name)))
                for label, part in parts.items():
                    numbers |= outputs.numbers_of(label, part)
                    if self.show and write and step.save != []:
                        self.show(label, part)
                if ledger:
                    _save(step, parts, ledger)
            finally:
                if ledger:
                    keys.note_changes(name)
        if ledger:
            ledger.finish(numbers)
        return results

    def _recall_or_call(
        self, name: str, keys: Keys, result_of: Callable[[str], Any], folder: Path | None
    ) -> Any:
        step, key = keys.traffic.steps[name], keys.of[name]
        kept = keys.cache / f"{key}.json" if keys.cache else None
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
        if "checkpoint" in step.signature.parameters and keys.cache:
            arguments.setdefault("checkpoint", keys.cache / f"{key}.checkpoint")
        try:
            result = step.function(**arguments)
        except MechxError as error:
            raise MechxError(f"Step {name!r}: {error}" if folder else str(error)) from error
        if kept and isinstance(result, Result):
            result.save(kept)
        return result


def _save(step: Step, parts: Mapping[str, Any], ledger: Ledger) -> None:
    named = {file: part for label, part in parts.items() for file in outputs.file_names(step, label, part)}
    ledger.claim(list(named))
    for file, part in named.items():
        outputs.save(part, ledger.folder / file)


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
