"""A norm's constants and slope, read off its outputs, so that no table of norm classes is needed."""

from collections.abc import Callable

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.errors import MechxError

PROBE = 128  # far above any epsilon, and its square fits half precision
TOLERANCE = 0.05


class Norm:
    """`gain * scale(x) * centred(x) + bias`: a LayerNorm or an RMSNorm, however the model spells it.

    With `unit` from `at(x)`, its Jacobian at x is gain · scale · (centring − unit unitᵀ).
    """

    def __init__(self, module: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self.module = module
        ones, places = like.new_ones(like.shape[-1]), torch.arange(like.shape[-1], device=like.device)
        signs, uneven = ones * (-1) ** places, ones * (places % 7 - 2)
        probes = torch.stack([0 * ones, PROBE * ones, PROBE * signs, uneven, 4 * uneven])
        self.bias, at_ones, at_signs, *normed = self._outputs(probes)
        self.gain = (at_signs - self.bias) * signs
        self.centres = bool((at_ones - self.bias).norm() < 0.5 * self.gain.norm())
        centred = self.centred(wide(uneven))
        expected = self.gain * centred * centred.square().mean().rsqrt()
        if (torch.stack(normed) - self.bias - expected).norm() > TOLERANCE * expected.norm():
            raise MechxError("This model's norms act like neither LayerNorm nor RMSNorm. Use mechx.patch.")

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(dim=-1, keepdim=True) if self.centres else x

    def at(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's scale, and its direction: of length one, but for the norm's epsilon."""
        centred = self.centred(wide(x))
        unscaled = self.gain * centred
        size = unscaled.square().sum(dim=-1, keepdim=True).clamp_min(torch.finfo(centred.dtype).tiny)
        scale = ((self._outputs(x) - self.bias) * unscaled).sum(dim=-1, keepdim=True) / size
        return scale, centred * (scale * x.shape[-1] ** -0.5)

    def _outputs(self, x: Tensor) -> Tensor:
        return wide(self.module(x).to(x.device))
