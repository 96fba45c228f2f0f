"""Bar charts, heat maps and curves of `Scores`."""

from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from mechx.views.page import OPPOSES, SUPPORTS, figure_bytes, image, printable

if TYPE_CHECKING:
    from mechx.core.scores import Scores

MOST_BARS = 40
MOST_TICKS = 48
MOST_COLUMNS = 512  # wider heat maps show each run of cells by its strongest one


def html(scores: "Scores") -> Markup:
    return image(figure_bytes(figure(scores), "svg"), _title(scores))


def figure(scores: "Scores") -> Figure:
    axes = Figure(layout="constrained").add_subplot()
    axes.set_title(_title(scores), loc="left", fontsize=11)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    if scores.values.size == 0:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "no values", ha="center")
    elif scores.view == "curve":
        _curve(axes, scores)
    elif scores.view == "heatmap" and scores.axes:
        _heatmap(axes, scores)
    else:
        _bars(axes, scores)
    return _figure(axes)


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _title(scores: "Scores") -> str:
    title = f"{scores.method} on {printable(scores.model, 60)}" if scores.model else scores.method
    areas = [f"{key.upper()} {scores.info[key]:.3g}" for key in ("cpr", "cmd", "auc") if _is(scores, key)]
    return ", ".join([title, *areas])


def _is(scores: "Scores", key: str) -> bool:
    return isinstance(scores.info.get(key), float)


def _measure(scores: "Scores") -> str:
    metric = scores.options.get("metric")
    return printable(metric if isinstance(metric, str) else "score")


def _bars(axes: Axes, scores: "Scores") -> None:
    """In the order given if all fit, and otherwise the largest."""
    names, values = scores.flat()
    shown = np.arange(len(values))
    label = scores.info.get("y_label", _measure(scores))
    if len(values) > MOST_BARS:
        shown = np.argsort(-np.abs(values), kind="stable")[:MOST_BARS]
        label += f" (the {MOST_BARS} largest of {len(values):,})"
    errors = scores.errors
    spread = errors.ravel()[shown] if errors is not None and errors.size == values.size else None
    colours = [SUPPORTS if value >= 0 else OPPOSES for value in values[shown]]
    axes.barh(range(len(shown)), values[shown], xerr=spread, color=colours, error_kw={"linewidth": 0.8})
    axes.set_yticks(range(len(shown)), [printable(names[int(i)], 60) for i in shown], parse_math=False)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_xlabel(printable(label))
    _figure(axes).set_size_inches(7.5, 1.2 + 0.22 * len(shown))


def _heatmap(axes: Axes, scores: "Scores") -> None:
    *leading, columns = [scores.labels, *scores.axes]
    rows = [".".join(key) for key in product(*leading)]
    values = scores.values.reshape(len(rows), len(columns))
    limit = np.abs(values).max() or 1.0
    picture = axes.imshow(
        _strongest(_strongest(values).T).T,
        cmap="RdBu",
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5),
    )
    upright = max(map(len, columns)) > 3 or len(columns) > 24
    axes.set_xticks(*_ticks(columns, MOST_TICKS), rotation=90 if upright else 0, parse_math=False)
    axes.set_yticks(*_ticks(rows, 4 * MOST_TICKS), parse_math=False)
    axes.set(
        xlabel=printable(scores.info.get("x_label", "")), ylabel=printable(scores.info.get("y_label", ""))
    )
    height = 1.8 + max(0.3 * min(len(rows), 16), 0.15 * min(len(rows), 4 * MOST_TICKS))
    _figure(axes).set_size_inches(min(12, 3 + 0.32 * len(columns)), height)
    _figure(axes).colorbar(picture, label=_measure(scores), shrink=min(1, 4 / height))


def _strongest(values: np.ndarray) -> np.ndarray:
    """At most MOST_COLUMNS columns, so that no large value falls between two pixels."""
    if values.shape[1] <= MOST_COLUMNS:
        return values
    rows = np.arange(len(values))
    runs = np.array_split(values, MOST_COLUMNS, axis=1)
    return np.stack([run[rows, np.abs(run).argmax(axis=1)] for run in runs], axis=1)


def _ticks(labels: list[str], most: int) -> tuple[range, list[str]]:
    places = range(0, len(labels), -(-len(labels) // most))
    return places, [printable(labels[place], 24) for place in places]


def _curve(axes: Axes, scores: "Scores") -> None:
    info, count = scores.info, len(scores.labels)
    try:
        x = np.array(info.get("x", scores.labels), dtype=float)
    except ValueError:
        x = np.arange(count)
        axes.set_xticks(*_ticks(scores.labels, 16), parse_math=False)
    names = [printable(" ".join(key), 60) for key in product(*scores.axes)]
    errors = None if scores.errors is None else scores.errors.reshape(count, -1)
    lines = []
    for index, y in enumerate(scores.values.reshape(count, -1).T):
        style = "--" if "random" in names[index] else "-"
        lines += axes.plot(x, y, style, marker="o" if count <= 30 else "", markersize=3.5)
        if errors is not None:
            spread = errors[:, index]
            axes.fill_between(x, y - spread, y + spread, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    if scores.axes:
        axes.legend(lines, names, frameon=False, fontsize=9)
    if info.get("log_x"):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(
        xlabel=printable(info.get("x_label", "")), ylabel=printable(info.get("y_label", _measure(scores)))
    )
    axes.grid(alpha=0.25)
    _figure(axes).set_size_inches(6.5, 4)
