"""A circuit as a Graphviz drawing: layers from the bottom up, with a legend and a caption."""

import html
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from mechx import files
from mechx.errors import MechxError
from mechx.views import layout
from mechx.views.layout import INPUT_COLOURS, INPUT_NAMES, NODE_COLOURS, Edge
from mechx.views.page import printable

if TYPE_CHECKING:
    from mechx.circuits.circuit import Circuit

MOST_ROUTED = 4_000  # rows crossed by all edges; past this, edges run straight between fixed places
RENDER = (
    "import sys, pygraphviz;"
    "graph = pygraphviz.AGraph(sys.argv[1]);"
    "graph.graph_attr['dpi'] = 130 if sys.argv[2] == 'png' else 72;"
    "sys.stdout.buffer.write(graph.draw(format=sys.argv[2], prog=graph.graph_attr['layout']))"
)


def save_drawing(circuit: "Circuit", path: files.PathLike) -> None:
    kind, source = Path(path).suffix.lower()[1:], to_dot(circuit)
    content = source.encode() if kind == "dot" else _render(source, kind)
    with files.replacing(path) as scratch:
        scratch.write_bytes(content)


def _render(source: str, kind: str) -> bytes:
    """Graphviz gets a process of its own, in which it uses matplotlib's fonts and needs none installed."""
    from matplotlib import get_data_path

    with tempfile.TemporaryDirectory() as folder:
        graph, fonts = Path(folder, "circuit.dot"), Path(folder, "fonts.conf")
        files.write_text(graph, source)
        files.write_text(
            fonts,
            f"<fontconfig><dir>{html.escape(get_data_path())}/fonts/ttf</dir>"
            f"<cachedir>{html.escape(folder)}</cachedir>"
            "<alias><family>Helvetica</family><prefer><family>DejaVu Sans</family></prefer></alias>"
            "</fontconfig>",
        )
        environment = {**os.environ, "FONTCONFIG_FILE": str(fonts)}
        command = [sys.executable, "-P", "-c", RENDER, str(graph), kind]
        done = subprocess.run(command, capture_output=True, env=environment, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MechxError(f"Graphviz could not draw this circuit ({reason}). Save it as .html or .dot.")
    return done.stdout


def to_dot(circuit: "Circuit") -> str:
    edges, rows = layout.edges_of(circuit), layout.rows(circuit.nodes)
    largest = max((abs(edge.effect) for edge in edges), default=0.0)
    level = {node: index for index, row in enumerate(rows) for node in row}
    routed = sum(level[edge.receiver] - level[edge.sender] for edge in edges) <= MOST_ROUTED
    scale = min(2.0, max(1.0, len(edges) / 60) ** 0.45) if routed else 1.0  # busy drawings are wide
    font = f'fontname="Helvetica", fontsize={12 * scale:.0f}'
    lines = [
        f"graph [layout={'dot' if routed else 'neato'}, rankdir=BT, inputscale=72, outputorder=edgesfirst];",
        f"graph [ranksep={0.26 * scale:.2f}, nodesep=0.16, pad=0.2, {font}];",
        f"graph [label=<{_legend(circuit, edges, largest, scale)}>];",
        f'node [shape=box, style="filled,rounded", color="#57606a", penwidth=0.7, height=0.3, {font}];',
        "edge [arrowsize=0.45];",
    ]
    places = {} if routed else {n: f', pos="{x},{y}!"' for n, (x, y) in layout.positions(level).items()}
    for row in rows:
        lines.append("{ rank=same;")
        for node in row:
            fill = NODE_COLOURS[layout.kind(node)]
            text = layout.label(circuit, node)
            lines.append(f'  "{node}" [label="{text}", fillcolor="{fill}"{places.get(node, "")}];')
        lines.append("}")
    lines += [f'"{low[0]}" -> "{high[0]}" [style=invis, weight=0];' for low, high in pairwise(rows)]
    for edge in edges:
        width, opacity = layout.stroke(edge.effect, largest)
        lines.append(
            f'"{edge.sender}" -> "{edge.receiver}" [penwidth={width * scale:.2f}, weight={round(2 * width)}, '
            f'color="{INPUT_COLOURS[edge.input]}{round(255 * opacity):02x}", '
            f'style={"dashed" if edge.effect < 0 else "solid"}, tooltip="{edge.name} {edge.effect:+.4g}"];'
        )
    return "digraph circuit {\n  " + "\n  ".join(lines) + "\n}\n"


def _legend(circuit: "Circuit", edges: list[Edge], largest: float, scale: float) -> str:
    """A Graphviz table: what colour and width mean, and then the caption."""

    def key(text: str, colour: str, width: float) -> str:
        size = f'fixedsize="true" width="{22 * scale:.0f}" height="{max(1, round(width * scale))}"'
        bar = f'<table border="0" cellspacing="0" cellpadding="0" bgcolor="{colour}" {size}>'
        return f"<td>{bar}<tr><td></td></tr></table></td><td align='left'>{text}  </td>"

    inputs = {edge.input for edge in edges}
    colours = "".join(key(INPUT_NAMES[i], INPUT_COLOURS[i], 3) for i in INPUT_NAMES if i in inputs)
    effects = [largest / 10, largest] if largest else []
    widths = "".join(key(f"{e:.2g}", INPUT_COLOURS["in"], layout.stroke(e, largest)[0]) for e in effects)
    dashes = "<td>dashed: negative</td>" if any(edge.effect < 0 for edge in edges) else ""
    keys = [f"<td>Into: </td>{colours}<td>   Effect: </td>{widths}{dashes}"] if edges else []
    first, *rest = (
        html.escape(printable(line, 160)).replace("\\", "\\\\") for line in layout.caption(circuit)
    )
    rows = [
        *(f'<table border="0" cellspacing="1"><tr>{cells}</tr></table>' for cells in keys),
        f"<b>{first}</b>",
    ]
    body = "".join(f"<tr><td>{row}</td></tr>" for row in [" ", *rows, *rest])
    return f'<table border="0" cellspacing="0" cellpadding="1">{body}</table>'
