"""A text with its units coloured by score, for pages, notebooks and the terminal."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from markupsafe import Markup

from mechx.views.page import OPPOSES, SUPPORTS, printable, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType

    from mechx.core.scores import Scores

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line ends
FINDINGS = ("value", "empty_value", "baseline_value", "completeness_error", "held_out_r2", "elsewhere")
MOST_CELLS = 50_000  # units × columns; beyond this a matrix shows only its mean


class Piece(NamedTuple):
    text: str
    note: str = ""  # the score in words; fixed text has none
    background: str = ""
    ink: str = ""


class Line(NamedTuple):
    """One colouring of the whole text."""

    name: str
    limit: float  # the score that gets the full colour
    pieces: list[Piece]


def html(scores: "Scores") -> Markup:
    abouts = scores.info.get("methods") or [{"method": scores.method, **scores.info}]
    unsigned = [about["method"] for about in abouts if not about.get("signed", True)]
    return render(
        "text.html",
        title=_title(scores),
        lines=_lines(scores),
        unsigned=unsigned,
        supports=SUPPORTS,
        opposes=OPPOSES,
    )


def terminal(scores: "Scores") -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for line in _lines(scores):
        pieces = [
            (piece.text, f"{piece.ink} on {piece.background}" if piece.note else "dim")
            for piece in line.pieces
        ]
        table.add_row(Text(f"{line.name} ±{line.limit:.3g}".strip()), Text.assemble(*pieces))
    strongest = [f"{printable(name, 40)} {value:+.3g}" for name, value in scores.top(5, by="magnitude")]
    footer = [] if "methods" in scores.info else [Text("strongest: " + " · ".join(strongest))]
    return Group(Text(_title(scores), style="bold"), table, *footer)


def figure(scores: "Scores") -> "Figure":
    from mechx.views import plots

    if "methods" in scores.info:  # their scales have nothing in common
        scaled = scores.values / np.maximum(np.abs(scores.values).max(axis=0), np.finfo(float).tiny)
        scores = replace(scores, values=scaled, options={"metric": "score ÷ the method's largest"})
    return plots.figure(replace(scores, view="heatmap" if scores.axes else "bar"))


def _title(scores: "Scores") -> str:
    info, title = scores.info, f"{scores.method} on {printable(scores.model, 60)}"
    for word, key in ((": why", "target"), (" and not", "foil")):
        title += f"{word} “{printable(info[key], 200)}”" if info.get(key) is not None else ""
    facts = [f"{key.replace('_', ' ')} {info[key]:.3g}" for key in FINDINGS if key in info]
    return f"{title} ({', '.join(facts)})" if facts else title


def _lines(scores: "Scores") -> list[Line]:
    if not scores.axes:
        return [_line(scores, "", scores.values, scores.errors)]
    columns = [
        (printable(name, 40), column) for name, column in zip(scores.axes[0], scores.values.T, strict=True)
    ]
    if "methods" in scores.info:
        return [_line(scores, name, column) for name, column in columns]
    limit = np.abs(scores.values).max()
    each = [
        _line(scores, name, column, limit=limit)
        for name, column in columns
        if scores.values.size <= MOST_CELLS
    ]
    return [_line(scores, "whole answer", scores.values.mean(axis=1)), *each]


def _line(scores: "Scores", name: str, values: np.ndarray, errors: Any = None, limit: float = 0.0) -> Line:
    limit = float(limit or np.abs(values).max())
    text, pieces, cursor = scores.text, [], 0
    for unit in sorted(range(len(values)), key=scores.spans.__getitem__):
        start, end = scores.spans[unit]
        note = f"{values[unit]:+.4g}" + (
            f" ± {errors[unit]:.2g}" if errors is not None and errors[unit] else ""
        )
        pieces.append(Piece(visible(text[cursor:start])))
        pieces.append(Piece(visible(text[start:end]), note, *colours_of(values[unit] / (limit or 1))))
        cursor = end
    return Line(name, limit, [piece for piece in (*pieces, Piece(visible(text[cursor:]))) if piece.text])


def visible(text: str) -> str:
    return CONTROL.sub(lambda match: printable(match[0]), text.replace("\r\n", "\n"))


def colours_of(strength: float) -> tuple[str, str]:
    """The background, from white to the full colour, and an ink that can be read on it."""
    full = bytes.fromhex((SUPPORTS if strength >= 0 else OPPOSES)[1:])
    background = bytes(round(255 + (channel - 255) * abs(strength)) for channel in full)
    return f"#{background.hex()}", "#ffffff" if abs(strength) > 0.75 else "#000000"
