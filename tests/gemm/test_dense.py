"""gemm on 16-bit operands: layouts, sizes, epilogues, batches and gradients."""

import pytest
import torch

import jitkern
from jitkern.reference.gemm import ACTIVATIONS
from tests.gemm.support import BF16, F16, F32, assert_product, operands, padded
from tests.support import assert_guards_intact, assert_within, guarded, poisoned, randn

FAMILIES = ["gemm=wide,gemm.split=1", "gemm=skinny,gemm.split=1", "gemm=skinny,gemm.split=2"]


@pytest.mark.parametrize("selection", FAMILIES[:2])
@pytest.mark.parametrize(("layout", "dtype"), [("nt", F16), ("nn", BF16), ("tn", BF16), ("tt", F16)])
def test_layouts_need_no_copy(device, monkeypatch, selection, layout, dtype):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    a, b = operands(139, 200, 131, device=device, dtype=dtype, layout=layout)
    assert jitkern.plan(jitkern.gemm, a, b).workspace_bytes == 0
    out = jitkern.gemm(a, b)
    assert out.dtype == dtype
    assert_product(out, a, b)


@pytest.mark.parametrize(("family", "block_n"), [("wide", 144), ("skinny", 32), ("skinny", 96), ("skinny", 256)])
def test_transposed_operands_at_each_swizzle(device, monkeypatch, family, block_n):
    monkeypatch.setenv("JITKERN_KERNEL", f"gemm={family},gemm.block_n={block_n},gemm.split=1")
    a, b = operands(300, 264, 100, device=device, layout="tn")
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.parametrize("selection", FAMILIES)
@pytest.mark.parametrize(("dtype", "accumulate"), [(BF16, True), (F32, False), (F32, True)])
def test_bias_activation_and_accumulate(device, monkeypatch, selection, dtype, accumulate):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    a, b = operands(70, 104, 150, device=device)
    bias, initial = guarded(randn(104, dtype=dtype, device=device), (3,)), randn(70, 104, dtype=dtype, device=device)
    out = padded(initial)
    assert jitkern.gemm(a, b, bias=bias, activation="silu", out=out, accumulate=accumulate) is out
    assert_product(out, a, b, bias=bias, activation="silu", initial=initial if accumulate else None)
    assert_guards_intact(out)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_over_their_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([-3e38, -1e4, -100, 100, 1e4, 1e30, torch.nan, 0])])
    a = torch.zeros(1, 8, dtype=BF16, device=device)
    out = jitkern.gemm(a, a.expand(len(x), 8).T, bias=x.to(device), activation=activation, out_dtype=F32)
    expected = ACTIVATIONS[activation](x.double())[None]
    assert_within(out, expected, 4e-7 * (1 + expected.abs()))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 5, 7), (65, 129, 63), (130, 1, 257), (1, 255, 65)])
def test_odd_sizes(device, m, n, k):
    a, w, out = guarded(randn(m, k, device=device)), guarded(randn(n, k, device=device)), poisoned(m, n, device=device)
    assert_product(jitkern.gemm(a, w.T, out=out), a, w.T)
    assert_guards_intact(out)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (0, 0, 0)])
def test_empty_results_launch_nothing(device, shape):
    a, b = operands(*shape, device=device)
    assert jitkern.gemm(a, b).shape == shape[:2]
    assert jitkern.plan(jitkern.gemm, a, b).kernels == ()


def test_no_depth_gives_the_bias_or_leaves_the_accumulator(device):
    a, b = torch.empty(5, 0, dtype=BF16, device=device), torch.empty(0, 8, dtype=BF16, device=device)
    bias, initial = randn(8, device=device), randn(5, 8, device=device)
    assert not jitkern.gemm(a, b).any()
    assert torch.equal(jitkern.gemm(a, b, bias=bias), bias.expand(5, 8))
    assert torch.equal(jitkern.gemm(a, b, out=initial.clone(), accumulate=True), initial)


