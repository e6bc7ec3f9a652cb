"""jitkern.nn beside torch.nn."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional

from jitkern import JitkernError, nn
from tests.gemm.support import BF16, F16, F32, int32
from tests.support import randn
from tests.training.support import FP8_TOLERANCE, TOLERANCE, by_owner, check_gradients, leaf, owners_of, spans_of

K, N = 160, 144

both_recipes = pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])


def tolerance(fp8):
    return FP8_TOLERANCE if fp8 else TOLERANCE


def parameters(*groups, device, dtype=BF16):
    return leaf(*groups, N, K, device=device, dtype=dtype), leaf(*groups, N, device=device, dtype=dtype)


@both_recipes
@pytest.mark.parametrize("tokens", [(), (0,), (2, 70)], ids=str)
def test_linear(device, fp8, tokens):
    """The gradient is far below the usual floor of FP8 scales."""
    inputs = leaf(*tokens, K, device=device), *parameters(device=device)
    ours = partial(nn.linear, fp8=fp8)
    gradients = check_gradients(ours, functional.linear, *inputs, tolerance=tolerance(fp8), scale=1e-11)
    assert all(gradient.is_contiguous() for gradient in gradients)


@both_recipes
def test_tokens_that_are_not_contiguous(device, fp8):
    check_gradients(
        lambda x, *others: nn.linear(x.transpose(0, 1), *others, fp8=fp8),
        lambda x, *others: functional.linear(x.transpose(0, 1), *others),
        *(leaf(2, 70, K, device=device), *parameters(device=device)),
        tolerance=tolerance(fp8),
    )


@both_recipes
def test_odd_sizes_in_fp16(device, fp8):
    inputs = (leaf(*shape, device=device, dtype=F16) for shape in [(67, 45), (131, 45)])
    check_gradients(partial(nn.linear, fp8=fp8), functional.linear, *inputs, tolerance=tolerance(fp8))


@both_recipes
def test_float32_under_autocast(device, fp8):
    def ours(*inputs):
        with torch.autocast(device.type, BF16):
            y = nn.linear(*inputs, fp8=fp8)
        assert y.dtype == BF16
        return y

    inputs = leaf(140, K, device=device, dtype=F32), *parameters(device=device, dtype=F32)
    check_gradients(ours, functional.linear, *inputs, tolerance=tolerance(fp8))


@both_recipes
def test_grouped_linear(device, fp8):
    ends = [0, 131, 131, 190]
    owners = owners_of(spans_of(ends), 200, device)
    x = randn(200, K, device=device).masked_fill(owners[:, None] < 0, torch.nan).requires_grad_()
    check_gradients(
        lambda x, w, bias: nn.grouped_linear(x, w, int32(ends, device), bias, fp8=fp8),
        lambda x, w, bias: by_owner(x, w.mT, bias, owners),
        *(x, *parameters(4, device=device)),
        tolerance=tolerance(fp8),
        real=owners >= 0,
    )


@pytest.mark.parametrize("needed", range(3))
def test_fp8_gives_one_gradient_alone_as_it_does_with_the_others(device, needed):
    inputs = [leaf(140, K, device=device), *parameters(device=device)]
    expected = torch.autograd.grad(nn.linear(*inputs, fp8=True).sum(), inputs)[needed]
    inputs = [tensor.detach().requires_grad_(i == needed) for i, tensor in enumerate(inputs)]
    assert torch.equal(*torch.autograd.grad(nn.linear(*inputs, fp8=True).sum(), inputs[needed]), expected)


def test_fp8_keeps_one_byte_for_each_element_of_x_and_no_copy_of_the_weight(device):
    x, (weight, bias), kept = leaf(256, K, device=device), parameters(device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = nn.linear(x, weight, bias, fp8=True)
    assert sum(tensor.nbytes for tensor in kept if tensor.data_ptr() != weight.data_ptr()) == 256 * K + 2 * K * 4
    with torch.no_grad():
        assert torch.equal(nn.linear(x, weight, bias, fp8=True), y)


@both_recipes
@pytest.mark.parametrize("bias", [False, True])
def test_the_module_is_a_drop_in(fp8, bias):
    theirs, ours = torch.nn.Linear(K, N, bias, dtype=BF16), nn.Linear(K, N, bias, dtype=BF16, fp8=fp8)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    shared, x = nn.Linear.from_torch(theirs.eval(), fp8=fp8), randn(3, 5, K)
    assert shared.weight is theirs.weight and shared.bias is theirs.bias and not shared.training
    assert f"fp8={fp8}" in repr(shared)
    for module in (ours, shared, copy.deepcopy(ours)):
        assert torch.equal(module(x), nn.linear(x, theirs.weight, theirs.bias, fp8=fp8))
    ours(input=x).relu_().sum().backward()
    assert ours.weight.grad.any()


@both_recipes
def test_bad_arguments(fp8):
    x, (weight, _) = randn(4, K), parameters(device="cpu")
    for arguments, message in [
        ((x.float(), weight.float()), "or else run under torch.autocast"),
        ((x, weight.T), "the last like x's"),
        ((x, weight[None]), "must have 2 dimensions"),
        ((x, None), "must be tensors"),
        ((x, weight, x[0]), "bias must have shape"),
        ((x, weight, True), "bias must be a tensor"),
    ]:
        with pytest.raises(JitkernError, match=message):
            nn.linear(*arguments, fp8=fp8)


def test_fp8_refuses_second_order():
    x, (weight, _) = leaf(4, K, device="cpu"), parameters(device="cpu")
    with pytest.raises(JitkernError, match="no second-order"):
        torch.autograd.grad(nn.linear(x, weight, fp8=True).sum(), x, create_graph=True)


@pytest.mark.gpu
@both_recipes
def test_model_sizes(device, fp8):
    inputs = leaf(4099, 4096, device=device), leaf(7168, 4096, device=device)
    check_gradients(partial(nn.linear, fp8=fp8), functional.linear, *inputs, tolerance=tolerance(fp8))
