"""How steps meet on disk: which files and indexes each one uses, and which of them it may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mechx.experiment.notation import map_leaves, marker
from mechx.experiment.paths import absolute
from mechx.experiment.signatures import class_of, takes_paths
from mechx.experiment.steps import SUFFIXES, UNRECORDED, Step
from mechx.training.index import GradientIndex
from mechx.training.search import TextIndex


def action(step: Step) -> str:
    """What it does to files: "build", "append", "overwrite", "read", or "any" for the user's own code."""
    if marker(step.call):
        return "any"
    actions = {"build": "build", "append": "append", "save": "overwrite", "to_mib": "overwrite"}
    return actions.get(step.function.__name__, "read")


@dataclass
class Use:
    places: list[Path]  # that its arguments name, or that hold an index which it takes
    changes: list[Path]


class Traffic:
    def __init__(self, steps: Mapping[str, Step], folder: Path | None) -> None:
        self.steps, self.folder = steps, absolute(folder or "")
        self.uses: dict[str, Use] = {}
        indexes: dict[str, list[Path]] = {}
        for name, step in steps.items():
            named = {key: self._named(step, key) for key in step.arguments if key not in UNRECORDED}
            taken = [place for need in sorted(step.needs()) for place in indexes.get(need, [])]
            places = [place for found in named.values() for place in found] + taken
            if class_of(step.signature.return_annotation) in (GradientIndex, TextIndex):
                # Where only the user's code knows the folder, a stand-in still links the steps.
                indexes[name] = named.get("path") or taken or [self.folder / f".{name}.index"]
            changes = {"read": [], "append": taken, "any": places}.get(action(step), named.get("path", []))
            self.uses[name] = Use(places, list(changes))
            for earlier in self._before(name):
                self.uses[earlier].changes += [place for place in places if self._may_write(earlier, place)]
        self.changed = {place for use in self.uses.values() for place in use.changes}

    def place(self, step: Step, argument: str, leaf: Any) -> Path | None:
        kind, target = marker(leaf) or ("", "")
        if kind == "out":
            return absolute(self.folder / target)
        unborn = isinstance(leaf, str) and leaf is step.arguments.get(argument)
        named = isinstance(leaf, Path) or (unborn and takes_paths(step.annotation(argument)))
        return absolute(leaf) if named else None

    def _named(self, step: Step, argument: str) -> list[Path]:
        found: list[Path | None] = []
        map_leaves(step.arguments[argument], lambda leaf: found.append(self.place(step, argument, leaf)))
        return [place for place in found if place]

    def _may_write(self, name: str, place: Path) -> bool:
        """As its saved result, or as a file that the user's code is told of in plain text."""
        step = self.steps[name]
        if place.parent == self.folder and place.name.split(".")[0] == name:
            return place.suffix[1:] in (SUFFIXES if step.save is None else step.save)
        texts = (value for value in step.arguments.values() if isinstance(value, str))
        return action(step) == "any" and place in map(absolute, texts)

    def _before(self, name: str) -> list[str]:
        names = list(self.steps)
        return names[: names.index(name)]

    def writers(self, place: Path) -> list[str]:
        return [name for name, use in self.uses.items() if place in use.changes]

    def users(self, place: Path) -> list[str]:
        return [name for name, use in self.uses.items() if place in use.places]

    def follows(self, name: str) -> list[str]:
        """The last step before it to change each place that it uses."""
        before = self._before(name)
        writers = ([w for w in self.writers(place) if w in before] for place in self.uses[name].places)
        return [found[-1] for found in writers if found]

    def order(self) -> list[str]:
        """Reading the user's files comes first, so that a bad one is found before a model loads."""
        first = []
        for name, step in self.steps.items():
            if action(step) == "any":  # it may make the files of any later step
                break
            if (
                action(step) == "read"
                and "path" in step.arguments
                and not (step.needs() or self.follows(name))
            ):
                first.append(name)
        return first + [name for name in self.steps if name not in first]

    def is_shared(self, name: str) -> bool:
        """Whether its result from another run of a sweep can stand in for calling it."""
        for place in self.changed.intersection(self.uses[name].places):
            takers = all(u == name or name in self.steps[u].needs() for u in self.users(place))
            if not (action(self.steps[name]) == "build" and self.writers(place) == [name] and takers):
                return False
        return True
