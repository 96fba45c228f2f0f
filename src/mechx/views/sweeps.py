"""The plot of a sweep: a panel for each number."""

from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from mechx.views.page import printable

if TYPE_CHECKING:
    import pandas

MOST_PANELS, MOST_NAMED_LINES = 12, 10


def sweep_figure(table: "pandas.DataFrame", swept: list[str], measured: list[str]) -> Figure:
    """Along x runs the first swept number that is not a seed; each mix of the other settings is a line."""
    across = min(swept, key=lambda key: (key.endswith("seed"), table[key].dtype.kind not in "if"))
    numeric = table[across].dtype.kind in "if"
    others = [key for key in swept if key != across]
    lines = list(table.groupby(others, sort=False)) if others else [((), table)]
    measured = measured[:MOST_PANELS]
    columns = 2 if len(measured) == 4 else min(3, len(measured))
    rows = -(-len(measured) // columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for panel, column in enumerate(measured, 1):
        axes = figure.add_subplot(rows, columns, panel)
        for _, runs in lines:
            runs = runs.sort_values(across) if numeric else runs
            x = runs[across] if numeric else [printable(str(value)) for value in runs[across]]
            axes.plot(x, runs[column], "o-" if numeric else "o", markersize=4)
        if numeric and 0 < 30 * table[across].min() <= table[across].max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelbottom=False)
        axes.tick_params("x", labelrotation=0 if numeric else 30)
        axes.set(xlabel=printable(across), ylabel=printable(column))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if others and len(lines) <= MOST_NAMED_LINES:
        names = [printable(", ".join(map(str, values)), 60) for values, _ in lines]
        title = printable(", ".join(others))
        figure.legend(figure.axes[0].lines, names, title=title, loc="outside right upper", frameon=False)
    return figure
