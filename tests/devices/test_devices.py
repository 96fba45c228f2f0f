"""Every method on a GPU, in half precision and spread by `device_map`, against fp32 on the CPU."""

import inspect
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from devices.gpus import Emulation, Waits, gpus
from devices.methods import NAMES, TASK, TEXT, Calls, chat_tokenizer, plain
from tiny import tiny_hf, tiny_task, tokenizer

import mechx

GPU, OTHER = "cuda:0", "cuda:1"
# Where the embedding, the first layer, and all after it go
SPREADS = {
    "two GPUs": (GPU, GPU, OTHER),
    "GPU and disk": (GPU, GPU, "disk"),
    "GPU and embedding on disk": ("disk", GPU, "disk"),
    "CPU and disk": ("cpu", "cpu", "disk"),
}
TRAINING = ["influence", "check_influence", "GradientIndex"]
INSIDE = ["run", "patch", "attribution_patch", "direct_attribution", "eap", "evaluate", "necessity"]
WORDS = ["shap", "integrated_gradients", "attention_rollout", "explain_all"]
CASES = [
    *(("llama", place, NAMES) for place in ("GPU", "GPU bf16", "CPU bf16", *SPREADS)),
    ("llama", "GPU and disk bf16", ["eap", "check_influence"]),
    ("gpt2", "GPU", NAMES),
    *(
        (family, place, INSIDE + WORDS)
        for family in ("gpt2", "gemma3", "bloom")
        for place in ("GPU bf16", "two GPUs")
    ),
    *(
        (family, "GPU", ["run", "occlusion", *WORDS[1:3], *TRAINING])
        for family in ("t5", "bert-classifier", "lora")
    ),
    ("bert", "GPU", ["occlusion", *WORDS[1:3]]),
]


@cache
def placed_model(family, place, folder):
    hf = tiny_hf(family).to(torch.bfloat16 if "bf16" in place else torch.float32)
    if (place := place.removesuffix(" bf16")) not in SPREADS:
        return mechx.Model(hf.to(GPU if place == "GPU" else "cpu"), chat_tokenizer())
    table, first, rest = SPREADS[place]
    stack = next(name for name, module in hf.named_modules() if isinstance(module, torch.nn.ModuleList))
    base = stack.partition(".")[0]
    names = [f"{base}.{name}" for name, _ in hf.base_model.named_children()]
    places = {
        name: table if names.index(name) < names.index(stack) else rest for name in names if name != stack
    }
    places |= {
        f"{stack}.0": first,
        f"{stack}.1": rest,
        "lm_head": table if hf.config.tie_word_embeddings else rest,
    }
    hf.originals = [p.data for p in hf.parameters()]  # accelerate knows tied weights by their old addresses
    return mechx.Model(dispatch_model(hf, places, offload_dir=tempfile.mkdtemp(dir=folder)), chat_tokenizer())


@cache
def expected(family, name, parameters):
    with tempfile.TemporaryDirectory() as folder:
        return Calls(family, plain(family), Path(folder), parameters)(name)


@pytest.mark.filterwarnings("ignore:.*the model is on meta")
@pytest.mark.parametrize(("family", "place", "name"), [(f, p, n) for f, p, names in CASES for n in names])
def test_a_method_gives_what_it_gives_on_the_cpu(family, place, name, tmp_path):
    offloaded = "disk" in place and name in TRAINING
    parameters = "*.0.*proj" if offloaded else "blocks"
    wanted = expected(family, name, parameters)
    with gpus(2 if place == "two GPUs" else int("GPU" in place)):
        model = placed_model(family, place, tmp_path.parent)
        if offloaded:
            with pytest.raises(mechx.MechxError, match=r"layers\.1\..* offloaded.* Choose other parameters"):
                Calls(family, model, tmp_path)(name)
        found = Calls(family, model, tmp_path, parameters)(name)
    share = 0.15 if "bf16" in place else 2e-3
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.isfinite(ours).all() and ours == pytest.approx(theirs, abs=share * np.abs(theirs).max())


def test_a_checkpoint_sees_offloaded_weights(tmp_path):
    def search(change):
        hf = tiny_hf("llama")
        hf.model.layers[1].mlp.up_proj.weight.data[0, 0] += change
        rest = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
        places = {"model.layers.1": "disk", **dict.fromkeys(rest, "cpu")}
        model = mechx.Model(dispatch_model(hf, places, offload_dir=tmp_path / str(change)), tokenizer())
        return mechx.acdc(model, tiny_task(), threshold=0.1, checkpoint=tmp_path / "search.json")

    assert search(0) == search(0.0)
    with pytest.raises(mechx.MechxError, match="another model on disk"):
        search(1)


