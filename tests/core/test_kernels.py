import pytest
import torch

from mechx.core.kernels import CALLS_BEFORE_COPY, Affine, Mixture, tanh_gelu


@pytest.mark.parametrize("activation", [tanh_gelu, torch.relu])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_gives_the_same_before_and_after_it_is_reordered(activation, transposed):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 32, 256), torch.randn(256, 256) / 16, torch.randn(256)
    weight = weight.T if transposed else weight
    affine, expected = Affine(weight, bias, may_copy=True), activation(x @ weight.T + bias)
    for _ in range(CALLS_BEFORE_COPY + 1):
        torch.testing.assert_close(affine(x, activation), expected, atol=1e-4, rtol=1e-4)


def test_a_mixture_and_its_gradients_are_those_of_a_matrix_product():
    torch.manual_seed(0)
    base, weights, rows = (
        torch.randn(9000),
        torch.randn(20, 30).requires_grad_(),
        torch.randn(30, 9000).requires_grad_(),
    )
    ours, theirs = (f(base, weights, rows) for f in (Mixture.apply, torch.addmm))
    found, wanted = ([y, *torch.autograd.grad(y.square().mean(), [weights, rows])] for y in (ours, theirs))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
