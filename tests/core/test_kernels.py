import pytest
import torch

from mechx.core.kernels import CALLS_BEFORE_COPY, Affine, tanh_gelu


@pytest.mark.parametrize("activation", [tanh_gelu, torch.relu])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_gives_the_same_before_and_after_it_is_reordered(activation, transposed):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 32, 256), torch.randn(256, 256) / 16, torch.randn(256)
    weight = weight.T if transposed else weight
    affine, expected = Affine(weight, bias, may_copy=True), activation(x @ weight.T + bias)
    for _ in range(CALLS_BEFORE_COPY + 1):
        torch.testing.assert_close(affine(x, activation), expected, atol=1e-4, rtol=1e-4)
