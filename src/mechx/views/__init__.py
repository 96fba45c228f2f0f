"""Pages, plots and drawings of results. Nothing here runs a model."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from mechx import files
from mechx.errors import check_choice
from mechx.views.drawing import save_drawing
from mechx.views.explorer import Explorer
from mechx.views.page import page, save_figure

if TYPE_CHECKING:
    from mechx.circuits.circuit import Circuit
    from mechx.core.scores import Scores

# `Scores.view` → the module that draws it. A module has `figure(scores)`, which gives a matplotlib Figure,
# and `html(scores)`, which gives a fragment with its own styles. It may have `terminal(scores)` for rich.
VIEWS = {
    "bar": "plots",
    "heatmap": "plots",
    "curve": "plots",
    "text": "text",
    "examples": "examples",
    "spans": "spans",
}


def view_of(scores: "Scores") -> ModuleType:
    check_choice("view", scores.view, VIEWS)
    return import_module(f"mechx.views.{VIEWS[scores.view]}")


def scores_html(scores: "Scores") -> str:
    """A fragment for a notebook or a larger page."""
    return str(view_of(scores).html(scores))


def save_scores(scores: "Scores", path: files.PathLike) -> None:
    if Path(path).suffix.lower() == ".html":
        files.write_text(path, page(f"{scores.method} on {scores.model}", scores_html(scores)))
    else:
        view = view_of(scores)
        if not hasattr(view, "figure"):
            view = import_module("mechx.views.plots")
        save_figure(view.figure(scores), path)


def save_circuit(circuit: "Circuit", path: files.PathLike) -> None:
    if Path(path).suffix.lower() == ".html":
        Explorer(circuit).save(path)
    else:
        save_drawing(circuit, path)


def circuit_html(circuit: "Circuit") -> str:
    return Explorer(circuit)._repr_html_()
