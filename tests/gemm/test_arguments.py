"""Calls that cannot work, and the warm path's checks."""

import pytest
import torch
from torch.autograd import forward_ad

import jitkern
from jitkern import Fp8, JitkernError, gemm, grouped_gemm
from tests.gemm.support import BF16, E4M3, F32, assert_product, int32
from tests.support import guarded, randn

X, W, EXPERTS, ENDS = randn(4, 16), randn(8, 16), randn(2, 16, 8), torch.tensor([1, 4], dtype=torch.int32)
Q = Fp8(W.to(E4M3), torch.ones(8, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemm(X.tolist(), W.T), "a must be a tensor, got list"),
        (lambda: gemm(X.float(), W.T), "a must be torch.bfloat16 or torch.float16, got torch.float32"),
        (lambda: gemm(X, W.half().T), "b must be torch.bfloat16, got torch.float16"),
        (lambda: gemm(X, W.to("meta").T), "b must be on cpu"),
        (lambda: gemm(X[0], W.T), r"a must have at least two dimensions, got shape \[16\]"),
        (lambda: gemm(X, W), "a has 16 columns, so b must have as many rows, got 8"),
        (lambda: gemm(randn(3, 4, 16), EXPERTS), r"must broadcast, got \[3\] and \[2\]"),
        (lambda: gemm(X, W.T, bias=randn(4)), r"bias must have shape \[8\], got \[4\]"),
        (lambda: gemm(X, W.T, activation=["relu"]), "activation must be one of None, relu, gelu, gelu_tanh, silu"),
        (lambda: gemm(X, W.T, accumulate=True), "accumulate=True needs out="),
        (lambda: gemm(X, W.T, out_dtype=torch.float64), "out_dtype must be .*, got torch.float64"),
        (lambda: gemm(X, W.T, out=randn(4, 8), out_dtype=F32), "out must be torch.float32, got torch.bfloat16"),
        (lambda: gemm(X, W.T, out=randn(8, 4)), r"out must have shape \[4, 8\]"),
        (lambda: gemm(X, W.T, out=randn(1, 8).expand(4, 8)), "out must not overlap itself"),
        (lambda: gemm(X, W.T, out=X[:, :8]), "out must not share memory with a"),
        (lambda: gemm(X.clone().requires_grad_(), W.T, out=randn(4, 8)), "gemm with out= has no gradient"),
        (lambda: gemm(Q, Fp8(Q.values, Q.scales.clone().requires_grad_()).mT), "Fp8 operand of gemm has no gradient"),
        (lambda: gemm(Q, W.T), "a and b must both be Fp8 or both be tensors"),
        (lambda: gemm(Q.mT, Q), "a's scales must span 128 or all of K"),
        (lambda: gemm(Q, Fp8(Q.values, torch.ones(8, 2)).mT), r"b.scales.* must have shape \[1, 8\], got \[2, 8\]"),
        (lambda: grouped_gemm(X, EXPERTS), "got 2 and 3 with no table"),
        (lambda: grouped_gemm(X, EXPERTS, ENDS, counts=ENDS), "only one of offsets, counts"),
        (lambda: grouped_gemm(X, EXPERTS, ENDS.long()), "offsets must be torch.int32"),
        (lambda: grouped_gemm(X, EXPERTS, ENDS[:1]), r"offsets must have shape \[2\], got \[1\]"),
        (lambda: grouped_gemm(X, EXPERTS, ENDS, expected_rows=-1), "expected_rows must be a non-negative int"),
        (lambda: grouped_gemm(X[None], EXPERTS, counts=ENDS), "a must have 2 groups like b, got 1"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises(JitkernError, match=message):
        call()


@pytest.mark.parametrize(
    ("m", "n", "k", "message"),
    [
        (2**30 + 1, 8, 8, "the largest of M, N and K is 1,073,741,825"),
        (8, 8, 2**31, "the largest of M, N and K is 2,147,483,648"),
        (2**30, 2**30, 8, "the number of tiles is"),
        (2**32, 2**32, 8, "the size in bytes of the output is .*, past the limit of 9,223,372,036,854,775,807"),
    ],
)
def test_sizes_past_a_limit_are_refused(m, n, k, message):
    a, w = (torch.empty(rows, k, dtype=BF16, device="meta") for rows in (m, n))
    with pytest.raises(JitkernError, match=message):
        jitkern.plan(gemm, a, w.T)


def test_a_warm_call_notices_what_changed(device):
    memory, w = randn(3, 16, 16, device=device), randn(16, 16, device=device)
    x, out, bias = memory[0], memory[1], memory[2, 0]
    for _ in range(3):
        for a, b, target in [
            (x, w.T, out),
            (x.T, w.T, out),
            (guarded(x, offset=1), w.T, out),
            (x, guarded(w, offset=4).T, out),
            (x, w.T, guarded(out, offset=2)),
            (x.half(), w.half().T, out),
            (x, x, out),
        ]:
            for given in (target, None):
                assert_product(gemm(x, w.T, bias=bias, out=given if given is None else out), x, w.T, bias=bias)
                assert_product(gemm(a, b, bias=bias, out=given), a, b, bias=bias)
        for name, target in [("a", x[:]), ("b", w), ("bias", memory[2])]:
            gemm(x, w.T, bias=bias, out=out)
            with pytest.raises(JitkernError, match=f"out must not share memory with {name}$"):
                gemm(x, w.T, bias=bias, out=target)


def test_a_warm_call_follows_the_gradient_mode(device):
    x, w = randn(8, 16, device=device), torch.nn.Parameter(randn(16, 16, device=device))
    for _ in range(3):
        with torch.no_grad():
            assert not gemm(x, w).requires_grad
        assert gemm(x, w).requires_grad
        with torch.inference_mode():
            assert_product(gemm(x, w, out=torch.empty_like(x)), x, w)


@pytest.mark.parametrize("grouped", [False, True])
def test_autograd_notices_an_overwritten_output(device, grouped):
    x, w, out = randn(8, 16, device=device), randn(16, 16, device=device), randn(8, 16, device=device)
    for _ in range(3):
        loss = (out * torch.ones_like(out).requires_grad_()).sum()
        grouped_gemm(x, w[None], int32([8], device), out=out) if grouped else gemm(x, w, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tangent_is_refused_even_by_a_warm_call(device):
    x, w = randn(8, 16, device=device), randn(16, 16, device=device)
    for _ in range(3):
        gemm(x, w)
    with forward_ad.dual_level(), pytest.raises(JitkernError, match="no forward-mode derivatives"):
        gemm(forward_ad.make_dual(x, x.clone()), w)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused_even_by_a_warm_call(device):
    x, q = randn(16, 16, device=device), randn(1, 16, 2, 64, device=device)
    for call, argument in ((lambda x: gemm(x, x + 1), x), (lambda q: jitkern.attention(q, q + 1, q + 2), q)):
        for _ in range(3):
            call(argument)
        with pytest.raises(JitkernError, match="would not record"):
            torch.jit.trace(call, argument)
