"""After the last attention only the positions that are read matter, so linear layers skip the others."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mechx.core.hooks import hooked
from mechx.core.model import Model

TRIAL = (11, 12, 13, 14)

_found: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def tail_layers(model: Model) -> list[nn.Module]:
    """The linear layers whose output has a gradient only at the read position of a trial text."""
    if model.kind != "seq2seq" and model.hf not in _found:
        with torch.enable_grad():
            _found[model.hf] = [] if model.hf.get_input_embeddings().weight.is_inference() else _trace(model)
    modules = dict(model.hf.named_modules())
    return [modules[name] for name in _found.get(model.hf, ()) if name in modules]


def _trace(model: Model) -> list[str]:
    read = 0 if model.kind == "classifier" else len(TRIAL) - 1
    linear = {
        m: name
        for name, m in model.hf.named_modules()
        if type(m).__name__ in ("Linear", "Conv1D") and not list(m.children())
    }
    linear.pop(model.hf.get_output_embeddings(), None)
    elsewhere, spread = torch.arange(len(TRIAL)) != read, dict[str, bool]()

    def watch(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        def note(gradient: Tensor) -> None:
            spread[linear[module]] = bool(
                spread.get(linear[module]) or gradient[0, elsewhere].any() or not gradient.any()
            )

        if output.shape[:-1] == (1, len(TRIAL)):
            output.requires_grad_().register_hook(note)
        else:
            spread[linear[module]] = True
        return output.clone()  # the model may change it in place, which a leaf forbids

    with hooked(after=dict.fromkeys(linear, watch)):
        logits = model.hf(input_ids=torch.tensor([TRIAL], device=model.device)).logits[0]
    if logits.requires_grad:
        (logits if model.kind == "classifier" else logits[read])[0].backward()
    return [name for name, matters_elsewhere in spread.items() if not matters_elsewhere]


def only_at(
    layers: Sequence[nn.Module], rows: Tensor, positions: Tensor
) -> dict[nn.Module, Callable[..., Tensor]]:
    """Stand-ins for the layers that compute these places and leave zeros at the others."""

    def narrowed(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def run(x: Tensor) -> Tensor:
            wanted = forward(x[rows, positions][None])[0]
            output = wanted.new_zeros((*x.shape[:2], wanted.shape[-1]))
            output[rows, positions] = wanted
            return output

        return run

    return {layer: narrowed(layer.forward) for layer in layers}
