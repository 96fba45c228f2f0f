"""`evaluate`, `necessity` and `eap` against the naive circuit model."""

import copy
import gc
import random

import psutil
import pytest
import torch
from naive import Naive
from tiny import DECODERS, MIXTURES, pretrained, snapshot, tiny_hf, tiny_model, tiny_task, tokenizer

import mechx
from mechx.circuits.scope import graph_of

ABLATIONS = ["corrupt", "mean", "zero"]


def approx(value):
    return pytest.approx(value, rel=1e-3, abs=1e-4)


def random_circuit(model, share, seed=0, granularity="qkv"):
    rng = random.Random(seed)
    edges = [edge for edge in graph_of(model, granularity).edges if rng.random() < share]
    return mechx.Circuit.from_edges(model, edges, granularity=granularity)


def plain_logit_diff(model, task, side):
    def one(pair):
        logits = model.hf(torch.tensor([model.encode(getattr(pair, side))])).logits[0, -1]
        return (logits[model.encode(pair.answer[0])] - logits[model.encode(pair.wrong[0])]).item()

    return sum(map(one, task)) / len(task)


@pytest.mark.parametrize("family", DECODERS)
def test_all_edges_are_the_clean_run_and_none_the_corrupt(family):
    model, task = tiny_model(family), tiny_task(uneven=True)
    full, empty = random_circuit(model, 1), random_circuit(model, 0)
    expected = [plain_logit_diff(model, task, side) for side in ("clean", "corrupt")]
    assert mechx.evaluate(model, task, [full, empty], metric="logit_diff") == approx(expected)
    if family not in MIXTURES:
        full.neurons["m0"] = dict.fromkeys(
            range(model.network().blocks[0].mlp.width), 1.0
        )  # takes the engine
        for ablation in ABLATIONS:
            assert mechx.evaluate(model, task, full, metric="logit_diff", ablation=ablation) == approx(
                expected[0]
            )


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("ablation", ABLATIONS)
def test_random_circuits_match_the_naive_model(family, ablation):
    model, task = tiny_model(family), tiny_task()
    naive, circuits = (
        Naive(model, task, ablation),
        [random_circuit(model, s, seed=1) for s in (0.2, 0.5, 0.95)],
    )
    ours = mechx.evaluate(model, task, circuits, ablation=ablation)
    assert ours == approx([naive.loss(circuit.edges) for circuit in circuits])


@pytest.mark.parametrize("family", DECODERS)
def test_uneven_pairs_give_what_each_gives_alone(family):
    model, task = tiny_model(family), tiny_task(5, uneven=True)
    circuit, before = random_circuit(model, 0.6), snapshot(model)
    alone = sum(Naive(model, task[i : i + 1]).loss(circuit.edges) for i in range(5)) / 5
    for batch_size in (None, 2):
        assert mechx.evaluate(model, task, circuit, batch_size=batch_size) == approx(alone)
    assert snapshot(model) == before


def test_mean_ablation_does_not_depend_on_the_batch_size():
    model, task = tiny_model(), tiny_task(5, uneven=True)
    values = [
        mechx.evaluate(model, task, random_circuit(model, 0.6), ablation="mean", batch_size=b)
        for b in (1, 2, 5)
    ]
    assert values == approx([values[0]] * 3)


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_split_mlps(ablation):
    model, task = tiny_model("llama"), tiny_task()
    circuit = random_circuit(model, 0.9)
    circuit.neurons.update({"m0": {1: 1.0, 7: 1.0}, "m1": {3: 1.0}})
    expected = Naive(model, task, ablation).loss(circuit.edges, neurons=circuit.neurons)
    assert mechx.evaluate(model, task, circuit, ablation=ablation) == approx(expected)


