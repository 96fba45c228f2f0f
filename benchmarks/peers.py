"""The jobs of methods.py in other libraries, as a careful user writes them. Each gives a name and seconds."""

import copy
import json
import os
import subprocess
from functools import cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import networkx
import numpy as np
import peer_kronfluence
import torch
from harness import measure

import mechx
from mechx.training.gradients import Engine

LENS = "TransformerLens"


@cache
def auto_circuit_seconds(model: str, lines: str) -> dict[str, float]:
    """It needs an older TransformerLens, so AUTO_CIRCUIT_PYTHON names an interpreter of its own."""
    if not (python := os.environ.get("AUTO_CIRCUIT_PYTHON")):
        raise ImportError("AUTO_CIRCUIT_PYTHON is not set")
    with NamedTemporaryFile("w") as file:
        print(lines, file=file, flush=True)
        command = [python, Path(__file__).with_name("peer_auto_circuit.py"), model, file.name]
        printed = subprocess.check_output(command, text=True, env=os.environ | {"TQDM_DISABLE": "1"})
    return json.loads(printed.splitlines()[-1])


def as_lines(task: mechx.Task) -> str:
    rows = (
        {"clean": p.clean, "corrupt": p.corrupt, "answer": p.answer[0], "wrong": p.wrong[0]} for p in task
    )
    return "\n".join(map(json.dumps, rows))


def auto_circuit(job: str):
    def run(results, _):
        seconds = auto_circuit_seconds(results["model"].name, as_lines(results["task"]))[job]
        return "auto-circuit", seconds * (results["acdc"].info["trials"] if job == "trial" else 1)

    return run


@cache
def _bridge(name: str):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu").requires_grad_(False)


def _lens_inputs(results):
    """Prompts are cut to the shortest, which favours the peer."""
    model = results["model"]
    sides = [[model.encode(getattr(pair, side)) for pair in results["task"]] for side in ("clean", "corrupt")]
    length = min(map(len, sides[0]))
    return _bridge(model.name), *(torch.tensor([ids[-length:] for ids in side]) for side in sides)


def lens_patch(results, arguments):
    """Every patch is one whole pass, so one in each layer is timed, and scaled."""
    bridge, clean, corrupt = _lens_inputs(results)
    hook, each = (
        ("hook_mlp_out", 1) if arguments.get("sites") == "mlp" else ("attn.hook_z", bridge.cfg.n_heads)
    )
    names = [f"blocks.{layer}.{hook}" for layer in range(bridge.cfg.n_layers)]
    cached = measure(lambda: bridge.run_with_cache(clean, names_filter=names)[1])

    def patches():
        for name in names:
            bridge.run_with_hooks(corrupt, fwd_hooks=[(name, lambda _, hook, name=name: cached.result[name])])

    return LENS, cached.seconds + each * measure(patches).seconds


def lens_estimate(results, _):
    bridge, clean, corrupt = _lens_inputs(results)
    names = [f"blocks.{layer}.mlp.hook_post" for layer in range(bridge.cfg.n_layers)]

    def estimate():
        donor, seen = bridge.run_with_cache(clean, names_filter=names)[1], []
        hooks = [(name, lambda x, hook: seen.append(x.requires_grad_())) for name in names]
        logits = bridge.run_with_hooks(corrupt, fwd_hooks=hooks)
        gradients = torch.autograd.grad((logits[:, -1, 0] - logits[:, -1, 1]).sum(), seen)
        return [
            ((donor[name] - x) * g).sum((0, 1)) for name, x, g in zip(names, seen, gradients, strict=True)
        ]

    return LENS, measure(estimate, 3).seconds


def _lens_stack(method: str, results, _):
    bridge, clean, _ = _lens_inputs(results)

    def stack():
        return getattr(bridge.run_with_cache(clean, return_type=None)[1], method)(-1, pos_slice=-1)

    return LENS, measure(stack, 3).seconds


lens_layers, lens_heads = (
    partial(_lens_stack, "accumulated_resid"),
    partial(_lens_stack, "stack_head_results"),
)


def _value(model: mechx.Model, ids: torch.Tensor, **inputs) -> torch.Tensor:
    """Of some token at the mask, or at the last position, with no other position unembedded."""
    hidden = model.hf.base_model(**inputs)[0]
    if model.kind == "causal":
        read = hidden[range(len(hidden)), inputs["attention_mask"].sum(1) - 1]
        return model.hf.get_output_embeddings()(read).log_softmax(-1)[:, 1000]
    place = (ids == model.tokenizer.mask_token_id).int().argmax(1).expand(len(hidden))
    return model.hf.cls(hidden[range(len(hidden)), place]).log_softmax(-1)[:, 1000]


