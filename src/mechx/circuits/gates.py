"""Learning which few of many gates to leave open."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mechx.core.batching import check_finite

TEMPERATURE, STRETCH = 1.0, 0.1  # of the hard-concrete distribution
LEARNING_RATE = 0.3
SHRINKING = 0.8  # the share of the steps over which the expected count falls to its target
LOG_ODDS = (-11, 6)  # no gate is ever so sure that it cannot turn


def learn_gates(
    merit: np.ndarray, count: int, steps: int, seed: int, loss_at: Callable[[Tensor], Tensor], leak: float
) -> np.ndarray:
    """Log-odds for each gate, such that `count` are expected to be open, starting from the order of `merit`.

    Each step draws hard-concrete gates, on the CPU, and takes a step of Adam on `loss_at` them.
    Until the count has fallen, a shut gate is credited with the share `leak` of its first-order worth.
    """
    generator = torch.Generator().manual_seed(seed)
    rank = torch.from_numpy((-merit).argsort(kind="stable").argsort() + 1.0).float()
    odds = (-1.5 * rank.log()).requires_grad_()
    optimiser = torch.optim.Adam([odds], lr=LEARNING_RATE, betas=(0.9, 0.99))
    start, price = min(4 * count + 500, (len(merit) + count) / 2), 0.0
    for step in range(steps):
        left = max(0, 1 - step / (SHRINKING * steps))
        expected = count * (start / count) ** (left**2)
        with torch.no_grad():
            odds.copy_(_shifted(odds, expected).clamp(*LOG_ODDS))
        noise = torch.rand(len(odds), generator=generator).logit(1e-6)
        with torch.enable_grad():
            soft = torch.sigmoid((odds + noise) / TEMPERATURE)
            gates = (soft * (1 + 2 * STRETCH) - STRETCH).clamp(0, 1)
            gradient, at_gates = torch.autograd.grad(loss_at(gates) + 0 * gates.sum(), [odds, gates])
        check_finite(gradient, "the gradients of mask learning")
        # The Lagrange multiplier of the count: what an open gate is worth, at the margin.
        slope = odds.detach().sigmoid() * (-odds.detach()).sigmoid()
        price += (float(-gradient.sum() / slope.sum()) - price) * max(0.1, 1 / (step + 1))
        # An edge may help only in a sparse circuit, and would never be drawn unless its gate felt that.
        odds.grad = gradient + (max(price, 0) + leak * (left > 0) * (gates == 0) * at_gates) * slope
        optimiser.step()
    return odds.detach().double().numpy()


def _shifted(odds: Tensor, expected: float) -> Tensor:
    """All moved by one amount, so that the chances add up to `expected`."""
    low, high = -40.0, 40.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (low, middle) if (odds + middle).sigmoid().sum() > expected else (middle, high)
    return odds + low
