"""Sweeps against one `Model.run` for each site and pair; `test_run.py` holds those to the plain model."""

import numpy as np
import pytest
import torch
from naive import Naive
from tiny import DECODERS, ENCODERS, snapshot, tiny_hf, tiny_model, tiny_task, tokenizer

import mechx
from mechx.circuits.scope import graph_of

KINDS = ["head", "attention", "mlp", "neuron", "residual", "q", "k", "v", "pattern"]


def approx(values):
    return pytest.approx(np.asarray(values), rel=1e-3, abs=2e-4)


def logit_diff(model, pair, run):
    if model.kind == "classifier":
        return run.logits[0, 1] - run.logits[0, 0]
    read = run.ids[0].tolist().index(tokenizer().mask_token_id) if model.kind == "masked" else -1
    return (
        run.logits[0, read, model.encode(pair.answer[0])[0]]
        - run.logits[0, read, model.encode(pair.wrong[0])[0]]
    )


def one_patch(model, pair, site, direction="restore", position=None):
    base, donor = (pair.corrupt, pair.clean) if direction == "restore" else (pair.clean, pair.corrupt)
    value = model.run(donor, cache=site).cache[site]

    def edit(x):
        where = slice(None) if position is None else position
        x[:, where] = value[:, where]
        return x

    change = logit_diff(model, pair, model.run(base, edits={site: edit})) - logit_diff(
        model, pair, model.run(base)
    )
    return change.item() * (1 if direction == "restore" else -1)


def task_for(model):
    task = tiny_task(3, uneven=True)
    if model.kind == "classifier":
        return mechx.Task(
            {"clean": p.clean, "corrupt": p.corrupt, "answer": "label_1", "wrong": 0} for p in task
        )
    if model.kind == "masked":
        end = "[MASK] gave"
        return mechx.Task(
            {"clean": p.clean + end, "corrupt": p.corrupt + end, "answer": p.answer, "wrong": p.wrong}
            for p in task
        )
    return task


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_heads_on_every_family(family):
    model = tiny_model(family)
    task, before = task_for(model), snapshot(model)
    scores = mechx.patch(model, task, "head", batch_size=2)
    by_pair = np.array([[one_patch(model, pair, site) for pair in task] for site in scores.flat()[0]])
    assert scores.values.shape == (2, 4) and abs(by_pair).max() > 1e-3
    assert scores.values.ravel() == approx(by_pair.mean(axis=1))
    assert scores.errors.ravel() == approx(by_pair.std(axis=1, ddof=1) / 3**0.5)
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_every_kind_of_site(kind, direction):
    model, task = tiny_model("llama", intermediate_size=4), tiny_task(2, uneven=True)
    names, values = mechx.patch(model, task, kind, direction=direction).flat()
    assert values == approx(
        [np.mean([one_patch(model, pair, site, direction) for pair in task]) for site in names]
    )


@pytest.mark.parametrize(
    "site", ["embed", "r1.pre", "a0.h1", "a1.h2.k", "a1.h2.q", "a0.h3.pattern", "m0.n2", "m1"]
)
def test_by_position_counts_from_the_end_of_uneven_prompts(site):
    model, task = tiny_model(), tiny_task(2, uneven=True)
    scores = mechx.patch(model, task, [site], by_position=True)
    lengths = [len(model.encode(pair.clean)) for pair in task]
    expected = [
        np.mean(
            [
                one_patch(model, p, site, position=at) if -at <= n else 0
                for p, n in zip(task, lengths, strict=True)
            ]
        )
        for at in range(-max(lengths), 0)
    ]
    assert scores.values[0] == approx(expected) and scores.axes[0][-1] == "-1:  to"


@pytest.mark.parametrize("kind", ["k", "v"])
def test_patching_a_run_with_itself_changes_nothing(kind):
    task = mechx.Task({"clean": p.clean, "corrupt": p.clean} for p in tiny_task())
    scores = mechx.patch(tiny_model("llama"), task, kind, metric="kl")
    assert scores.flat()[0][-1] == f"a1.h3.{kind}" and scores.values == approx(np.zeros((2, 4)))


