import json

import numpy as np
import pytest
from tiny import tiny_model

import mechx
from mechx import Circuit, MechxError

EDGES = {"embed->a0.h1.q": 0.5, "a0.h1->m1": -2.0, "m1->logits": 1.0}
# The layout of Graph.to_json in the EAP-IG library
THEIRS = {
    "cfg": {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32},
    "nodes": {"input": {"in_graph": True}, "a0.h1": {"in_graph": True}, "m1": {"in_graph": True}},
    "edges": {
        "input->a0.h1<q>": {"score": 0.5, "in_graph": True},
        "a0.h1->m1": {"score": -2.0, "in_graph": True},
        "m1->logits": {"score": 1.0, "in_graph": True},
        "m0->a1.h3<v>": {"score": 0.25, "in_graph": False},
    },
}


def written(tmp_path, document):
    (tmp_path / "graph.json").write_text(json.dumps(document))
    return tmp_path / "graph.json"


def test_import(tmp_path):
    path = written(tmp_path, THEIRS)
    assert mechx.circuit_from_mib(path).edges == EDGES
    scores = mechx.scores_from_mib(path)
    assert dict(scores.top(4, by="magnitude")) == {**EDGES, "m0->a1.h3.v": 0.25}
    assert Circuit.from_scores(scores, edges=3).edges == EDGES


def test_export_lists_every_node_and_edge(tmp_path):
    model, path = tiny_model(), tmp_path / "ours.json"
    mechx.to_mib(model, Circuit.from_edges(model, EDGES), path)
    ours = json.loads(path.read_text())
    assert ours["cfg"] == THEIRS["cfg"] and (len(ours["nodes"]), len(ours["edges"])) == (12, 110)
    for part, more in (("nodes", {"logits": {"in_graph": True}}), ("edges", {})):
        kept = [{name: v for name, v in graph[part].items() if v["in_graph"]} for graph in (ours, THEIRS)]
        assert kept[0] == kept[1] | more
    scores = mechx.scores_from_mib(written(tmp_path, THEIRS))
    mechx.to_mib(model, scores, path)
    assert np.array_equal(mechx.scores_from_mib(path).values, scores.values)


@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_a_coarse_circuit_behaves_the_same_after_export(tmp_path, family):
    model, path = tiny_model(family), tmp_path / "ours.json"
    task = mechx.Task([{"clean": "When Mary went to", "corrupt": "When Tom went to"}])
    coarse = Circuit.from_edges(model, ["embed->a0", "a0->m1", "m1->logits"], granularity="layer")
    mechx.to_mib(model, coarse, path)
    fine = mechx.circuit_from_mib(path)
    assert len(fine) == 17 and sum(fine.edges.values()) == pytest.approx(3)
    assert mechx.evaluate(model, task, fine) == pytest.approx(mechx.evaluate(model, task, coarse))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cfg": {}}, "damaged"),
        ({"edges": {"input->a5.h0<q>": {"score": 1}}}, "Unknown receiver"),
        ({"nodes": {"m0": {"in_graph": True, "neurons": [True, False]}}}, "only some dimensions of m0"),
    ],
)
def test_what_cannot_be_imported_is_refused(tmp_path, change, message):
    with pytest.raises(MechxError, match=message):
        mechx.circuit_from_mib(written(tmp_path, THEIRS | change))
