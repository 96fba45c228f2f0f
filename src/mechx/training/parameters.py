"""Which parameters influence is taken over, and how each one's gradient can be had."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from mechx.core.hooks import hooked
from mechx.core.model import Model, can_pad
from mechx.errors import MechxError, unknown
from mechx.training.corpus import Document
from mechx.training.examples import Example
from mechx.training.losses import check_has_loss, forward

Choice = str | list[str]  # "blocks", "trainable", "all", or patterns such as "*.mlp.*"
Stream = Literal["input", "answer", "whole"]

# A trial batch whose sizes all differ, so that the shape of a layer's input tells what it runs on.
TRIAL_ROWS, TRIAL_INPUT, TRIAL_ANSWER = 2, 7, 5


@dataclass(frozen=True, eq=False)
class Layer:
    """A matrix of chosen parameters: a linear layer, its bias as a last column, or any other parameter."""

    name: str
    shape: tuple[int, int]  # outputs × inputs
    parameters: dict[str, nn.Parameter]
    module: nn.Module | None = None  # set where the gradient is Σ_t δ_t a_tᵀ over this module's calls
    stream: Stream = "whole"  # the positions that it runs on

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def has(self, role: Literal["weight", "bias"]) -> bool:
        return f"{self.name}.{role}" in self.parameters

    def unpack(self, matrix: Tensor) -> dict[str, Tensor]:
        """A matrix of this layer's shape, laid out as the parameters are."""
        if self.module is None:
            return {self.name: matrix.view_as(self.parameters[self.name])}
        weight = matrix[:, : self.shape[1] - self.has("bias")]
        parts = {"weight": weight if isinstance(self.module, nn.Linear) else weight.T, "bias": matrix[:, -1]}
        return {name: parts[name.rpartition(".")[2]] for name in self.parameters}


def choose_layers(model: Model, choice: Choice) -> list[Layer]:
    """The chosen parameters that the loss depends on. A tied one counts once."""
    check_has_loss(model)
    chosen = _chosen(model.hf, choice)
    for name, parameter in chosen.items():
        if parameter.is_meta or not parameter.is_floating_point() or parameter.itemsize < 2:
            raise MechxError(
                f"{name} is quantised or offloaded, so it has no gradient. "
                "Choose other parameters, such as parameters='*lora_*'."
            )
    owners = {name: model.hf.get_submodule(name.rpartition(".")[0]) for name in chosen}
    uses, calls = _trial(model, chosen, {m for m in owners.values() if is_plain_linear(m)})
    grouped: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
    streams = {}
    for name, parameter in chosen.items():
        routed = "experts" in name.split(".")  # the trial may have missed it, or sent it any number of rows
        owner, _, role = name.rpartition(".")
        stream = None if routed or uses[name] != 1 else _stream(calls[owners[name]], _trial_rows(model))
        if stream and role in ("weight", "bias"):
            grouped[owner][name], streams[owner] = parameter, stream
        elif routed or uses[name]:
            grouped[name][name] = parameter
    if not grouped:
        raise MechxError(f"The loss of {model.name} depends on none of parameters={choice!r}. Choose others.")
    return [_layer(model.hf, name, members, streams.get(name)) for name, members in grouped.items()]


def trial_examples(model: Model) -> list[Example]:
    """A small batch that any model can run."""
    ids = np.arange(5, 5 + TRIAL_INPUT, dtype=np.int32)
    if model.hf.config.is_encoder_decoder and model.kind == "classifier":
        ids[-1] = model.config.eos_token_id
    answer = TRIAL_ANSWER if model.kind == "seq2seq" else 0
    labels = ids[:1] * 0 if model.kind == "classifier" else ids[: answer or None] + 1
    return [Example(Document({}, "a trial"), ids, labels, answer)] * _trial_rows(model)


def _trial_rows(model: Model) -> int:
    return TRIAL_ROWS if can_pad(model) else 1


def _chosen(hf: nn.Module, choice: Choice) -> dict[str, nn.Parameter]:
    named = dict(hf.named_parameters())
    if choice == "all":
        return named
    if choice == "trainable":
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if choice == "blocks":
        stacks = tuple(f"{name}." for name, m in hf.named_modules() if isinstance(m, nn.ModuleList))
        tables = {id(m.weight) for m in hf.modules() if isinstance(m, nn.Embedding)}
        return {
            name: parameter
            for name, parameter in named.items()
            if name.startswith(stacks) and parameter.ndim > 1
            if id(parameter) not in tables and not name.endswith("bias")
        }
    patterns = [choice] if isinstance(choice, str) else choice
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise MechxError(f"parameters is 'blocks', 'trainable', 'all' or a list of names; got {choice!r}.")
    aliases, wanted = dict(hf.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        found = {
            id(p) for n, p in aliases.items() if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")
        }
        if not found:
            raise unknown("parameters", pattern, ["blocks", "trainable", "all", *aliases])
        wanted |= found
    return {name: parameter for name, parameter in named.items() if id(parameter) in wanted}


def is_plain_linear(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return (
        type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"
    )


def _trial(
    model: Model, chosen: dict[str, nn.Parameter], linears: set[nn.Module]
) -> tuple[Counter[str], dict[nn.Module, list[tuple[int, ...]]]]:
    """How often one forward pass uses each parameter, and the leading sizes of each linear layer's inputs."""
    calls: dict[nn.Module, list[tuple[int, ...]]] = defaultdict(list)

    def note(module: nn.Module, args: tuple[Tensor, ...], _: Tensor) -> None:
        calls[module].append(tuple(args[0].shape[:-1]) if args else ())

    with (
        model.session(gradients=True),
        hooked(after=dict.fromkeys(linears, note)),
    ):
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in chosen.items()}
        logits = forward(model, trial_examples(model), leaves).logits
    names, uses = {id(leaf): name for name, leaf in leaves.items()}, Counter[str]()
    waiting: list[Any] = [logits.grad_fn] if logits.grad_fn else []
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if id(getattr(node, "variable", None)) in names:
                uses[names[id(node.variable)]] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses, calls


def _stream(calls: list[tuple[int, ...]], rows: int) -> Stream | None:
    lengths: dict[Stream, int] = {"input": TRIAL_INPUT, "answer": TRIAL_ANSWER, "whole": 1}
    return next((s for s, n in lengths.items() if calls in ([(rows, n)], [(rows * n,)])), None)


def _layer(hf: nn.Module, name: str, members: dict[str, nn.Parameter], stream: Stream | None) -> Layer:
    if stream is None:
        shape = members[name].shape
        return Layer(name, (math.prod(shape[:-1]), shape[-1] if shape else 1), members)
    module: Any = hf.get_submodule(name)
    outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else module.weight.T.shape
    columns = inputs * (f"{name}.weight" in members) + (f"{name}.bias" in members)
    return Layer(name, (outputs, columns), members, module, stream)
