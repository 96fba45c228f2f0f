import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from naive import Naive, naive_acdc
from tiny import DECODERS, snapshot, tiny_model, tiny_task

import mechx
from mechx.circuits import checkpoint, engine, screening, trials


def assert_same(edges, expected):
    assert list(edges) == list(expected)
    assert list(edges.values()) == pytest.approx(list(expected.values()), abs=1e-4)


@pytest.mark.parametrize("family", DECODERS)
def test_the_same_edges_as_running_the_whole_model_for_each_trial(family):
    model, task = tiny_model(family), tiny_task()
    naive, before = Naive(model, task), snapshot(model)
    threshold = naive.loss(set()) / 100
    expected = naive_acdc(naive, threshold)
    assert 3 < len(expected) < 90
    assert_same(mechx.acdc(model, task, threshold=threshold).edges, expected)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("family", "ablation", "options"),
    [
        ("gpt2", "mean", {"threshold": 0.004}),
        ("olmo2", "zero", {"threshold": 0.01}),
        ("neox", "zero", {"threshold": 0.01}),
        ("llama", "corrupt", {"threshold": 0.02, "metric": "logit_diff"}),
        ("gemma3", "corrupt", {"threshold": 0.05, "metric": "logit_diff", "absolute": True}),
    ],
)
def test_other_ablations_and_metrics(family, ablation, options):
    model, task = tiny_model(family), tiny_task()
    expected = naive_acdc(Naive(model, task, ablation), **options)
    assert len(expected) > 3
    assert_same(mechx.acdc(model, task, ablation=ablation, batch_size=3, **options).edges, expected)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_sampled_vocabulary_changes_no_decision(family, monkeypatch):
    model, task = tiny_model(family, vocab_size=4 * screening.SAMPLE), tiny_task()
    assert screening.is_worth_screening(model.network())
    expected = naive_acdc(Naive(model, task), 0.002)
    assert len(expected) > 3
    assert_same(mechx.acdc(model, task, threshold=0.002).edges, expected)
    monkeypatch.setattr(engine, "RESIDENT_BUDGETS", 0)
    assert_same(mechx.acdc(model, task, threshold=0.002, batch_size=2).edges, expected)


def test_batches_that_do_not_fit_in_memory_give_the_same_circuit(monkeypatch):
    model, task = tiny_model(), tiny_task(6, uneven=True)
    options = {"threshold": 0.003, "granularity": "neuron", "neuron_threshold": 0.001}
    expected = mechx.acdc(model, task, **options)
    monkeypatch.setattr(engine, "RESIDENT_BUDGETS", 0)
    found = mechx.acdc(model, task, batch_size=2, **options)
    assert_same(found.edges, expected.edges)
    for mlp, neurons in expected.neurons.items():
        assert_same(found.neurons[mlp], neurons)


def test_neurons_are_swept_by_the_same_rule():
    model, task = tiny_model(), tiny_task()
    circuit = mechx.acdc(model, task, threshold=0.003, granularity="neuron", neuron_threshold=0.001)
    naive, kept = Naive(model, task), {"m1": set(range(24)), "m0": set(range(24))}
    for mlp in kept:
        for neuron in range(24):
            trial = {**kept, mlp: kept[mlp] - {neuron}}
            if naive.loss(circuit.edges, neurons=trial) - naive.loss(circuit.edges, neurons=kept) < 0.001:
                kept[mlp].remove(neuron)
    assert {mlp: set(neurons) for mlp, neurons in circuit.neurons.items()} == kept and 0 < len(
        kept["m0"]
    ) < 24


