"""Graphs, selection, files and evidence."""

import random
from dataclasses import asdict

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from tiny import tiny_model, tiny_task

import mechx
from mechx.circuits.graph import Graph

GRAPHS = st.builds(
    Graph, st.integers(1, 3), st.integers(1, 3), st.booleans(), st.sampled_from(["layer", "head", "qkv"])
)
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def random_scores(graph, seed=0):
    values = np.random.default_rng(seed).normal(size=len(graph))
    return mechx.Scores(values, graph.edges, "random", info={"graph": asdict(graph)})


@quick
@given(GRAPHS, st.integers(0, 99), st.floats(0, 1))
def test_pruning_keeps_the_edges_on_paths_and_files_keep_everything(tmp_path_factory, graph, seed, share):
    rng = random.Random(seed)
    edges = {edge: rng.gauss() for edge in graph.edges if rng.random() < share}
    circuit = mechx.Circuit(edges, graph, model='a <b> "é"', neurons={"m0": {3: 0.5}}, seed=seed)
    network = circuit.to_networkx()
    network.add_nodes_from(["embed", "logits"])
    on_paths = {
        data["name"]
        for sender, node, data in network.edges(data=True)
        if networkx.has_path(network, "embed", sender) and networkx.has_path(network, node, "logits")
    }
    assert set(circuit.pruned().edges) == on_paths and circuit.edges == edges
    path = tmp_path_factory.mktemp("circuit") / "c.json"
    circuit.save(path)
    assert mechx.load(path) == circuit


@quick
@given(GRAPHS, st.integers(0, 99), st.floats(0, 1), st.sampled_from(["magnitude", "value"]))
def test_selection(graph, seed, share, by):
    scores, count = random_scores(graph, seed), int(share * len(graph))
    best = mechx.Circuit(dict(scores.top(count, by)), graph).pruned()
    assert mechx.Circuit.from_scores(scores, edges=count, by=by).edges == best.edges
    ranking, kept, nodes = dict(scores.top(len(graph), by)), {}, {"logits"}
    for _ in range(count):
        offered = (e for e in ranking if e not in kept and ".".join(e.split("->")[1].split(".")[:2]) in nodes)
        if edge := next(offered, None):
            kept[edge] = ranking[edge]
            nodes.add(edge.split("->")[0])
    greedy = mechx.Circuit.from_scores(scores, edges=count, by=by, select="greedy")
    assert greedy.edges == mechx.Circuit(kept, graph).pruned().edges


def test_bad_circuits_are_named():
    model, scores = tiny_model(), random_scores(Graph(2, 4))
    for call, message in [
        (lambda: mechx.Circuit.from_edges(model, ["a0.h1->logit"]), "Did you mean 'logits'"),
        (lambda: mechx.Circuit.from_edges(model, ["m1->m0"]), "does not come after"),
        (lambda: mechx.Circuit.from_edges(model, ["m1"]), "not an edge"),
        (lambda: mechx.Circuit.from_scores(scores, edges=999), "more than the 110"),
        (lambda: mechx.Circuit.from_scores(scores, nodes=3), "edges=n"),
        (lambda: mechx.Circuit.from_scores(mechx.patch(model, tiny_task()), edges=3), "mechx.eap"),
        (lambda: Graph(126, 128), "granularity='head'"),
    ]:
        with pytest.raises(mechx.MechxError, match=message):
            call()


def test_the_published_circuits_have_their_published_sizes():
    ioi, greater_than = mechx.published_circuit("ioi"), mechx.published_circuit("greater_than")
    assert (len(ioi), len(greater_than), len(ioi.graph)) == (963, 235, 32_491)
    assert sum(node.startswith("a") for node in ioi.nodes) == 26


def test_roc():
    truth = mechx.published_circuit("greater_than")
    scores = random_scores(truth.graph)
    real = np.array([edge in truth.edges for edge in scores.labels])
    scores.values[real] *= 3
    assert mechx.roc(scores, "greater_than").auc == pytest.approx(roc_auc_score(real, abs(scores.values)))
    assert mechx.roc(truth, truth).auc == mechx.roc([truth], truth, level="node").auc == 1
    false = [edge for edge in scores.labels if edge not in truth.edges]
    half, worse = (
        mechx.Circuit(dict.fromkeys(list(truth.edges)[:n] + false[:m], 1), truth.graph)
        for n, m in ((47, 100), (9, 200))
    )
    assert mechx.roc([half, worse], truth).auc == pytest.approx(47 / 235 * (1 - 100 / len(false)))


def test_roc_of_scores_by_node():
    model = tiny_model()
    scores, truth = mechx.eap(model, tiny_task(), nodes=True), ["a0.h1->m1", "m1->logits", "a1.h2->logits"]
    real = [label in ("a0.h1", "m1", "a1.h2") for label in scores.labels]
    found = mechx.roc([scores, scores], mechx.Circuit.from_edges(model, truth), level="node")
    assert found.auc == pytest.approx(roc_auc_score(real, abs(scores.values)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t, c: mechx.roc(mechx.eap(m, t, nodes=True), c), "level='node'"),
        (lambda m, t, c: mechx.faithfulness(m, t, mechx.eap(m, t), seed=-1), "seed"),
        (lambda m, t, c: mechx.acdc(m, t, threshold=1, neuron_threshold=1), "granularity='neuron'"),
        (
            lambda m, t, c: mechx.assess(m, t, c, metrics=[lambda x, _: x[:, 0], lambda x, _: x[:, 1]]),
            "Rename",
        ),
    ],
)
def test_options_that_cannot_be_honoured(call, message):
    model = tiny_model()
    with pytest.raises(mechx.MechxError, match=message):
        call(model, tiny_task(), mechx.Circuit.from_edges(model, ["m0->logits"]))


def test_assess_takes_a_lone_metric():
    model = tiny_model()
    assessed = mechx.assess(model, tiny_task(), mechx.Circuit.from_edges(model, []), metrics="kl")
    assert list(assessed.evidence["metrics"]) == ["kl"]


@pytest.mark.parametrize("nodes", [False, True])
def test_faithfulness_is_the_curve_of_evaluated_circuits(nodes):
    model, task = tiny_model(num_hidden_layers=3), tiny_task()
    scores = mechx.eap(model, task, nodes=nodes)
    curve, shares = (
        mechx.faithfulness(model, task, scores),
        np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100,
    )
    kept = {}
    for by in ("value", "magnitude"):
        sizes = [{"nodes" if nodes else "edges": int(share * len(scores))} for share in [0, *shares]]
        circuits = [mechx.Circuit.from_scores(scores, by=by, **size) for size in sizes]
        values = np.array(mechx.evaluate(model, task, circuits, metric="logit_diff"))
        kept[by] = (values[1:] - values[0]) / (values[-1] - values[0])
    assert pytest.approx(np.array(list(kept.values())), abs=1e-3) == curve.values[:, :2].T
    assert curve.values[-1] == pytest.approx([1, 1, 1])
    assert curve.cpr == pytest.approx(np.trapezoid(kept["value"], shares), abs=1e-3)
    assert curve.cmd == pytest.approx(np.trapezoid(abs(1 - kept["magnitude"]), shares), abs=1e-3)
