"""One forward pass over examples, and the loss at the outputs that are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from mechx.core.batching import pad, wide
from mechx.core.heads import head_of
from mechx.core.model import Model
from mechx.core.unembed import narrowed_logits
from mechx.errors import MechxError
from mechx.training.examples import UNSCORED, Example


@dataclass
class Outputs:
    logits: Tensor  # [scored outputs, classes], example after example
    labels: Tensor

    def loss(self) -> Tensor:
        return torch.nn.functional.cross_entropy(self.logits.double(), self.labels, reduction="sum")

    def take_gradient(self, draws: Tensor | None = None) -> Tensor:
        """The loss's gradient, written over the logits. Uniform `draws` sample labels from the model."""
        probabilities = wide(self.logits.detach())
        torch.softmax(probabilities, -1, out=probabilities)
        labels = self.labels[:, None]
        if draws is not None:
            cumulative = probabilities.cumsum(-1)
            levels = draws.to(cumulative)[:, None] * cumulative[:, -1:]
            labels = torch.searchsorted(cumulative, levels).clamp_(max=cumulative.shape[1] - 1)
        # p − 1 rounds to zero for a label that the model is sure of; the sum of the other classes does not.
        others = probabilities.scatter_(1, labels, 0).sum(-1, keepdim=True)
        return probabilities.scatter_(1, labels, -others).to(self.logits.dtype)


def check_has_loss(model: Model) -> None:
    """Refuse models whose training loss cannot be rebuilt from a corpus."""
    if model.kind == "masked":
        raise MechxError(
            f"Influence is not defined for {model.name}, a masked language model: its training loss depends "
            "on random masks that a corpus does not record. Use a classifier fine-tuned from it."
        )
    if (head := head_of(model.hf)) != "softmax":
        raise MechxError(f"Influence needs one class for each text, and {model.name} has a {head} head.")


def forward(
    model: Model, examples: Sequence[Example], weights: Mapping[str, Tensor] | None = None
) -> Outputs:
    """Run inside `model.session`. `weights` stand in for the parameters of those names."""
    ids, mask = pad([example.ids.tolist() for example in examples], model.pad_id, model.device)
    labels, _ = pad([example.labels.tolist() for example in examples], UNSCORED, torch.device("cpu"))
    scored = torch.where(labels != UNSCORED)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "return_dict": True}
    if hasattr(model.config, "use_cache"):
        inputs["use_cache"] = False
    if model.kind == "seq2seq":
        inputs["decoder_input_ids"] = _decoder_inputs(model, labels).to(model.device)

    def run() -> Any:
        return functional_call(model.hf, dict(weights), (), inputs) if weights else model.hf(**inputs)

    logits = narrowed_logits(model, run, *scored)
    return Outputs(logits, labels[scored].to(logits.device))


def _decoder_inputs(model: Model, labels: Tensor) -> Tensor:
    if hasattr(model.hf, "prepare_decoder_input_ids_from_labels"):
        return model.hf.prepare_decoder_input_ids_from_labels(labels)
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=model.hf.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == UNSCORED, model.pad_id)