def test_restoring_everything_removes_all_the_kl():
    model, task = tiny_model(), tiny_task()
    empty = mechx.evaluate(model, task, mechx.Circuit.from_edges(model, []))
    for direction in ("restore", "corrupt"):
        assert mechx.patch(model, task, ["embed"], metric="kl", direction=direction).values == approx([empty])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("family", "direction"), [("llama", "restore"), ("gemma2", "corrupt"), ("bert", "restore")]
)
def test_the_estimate_is_exact_where_the_prompts_barely_differ(family, direction, kind):
    hf = tiny_hf(family, intermediate_size=4).double()
    model = mechx.Model(hf, tokenizer())
    names = [
        model.encode(name)[0]
        for name in [" Mary", " John", " Tom", " Anna", " Ben", " Dan", " Kate", " Paul"]
    ]
    hf.get_output_embeddings().weight = torch.nn.Parameter(hf.get_output_embeddings().weight.clone())
    with torch.no_grad():
        table = hf.get_input_embeddings().weight
        table[names] = table[names[0]] + 0.002 * table[names]
    options = {"direction": direction, "by_position": True}
    exact = mechx.patch(model, task_for(model), kind, **options).values
    estimate = mechx.attribution_patch(model, task_for(model), kind, **options).values
    assert estimate == pytest.approx(exact, abs=0.05 * abs(exact).max())


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "gemma2"])
@pytest.mark.parametrize("receivers", [["logits"], ["a1.h2.q", "a1.h0.k"], ["m0", "m1"], ["a1.h3"]])
@pytest.mark.parametrize("senders", ["head", ["embed", "m0"]])
def test_path_patching_is_removing_those_edges(family, receivers, senders):
    model, task = tiny_model(family), tiny_task()
    if receivers == ["m0", "m1"] and senders != "head":
        receivers = ["m1"]  # m0 as a sender would itself be patched
    naive, every = Naive(model, task), set(graph_of(model).edges)
    names, values = mechx.path_patch(model, task, senders, receivers=receivers).flat()
    whole = naive.loss(None, "logit_diff")
    cuts = [
        {edge for edge in every if any(edge.startswith(f"{name}->{r}") for r in receivers)} for name in names
    ]
    assert values == approx([naive.loss(every - cut, "logit_diff") - whole for cut in cuts])


@pytest.mark.parametrize("family", [f for f in DECODERS if f != "gemma2"])
def test_direct_attribution(family):
    model, task = tiny_model(family), tiny_task(1)
    scores, pair, network = mechx.direct_attribution(model, task), task[0], model.network()
    run = model.run(pair.clean, cache=["a0.h1", "r1.post"])
    assert scores.values.sum() == approx(logit_diff(model, pair, run).item())
    head, stream = run.cache["a0.h1"][0, -1], run.cache["r1.post"][0, -1]
    if isinstance(network.final_norm, torch.nn.LayerNorm):
        head, stream = head - head.mean(), stream - stream.mean()
    normed = head / stream.square().mean().sqrt() * (network.final_norm.weight + (family == "gemma3"))
    logits = model.hf.get_output_embeddings().weight @ normed / getattr(model.config, "logits_scaling", 1)
    expected = logits[model.encode(pair.answer[0])] - logits[model.encode(pair.wrong[0])]
    assert scores.values[scores.labels.index("a0.h1")] == approx(expected.item())


def test_the_logit_lens_norms_each_layer_afresh():
    model, text = tiny_model(), "The capital of France is"
    scores, paris = mechx.logit_lens(model, text, target=" Paris"), model.encode(" Paris")[0]
    output = model.hf(torch.tensor([model.encode(text)]), output_hidden_states=True)
    logits = [model.hf.lm_head(model.hf.transformer.ln_f(x)) for x in output.hidden_states[:-1]] + [
        output.logits
    ]
    assert scores.values == approx(torch.cat(logits).log_softmax(-1)[..., paris].detach())
    assert scores.predictions[-1] == model.tokens(output.logits[0].argmax(-1).tolist())
    assert mechx.logit_lens(model, text).values[-1] == approx(
        output.logits[0].log_softmax(-1).amax(-1).detach()
    )
    task = mechx.Task([{"clean": text, "corrupt": text, "answer": " Paris"}])
    assert mechx.logit_lens(model, task, metric="logprob").values == approx(scores.values[:, -1])


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("gpt2", lambda m, t: mechx.patch(m, t, "heads"), "Did you mean 'head'"),
        ("gpt2", lambda m, t: mechx.patch(m, t, layers=[2]), "from 0 to 1"),
        ("gpt2", lambda m, t: mechx.patch(m, t, direction="noise"), "Unknown direction"),
        ("gpt2", lambda m, t: mechx.patch(m, t, ["m0"] * 200_001), "limit is 200,000"),
        ("gpt2", lambda m, t: mechx.attribution_patch(m, t, metric="kl", direction="corrupt"), "steps=5"),
        ("gpt2", lambda m, t: mechx.path_patch(m, t, receivers="embed"), "not a receiver"),
        ("gpt2", lambda m, t: mechx.logit_lens(m, "It is", target="Paris"), "' Paris'"),
        ("gpt2", lambda m, t: mechx.logit_lens(m, t, target=" to"), "its own answers"),
        ("gpt2", lambda m, t: mechx.patch(m, t, ["m0"], layers=[1]), "list of sites"),
        ("gemma2", mechx.direct_attribution, "not linear"),
        ("bert", mechx.path_patch, "BertForMaskedLM.*path patching"),
        ("mixtral", lambda m, t: mechx.patch(m, t, "neuron"), "mixture of experts"),
    ],
)
def test_refusals(family, call, message):
    model = tiny_model(family)
    with pytest.raises(mechx.MechxError, match=message):
        call(model, task_for(model))
