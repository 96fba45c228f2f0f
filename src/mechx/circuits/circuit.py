"""A set of edges, how it was found, and how much of the behaviour it keeps."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mechx import files
from mechx.circuits import selection
from mechx.circuits.graph import Granularity, Graph, node_of
from mechx.circuits.scope import graph_of
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice, check_count, check_number
from mechx.version import __version__

if TYPE_CHECKING:
    import networkx

    from mechx.core.model import Model

FORMAT_VERSION = 1


@dataclass(repr=False)
class Circuit:
    """`edges` maps each name, such as "a8.h6->a9.h9.q", to its effect. Positive supports the behaviour."""

    edges: dict[str, float]
    graph: Graph
    method: str = "chosen"
    model: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    # The MLPs that are split into neurons, as {"m3": {120: effect}}; their other neurons are ablated.
    neurons: dict[str, dict[int, float]] = field(default_factory=dict)
    # From `assess`: "task", "pairs", "ablation", and "metrics" as {"kl": {"circuit", "full", "empty"}}.
    evidence: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    version: str = __version__

    def __post_init__(self) -> None:
        for edge, effect in self.edges.items():
            check_number(f"The effect of {edge}", effect)
        self.edges = {self.graph.name(*self.graph.locate(e)): float(v) for e, v in self.edges.items()}
        for mlp in self.neurons:
            check_choice("MLP", mlp, [f"m{layer}" for layer in range(self.graph.layers)])
        self.neurons = {
            mlp: {int(n): float(v) for n, v in kept.items()} for mlp, kept in self.neurons.items()
        }

    @classmethod
    def from_edges(
        cls, model: "Model", names: Iterable[str] | Mapping[str, float], *, granularity: Granularity = "qkv"
    ) -> "Circuit":
        """Exactly these edges. Without effects, each gets 1."""
        if isinstance(names, str):
            raise MechxError(f"Give a list of edges, such as [{names!r}].")
        edges = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, 1.0)
        return cls(edges, graph_of(model, granularity), model=model.name)

    @classmethod
    def from_scores(
        cls,
        scores: Scores,
        *,
        edges: int | None = None,
        nodes: int | None = None,
        select: selection.Selection = "top",
        by: selection.Ranking = "magnitude",
    ) -> "Circuit":
        """The best `edges` edges, or every edge among the best `nodes` nodes, less those that dangle."""
        graph = selection.graph_of_scores(scores)
        check_choice("selection", select, ("top", "greedy"))
        wanted = "nodes" if scores.options.get("nodes") else "edges"
        count, other = (nodes, edges) if wanted == "nodes" else (edges, nodes)
        if count is None or other is not None:
            raise MechxError(f"These scores are by {wanted[:-1]}, so give {wanted}=n alone.")
        check_count(wanted, count, least=0)
        if count > len(scores):
            raise MechxError(f"{wanted}={count:,} is more than the {len(scores):,} that were scored.")
        mask, effects, neurons = selection.choose(scores, count, by, select)
        options = {**scores.options, wanted: count, "select": select, "by": by}
        kept = named(graph, mask, effects)
        return cls(kept, graph, scores.method, scores.model, options, scores.seed, neurons).pruned()

    def __len__(self) -> int:
        return len(self.edges)

    @property
    def nodes(self) -> list[str]:
        """The ends of the edges, in the model's order."""
        ends = {node_of(end) for edge in self.edges for end in edge.split("->")}
        return [node for node in [*self.graph.senders, "logits"] if node in ends]

    def pruned(self) -> "Circuit":
        """Without the edges that lie on no path from the embedding to the logits."""
        connected = self.graph.prune(self.graph.mask(self.edges))
        edges = {edge: effect for edge, effect in self.edges.items() if connected[self.graph.locate(edge)]}
        if len(edges) == len(self.edges):
            return replace(self)
        senders = {edge.split("->")[0] for edge in edges}
        neurons = {mlp: kept for mlp, kept in self.neurons.items() if mlp in senders}
        return replace(self, edges=edges, neurons=neurons, evidence={})

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Heads and MLPs as nodes. An edge's key is the input that it feeds ("q", "k", "v" or "in")."""
        import networkx

        graph: networkx.MultiDiGraph = networkx.MultiDiGraph(model=self.model, method=self.method)
        graph.add_nodes_from(self.nodes)
        for edge, effect in self.edges.items():
            sender, receiver = edge.split("->")
            key = "in" if node_of(receiver) == receiver else receiver[-1]
            graph.add_edge(sender, node_of(receiver), key=key, name=edge, effect=effect)
        return graph

    def save(self, path: files.PathLike) -> None:
        """Write .json (which `mechx.load` reads back), or draw to .svg, .png, .pdf, .dot or .html."""
        suffix = Path(path).suffix.lower()
        check_choice("file type", suffix, (".json", ".svg", ".png", ".pdf", ".dot", ".html"))
        if suffix == ".json":
            files.write_json(path, "circuit", FORMAT_VERSION, asdict(self))
        else:
            from mechx.views import save_circuit

            save_circuit(self, path)

    @classmethod
    def from_document(cls, document: Any, path: files.PathLike) -> "Circuit":
        body = files.open_document(document, "circuit", FORMAT_VERSION, path)
        with files.parsing(path):
            return cls(**{**body, "graph": Graph(**body["graph"])})

    def __repr__(self) -> str:
        size = f"{len(self):,} of {len(self.graph):,} edges, {len(self.nodes)} nodes"
        if self.neurons:
            size += f", {sum(map(len, self.neurons.values())):,} neurons in {len(self.neurons)} MLPs"
        lines = [f"Circuit: {self.method} on {self.model}, {size}"]
        if self.evidence:
            title = f"on {self.evidence['pairs']} pairs"
            lines.append(f"  {title:<16}{'circuit':>10}{'full':>10}{'empty':>10}")
            for metric, at in self.evidence["metrics"].items():
                lines.append(f"  {metric:<16}{at['circuit']:>10.3f}{at['full']:>10.3f}{at['empty']:>10.3f}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from mechx.views import circuit_html

        return circuit_html(self)


def named(graph: Graph, mask: np.ndarray, effects: np.ndarray) -> dict[str, float]:
    return {graph.name(r, s): float(effects[r, s]) for r, s in np.argwhere(mask)}
