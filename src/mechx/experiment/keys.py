"""The key under which a step's result is kept, made of everything that the result depends on."""

from functools import partial
from pathlib import Path
from typing import Any

from mechx import files
from mechx.experiment.fingerprints import digest, fingerprint
from mechx.experiment.imports import sources
from mechx.experiment.notation import map_leaves, marker
from mechx.experiment.steps import UNRECORDED, Step
from mechx.experiment.traffic import Traffic, action
from mechx.training.folders import MANIFEST
from mechx.version import __version__

CACHE = ".cache"
FORMAT_VERSION = 1


class Keys:
    """A run's own writing must not change its keys. So a place that the run changes is known by the steps
    that change it and by what it held before them, which `note_changes` leaves in the cache."""

    def __init__(self, traffic: Traffic, out: Path | None) -> None:
        self.traffic, self.cache = traffic, out / CACHE if out else None
        self._before: dict[Path, Any] = dict.fromkeys(traffic.changed)
        self.of = self._bare = self._keys()
        self._before = {place: self._held_before(place) for place in traffic.changed}
        if any(self._before.values()):
            self.of = self._keys()
        self.run = digest([(name, self.of[name], step.save) for name, step in traffic.steps.items()])

    def note_changes(self, name: str) -> None:
        """Call when the step has run, or failed."""
        use, own_code = self.traffic.uses[name], action(self.traffic.steps[name]) == "any"
        for place in use.changes:
            if own_code and place in use.places and self._before[place]:
                continue  # it may be an input that was edited meanwhile
            if self.cache and (now := self._state(place)) and now != self._before[place]:
                note = self.cache / self._note(place, now)
                files.write_json(note, "before", FORMAT_VERSION, {"state": self._before[place]})

    def _held_before(self, place: Path) -> Any:
        now = self._state(place)
        if not (now and self.cache and (note := self.cache / self._note(place, now)).is_file()):
            return now
        return files.open_document(files.read_json(note), "before", FORMAT_VERSION, note).get("state")

    def _note(self, place: Path, state: Any) -> str:
        return (
            digest([[self._bare[name] for name in self.traffic.writers(place)], place.name, state])
            + ".before"
        )

    def _state(self, place: Path) -> Any:
        """What a place holds, beyond what the first step to use it puts there."""
        first = self.traffic.users(place)[0]
        does = action(self.traffic.steps[first]) if first in self.traffic.writers(place) else "read"
        if does == "overwrite":
            return None
        if does != "build":
            return fingerprint(place)
        if not (place / MANIFEST).is_file():
            return None
        manifest = files.read_json(place / MANIFEST)
        with files.parsing(place / MANIFEST):
            return [part for part in manifest.get("parts", ()) if part != manifest["first"]] or None

    def _keys(self) -> dict[str, str]:
        keys: dict[str, str] = {}
        for name, step in self.traffic.steps.items():
            spec = {key: value for key, value in step.resolved().items() if key not in ("save", *UNRECORDED)}
            spec["call"] = step.function.__name__ if "self" in spec else step.call
            known = {key: map_leaves(spec[key], partial(self._identity, keys, step, key)) for key in spec}
            writers = [keys[other] for other in self.traffic.follows(name) if other not in step.needs()]
            keys[name] = digest([__version__, sorted(known.items()), *writers])
        return keys

    def _identity(self, keys: dict[str, str], step: Step, argument: str, leaf: Any) -> Any:
        kind, target = marker(leaf) or ("", "")
        if kind == "step":
            name, _, part = target.partition(".")
            return [keys[name], part]
        if kind == "import":
            code = [fingerprint(file) or str(file) for file in sources(target)]
            return [target.rpartition(":")[2], *(code or [target])]
        place = self.traffic.place(step, argument, leaf)
        if place is None or (isinstance(leaf, str) and place not in self._before):
            return leaf
        state = self._before[place] if place in self._before else fingerprint(place)
        label = leaf if kind == "out" else place.name
        return label if state is None else [label, state]
