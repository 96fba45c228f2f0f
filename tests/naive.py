"""Circuits the slow and obvious way: the model's own modules, one head and one pair at a time.

Nothing here uses mechx's forward pass. Each head runs the model's whole attention module, with hooks that
give its three projections their own inputs.
"""

from contextlib import ExitStack
from operator import attrgetter

import torch

from mechx.core.network import find_blocks


class Naive:
    """One pair's (or several equally long pairs') run with any set of edges. Answers are single tokens."""

    def __init__(self, model, task, ablation="corrupt"):
        self.model, self.hf, self.family = model, model.hf, model.anatomy.family
        self.blocks = find_blocks(self.hf)[1]
        self.heads = model.config.num_attention_heads
        self.parallel = self.family.parallel or getattr(model.config, "use_parallel_residual", False)
        self.clean, corrupt = (
            torch.tensor([model.encode(getattr(p, side)) for p in task]) for side in ("clean", "corrupt")
        )
        self.answer, self.wrong = (
            [model.encode(getattr(p, side)[0])[0] for p in task] for side in ("answer", "wrong")
        )
        self.ablated = {}
        self.reference = self.logits(None).log_softmax(-1)
        self.logits(None, corrupt)
        change = {"corrupt": lambda x: x, "zero": torch.zeros_like, "mean": lambda x: x.mean(0, keepdim=True)}
        self.ablated = {name: change[ablation](x) for name, x in self.outputs.items()}

    def senders(self, layer, own_heads=False):
        names = ["embed"]
        for below in range(layer):
            names += [*(f"a{below}.h{h}" for h in range(self.heads)), f"m{below}"]
        return names + [f"a{layer}.h{h}" for h in range(self.heads) if own_heads]

    def loss(self, edges, metric="kl", neurons=None):
        logits = self.logits(edges, neurons=neurons)
        if metric == "kl":
            return (self.reference.exp() * (self.reference - logits.log_softmax(-1))).sum(-1).mean().item()
        rows = range(len(logits))
        return -(logits[rows, self.answer] - logits[rows, self.wrong]).mean().item()

    def logits(self, edges, ids=None, neurons=None, probe=None):
        """`edges` None keeps all. `probe(receiver, input)` may replace each receiver's input."""
        self.outputs, self.constant = {}, 0

        def hear(receiver, senders):
            def heard(sender):
                return (
                    self.outputs[sender]
                    if edges is None or f"{sender}->{receiver}" in edges
                    else self.ablated[sender]
                )

            total = (sum(map(heard, senders)) + self.constant).expand_as(self.outputs["embed"])
            return probe(receiver, total) if probe else total

        def replace(layer):
            def hook(block, args, kwargs, output):
                if layer == 0:
                    self.outputs["embed"] = args[0]
                self._block(layer, block, args, kwargs, hear, neurons or {})
                if layer == len(self.blocks) - 1:
                    final = hear("logits", self.senders(len(self.blocks)))
                    return (final, *output[1:]) if isinstance(output, tuple) else final

            return hook

        with ExitStack() as stack, torch.set_grad_enabled(probe is not None):
            for layer, block in enumerate(self.blocks):
                stack.enter_context(block.register_forward_hook(replace(layer), with_kwargs=True))
            return self.hf(self.clean if ids is None else ids, use_cache=False).logits[:, -1]

    def _block(self, layer, block, args, kwargs, hear, neurons):
        family, scale = self.family, getattr(block, "residual_multiplier", 1)

        def module(path):
            return attrgetter(path)(block) if path else lambda x: x

        out, shares = module(family.out), []
        for head in range(self.heads):
            inputs = [
                module(family.attention_norm)(hear(f"a{layer}.h{head}.{x}", self.senders(layer)))
                for x in "qkv"
            ]
            z = self._z(block, args, kwargs, inputs).unflatten(-1, (self.heads, -1))
            shares.append((z * (torch.arange(self.heads) == head)[:, None]).flatten(-2))
        bias = out(torch.zeros_like(shares[0]))
        shares = [out(z) - bias for z in shares]
        gain = (
            module(family.attention_out_norm)(sum(shares)) / sum(shares) if family.attention_out_norm else 1
        )
        heard = hear(f"m{layer}", self.senders(layer)) if self.parallel else None
        self.outputs.update({f"a{layer}.h{h}": share * gain * scale for h, share in enumerate(shares)})
        self.constant = self.constant + bias * scale
        if heard is None:
            heard = hear(f"m{layer}", self.senders(layer, own_heads=True))
        normed = module(family.mlp_norm)(heard)
        with ExitStack() as stack:
            if not hasattr(getattr(block, "mlp", None), "experts"):
                hook = module(family.down).register_forward_pre_hook(
                    lambda _, x: self._neurons(layer, x[0], neurons)
                )
                stack.enter_context(hook)
            if hasattr(block, "fc1"):
                output = block.fc2(block.activation_fn(block.fc1(normed)))
            else:
                output = (
                    block.mlp(normed, 0 * normed) if "Bloom" in type(block).__name__ else block.mlp(normed)
                )
        self.outputs[f"m{layer}"] = module(family.mlp_out_norm)(output) * scale

    def _neurons(self, layer, x, neurons):
        self.outputs[f"m{layer}.neurons"] = x
        if f"m{layer}" not in neurons:
            return x
        kept = torch.tensor([index in neurons[f"m{layer}"] for index in range(x.shape[-1])])
        return torch.where(kept, x, self.ablated[f"m{layer}.neurons"])

    def _z(self, block, args, kwargs, inputs):
        """Every head's z when q, k and v are computed from the three inputs."""
        attention, seen = attrgetter(self.family.attention)(block), []
        projections = [getattr(attention, name) for name in self.family.qkv]

        def fused(projection, _, output):
            columns, width = torch.arange(output.shape[-1]), inputs[0].shape[-1]
            if self.family.fused_by_head:
                kind = columns // (width // self.heads) % 3
            else:
                kind = (columns >= width).long() + (columns >= (width + len(columns)) // 2)
            return sum(projection.forward(x) * (kind == index) for index, x in enumerate(inputs))

        with ExitStack() as stack:
            if len(projections) == 1:
                stack.enter_context(projections[0].register_forward_hook(fused))
            else:
                for projection, x in zip(projections, inputs, strict=True):
                    stack.enter_context(projection.register_forward_pre_hook(lambda *_, x=x: (x,)))
            stack.enter_context(
                attrgetter(self.family.out)(block).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
            )
            block.forward(*args, **kwargs)
        return seen[0]


def naive_acdc(naive, threshold, metric="kl", absolute=False):
    """The published rule, with the whole model run for every trial. Gives each kept edge's effect."""
    layers, heads = len(naive.blocks), naive.heads
    nodes = [("logits", ["logits"], naive.senders(layers))]
    for layer in reversed(range(layers)):
        nodes.append((f"m{layer}", [f"m{layer}"], naive.senders(layer, own_heads=not naive.parallel)))
        for head in reversed(range(heads)):
            nodes.append(
                (f"a{layer}.h{head}", [f"a{layer}.h{head}.{x}" for x in "qkv"], naive.senders(layer))
            )
    edges = {
        f"{sender}->{receiver}"
        for _, receivers, senders in nodes
        for receiver in receivers
        for sender in senders
    }
    kept = {}
    for node, receivers, senders in nodes:
        into = [f"{sender}->{receiver}" for receiver in receivers for sender in reversed(senders)]
        if node != "logits" and not any(edge.startswith(f"{node}->") for edge in edges):
            edges -= set(into)
            continue
        loss = naive.loss(edges, metric)
        for edge in into:
            new = naive.loss(edges - {edge}, metric)
            if (abs(new - loss) if absolute else new - loss) < threshold:
                edges, loss = edges - {edge}, new
            else:
                kept[edge] = new - loss
    return kept
