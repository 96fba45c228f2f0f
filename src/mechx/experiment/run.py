"""Running a config: one run, or a sweep that is spread over `torchrun` ranks and ends in one table."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechx import files
from mechx.core.scores import to_csv
from mechx.errors import MechxError, check_choice
from mechx.experiment import outputs
from mechx.experiment.config import Recipe, read_recipes
from mechx.experiment.executor import Executor, Show, keys_of, run_key
from mechx.experiment.fingerprints import digest
from mechx.progress import progress_bar

if TYPE_CHECKING:
    import pandas

TABLE, PLOT = "sweep.csv", "sweep.png"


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
        return Outcome(Executor(folder, progress, show).run(recipes[0].steps, folder, write=rank == 0))
    if folder is None:
        raise MechxError("A sweep needs an output folder.")
    if not (folder / "runs").is_dir() and any((folder / name).exists() for name in (TABLE, PLOT)):
        raise MechxError(f"This sweep would overwrite {TABLE} or {PLOT} in {folder}. Choose another folder.")
    runs = [
        (recipe, folder / "runs" / _name(recipe), run_key(recipe.steps, keys_of(recipe.steps)))
        for recipe in recipes
    ]
    executor, own = Executor(folder, False, None), runs[rank::ranks]
    with _alone(), progress_bar("Sweep", len(own), progress) as advance:
        for recipe, place, key in own:
            advance(0, note=place.name)
            if outputs.finished_numbers(place, key) is None:
                try:
                    executor.run(recipe.steps, place)
                except MechxError as error:
                    raise MechxError(f"Run {place.name}: {error}") from error
            advance()
    # No rank waits for another: the one that ends last finds every run finished.
    rows = []
    for recipe, place, key in runs:
        if (numbers := outputs.finished_numbers(place, key)) is None:
            return Outcome()
        rows.append({**{k: _cell(v) for k, v in recipe.settings.items()}, **numbers, "run": place.name})
    return Outcome(table=_summarise(rows, list(recipes[0].settings), folder))


def _summarise(rows: list[dict[str, Any]], swept: list[str], folder: Path) -> "pandas.DataFrame":
    import pandas

    from mechx.views.page import save_figure
    from mechx.views.sweeps import sweep_figure

    table = pandas.DataFrame(rows)
    files.write_text(folder / TABLE, to_csv(table))
    if measured := [column for column in table if column not in (*swept, "run")]:
        save_figure(sweep_figure(table, swept, measured), folder / PLOT)
    return table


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