@pytest.mark.parametrize("granularity", ["layer", "head"])
def test_coarse_effects_are_real(granularity):
    model, task = tiny_model(), tiny_task()
    circuit = mechx.acdc(model, task, threshold=0.003, granularity=granularity)
    last = list(circuit.edges)[-1]  # nothing was decided after it but removals in the first layer
    everything = mechx.acdc(model, task, threshold=-1e9, granularity=granularity)
    assert len(everything) == len(circuit.graph) and circuit.edges[last] >= 0.003
    assert dict(mechx.necessity(model, task, everything).top(999)) == pytest.approx(
        everything.edges, abs=1e-4
    )


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_a_search_that_is_interrupted_again_and_again_ends_the_same(family, tmp_path, monkeypatch):
    model, task, rng = tiny_model(family), tiny_task(), random.Random(0)
    options = {"threshold": 0.003, "granularity": "neuron"}
    expected, remove = mechx.acdc(model, task, **options), trials.Trials.remove

    def unreliable(*args):
        if rng.random() < 0.08:
            raise KeyboardInterrupt
        return remove(*args)

    monkeypatch.setattr(trials.Trials, "remove", unreliable)
    found, interruptions = None, 0
    while found is None and interruptions < 200:
        try:
            found = mechx.acdc(model, task, checkpoint=tmp_path / "c.json", **options)
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions > 2 and found.info == expected.info
    assert_same(found.edges, expected.edges)
    assert {m: list(n) for m, n in found.neurons.items()} == {m: list(n) for m, n in expected.neurons.items()}


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    model, task, path = tiny_model(), tiny_task(), tmp_path / "c.json"
    expected, write_text, room = (
        mechx.acdc(model, task, threshold=0.003),
        type(path).write_text,
        iter(range(4)),
    )

    def filling(self, text, **options):
        if next(room, None) is None:
            write_text(self, text[:20])
            raise OSError(28, "No space left on device")
        return write_text(self, text, **options)

    with monkeypatch.context() as patch, pytest.raises(mechx.MechxError, match="No space left"):
        patch.setattr(type(path), "write_text", filling)
        mechx.acdc(model, task, threshold=0.003, checkpoint=path)
    assert json.loads(path.read_text())["settled"]["receivers"] >= 3 and list(tmp_path.iterdir()) == [path]
    assert_same(mechx.acdc(model, task, threshold=0.003, checkpoint=path).edges, expected.edges)


def test_a_checkpoint_serves_only_its_own_search(tmp_path):
    model, task, path = tiny_model(), tiny_task(), tmp_path / "c.json"
    mechx.acdc(model, task, threshold=0.01, checkpoint=path)
    saved = path.read_text()
    others = {
        "threshold": (model, task, 0.02),
        "task": (model, task[1:], 0.01),
        "model": (tiny_model(seed=1), task, 0.01),
    }
    for what, (other_model, other_task, threshold) in others.items():
        with pytest.raises(mechx.MechxError, match=f"another {what}"):
            mechx.acdc(other_model, other_task, threshold=threshold, checkpoint=path)
    assert path.read_text() == saved
    newer = saved.replace('"format_version": 1', f'"format_version": {checkpoint.FORMAT_VERSION + 1}')
    for text, message in [
        (saved[:50], "damaged"),
        (saved.replace("receivers", "x"), "damaged"),
        (newer, "Upgrade"),
    ]:
        path.write_text(text)
        with pytest.raises(mechx.MechxError, match=message):
            mechx.acdc(model, task, threshold=0.01, checkpoint=path)


def test_a_checkpoint_tells_apart_metrics_of_one_name(tmp_path):
    def search(token):
        options = {"threshold": 0.01, "metric": lambda logits, _: logits[:, token]}
        return mechx.acdc(tiny_model(), tiny_task(), checkpoint=tmp_path / "c.json", **options)

    assert search(5) == search(5)
    with pytest.raises(mechx.MechxError, match="another metric of that name"):
        search(6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": float("nan")}, "finite number"),
        ({"threshold": 0.1, "metric": "logitdiff"}, "Did you mean 'logit_diff'"),
        ({"threshold": 0.1, "granularity": "heads"}, "Did you mean 'head'"),
        ({"threshold": 0.1, "batch_size": 0}, "batch_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mechx.MechxError, match=message):
        mechx.acdc(tiny_model(), tiny_task(), **options)


KILLED_SEARCH = """
import os, signal, sys
from tiny import tiny_model, tiny_task
import mechx

writes = [0] * int(sys.argv[2])
os.fsync = lambda file: writes.pop() if writes else os.kill(os.getpid(), signal.SIGKILL)
mechx.acdc(tiny_model(), tiny_task(), threshold=0.003, checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_a_process_killed_while_it_writes_loses_nothing(tmp_path):
    path, tests = tmp_path / "c.json", Path(__file__).parent.parent
    assert subprocess.run([sys.executable, "-c", KILLED_SEARCH, path, "5"], cwd=tests).returncode == -9
    assert json.loads(path.read_text())["settled"]["receivers"] >= 4
    found, expected = (
        mechx.acdc(tiny_model(), tiny_task(), threshold=0.003, checkpoint=c) for c in (path, None)
    )
    assert_same(found.edges, expected.edges)
