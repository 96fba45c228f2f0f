"""How much of the behaviour a run shows, pair by pair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mechx.core.batching import memory_budget, wide
from mechx.core.heads import Head, head_of, output_values
from mechx.core.network import Network
from mechx.errors import MechxError, check_choice
from mechx.tasks.batch import Batch
from mechx.tasks.task import Pair, Task, check_is_task

MetricName = Literal["kl", "logit_diff", "logprob", "prob_diff"]
MetricFunction = Callable[[Tensor, Sequence[Pair]], Tensor]
MetricLike = MetricName | MetricFunction
Measure = Callable[[Tensor], Tensor]  # final streams [variant, read, width] to values [variant, pair]
NEEDS: dict[MetricName, tuple[str, ...]] = {
    "kl": (),
    "logit_diff": ("answer", "wrong"),
    "logprob": ("answer",),
    "prob_diff": ("answer", "wrong"),
}
NO_PROBABILITIES = (
    "This model has a regression head, which gives no probabilities. Use logit_diff between two of its "
    "outputs, or a function as the metric, such as lambda logits, pairs: logits[:, 0]."
)


@dataclass(frozen=True)
class Metric:
    name: str
    task: Task
    function: MetricFunction | None = None

    @classmethod
    def of(cls, metric: MetricLike, task: Task, head: Head) -> "Metric":
        if callable(metric):
            return cls(getattr(metric, "__name__", "custom"), task, metric)
        check_choice("metric", metric, NEEDS)
        if problem := _obstacle(metric, task, head):
            raise MechxError(problem)
        return cls(metric, task)

    @property
    def is_kl(self) -> bool:
        return self.name == "kl" and self.function is None

    @property
    def sign(self) -> int:
        """Times this, more is better."""
        return -1 if self.is_kl else 1

    @property
    def scores_answers(self) -> bool:
        return self.function is None and not self.is_kl

    def bind(self, network: Network, batch: Batch, clean: Tensor | None) -> Measure:
        """The metric for one batch. KL needs the `clean` run's final stream."""
        if self.function:
            measure = _custom(network, [self.task[number] for number in batch.numbers], self.function)
        elif self.is_kl:
            assert clean is not None
            measure = _kl(network, batch, clean)
        elif (
            self.name == "logit_diff"
            and head_of(network.hf) != "multi-label"
            and batch.candidates.token.shape[-1] == 1
        ):
            return _one_token_difference(network, batch)
        else:
            measure = _of_answers(network, batch, self.name)
        at_once = max(1, memory_budget(batch.device) // (96 * batch.layout.reads * network.config.vocab_size))
        return lambda final: torch.cat([measure(some) for some in final.split(at_once)])


def usable_metrics(task: Task, head: Head = "softmax") -> list[MetricName]:
    """The built-in metrics for which the head and every pair have what it takes."""
    check_is_task(task)
    if not (names := [name for name in NEEDS if not _obstacle(name, task, head)]):
        raise MechxError(NO_PROBABILITIES)
    return names


def _obstacle(name: MetricName, task: Task, head: Head) -> str | None:
    if head == "regression" and (name != "logit_diff" or not any(pair.wrong for pair in task)):
        return NO_PROBABILITIES
    for pair in task:
        for column in NEEDS[name]:
            if not getattr(pair, column):
                return f"{pair.where} has no {column!r}, which {name} needs. Add it, or use 'kl'."
            if head != "softmax" and len(getattr(pair, column)) > 1:
                return f"{pair.where}: the outputs of a {head} head do not add up. Give one {column!r}."
    return None


def log_softmax(logits: Tensor) -> Tensor:
    """`torch.log_softmax` loses the small terms of a large vocabulary on a CPU; `sum` keeps them."""
    shifted = wide(logits) - logits.detach().amax(dim=-1, keepdim=True)
    return shifted - shifted.exp().sum(dim=-1, keepdim=True).log()


def sum_by_pair(by_read: Tensor, batch: Batch) -> Tensor:
    return by_read.new_zeros(len(by_read), len(batch)).index_add(1, batch.path_pair, by_read)


def _kl(network: Network, batch: Batch, clean: Tensor) -> Measure:
    reads = len(batch.path_pair)
    head = head_of(network.hf)

    def outcomes(final: Tensor) -> Tensor:
        logits = wide(network.logits(final[:, :reads]))
        if head == "multi-label":  # each label is a yes or a no of its own
            logits = torch.cat([logits, -logits], dim=-1)
        return output_values(head, logits, log_softmax)

    reference = outcomes(clean)
    probabilities = reference.exp()

    def kl(final: Tensor) -> Tensor:
        gap = reference - outcomes(final)
        return sum_by_pair((gap * probabilities).sum(dim=-1), batch)

    return kl


def _log_probabilities(scores: Tensor, token: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    """Of the answer and of the wrong answer: a product over tokens, a sum over alternatives."""
    real = batch.candidates.real
    whole = (scores[:, batch.candidates.read, token] * real).sum(dim=-1)
    return whole.masked_fill(~real[..., 0], torch.finfo(whole.dtype).min).logsumexp(dim=-1).unbind(-1)


def _one_token_difference(network: Network, batch: Batch) -> Measure:
    """The softmax's denominator cancels, so only the answers' own logits are needed."""
    tokens, index = batch.candidates.token.unique(return_inverse=True)
    read = network.reader(tokens)
    return lambda final: torch.sub(*_log_probabilities(wide(read(final)), index, batch))


def _of_answers(network: Network, batch: Batch, name: str) -> Measure:
    head = head_of(network.hf)

    def measure(final: Tensor) -> Tensor:
        values = output_values(head, wide(network.logits(final)), log_softmax)
        answer, wrong = _log_probabilities(values, batch.candidates.token, batch)
        return (
            answer
            if name == "logprob"
            else answer - wrong
            if name == "logit_diff"
            else answer.exp() - wrong.exp()
        )

    return measure


def _custom(network: Network, pairs: list[Pair], function: MetricFunction) -> Measure:
    def of_logits(logits: Tensor) -> Tensor:
        values = function(logits, pairs)
        if not isinstance(values, Tensor) or values.shape != (len(pairs),):
            got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise MechxError(
                f"A metric must return a tensor with one value for each of {len(pairs)} pairs; got {got}."
            )
        if logits.requires_grad and not values.requires_grad:
            raise MechxError("This method needs the metric's gradient, and the function given has none.")
        return values.to(logits)

    return lambda final: torch.stack([of_logits(x) for x in wide(network.logits(final[:, : len(pairs)]))])
