"""What a model's outputs mean, and how a classifier's classes are named."""

import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from mechx.core.loading import kind_of
from mechx.errors import unknown

Head = Literal["softmax", "multi-label", "regression"]


def head_of(hf: Any) -> Head:
    if kind_of(hf) != "classifier":
        return "softmax"
    problem = getattr(hf.config, "problem_type", None)
    if problem == "multi_label_classification":
        return "multi-label"
    return "regression" if problem == "regression" or hf.config.num_labels == 1 else "softmax"


def output_values(
    head: Head, logits: Tensor, log_softmax: Callable[[Tensor], Tensor] = lambda x: x.log_softmax(dim=-1)
) -> Tensor:
    """Each token's or class's log-probability; a regression head's outputs as they are."""
    if head == "softmax":
        return log_softmax(logits)
    return torch.nn.functional.logsigmoid(logits) if head == "multi-label" else logits


def class_number(hf: Any, label: object, where: str = "") -> int:
    """A class by its name, in any case, or by its number. 1, 1.0 and "1" are alike, since files mix them.

    Where the names are themselves other numbers, such as 1 to 5 stars, only names count.
    """
    names = {str(name): int(number) for number, name in hf.config.id2label.items()}
    if str(label) in names:
        return names[str(label)]
    known = {_plain(name): number for name, number in names.items()}
    if all(name == str(number) for name, number in known.items() if re.fullmatch(r"-?\d+", name)):
        truths = {"false": 0, "true": 1} if len(hf.config.id2label) == 2 else {}
        known = truths | {str(number): int(number) for number in hf.config.id2label} | known
    if _plain(label) not in known:
        raise unknown(f"label in {where}:" if where else "label", label, names)
    return known[_plain(label)]


def class_label(hf: Any, number: int) -> str | int:
    """What `class_number` reads as this class: its name, unless two classes share it."""
    name = str(hf.config.id2label[number])
    return name if class_number(hf, name) == number else number


def _plain(label: object) -> str:
    return re.sub(r"^(-?)0*(\d+)(\.0+)?$", r"\1\2", str(label).strip().casefold())
