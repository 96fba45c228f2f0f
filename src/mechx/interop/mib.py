"""The JSON graphs of the EAP-IG library, which the MIB benchmark takes."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mechx import files
from mechx.circuits import selection
from mechx.circuits.circuit import Circuit, named
from mechx.circuits.graph import Graph
from mechx.circuits.scope import graph_of
from mechx.core.model import Model, check_model
from mechx.core.scores import Scores
from mechx.errors import MechxError


def to_mib(model: Model, result: Circuit | Scores, path: files.PathLike) -> None:
    """Write a circuit, or the scores of all edges. An edge of a coarser graph is split into its parts."""
    check_model(model)
    if isinstance(result, Circuit):
        if result.neurons:
            raise MechxError(
                "The MIB format cannot hold MLP neurons. Export a circuit of heads and whole MLPs."
            )
        graph, kept = result.graph, result.graph.mask(result.edges)
        effects = np.zeros(kept.shape)
        for edge, effect in result.edges.items():
            effects[graph.locate(edge)] = effect
    else:
        graph = selection.graph_of_scores(result)
        if result.options.get("nodes"):
            raise MechxError("These scores are by node. Export scores by edge, or a circuit.")
        effects = selection.score_matrix(result)
        kept, effects = ~np.isnan(effects), np.nan_to_num(effects)
    finest = graph.finest
    if finest != graph_of(model):
        raise MechxError(f"This result is from {result.model}, whose graph is not that of {model.name}.")
    shared_out = effects / np.maximum(1, graph.coarsen(finest.full.astype(float)))
    kept, effects = graph.refine(kept) & finest.full, graph.refine(shared_out)
    present = np.append(kept.any(axis=0), True)
    present[finest.owner[kept.any(axis=1)]] = True
    rows = zip(finest.edges, effects[finest.full].tolist(), kept[finest.full].tolist(), strict=True)
    document = {
        "cfg": {
            "n_layers": graph.layers,
            "n_heads": graph.heads,
            "parallel_attn_mlp": graph.parallel,
            "d_model": model.config.hidden_size,
        },
        "nodes": {
            _theirs(node): {"in_graph": bool(used)}
            for node, used in zip([*finest.senders, "logits"], present, strict=True)
        },
        "edges": {_theirs(edge): {"score": score, "in_graph": used} for edge, score, used in rows},
    }
    files.write_text(path, json.dumps(document))


def circuit_from_mib(path: files.PathLike) -> Circuit:
    """The edges that the file marks as in the graph, with their scores."""
    graph, kept, effects = _read(path)
    return Circuit(named(graph, kept, effects), graph, "imported", options={"file": Path(path).name})


def scores_from_mib(path: files.PathLike) -> Scores:
    """The score of every edge, for `Circuit.from_scores` or `faithfulness`."""
    graph, _, effects = _read(path)
    return Scores(effects[graph.full], graph.edges, "imported", info={"graph": asdict(graph)})


def _read(path: files.PathLike) -> tuple[Graph, np.ndarray, np.ndarray]:
    document = files.read_json(path)
    if not isinstance(document, dict) or not {"cfg", "nodes", "edges"} <= document.keys():
        raise MechxError(f"{path} is not an EAP-IG or MIB graph, which has the keys cfg, nodes and edges.")
    with files.parsing(path):
        shape = document["cfg"]
        graph = Graph(shape["n_layers"], shape["n_heads"], bool(shape["parallel_attn_mlp"]))
        for name, node in document["nodes"].items():
            if isinstance(node, dict) and node.get("in_graph") and not all(node.get("neurons", ())):
                raise MechxError(
                    f"{path} keeps only some dimensions of {name}, which a Circuit cannot express."
                )
        kept, effects = np.zeros_like(graph.full), np.zeros(graph.full.shape)
        for name, edge in document["edges"].items():
            place = graph.locate(name.replace("input->", "embed->").replace("<", ".").removesuffix(">"))
            kept[place], effects[place] = edge.get("in_graph", False), float(edge["score"])
    return graph, kept, effects


def _theirs(name: str) -> str:
    name = name.replace("embed", "input")
    return f"{name[:-2]}<{name[-1]}>" if name.endswith((".q", ".k", ".v")) else name