def test_any_view_works_cold_and_warm(device):
    x, w = randn(24, 64, device=device), randn(40, 64, device=device)
    views = {
        "misaligned": (guarded(x, offset=1), True),
        "odd pitch": (guarded(x, (67, 1)), True),
        "no unit stride": (guarded(x, (256, 2)), True),
        "expanded columns": (x[:, :1].expand(24, 64), True),
        "expanded rows": (x[:1].expand(24, 64), False),
        "overlapping rows": (x.flatten().unfold(0, 64, 8)[:24], False),
        "every other row": (guarded(x, (128, 1)), False),
    }
    for name, (view, copied) in [*views.items()] * 2:
        assert (jitkern.plan(jitkern.gemm, view, w.T).workspace_bytes > 0) == copied, name
        assert_product(jitkern.gemm(view, w.T), view, w.T)
    assert_product(jitkern.gemm(x, guarded(w, offset=3).T), x, w.T)


@pytest.mark.parametrize("selection", FAMILIES[:2])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_any_output_view(device, monkeypatch, selection, dtype):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    a, b = operands(72, 136, 64, device=device)
    for strides, offset in [((1, 80), 0), ((136, 1), 1), ((137, 1), 0), ((300, 2), 0)]:
        out = poisoned(72, 136, dtype=dtype, device=device, strides=strides, offset=offset)
        assert_product(jitkern.gemm(a, b, out=out), a, b)
        assert_guards_intact(out)


def test_batch_dimensions(device):
    def r(*shape):
        return randn(*shape, device=device)

    w = r(24, 32).T
    for a, b, launches in [
        (r(2, 3, 5, 32), w, 1),
        (r(4, 1, 32), w, 1),
        (r(3, 9, 32)[:, :5], w, 1),
        (r(5, 32), r(3, 24, 32).mT, 1),
        (r(2, 3, 5, 32), r(2, 3, 24, 32).mT, 1),
        (r(2, 5, 3, 32).transpose(1, 2), r(2, 1, 24, 32).mT, 2),
        (r(2, 3, 5, 33)[..., 1:], r(24, 33)[:, 1:].T.expand(2, 3, 32, 24), 1),
        (r(0, 5, 32), w, 0),
    ]:
        plan = jitkern.plan(jitkern.gemm, a, b)
        assert len(plan.launches) == launches
        assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_gradients(device, activation):
    leaves = [randn(*shape, device=device, scale=0.3).requires_grad_() for shape in [(2, 9, 32), (24, 32), (24,)]]
    x, w, bias = wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    ACTIVATIONS[activation](x @ w.T + bias).sum().backward()
    x, w, bias = leaves
    jitkern.gemm(x, w.T, bias=bias, activation=activation).sum().backward()
    for leaf, reference in zip(leaves, wide, strict=True):
        assert_within(leaf.grad, reference.grad, 2**-7 * reference.grad.abs().max())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(576, 16, 7168), (1536, 256, 2048), (16, 7168, 16384), (4099, 4104, 4100), (512, 32768, 512), (77, 50257, 768)],
)
def test_large_shapes(device, m, n, k):
    a, b = operands(m, n, k, device=device)
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.gpu
def test_strides_past_32_bits(device):
    memory = torch.empty(3, 2**31 + 64, dtype=BF16, device=device)
    a, w, bias, out = memory[:, :64], memory[:, 64:128], memory[:, 128], memory[:, 136:139]
    memory[:, :136] = randn(3, 136, device=device)
    assert_product(jitkern.gemm(a, w.T, bias=bias, out=out), a, w.T, bias=bias)
    assert_product(jitkern.gemm(a.T, w[:, :8]), a.T, w[:, :8])
    square, out = randn(64, 64, device=device), memory[:, 192:256]
    assert_product(jitkern.gemm(a, square, out=out), a, square)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [65535, 65536])
def test_batches_past_the_grid_limit(device, batch):
    a, b = operands(2, 8, 8, device=device, batch=(batch,))
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.gpu
def test_no_memory_beyond_the_output_and_the_workspace(device):
    a, w = randn(1000, 1001, device=device), randn(512, 1001, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = jitkern.gemm(a, w.T)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before == out.nbytes + jitkern.plan(jitkern.gemm, a, w.T).workspace_bytes


@pytest.mark.parametrize(("m", "n", "strides"), [(64, 1, (1, 1)), (1, 64, (65, 1)), (1, 64, (1, 1)), (64, 1, (1, 3))])
def test_an_output_dimension_of_size_one_may_have_any_stride(device, m, n, strides):
    (a, b), out = operands(m, n, 32, device=device), poisoned(m, n, device=device, strides=strides)
    assert_product(jitkern.gemm(a, b, out=out), a, b)
    assert_guards_intact(out)