@pytest.mark.parametrize("granularity", ["layer", "head"])
def test_a_coarse_edge_is_all_its_fine_edges(granularity):
    model, task = tiny_model(), tiny_task()
    circuit, depth = random_circuit(model, 0.7, granularity=granularity), 1 if granularity == "layer" else 2

    def coarse(edge):
        return "->".join(".".join(end.split(".")[:depth]) for end in edge.split("->"))

    fine = {edge for edge in graph_of(model).edges if coarse(edge) in circuit.edges}
    naive = Naive(model, task)
    assert mechx.evaluate(model, task, circuit) == approx(naive.loss(fine))
    needed = mechx.necessity(model, task, circuit)
    for edge, value in zip(needed.labels, needed.values, strict=True):
        assert value == approx(naive.loss({e for e in fine if coarse(e) != edge}) - naive.loss(fine))
    scores, coarse_scores = mechx.eap(model, task), mechx.eap(model, task, granularity=granularity)
    for edge, value in zip(coarse_scores.labels, coarse_scores.values, strict=True):
        assert value == approx(
            sum(v for e, v in zip(scores.labels, scores.values, strict=True) if coarse(e) == edge)
        )


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "neox"])
def test_necessity(family):
    model, task = tiny_model(family), tiny_task()
    circuit, naive = random_circuit(model, 0.5), Naive(model, task)
    scores, whole = (
        mechx.necessity(model, task, circuit, metric="logit_diff"),
        naive.loss(circuit.edges, "logit_diff"),
    )
    assert list(scores.values) == approx(
        [naive.loss(set(circuit.edges) - {e}, "logit_diff") - whole for e in scores.labels]
    )
    assert abs(scores.values).max() > 0.01


@pytest.mark.parametrize("family", DECODERS)
def test_eap_is_the_difference_times_autograds_gradient(family):
    check_eap_against_autograd(tiny_model(family), tiny_task())


def test_eap_through_a_layer_norm_across_heads_and_a_norm_of_no_known_kind():
    hf = tiny_hf("olmoe")
    hf.model.layers[1].self_attn.q_norm = torch.nn.LayerNorm(32)
    check_eap_against_autograd(mechx.Model(hf, tokenizer()), tiny_task())
    hf.model.layers[1].input_layernorm = torch.nn.Tanh()
    with pytest.raises(mechx.MechxError, match="neither LayerNorm nor RMSNorm"):
        mechx.eap(mechx.Model(hf, tokenizer()), tiny_task())


def check_eap_against_autograd(model, task):
    naive, probes = Naive(model, task), {}

    def probe(receiver, heard):
        return heard + probes.setdefault(receiver, torch.zeros_like(heard, requires_grad=True))

    logits = naive.logits(None, probe=probe)
    (logits[range(4), naive.answer] - logits[range(4), naive.wrong]).mean().backward(
        inputs=list(probes.values())
    )
    scores = mechx.eap(model, task, steps=1, batch_size=3)
    ends = [edge.split("->") for edge in scores.labels]
    expected = [((naive.outputs[s] - naive.ablated[s]) * probes[r].grad).sum().item() for s, r in ends]
    assert list(scores.values) == approx(expected)


def test_eap_ig_from_the_embedding_adds_up_to_the_whole_effect():
    model, task = tiny_model("llama"), tiny_task(uneven=True)
    scores = mechx.eap(model, task, steps=200)
    total = sum(
        value for edge, value in zip(scores.labels, scores.values, strict=True) if edge.startswith("embed")
    )
    gap = plain_logit_diff(model, task, "clean") - plain_logit_diff(model, task, "corrupt")
    assert total == pytest.approx(gap, abs=0.02)


def test_eap_on_nodes_and_neurons():
    model, task = tiny_model(), tiny_task()
    nodes = dict(mechx.eap(model, task, steps=1, nodes=True).top(99))
    expected = mechx.attribution_patch(model, task, list(nodes), direction="corrupt")
    assert list(nodes.values()) == approx(list(expected.values))
    scores = mechx.eap(model, task, steps=1, granularity="neuron", mlps=1)
    mlp = max(["m0", "m1"], key=lambda name: abs(nodes[name]))
    assert sum(value for name, value in scores.top(99) if name.startswith(f"{mlp}.n")) == approx(nodes[mlp])
    circuit = mechx.Circuit.from_scores(scores, nodes=12)
    assert list(circuit.neurons) == [mlp] and len(circuit.neurons[mlp]) + len(circuit.nodes) - 3 == 12


