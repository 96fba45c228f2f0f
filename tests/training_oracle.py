"""Influence the slow way: plain autograd on one example at a time, and explicit matrices."""

import torch
from torch import nn

TEXTS = [
    "When Mary and John went to the store, John gave a drink to Mary.",
    "The capital of France is Paris.",
    "The war lasted from the year 1732 to 1745.",
    "This movie was not bad at all",
    "Ben Dan Kate Paul met at a school.",
    "After Tom and Anna went to the park, Anna gave a ball to Tom.",
    "the ending is wonderful",
    "Mary met Tom",
]


def records(model):
    """TEXTS in the form that this kind of model trains on."""
    if model.kind == "classifier":
        return [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    if model.kind == "seq2seq":
        return [{"prompt": text, "answer": TEXTS[number - 3]} for number, text in enumerate(TEXTS)]
    return TEXTS


def loss(model, record):
    def ids(text):
        return torch.tensor([model.encode(text)])

    if model.kind == "classifier":
        return -model.hf(ids(record["text"])).logits.log_softmax(-1)[0, record["label"]]
    if model.kind == "seq2seq":
        answer = ids(record["answer"])
        return model.hf(ids(record["prompt"]), labels=answer).loss * answer.numel()
    if isinstance(record, str):
        tokens, skipped = ids(record), 1
    else:
        tokens, skipped = ids(record["prompt"] + record["answer"]), ids(record["prompt"]).numel()
    logits = model.hf(tokens).logits[0]
    return nn.functional.cross_entropy(logits[skipped - 1 : -1], tokens[0, skipped:], reduction="sum")


def block_weights(model):
    """Every matrix in a numbered block, except T5's table of position biases."""
    return [
        name
        for name, parameter in model.hf.named_parameters()
        if parameter.ndim > 1 and any(part.isdigit() for part in name.split(".")) and "relative" not in name
    ]


def gradients(model, record, names):
    parameters = [model.hf.get_parameter(name) for name in names]
    flags = [parameter.requires_grad for parameter in parameters]
    for parameter in parameters:
        parameter.requires_grad_(True)
    found = torch.autograd.grad(loss(model, record), parameters, materialize_grads=True)
    for parameter, flag in zip(parameters, flags, strict=True):
        parameter.requires_grad_(flag)
    return [gradient.double() for gradient in found]


def flat(model, examples, names=None):
    """[example, parameter]"""
    names = names or block_weights(model)
    return torch.stack([torch.cat([g.flatten() for g in gradients(model, e, names)]) for e in examples])


def dots(model, queries, examples, names=None):
    return (flat(model, examples, names) @ flat(model, queries, names).T).numpy()


def ekfac(model, query, examples, damping=0.1):
    """On the empirical Fisher matrix, written out in full for each `nn.Linear` in the blocks."""
    total = 0
    for name in block_weights(model):
        inputs, deltas = [], []

        def keep(_, args, output, inputs=inputs, deltas=deltas):
            inputs.append(args[0][0].detach().double())
            output.register_hook(lambda delta: deltas.append(delta[0].double()))

        with model.hf.get_submodule(name.removesuffix(".weight")).register_forward_hook(keep):
            rows = flat(model, examples, [name])
        left, right = (
            torch.linalg.eigh(torch.cat(x).T @ torch.cat(x)).eigenvectors for x in (deltas, inputs)
        )
        basis = torch.kron(left.contiguous(), right.contiguous())
        eigenvalues = (rows @ basis).square().mean(0)
        fisher = basis * (eigenvalues + damping * eigenvalues.mean()) @ basis.T
        total += rows @ torch.linalg.solve(fisher, flat(model, [query], [name])[0])
    return total.numpy()


def assert_close(found, wanted, tolerance=1e-4):
    """Within a share of the largest value."""
    found, wanted = (torch.as_tensor(x, dtype=torch.float64) for x in (found, wanted))
    assert wanted.abs().max() > 0
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))
