"""A sweep's table and plot."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechx import files
from mechx.core.scores import to_csv
from mechx.errors import MechxError
from mechx.experiment.ledger import RECORD, next_earlier

if TYPE_CHECKING:
    import pandas

RUNS, TABLE, PLOT = "runs", "sweep.csv", "sweep.png"
OUR_TABLE = re.compile(rb'[^\n]*,run[,\r\n].*=[\w.,=-]*-[0-9a-f]{6}[",\r\n]', re.DOTALL)  # it names its runs


def check_free(folder: Path) -> None:
    """Refuse a folder whose table or plot no sweep wrote."""
    found = _existing(folder)
    if TABLE in found:
        ours = bool(OUR_TABLE.match(found[TABLE]))
    else:
        ours = not found or any(folder.glob(f"{RUNS}/*-{'[0-9a-f]' * 6}/{RECORD}"))
    if not ours:
        raise MechxError(
            f"This sweep would overwrite {folder / next(iter(found))}. Move that, or choose another folder."
        )


def write(rows: list[dict[str, Any]], swept: list[str], folder: Path) -> "pandas.DataFrame":
    import pandas

    from mechx.views.page import figure_bytes
    from mechx.views.sweeps import sweep_figure

    table = pandas.DataFrame(rows)
    new = {TABLE: to_csv(table).encode()}
    if measured := [column for column in table if column not in (*swept, "run")]:
        new[PLOT] = figure_bytes(sweep_figure(table, swept, measured), "png")
    old = _existing(folder)
    if not old.items() <= new.items():
        _put(old, next_earlier(folder))  # a copy, since two ranks may end at once
    _put(new, folder)
    for name in old.keys() - new.keys():
        (folder / name).unlink(missing_ok=True)
    return table


def _existing(folder: Path) -> dict[str, bytes]:
    with files.reading(folder):
        return {name: (folder / name).read_bytes() for name in (TABLE, PLOT) if (folder / name).exists()}


def _put(contents: dict[str, bytes], folder: Path) -> None:
    for name, content in contents.items():
        with files.replacing(folder / name) as scratch:
            scratch.write_bytes(content)
