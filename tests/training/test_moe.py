"""Gradients of moe."""

from functools import partial

import pytest
import torch

import jitkern
from jitkern import JitkernError, quantize
from jitkern.reference.gemm import activate
from tests.gemm.support import BF16, F16, F32
from tests.training.support import FP8_TOLERANCE, TOLERANCE, check_gradients, leaf

HIDDEN, WIDTH, EXPERTS, TOP = 160, 136, 4, 2

both_recipes = pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])


def draw(tokens, device, *, dtype=BF16, biases=False, sizes=(HIDDEN, WIDTH, EXPERTS, TOP)):
    """Expert 1 gets no token, some ids name no expert, and a token may name one twice."""
    hidden, width, experts, top = sizes
    ids = torch.randint(-1, experts + 1, (tokens, top)).to(device)
    new = partial(leaf, device=device, dtype=dtype)
    weights = new(experts, 2 * width, hidden, scale=2 * hidden**-0.5), new(experts, hidden, width, scale=width**-0.5)
    extras = (new(experts, 2 * width), new(experts, hidden)) if biases else (None, None)
    return [new(tokens, hidden), *weights, ids.masked_fill(ids == 1, 0), new(tokens, top, dtype=F32), *extras]


def ours(x, gate_up, down, ids, weights, gate_up_bias, down_bias, **options):
    return jitkern.moe(x, gate_up.mT, down.mT, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


def plain(x, gate_up, down, ids, weights, gate_up_bias, down_bias, activation="silu", gate="halves"):
    total = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, choices = torch.where(ids == expert)
        projected = x[tokens] @ gate_up[expert].T + (0 if gate_up_bias is None else gate_up_bias[expert])
        y = activate(projected, activation, gate) @ down[expert].T + (0 if down_bias is None else down_bias[expert])
        total = total.index_add(0, tokens, y * weights[tokens, choices, None])
    return total


def gradients_of(block, **options):
    leaves = [tensor for tensor in block if tensor is not None and tensor.requires_grad]
    return torch.autograd.grad(ours(*block, **options).square().sum(), leaves)


@both_recipes
@pytest.mark.parametrize("biases", [False, True], ids=["no biases", "biases"])
def test_gradients(device, fp8, biases):
    """The gradient is far below the usual floor of FP8 scales."""
    block, tolerance = draw(200, device, biases=biases), FP8_TOLERANCE if fp8 else TOLERANCE
    gradients = check_gradients(partial(ours, fp8=fp8), plain, *block, tolerance=tolerance, scale=1e-10)
    assert all(gradient.is_contiguous() for gradient in gradients)
    assert not gradients[3][(block[3] < 0) | (block[3] >= EXPERTS)].any()


@both_recipes
def test_the_layout_of_gpt_oss_at_odd_sizes(device, fp8):
    block = draw(90, device, dtype=F16, biases=True, sizes=(70, 45, 3, 3))
    block[1:4] = *(weight.detach().mT.contiguous().mT.requires_grad_() for weight in block[1:3]), block[3].int()
    gating = {"activation": "clamped_silu", "gate": "interleaved"}
    tolerance = FP8_TOLERANCE if fp8 else TOLERANCE
    check_gradients(partial(ours, fp8=fp8, **gating), partial(plain, **gating), *block, tolerance=tolerance)


def test_frozen_fp8_weights(device):
    block = draw(60, device, biases=True)
    block[1:3] = (quantize(weight.detach(), (128, 128)) for weight in block[1:3])
    check_gradients(ours, plain, *block, tolerance=FP8_TOLERANCE)


def test_fp8_without_gradients_is_the_call_on_quantised_weights(device):
    block = draw(60, device)
    with torch.no_grad():
        expected = ours(block[0], *(quantize(weight, (128, 128)) for weight in block[1:3]), *block[3:])
        assert torch.equal(ours(*block, fp8=True), expected)
    kernels = jitkern.plan("moe", block[0], block[1].mT, block[2].mT, *block[3:5], fp8=True).kernels
    assert kernels[0].name == "quantize_tile"


@both_recipes
def test_each_gradient_alone_repeats_bit_for_bit(device, fp8):
    block = draw(60, device, biases=True)
    for needed, expected in zip((0, 1, 2, 4, 5, 6), gradients_of(block, fp8=fp8), strict=True):
        alone = [tensor.detach().requires_grad_(i == needed) for i, tensor in enumerate(block)]
        assert torch.equal(*gradients_of(alone, fp8=fp8), expected)


@both_recipes
@pytest.mark.parametrize("tokens", [0, 60])
def test_nothing_routed_gives_zeros(device, fp8, tokens):
    block = draw(tokens, device, biases=True)
    block[3].fill_(EXPERTS)
    block[4] = torch.full_like(block[4], torch.nan).requires_grad_()
    ours(*block, fp8=fp8).sum().backward()
    assert all(tensor.grad.shape == tensor.shape and not tensor.grad.any() for tensor in block if tensor.requires_grad)


def test_a_retained_graph_gives_the_same_gradients_again(device):
    block = draw(60, device)
    loss = ours(*block).square().sum()
    first = torch.autograd.grad(loss, block[:3], retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, block[:3])))


def test_the_reference_has_the_same_gradients():
    check_gradients(ours, plain, *draw(60, "cpu", biases=True))


def test_what_has_no_gradient_says_so():
    block = draw(5, "cpu")
    with pytest.raises(JitkernError, match="no second-order"):
        torch.autograd.grad(ours(*block).sum(), block[0], create_graph=True)
    block[1:3] = (quantize(weight.detach(), (128, 128)) for weight in block[1:3])
    block[1].scales.requires_grad_()
    with pytest.raises(JitkernError, match="Fp8 operand of moe has no gradient"):
        ours(*block)


@pytest.mark.gpu
@both_recipes
def test_model_sizes(device, fp8):
    block = draw(3001, device, biases=True, sizes=(2048, 768, 16, 8))
    check_gradients(partial(ours, fp8=fp8), plain, *block, tolerance=FP8_TOLERANCE if fp8 else TOLERANCE)
    assert all(map(torch.equal, gradients_of(block, fp8=fp8), gradients_of(block, fp8=fp8)))


@pytest.mark.gpu
@both_recipes
def test_a_graph_of_both_passes_follows_new_routing(device, fp8):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        block = draw(500, device, biases=True)
        gradients_of(block, fp8=fp8)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = gradients_of(block, fp8=fp8)
        block[3].random_(0, 2)
        graph.replay()
        assert all(map(torch.equal, captured, gradients_of(block, fp8=fp8)))