def _masked_values(results, arguments):
    """The number of units, and a function of their masks that runs padded batches of 1,024 tokens."""
    model, units = results["model"], results["occlusion"].labels
    rows = max(1, 1024 // len(model.encode(arguments["text"])))
    kept = [model.tokenizer.mask_token] * (model.kind == "masked")
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token

    def values(masks):
        texts = [
            " ".join([u for u, on in zip(units, mask, strict=True) if on] + kept) or "." for mask in masks
        ]
        found = []
        for start in range(0, len(texts), rows):
            batch = model.tokenizer(texts[start : start + rows], padding=True, return_tensors="pt")
            with torch.no_grad():
                found.append(_value(model, batch.input_ids, **batch))
        return torch.cat(found)

    return len(units), values


def captum_masks(method: str):
    def run(results, arguments):
        from captum import attr

        count, values = _masked_values(results, arguments)
        options = {"n_samples": arguments["budget"]} if "budget" in arguments else {}
        attribute = getattr(attr, method)(values).attribute
        return "captum", measure(
            partial(attribute, torch.ones(1, count), perturbations_per_eval=256, **options)
        ).seconds

    return run


def shap(results, arguments):
    from shap import KernelExplainer

    count, values = _masked_values(results, arguments)
    explainer = KernelExplainer(lambda masks: values(masks).numpy(), np.zeros((1, count)))
    options = {"nsamples": arguments["budget"] - 2, "l1_reg": False, "silent": True}
    return "shap", measure(partial(explainer.shap_values, np.ones(count), **options)).seconds


def captum_gradients(method: str):
    def run(results, arguments):
        from captum import attr

        model = results["model"]
        ids = torch.tensor([model.encode(arguments["text"])])

        def value(x):
            return _value(
                model, ids, inputs_embeds=x, attention_mask=torch.ones(x.shape[:2], dtype=torch.long)
            )

        options = {"n_steps": arguments["steps"]} if "steps" in arguments else {}
        options |= {"internal_batch_size": max(1, 1024 // ids.numel())} if options else {}
        embedded = model.hf.get_input_embeddings()(ids).detach().requires_grad_()
        return "captum", measure(
            partial(getattr(attr, method)(value).attribute, embedded, **options), 3
        ).seconds

    return run


def _attention(results, arguments):
    model = results["model"]
    hf, ids = copy.deepcopy(model.hf.base_model), torch.tensor([model.encode(arguments["text"])])
    hf.set_attn_implementation("eager")
    with torch.no_grad():
        return measure(partial(hf, ids, output_attentions=True), 3)


def attention_weights(results, arguments):
    """The plain model's own, which is all that a viewer of attention asks of it."""
    return "transformers", _attention(results, arguments).seconds


def networkx_flow(results, arguments):
    """Each token is one maximum flow, so the middle one is timed, and scaled."""
    weights = _attention(results, arguments).result.attentions
    graph, count = networkx.DiGraph(), weights[0].shape[-1]
    for level, layer in enumerate(weights):
        mixed = (layer[0].mean(dim=0).numpy() + np.eye(count)) / 2
        graph.add_edges_from(
            ((level + 1, i), (level, j), {"capacity": c}) for (i, j), c in np.ndenumerate(mixed) if c
        )
    solve = partial(networkx.maximum_flow_value, graph, (len(weights), count - 1), (0, count // 2))
    return "networkx", count * measure(solve).seconds


def kronfluence(results, arguments):
    """On rows of the texts' mean length, which spares it all padding."""
    model = results["model"]

    def rows(texts):
        ids = torch.tensor([token for text in texts for token in model.encode(text)])
        return ids[: len(ids) // len(texts) * len(texts)].view(len(texts), -1)

    strategy = "identity" if arguments.get("method") == "dot" else "ekfac"
    layers = [layer.name for layer in Engine(model).layers]
    hf, train, queries = copy.deepcopy(model.hf), rows(arguments["corpus"]), rows(arguments["query"])
    return "kronfluence", measure(
        partial(peer_kronfluence.scores, hf, layers, train, queries, strategy)
    ).seconds
