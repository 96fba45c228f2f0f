from functools import partial
from itertools import combinations, compress

import pytest
from tiny import snapshot, tiny_model, tiny_task

import mechx
from mechx.circuits import engine
from mechx.circuits.scope import graph_of
from mechx.circuits.variants import variants_of
from mechx.tasks.encoding import encode_task


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("shortcuts", [True, False])
def test_it_beats_gradient_scores(family, shortcuts):
    model, task = tiny_model(family), tiny_task(uneven=True)
    before, found = snapshot(model), mechx.discover(model, task, edges=15, steps=150, shortcuts=shortcuts)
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


def test_variants_keep_the_template_and_what_is_equal():
    model = tiny_model()
    pairs = encode_task(model, tiny_task(12))
    variants = variants_of(model, pairs, seed=0)
    assert len(set(variants) - set(pairs)) > 100 and variants == variants_of(model, pairs, seed=0)

    def outline(pair):
        tokens = pair.clean + pair.corrupt
        return tuple(map(tokens.index, tokens))

    assert set(map(outline, variants)) <= set(map(outline, pairs))
    constant = [len(set(tokens)) == 1 for tokens in zip(*(pair.clean for pair in pairs), strict=True)]
    for pair in variants:
        assert list(compress(pair.clean, constant)) == list(compress(pairs[0].clean, constant))


def test_no_variants_without_a_template_or_a_need():
    model = tiny_model()
    unlike = [
        ("The war lasted from the", "The year lasted from the"),
        ("Ben met at a", "Ben went at a"),
    ]
    task = mechx.Task({"clean": clean, "corrupt": corrupt} for clean, corrupt in unlike)
    assert variants_of(model, encode_task(model, task), 0) == []
    assert variants_of(model, encode_task(model, tiny_task(12)) * 100, 0) == []
