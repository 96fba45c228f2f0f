"""A config, checked whole before anything runs."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from mechx import files
from mechx.errors import MechxError, check_choice, check_count
from mechx.experiment.notation import dump, map_leaves, marker, parse
from mechx.experiment.signatures import check
from mechx.experiment.steps import Step, make_step

FORMAT_VERSION = 1
KEYS = ("model", "steps", "sweep", "format_version")
MOST_RUNS = 10_000
HEADER = "# Written by mechx. Replay it with: mechx run THIS_FILE --out NEW_FOLDER\n"


@dataclass(frozen=True)
class Recipe:
    """One run: the swept values that pick it, and its steps, the first of which may be "model"."""

    settings: dict[str, Any]
    steps: dict[str, Step]


def read_recipes(config: files.PathLike | Mapping[str, Any], changes: Mapping[str, Any]) -> list[Recipe]:
    if isinstance(config, Mapping):
        source, folder, data = "The config", Path.cwd(), dict(config)
    else:
        source, folder = str(config), files.expand(config).absolute().parent
        data = parse(files.read_text(config), source)
    try:
        return _recipes(data, changes, folder)
    except MechxError as error:
        raise MechxError(f"{source}: {error}") from error


def _recipes(data: Any, changes: Mapping[str, Any], folder: Path) -> list[Recipe]:
    if not isinstance(data, dict):
        raise MechxError("A config is a mapping with `model` and `steps`.")
    check_count("format_version", version := data.get("format_version", 1))
    if version > FORMAT_VERSION:
        raise MechxError(
            f"This is config format {version}; mechx reads up to {FORMAT_VERSION}. Upgrade mechx."
        )
    for key in data:
        check_choice("key", key, KEYS)
    if not isinstance(data.get("steps"), dict) or not data["steps"]:
        raise MechxError("`steps` must map each step's name to its call, as `task: {call: tasks.ioi}`.")
    sweep = data.get("sweep") or {}
    check("sweep", dict[str, Any], sweep)
    for key, values in sweep.items():
        if not isinstance(values, list) or not values or len(set(map(repr, values))) < len(values):
            raise MechxError(f"sweep: {key} needs a list of different values; got {values!r}.")
    sweep = {key: sweep[key] for key in sorted(sweep, key=lambda key: not key.startswith("model"))}
    fixed = {key: values for key, values in sweep.items() if key not in changes}
    if (count := math.prod(map(len, fixed.values()))) > MOST_RUNS:
        raise MechxError(f"This sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
    settings = [dict(zip(fixed, values, strict=True)) for values in product(*fixed.values())]
    return [Recipe(chosen, _steps(data, chosen, changes, folder)) for chosen in settings]


def _steps(
    data: dict[str, Any], swept: Mapping[str, Any], changes: Mapping[str, Any], folder: Path
) -> dict[str, Step]:
    if "model" in data["steps"] and "model" in data:
        raise MechxError("`model` is given both at the top and as a step. Keep one.")
    specs = {"model": _model(data["model"])} if "model" in data else {}
    specs |= {name: dict(spec) if isinstance(spec, dict) else spec for name, spec in data["steps"].items()}
    for keys, value in {**swept, **changes}.items():
        for key in map(str.strip, keys.split(",")):
            name, _, argument = key.partition(".")
            if key == "model":
                others = specs.pop("model", {})
                specs = {
                    "model": _model(value) if isinstance(value, dict) else others | _model(value),
                    **specs,
                }
            elif not argument:
                raise MechxError(f"Write {key!r} as step.argument, such as circuit.threshold.")
            else:
                check_choice(f"step in {key!r}:", name, specs)
                if isinstance(specs[name], dict):
                    specs[name][argument] = value
    steps: dict[str, Step] = {}
    for name, spec in specs.items():
        if not isinstance(name, str) or not name.isidentifier() or name.lower() in ("config", "run"):
            raise MechxError(f"A step's name is one word, other than 'config' and 'run'; got {name!r}.")
        try:
            typed = [key.removeprefix(f"{name}.") for key in changes]
            steps[name] = make_step(spec, steps, folder, typed)
        except MechxError as error:
            raise MechxError(f"step {name!r}: {error}") from error
    return steps


def _model(spec: Any) -> dict[str, Any]:
    """The arguments of `Model`, whose first may be written as `name`."""
    arguments = spec if isinstance(spec, dict) else {"name": spec}
    return {"call": "Model", **{"model" if key == "name" else key: value for key, value in arguments.items()}}


def replay_text(steps: Mapping[str, Step], folder: Path) -> str:
    """The config that repeats a run when it is saved in `folder`."""

    def written(leaf: Any) -> Any:
        kind, target = marker(leaf) or ("", "")
        if kind == "import" and ".py:" in target:
            return {"import": _from(folder, Path(target))}
        return _from(folder, leaf) if isinstance(leaf, Path) else leaf

    specs = {name: map_leaves(step.resolved(), written) for name, step in steps.items()}
    model = {"model": specs.pop("model")} if next(iter(specs)) == "model" and len(specs) > 1 else {}
    return HEADER + dump({"format_version": FORMAT_VERSION, **model, "steps": specs})


def _from(folder: Path, path: Path) -> str:
    """Relative within the working folder, which can then be moved whole; otherwise absolute."""
    with suppress(ValueError):
        here = Path.cwd()
        return os.path.relpath(path.relative_to(here), folder.resolve().relative_to(here))
    return str(path)
