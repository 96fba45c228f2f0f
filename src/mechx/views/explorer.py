"""The circuit explorer: one page that needs no network."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from mechx import files
from mechx.errors import MechxError, check_choice
from mechx.views import layout
from mechx.views.page import page, render

if TYPE_CHECKING:
    from mechx.circuits.circuit import Circuit

SIDE_COLOURS = {"both": "#57606a", "first": "#d55e00", "second": "#7b3294"}
FRAME = Markup(
    '<iframe title="Circuit explorer" sandbox="allow-scripts allow-downloads" '
    'style="width:100%;height:900px;border:0" srcdoc="{}"></iframe>'
)


@dataclass(repr=False)
class Explorer:
    """A circuit to explore, or two to compare. `mechx.explore` adds what each node does on an example."""

    circuit: "Circuit"
    compare: "Circuit | None" = None
    tokens: list[str] = field(default_factory=list)  # of the example
    # By node: "promotes" and "suppresses" as [token, logit]; "pattern", the last queries' attention in %.
    details: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for each in [self.circuit] if self.compare is None else [self.circuit, self.compare]:
            if not all(hasattr(each, name) for name in ("graph", "edges", "neurons")):
                raise MechxError(
                    f"The explorer shows a Circuit; got {type(each).__name__}. "
                    "Circuit.from_scores makes one from edge scores."
                )
        if self.compare is not None and self.compare.graph != self.circuit.graph:
            raise MechxError(
                f"These circuits have different graphs ({self.circuit.graph} and {self.compare.graph}). "
                "Compare circuits of one model, at one granularity."
            )

    def __repr__(self) -> str:
        return f"Explorer of {self.circuit!r}"

    def _repr_html_(self) -> str:
        return str(FRAME.format(self.html()))

    def save(self, path: files.PathLike) -> None:
        check_choice("file type", Path(path).suffix.lower(), (".html",))
        files.write_text(path, self.html())

    def html(self) -> str:
        circuits = [self.circuit] if self.compare is None else [self.circuit, self.compare]
        captions = [" ".join(layout.caption(circuit)) for circuit in circuits]
        edges = self._edges(circuits)
        if self.compare is None:
            inputs = {edge["input"] for edge in edges}
            legend = [
                (name, layout.INPUT_COLOURS[i]) for i, name in layout.INPUT_NAMES.items() if i in inputs
            ]
        else:
            captions = [
                f"{side}: {caption}" for side, caption in zip(("First", "Second"), captions, strict=True)
            ]
            sides, words = [edge["side"] for edge in edges], ("in both", "first only", "second only")
            legend = [
                (f"{word} ({sides.count(side):,})", colour)
                for word, (side, colour) in zip(words, SIDE_COLOURS.items(), strict=True)
            ]
        places = layout.positions(node for circuit in circuits for node in circuit.nodes)
        nodes = [
            {
                "name": name,
                "x": x,
                "y": -y,
                "fill": layout.NODE_COLOURS[layout.kind(name)],
                "neurons": sorted(self.circuit.neurons.get(name, {}).items(), key=lambda n: -abs(n[1])),
                **self.details.get(name, {}),
            }
            for name, (x, y) in places.items()
        ]
        data = {"nodes": nodes, "edges": edges, "tokens": self.tokens, "legend": legend, "captions": captions}
        title = f"Circuit in {self.circuit.model}" if self.circuit.model else "Circuit"
        return page(title, render("explorer.html", data=data))

    def _edges(self, circuits: list["Circuit"]) -> list[dict[str, Any]]:
        """Weakest first. Two circuits may differ in scale, so each is relative to its own largest effect."""
        found: dict[str, dict[str, Any]] = {}
        for side, circuit in zip(("first", "second"), circuits, strict=False):
            largest = max(map(abs, circuit.edges.values()), default=0.0) or 1.0
            for edge in layout.edges_of(circuit):
                shared = edge.name in found
                entry = found.setdefault(edge.name, {**vars(edge), "share": 0.0})
                entry["side"] = "both" if shared else side
                entry["share"] = max(entry["share"], abs(edge.effect) / largest)
                entry["effects"] = [each.edges.get(edge.name) for each in circuits]
                entry["width"], entry["opacity"] = layout.stroke(entry["share"], 1.0)
                alone = len(circuits) == 1
                entry["colour"] = layout.INPUT_COLOURS[edge.input] if alone else SIDE_COLOURS[entry["side"]]
        return sorted(found.values(), key=lambda entry: entry["share"])
