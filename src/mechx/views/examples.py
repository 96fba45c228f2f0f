"""The training examples that most support and most oppose a query, with their tokens coloured."""

from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from mechx import files
from mechx.views.page import OPPOSES, SUPPORTS, printable, render
from mechx.views.text import Piece, colours_of, visible

if TYPE_CHECKING:
    from rich.console import RenderableType

    from mechx.core.scores import Scores

MOST_QUERIES = 50
TERMINAL_TOKENS = 60  # around the strongest one


class Entry(NamedTuple):
    value: str
    source: str
    pieces: list[Piece]
    strongest: int  # among the pieces


class Section(NamedTuple):
    query: str
    summary: str
    sides: dict[str, list[Entry]]


def html(scores: "Scores") -> Markup:
    colours = {"supporting": SUPPORTS, "opposing": OPPOSES}
    return render("examples.html", sections=_sections(scores), colours=colours, left_out=_left_out(scores))


def terminal(scores: "Scores") -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    parts: list[RenderableType] = []
    for section in _sections(scores):
        table = Table.grid(padding=(0, 2))
        table.add_column(justify="right", no_wrap=True)
        table.add_column(style="dim", overflow="fold", max_width=28)
        table.add_column(overflow="fold")
        for entry in (*section.sides["supporting"], *section.sides["opposing"]):
            start = max(0, min(entry.strongest - TERMINAL_TOKENS // 2, len(entry.pieces) - TERMINAL_TOKENS))
            shown = entry.pieces[start : start + TERMINAL_TOKENS]
            styled = [(printable(p.text, 300), f"{p.ink} on {p.background}" if p.note else "") for p in shown]
            text = Text.assemble("…" * (start > 0), *styled, "…" * (start + len(shown) < len(entry.pieces)))
            table.add_row(Text(entry.value), Text(entry.source), text)
        parts += [Text(printable(section.query, 200), style="bold"), Text(section.summary), table]
    return Group(*parts, Text(_left_out(scores)))


def _left_out(scores: "Scores") -> str:
    count = len(scores.extremes) - MOST_QUERIES
    return f"{count:,} more queries are in the result and not shown here." if count > 0 else ""


def _sections(scores: "Scores") -> list[Section]:
    with files.parsing("This result"):
        return [
            Section(
                visible(found["query"]),
                f"{scores.method} over {scores.scored:,} examples. "
                f"The top 1% hold {found['top_share']:.0%} of the positive influence.",
                {side: list(map(_entry, found[side])) for side in ("supporting", "opposing")},
            )
            for found in scores.extremes[:MOST_QUERIES]
        ]


def _entry(example: dict[str, Any]) -> Entry:
    source = example["source"] + (f", {example['start']}–{example['end']}" if "start" in example else "")
    value = f"{example['value']:+.4g}"
    if not any(example.get("values", ())):
        return Entry(value, printable(source), [Piece(visible(example["label"]))], 0)
    texts, values = _merged(example["tokens"], example["values"])
    strongest = max(range(len(values)), key=lambda place: abs(values[place]))
    limit = abs(values[strongest]) or 1
    pieces = [
        Piece(visible(t), f"{v:+.3g}", *colours_of(v / limit)) for t, v in zip(texts, values, strict=True)
    ]
    return Entry(value, printable(source), pieces, strongest)


def _merged(tokens: list[str], parts: list[float]) -> tuple[list[str], list[float]]:
    """A token with no text of its own, such as a character's later byte, adds to its neighbour."""
    texts, values = [""], [0.0]
    for token, part in zip(tokens, parts, strict=True):
        if token and texts[-1]:
            texts.append("")
            values.append(0.0)
        texts[-1] += token
        values[-1] += part
    return texts, values