def test_kl_scores_are_never_all_zero():
    model, task = tiny_model(), tiny_task()
    assert abs(mechx.eap(model, task, metric="kl").values).max() > 1e-3
    with pytest.raises(mechx.MechxError, match="steps=5"):
        mechx.eap(model, task, metric="kl", steps=1)


def test_parallel_blocks_have_no_edges_from_heads_to_their_own_mlp():
    assert "a0.h0->m0" in graph_of(tiny_model("neox-serial")).edges
    with pytest.raises(mechx.MechxError, match="does not come after"):
        mechx.Circuit.from_edges(tiny_model("neox"), ["a0.h0->m0"])


def test_refusals():
    with pytest.raises(mechx.MechxError, match=r"BertForMaskedLM.*not a sum of parts"):
        graph_of(tiny_model("bert"))
    with pytest.raises(mechx.MechxError, match="That was found on"):
        mechx.evaluate(tiny_model("neox"), tiny_task(), random_circuit(tiny_model(), 0.5))
    with pytest.raises(mechx.MechxError, match="Did you mean 'zero'"):
        mechx.evaluate(tiny_model(), tiny_task(), random_circuit(tiny_model(), 0.5), ablation="zeros")


def test_half_precision_is_close_and_nan_is_named():
    task, full = tiny_task(), tiny_model("llama")
    half = mechx.Model(tiny_hf("llama").bfloat16(), tokenizer())
    circuit = random_circuit(full, 0.6)
    assert mechx.evaluate(half, task, circuit) == pytest.approx(mechx.evaluate(full, task, circuit), rel=0.05)
    assert mechx.eap(half, task).values == pytest.approx(mechx.eap(full, task).values, abs=0.05)
    with torch.no_grad():
        half.hf.model.layers[0].mlp.down_proj.weight[0, 0] = float("inf")
    with pytest.raises(mechx.MechxError, match="NaN or infinity in the gradients of EAP"):
        mechx.eap(half, task)


def test_memory_levels_off_without_the_garbage_collector():
    model, used = tiny_model(hidden_size=256), []
    task = tiny_task(64)
    gc.disable()
    try:
        for _ in range(30):
            mechx.eap(model, task, steps=1)
            used.append(psutil.Process().memory_info().rss)
    finally:
        gc.enable()
    assert min(used[-5:]) - max(used[:10]) < 50e6  # one call's tensors take 30 MB


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_from_all_edges_to_none(name):
    model = pretrained(name)
    task = mechx.tasks.ioi(model, n=3)
    full, empty = random_circuit(model, 1), random_circuit(model, 0)
    full.neurons["m0"] = dict.fromkeys(range(model.config.intermediate_size), 1.0)
    expected = [plain_logit_diff(model, task, side) for side in ("clean", "corrupt")]
    assert mechx.evaluate(model, task, [full, empty], metric="logit_diff") == pytest.approx(
        expected, abs=0.02
    )


def test_a_model_that_magnifies_rounding_agrees_with_itself_in_fp64():
    model = pretrained("EleutherAI/pythia-70m")
    precise, task = (
        mechx.Model(copy.deepcopy(model.hf).double(), model.tokenizer),
        mechx.tasks.ioi(model, n=3),
    )
    expected = mechx.eap(precise, task, steps=1).values
    assert abs(mechx.eap(model, task, steps=1).values - expected).max() < 0.03 * abs(expected).max()


def test_gradients_work_inside_inference_mode():
    model, task = tiny_model(), tiny_task()
    with torch.inference_mode():
        inside = mechx.eap(model, task)
    assert inside.values == approx(mechx.eap(model, task).values)