def test_no_method_is_left_out():
    functions = [name for name in mechx.__all__ if inspect.isfunction(getattr(mechx, name))]
    of_models = {name for name in functions if "model" in inspect.signature(getattr(mechx, name)).parameters}
    assert of_models - set(NAMES) == {"to_mib"}  # which reads only the model's shape


def test_a_config_loads_onto_the_gpu_and_is_scored_by_judges(tmp_path):
    tiny_hf("gpt2").save_pretrained(tmp_path / "model")
    tiny_hf("bert-classifier", id2label={0: "other", 1: "entailment"}).save_pretrained(tmp_path / "judge")
    for folder in ("model", "judge"):
        tokenizer().save_pretrained(tmp_path / folder)
    judges = {kind: f"{kind}:{tmp_path / 'judge'}" for kind in ("cosine", "bertscore", "nli")}
    call = {"call": "occlusion", "text": TEXT, "max_new_tokens": 2}
    steps = {kind: {**call, "scalarizer": judge} for kind, judge in judges.items()}

    def results(device):
        model = {"name": str(tmp_path / "model"), "device": device}
        found = mechx.run_experiment({"model": model, "steps": steps})
        assert str(found["model"].device) == device
        return np.array([found[kind].values for kind in judges])

    wanted = results("cpu")
    with gpus():
        assert results(GPU) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.sum() + torch.ones(2),
        lambda x: x * x.to(OTHER).sum(),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x[x.long().to(OTHER)],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.__setitem__([0, 1], torch.ones(2)),
        lambda x: x[:1].numpy(),
        lambda x: np.asarray(x),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_the_emulation_refuses_what_cuda_refuses(mistake):
    with Emulation():
        x = torch.ones(2, device=GPU)
        assert (x[torch.tensor([0])] * torch.tensor(2.0)).cpu().numpy() == 2
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake(x)


def waits(call):
    with Waits() as counted:
        result = call()
    return result, counted.places.total()


def test_waits_are_counted():
    with gpus():
        x = torch.ones(2, device=GPU)
        assert waits(lambda: (x[0].item(), x.tolist(), x.cpu(), x[x > 0], x.unique(), bool(x[0])))[1] == 6
        assert waits(lambda: (x * 2, x[[0]], x.sum(), torch.ones(2).tolist()))[1] == 0


def _circuit(model, edges):
    return mechx.Circuit.from_scores(mechx.eap(model, TASK, steps=1), edges=edges)


def _text(words):
    return " ".join(["Mary", "and", "John", "went"] * words)


# Each is run at size 1, and at a size with many times the sites, edges or masked texts.
GROWING = {
    "patch": lambda model, n: mechx.patch(model, TASK, "neuron" if n > 1 else ["m0.n0"]),
    "attribution_patch": lambda model, n: mechx.attribution_patch(model, TASK, "neuron" if n > 1 else "mlp"),
    "path_patch": lambda model, n: mechx.path_patch(model, TASK, "head" if n > 1 else ["a0.h0"]),
    "eap": lambda model, n: mechx.eap(model, TASK, granularity="qkv" if n > 1 else "layer"),
    "necessity": lambda model, n: mechx.necessity(model, TASK, _circuit(model, 10 * n)),
    "faithfulness": lambda model, n: mechx.faithfulness(model, TASK, mechx.eap(model, TASK), random_orders=n),
    "occlusion": lambda model, n: mechx.occlusion(model, _text(n), target=" to"),
    "shap": lambda model, n: mechx.shap(model, _text(3), target=" to", budget=60 * n),
    "lime": lambda model, n: mechx.lime(model, _text(3), target=" to", budget=30 * n),
    "integrated_gradients": lambda model, n: mechx.integrated_gradients(
        model, TEXT, target=" to", steps=8 * n
    ),
    "influence": lambda model, n: mechx.influence(model, TEXT, [_text(1), TEXT] * n, highlight=0),
}


@pytest.mark.parametrize("name", GROWING)
def test_the_host_waits_no_more_often_for_more_work(name, tmp_path):
    with gpus():
        model = placed_model("llama", "GPU", tmp_path.parent)
        GROWING[name](model, 8)  # some trials are made once for each model
        few, many = (waits(lambda n=n: GROWING[name](model, n))[1] for n in (1, 8))
    assert many <= few


@pytest.mark.parametrize("vocabulary", [400, 8192], ids=["exact", "screened"])
def test_acdc_waits_for_each_batch_of_trials(vocabulary):
    """A batch ends at a kept edge, at the end of a receiver's senders, or when it is full."""
    with gpus():
        hf = tiny_hf("llama", num_hidden_layers=4, num_attention_heads=16, vocab_size=vocabulary)
        model = mechx.Model(hf.to(GPU), tokenizer())
        circuit, count = waits(lambda: mechx.acdc(model, TASK, threshold=0.01))
    assert count < circuit.info["trials"] / 4
