"""Running a config: one run, or a sweep that is spread over `torchrun` ranks and ends in one table."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mechx import files
from mechx.errors import MechxError, check_choice
from mechx.experiment import summary
from mechx.experiment.config import Recipe, read_recipes
from mechx.experiment.executor import Executor, Show
from mechx.experiment.fingerprints import digest
from mechx.experiment.keys import Keys
from mechx.experiment.ledger import Ledger
from mechx.experiment.traffic import Traffic
from mechx.progress import progress_bar

if TYPE_CHECKING:
    import pandas


@dataclass
class Outcome:
    results: dict[str, Any] = field(default_factory=dict)  # of a single run, by step
    table: "pandas.DataFrame | None" = None  # of a sweep, once every rank has finished

    def __getitem__(self, step: str) -> Any:
        if not self.results:
            raise MechxError("A sweep's results are in its `table`, and in the folders under runs/.")
        check_choice("step", step, self.results)
        return self.results[step]


def run_experiment(
    config: files.PathLike | Mapping[str, Any],
    out: files.PathLike | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    progress: bool = True,
    show: Show | None = None,
) -> Outcome:
    """Run a YAML file, or the same as a mapping. With `out`, results are saved and a rerun resumes.

    `changes` sets arguments, as {"circuit.threshold": 0.01}. `show(name, result)` sees each step end.
    """
    recipes = read_recipes(config, changes or {})
    folder = None if out is None else files.expand(out)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    _take_own_gpu()
    if not recipes[0].settings:
        keys = Keys(Traffic(recipes[0].steps, folder), folder)
        return Outcome(Executor(progress, show).run(keys, folder, write=rank == 0))
    if folder is None:
        raise MechxError("A sweep needs an output folder.")
    summary.check_free(folder)
    runs = []
    for recipe in recipes:
        place = folder / summary.RUNS / _name(recipe)
        keys = Keys(Traffic(recipe.steps, place), folder)
        runs.append((recipe, keys, Ledger(place, keys.run, recipe.steps)))
    executor, own = Executor(False, None), runs[rank::ranks]
    with _alone(), progress_bar("Sweep", len(own), progress) as advance:
        for _, keys, ledger in own:
            advance(0, note=ledger.folder.name)
            if ledger.finished_numbers() is None:
                try:
                    executor.run(keys, ledger.folder)
                except MechxError as error:
                    raise MechxError(f"Run {ledger.folder.name}: {error}") from error
            advance()
    # No rank waits for another: the one that ends last finds every run finished.
    rows = []
    for recipe, _, ledger in runs:
        if (numbers := ledger.finished_numbers()) is None:
            return Outcome()
        swept = {key: _cell(value) for key, value in recipe.settings.items()}
        measured = {f"{key} (result)" if key in swept else key: value for key, value in numbers.items()}
        rows.append({**swept, **measured, "run": ledger.folder.name})
    return Outcome(table=summary.write(rows, list(recipes[0].settings), folder))


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value)


def _name(recipe: Recipe) -> str:
    """A folder name that shows the swept values and that no other values share."""
    shown = ",".join(f"{key.rpartition('.')[2]}={_cell(value)}" for key, value in recipe.settings.items())
    return re.sub(r"[^\w.,=-]+", "_", shown, flags=re.ASCII)[:80] + "-" + digest(recipe.settings)[:6]


def _take_own_gpu() -> None:
    import torch

    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextmanager
def _alone() -> Iterator[None]:
    """Ranks of a sweep do different runs, so a step must not share its work out among them."""
    hidden = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
