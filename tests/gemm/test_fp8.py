"""gemm on Fp8 operands."""

import pytest
import torch

import jitkern
from jitkern import Fp8
from tests.gemm.support import BF16, E4M3, E5M2, F16, F32, assert_product, matrix, operands
from tests.support import assert_within, guarded, randn

RECIPES = {
    "forward": ((1, 128), (128, 128)),
    "weight gradient": ((1, 128), (1, 128)),
    "per row": ((1, None), (1, None)),
    "per tensor": ((None, None), (None, None)),
    "blocks": ((128, 128), (128, 128)),
}


@pytest.mark.parametrize("family", ["wide", "skinny"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_at_sizes_that_128_does_not_divide(device, monkeypatch, family, recipe):
    monkeypatch.setenv("JITKERN_KERNEL", f"gemm={family}")
    a, b = operands(150, 192, 320, device=device, dtype=E4M3, blocks=RECIPES[recipe])
    assert jitkern.plan(jitkern.gemm, a, b).workspace_bytes == 0
    out = jitkern.gemm(a, b)
    assert out.dtype == BF16
    assert_product(out, a, b)


def test_scales_in_any_stride_order(device):
    a, b = operands(37, 264, 384, device=device, dtype=E4M3)
    expected = jitkern.gemm(a, b)
    assert_product(expected, a, b)
    for a_strides, b_strides in [((1, 37), (1, 3)), ((7, 2), (3, 1))]:
        a.scales, b.scales = guarded(a.scales, a_strides, offset=1), guarded(b.scales, b_strides)
        assert torch.equal(jitkern.gemm(a, b), expected)


def test_mixed_formats_with_an_epilogue(device):
    a, b = matrix(20, 200, device=device, dtype=E5M2), matrix(72, 200, device=device, dtype=E4M3, block=(128, 128)).mT
    bias, initial = randn(72, device=device), randn(20, 72, dtype=F32, device=device)
    out = jitkern.gemm(a, b, bias=bias, activation="relu", out=initial.clone(), accumulate=True)
    assert_product(out, a, b, bias=bias, activation="relu", initial=initial)


def test_operands_that_are_not_k_major_are_copied(device):
    a, b = operands(40, 136, 256, device=device, dtype=E4M3, layout="tn")
    assert jitkern.plan(jitkern.gemm, a, b).workspace_bytes == (40 + 136) * 256
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_batches_keep_their_own_scales(device, block):
    a = matrix(3, 20, 256, device=device, dtype=E4M3, block=block)
    b = matrix(3, 136, 256, device=device, dtype=E4M3, block=(128, 128)).mT
    for weight in (b, Fp8(b.values[0], b.scales[0], b.block)):
        assert_product(jitkern.gemm(a, weight), a, weight)


def test_activations_are_quantised_on_the_way(device):
    x, w = randn(2, 9, 256, dtype=F16, device=device), matrix(64, 256, device=device, dtype=E4M3, block=(128, 128)).mT
    out = jitkern.gemm(x, w)
    assert out.dtype == F16
    assert_product(out, jitkern.quantize(x), w)
    plan = jitkern.plan(jitkern.gemm, x, w)
    assert len(plan.kernels) == 2
    assert plan.workspace_bytes >= x.numel() + 4 * 2 * 9 * 2


def test_long_positive_sums_keep_float32_precision(device):
    a, w = (torch.rand(8, 16384, device=device).add_(1).to(E4M3) for _ in range(2))
    one = torch.ones((), device=device)
    out = jitkern.gemm(Fp8(a, one, (None, None)), Fp8(w, one, (None, None)).mT, out_dtype=F32)
    expected = a.double() @ w.double().T
    assert_within(out, expected, 2**-10 * expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 576, 7168), (130, 5760, 2880), (4100, 2112, 7168)])
def test_large_shapes(device, m, n, k):
    a, b = operands(m, n, k, device=device, dtype=E4M3)
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.gpu
def test_scales_outlive_a_crowded_load_pipe(device, monkeypatch):
    """Loads of old sums delay another warpgroup's loads of scales until after it has released their stage."""
    monkeypatch.setenv("JITKERN_KERNEL", "grouped_gemm=skinny,grouped_gemm.consumers=3")
    a, b = (jitkern.quantize(randn(rows, 2560, device=device)) for rows in (7168, 4096))
    offsets = torch.tensor([256, 640, 896, 1280, 1536, 1920, 2176, 2560], dtype=torch.int32, device=device)
    plain = jitkern.grouped_gemm(a, b.mT, offsets, out_dtype=torch.float32)
    for _ in range(30):
        assert torch.equal(jitkern.grouped_gemm(a, b.mT, offsets, out=torch.zeros_like(plain), accumulate=True), plain)
