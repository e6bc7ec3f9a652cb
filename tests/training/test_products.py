"""Gradients of gemm and of every form of grouped_gemm."""

from functools import partial

import pytest
import torch

from jitkern import Fp8, JitkernError, gemm, grouped_gemm, quantize
from jitkern.reference.gemm import activate
from tests.gemm.support import F16, F32, int32
from tests.support import randn
from tests.training.support import (
    FP8_TOLERANCE,
    assert_close,
    by_owner,
    check_gradients,
    leaf,
    owners_of,
    spans_of,
    widened,
)

K, N = 32, 48
ENDS = [0, 17, 17, 50]  # of 56 rows
SPANS = [(40, 45, 2), (3, 20, 0), (20, 20, 1), (25, 33, 2), (50, 56, 3)]

every_epilogue = pytest.mark.parametrize(
    "gating", [{}, {"activation": "silu", "gate": "halves"}], ids=["plain", "gated"]
)


def finished(product, gating):
    return activate(product, gating.get("activation"), gating.get("gate"))


def with_nan_in(a, padding):
    return a.detach().masked_fill(padding[..., None], torch.nan).requires_grad_()


@pytest.mark.parametrize(("activation", "gate"), [("gelu", "halves"), (None, "interleaved")])
def test_gated_gemm(device, activation, gate):
    check_gradients(
        lambda x, w, bias: gemm(x, w.T, bias=bias, activation=activation, gate=gate),
        lambda x, w, bias: activate(x @ w.T + bias, activation, gate),
        *(leaf(*shape, device=device) for shape in [(2, 9, K), (N, K), (N,)]),
    )


@pytest.mark.parametrize("block", [(128, 128), (1, None), (1, 128), (None, None)], ids=str)
def test_gemm_against_an_fp8_weight(device, block):
    """The gradient is far below the usual floor of FP8 scales."""
    weight = quantize(randn(144, 160, device=device), block).mT
    inputs = leaf(20, 160, device=device), weight, leaf(144, device=device, dtype=F32)
    ours, plain = lambda x, w, bias: gemm(x, w, bias=bias), lambda x, w, bias: x @ w + bias
    check_gradients(ours, plain, *inputs, tolerance=FP8_TOLERANCE, scale=1e-11)


def test_a_bias_beside_two_fp8_operands(device):
    x, w = quantize(randn(20, 160, device=device)), quantize(randn(144, 160, device=device), (128, 128)).mT
    bias = leaf(144, device=device, dtype=F32)
    check_gradients(lambda x, w, bias: gemm(x, w, bias=bias), lambda x, w, bias: x @ w + bias, x, w, bias)


@every_epilogue
@pytest.mark.parametrize("form", ["offsets", "spans"])
@pytest.mark.parametrize("gathered", [False, True], ids=["in place", "gathered"])
def test_groups_along_m(device, form, gathered, gating):
    owners = owners_of(SPANS if form == "spans" else spans_of(ENDS), 56, device)
    table = {form: int32([*SPANS, (0, 3, 7), (45, 50, -1)] if form == "spans" else ENDS, device)}
    rows = torch.randint(11, (56,), dtype=torch.int32).to(device) if gathered else None
    a = leaf(12, K, device=device) if gathered else with_nan_in(leaf(56, K, device=device), owners < 0)
    _, grad_w, _ = check_gradients(
        lambda a, w, bias: grouped_gemm(a, w.mT, **table, rows=rows, bias=bias, **gating),
        lambda a, w, bias: finished(by_owner(a[rows] if gathered else a, w.mT, bias, owners), gating),
        *(a, leaf(4, N, K, device=device), leaf(4, N, device=device)),
        real=owners >= 0,
    )
    assert grad_w.is_contiguous()


@every_epilogue
@pytest.mark.parametrize("counts", [[9, 0, 20], None], ids=["counts", "batch"])
def test_stacked_groups(device, counts, gating):
    real = torch.arange(20, device=device) < int32(counts or [20] * 3, device)[:, None]
    check_gradients(
        lambda a, b, bias: grouped_gemm(a, b, counts=counts and int32(counts, device), bias=bias, **gating),
        lambda a, b, bias: finished(a.where(real[..., None], 0) @ b + bias[:, None], gating),
        *(with_nan_in(leaf(3, 20, K, device=device), ~real), leaf(3, K, N, device=device), leaf(3, N, device=device)),
        real=real,
    )


def test_groups_along_k(device):
    padding = owners_of(spans_of(ENDS), 56, device) < 0
    check_gradients(
        lambda a, b: grouped_gemm(a.T, b, int32(ENDS, device), out_dtype=F32),
        lambda a, b: torch.stack([a[begin:end].T @ b[begin:end] for begin, end, _ in spans_of(ENDS)]),
        *(with_nan_in(leaf(56, width, device=device), padding) for width in (K, N)),
    )


