from functools import partial
from itertools import combinations

import pytest
from tiny import snapshot, tiny_model, tiny_task

import mechx
from mechx.circuits import engine
from mechx.circuits.scope import graph_of


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "mixtral"])
def test_it_beats_gradient_scores(family):
    model, task = tiny_model(family), tiny_task(uneven=True)
    before, found = snapshot(model), mechx.discover(model, task, edges=15, steps=150)
    assert 12 <= len(found) <= 15 and found.pruned().edges == found.edges and snapshot(model) == before
    scored = mechx.Circuit.from_scores(mechx.eap(model, task, metric="kl"), edges=15, select="greedy")
    assert mechx.evaluate(model, task, found) < mechx.evaluate(model, task, scored)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_in_the_best_tenth_of_all_circuits(seed):
    model, task = tiny_model(seed=seed), tiny_task()
    build = partial(mechx.Circuit.from_edges, model, granularity="layer")
    connected = {
        tuple(build(edges).pruned().edges) for edges in combinations(graph_of(model, "layer").edges, 4)
    }
    values = sorted(mechx.evaluate(model, task, list(map(build, connected))))
    found = mechx.discover(model, task, edges=4, granularity="layer", steps=200)
    assert mechx.evaluate(model, task, found) <= values[len(values) // 10] + 1e-6


def test_it_does_not_overshoot_the_model():
    model, task = tiny_model("llama"), tiny_task()
    greedy = mechx.acdc(model, task, threshold=1e-3, metric="logit_diff")
    found = mechx.discover(model, task, edges=len(greedy), metric="logit_diff", steps=150)
    ours, theirs = (mechx.assess(model, task, c).evidence["metrics"]["logit_diff"] for c in (found, greedy))
    assert abs(ours["circuit"] - ours["full"]) < 0.2 * (theirs["circuit"] - theirs["full"])


@pytest.mark.parametrize("ablation", ["corrupt", "mean", "zero"])
def test_neurons_and_seeds_whatever_fits_in_memory(ablation, monkeypatch):
    model, task = tiny_model(), tiny_task(6)
    options = {
        "edges": 30,
        "granularity": "neuron",
        "neurons": 10,
        "steps": 20,
        "pairs_per_step": 2,
        "ablation": ablation,
    }
    found = mechx.discover(model, task, **options)
    assert sum(map(len, found.neurons.values())) == 10
    monkeypatch.setattr(engine, "RESIDENT_BUDGETS", 0)
    assert mechx.discover(model, task, **options) == found != mechx.discover(model, task, seed=1, **options)


@pytest.mark.parametrize(
    ("options", "message"), [({"edges": 999}, "more than"), ({"edges": 5, "neurons": 5}, "together")]
)
def test_bad_sizes(options, message):
    with pytest.raises(mechx.MechxError, match=message):
        mechx.discover(tiny_model(), tiny_task(), **options)
