"""KL without the whole vocabulary: enough to steer by, and to tell that a change is far below a threshold."""

import torch
from torch import Tensor

from mechx.core.network import Network
from mechx.tasks.batch import Batch
from mechx.tasks.metrics import log_softmax

SAMPLE = 2048


def is_worth_screening(network: Network) -> bool:
    head = network.unembedding
    return head is not None and head.plain and len(head.weight) >= 4 * SAMPLE


class Screen:
    """KL on a weighted sample of the vocabulary, which holds every token that is likely in any row."""

    def __init__(self, network: Network, batch: Batch, clean: Tensor, present: Tensor) -> None:
        self.reads = len(batch.path_pair)
        both = log_softmax(network.logits(torch.cat([clean, present])[:, : self.reads]))
        weight = both.flatten(0, 1).amax(dim=0).exp() + 1 / both.shape[-1]
        # Priority sampling: a token stands in for 1 / (its chance of being drawn) tokens.
        luck = torch.rand(len(weight), generator=torch.Generator().manual_seed(0)).clamp_min(1e-9).to(weight)
        priority, tokens = (weight / luck).topk(SAMPLE + 1)
        chance = (weight[tokens[:-1]] / priority[-1]).clamp(max=1)
        self.read, self.log_count, self.by_chance = (
            network.reader(tokens[:-1]),
            -chance.log(),
            (chance < 1).to(weight),
        )
        self.log_reference = (both[0][:, tokens[:-1]] + self.log_count).log_softmax(dim=-1)
        self.reference = self.log_reference.exp()

    def kl(self, finals: Tensor) -> Tensor:
        """For each variant, summed over pairs."""
        return (self.reference * (self.log_reference - self._log_probabilities(finals))).sum(dim=(1, 2))

    def rises(self, finals: Tensor) -> tuple[Tensor, Tensor]:
        """From each variant to the next: the rise in KL summed over pairs, and a margin for it.

        The margin is all that the tokens drawn by chance could add, whatever their signs.
        """
        log_present = self._log_probabilities(finals)
        change, present = log_present[:-1] - log_present[1:], log_present.exp()
        mass = self.reference + torch.maximum(present[:-1], present[1:])
        return (self.reference * change).sum(dim=(1, 2)), (mass * change.abs()).sum(dim=1) @ self.by_chance

    def _log_probabilities(self, finals: Tensor) -> Tensor:
        return (self.read(finals[:, : self.reads]) + self.log_count).log_softmax(dim=-1)