@pytest.mark.parametrize("form", ["offsets", "counts"])
def test_groups_against_fp8_weights(device, form):
    ends, counts = [9, 20, 35], [9, 0, 20]
    spans = spans_of(ends) if form == "offsets" else [(20 * i, 20 * i + count, i) for i, count in enumerate(counts)]
    owners, table = owners_of(spans, 60, device), {form: int32(ends if form == "offsets" else counts, device)}
    check_gradients(
        lambda a, b, bias: grouped_gemm(a if form == "offsets" else a.view(3, 20, -1), b, bias=bias, **table).view(
            60, -1
        ),
        partial(by_owner, owners=owners),
        *(leaf(60, 160, device=device), quantize(randn(3, 144, 160, device=device), (128, 128)).mT),
        leaf(3, 144, device=device),
        real=owners >= 0,
        tolerance=FP8_TOLERANCE,
    )


def test_lists(device):
    a = [leaf(5, K, device=device), leaf(0, 16, device=device), randn(9, 24, dtype=F16, device=device)]
    b = [leaf(K, N, device=device), leaf(16, 8, device=device), leaf(24, 40, dtype=F16, device=device)]
    frozen = quantize(randn(4, 128, device=device))
    check_gradients(
        lambda *x: torch.cat([y.flatten().float() for y in grouped_gemm([*x[:3], frozen], [*x[3:], frozen.mT])[:3]]),
        lambda *x: torch.cat([(left @ right).flatten() for left, right in zip(x[:3], x[3:], strict=True)]),
        *a,
        *b,
    )


@pytest.mark.parametrize("needed", range(3))
def test_one_gradient_alone_from_a_sum(device, needed):
    inputs = [randn(*shape, device=device) for shape in [(56, K), (4, N, K), (4, N)]]
    inputs[needed].requires_grad_()
    (a, w, bias), twins = inputs, [widened(tensor) for tensor in inputs]
    grouped_gemm(a, w.mT, int32(ENDS, device), bias=bias).sum().backward()
    by_owner(twins[0], twins[1].mT, twins[2], owners_of(spans_of(ENDS), 56, device)).sum().backward()
    assert_close(inputs[needed].grad, twins[needed].grad)


@pytest.mark.parametrize("form", ["offsets", "spans"])
def test_no_rows(device, form):
    a, w, bias = (leaf(*shape, device=device) for shape in [(0, K), (4, N, K), (4, N)])
    table = int32([0] * 4 if form == "offsets" else [(0, 0, 1)], device)
    grouped_gemm(a, w.mT, bias=bias, activation="silu", gate="halves", **{form: table}).sum().backward()
    assert a.grad.shape == a.shape and not w.grad.any() and not bias.grad.any()


@pytest.mark.parametrize("grouped", [False, True])
def test_second_order(device, grouped):
    def penalty(product):
        return lambda a, w: torch.autograd.grad(product(a, w).square().sum(), a, create_graph=True)[0]

    ends = [20, 56]
    ours = (lambda a, w: grouped_gemm(a, w.mT, int32(ends, device))) if grouped else lambda a, w: gemm(a, w[0].T)
    owners = owners_of(spans_of(ends if grouped else [56]), 56, device)
    inputs = leaf(56, K, device=device), leaf(2, N, K, device=device)
    check_gradients(penalty(ours), penalty(lambda a, w: by_owner(a, w.mT, None, owners)), *inputs)


def test_spans_with_padded_ends(device):
    owners, spans = owners_of([(2, 9, 1), (16, 20, 0)], 24, device), int32([(2, 9, 1, 16), (16, 20, 0, 22)], device)
    check_gradients(
        lambda a, w, bias: grouped_gemm(a, w.mT, spans=spans, bias=bias),
        lambda a, w, bias: by_owner(a, w.mT, bias, owners),
        *(leaf(24, K, device=device), leaf(4, N, K, device=device), leaf(4, N, device=device)),
        real=owners >= 0,
    )


def test_no_groups_along_k_give_zeros():
    inputs = leaf(8, 16, device="cpu"), leaf(16, 8, device="cpu")
    gradients = torch.autograd.grad(grouped_gemm(*inputs, torch.zeros(0, dtype=torch.int32)).sum(), inputs)
    assert all(map(torch.equal, gradients, map(torch.zeros_like, inputs)))


def test_what_has_no_gradient_says_so():
    a, w, ends = leaf(56, 128, device="cpu"), leaf(4, 128, 128, device="cpu"), int32(ENDS, "cpu")
    values, scales = (fp8 := quantize(w.detach(), (128, 128))).values, fp8.scales.requires_grad_()
    for call, message in [
        (lambda: grouped_gemm(a, w, ends, out=randn(56, 128)), "with out= has no gradient"),
        (lambda: grouped_gemm([a], [w[0]], out=[randn(56, 128)]), "with out= has no gradient"),
        (lambda: grouped_gemm(a, w, ends, out_dtype=torch.float8_e4m3fn), "FP8 output has no gradient"),
        (lambda: gemm(a, w[0], out_dtype=torch.float8_e4m3fn), "FP8 output has no gradient"),
        (lambda: grouped_gemm(a, Fp8(values, scales, (128, 128)), ends), "Fp8 operand of grouped_gemm has no gradient"),
        (lambda: torch.autograd.grad(gemm(a, w[0], activation="gelu").sum(), a, create_graph=True), "no gradient"),
    ]:
        with pytest.raises(JitkernError, match=message):
            call()
