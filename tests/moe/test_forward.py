"""jitkern.moe, its routing and its weighted sum."""

import pytest
import torch

import jitkern
from jitkern import Fp8, JitkernError
from jitkern.moe.combine import combine
from jitkern.moe.routing import route
from jitkern.reference import moe as reference
from jitkern.reference.gemm import activate
from tests.gemm.support import BF16, F16, F32, exact
from tests.sass import clean_sass
from tests.support import assert_within, guarded, randn, rounding_bound


def block(tokens, hidden, width, experts, top, device, dtype=BF16, fp8=False):
    gate_up = randn(experts, 2 * width, hidden, dtype=dtype, device=device, scale=hidden**-0.5)
    down = randn(experts, hidden, width, dtype=dtype, device=device, scale=width**-0.5)
    gate_up, down = (jitkern.quantize(weight, (128, 128)).mT if fp8 else weight.mT for weight in (gate_up, down))
    weights, ids = torch.rand(tokens, experts).topk(top)
    return [
        guarded(randn(tokens, hidden, dtype=dtype, device=device)),
        gate_up,
        down,
        ids.to(device),
        weights.to(device),
    ]


def assert_moe(
    out, x, gate_up, down, ids, weights, activation="silu", gate="halves", gate_up_bias=None, down_bias=None
):
    """Against float64. The hidden values' roundings are independent, so their bound adds in squares."""
    fp8 = isinstance(gate_up, Fp8)
    inputs, expected = exact(jitkern.quantize(x) if fp8 else x), x.new_zeros(x.shape, dtype=torch.float64)
    variance, rounded = torch.zeros_like(expected), torch.zeros_like(expected)
    for expert in range(down.shape[0]):
        first, second = (
            exact(Fp8(w.values[expert], w.scales[expert], w.block) if fp8 else w[expert]) for w in (gate_up, down)
        )
        tokens, choices = torch.where(ids == expert)
        biases = [0 if bias is None else bias[expert].double() for bias in (gate_up_bias, down_bias)]
        hidden, weight = activate(inputs[tokens] @ first + biases[0], activation, gate), weights[tokens, choices, None]
        y = hidden @ second + biases[1]
        step = hidden * torch.finfo(torch.float8_e4m3fn if fp8 else x.dtype).eps / 2
        expected.index_add_(0, tokens, y * weight)
        variance.index_add_(0, tokens, step.square() @ second.square() * weight.double().square())
        rounded.index_add_(0, tokens, rounding_bound(y, x.dtype) * weight.abs())
    assert out.dtype == x.dtype and out.is_contiguous()
    assert_within(out, expected, 3.5 * variance.sqrt() + rounded + rounding_bound(expected, x.dtype))


@pytest.mark.parametrize(
    ("tokens", "top", "experts", "dtype"),
    [(1, 8, 128, torch.int64), (250, 8, 128, torch.int64), (4001, 3, 33, torch.int32), (700, 4, 3000, torch.int32)],
)
def test_routing_is_a_stable_sort(device, tokens, top, experts, dtype):
    ids = torch.randint(-2, experts + 2, (top, tokens), dtype=dtype)
    ids[0, ::3], ids[1, ::7] = 5, torch.iinfo(dtype).min + 5
    ids = guarded(ids.to(device)).T
    routing = route(ids, experts)
    for name, actual, expected in zip(routing._fields, routing, reference.route(ids.cpu(), experts), strict=True):
        assert torch.equal(actual.cpu(), expected), name
    known = routing.rows >= 0
    assert torch.equal(known, ((ids >= 0) & (ids < experts)).flatten())
    assert torch.equal(torch.bucketize(routing.rows[known], routing.offsets, right=True), ids.flatten()[known].long())


@pytest.mark.parametrize(("columns", "top", "weighted"), [(24, 11, True), (13, 2, False)])
def test_combining(device, columns, top, weighted):
    y, rows = randn(9 * top, columns, device=device), torch.randperm(9 * top).int().to(device)
    weights = randn(top, 9, dtype=F32, device=device).T
    y[rows[::4]], rows[::4] = torch.nan, -1
    weights[rows.view(9, top) < 0] = torch.nan
    weights = weights if weighted else None
    expected = reference.combine(y.double(), rows.view(9, top), weights)
    assert_within(combine(y, guarded(rows), weights, top), expected, rounding_bound(expected, BF16) + 1e-5)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("fp8", [False, True])
def test_any_routing(device, monkeypatch, kernels, fp8):
    if not kernels:
        monkeypatch.setenv("JITKERN_KERNEL", "moe=reference")
    x, gate_up, down, ids, weights = block(90, 256, 128, 12, 3, device, fp8=fp8)
    skipped = weights.where((ids >= 4) & (ids < 10), torch.nan)
    for arguments in (
        (x, gate_up, down, ids, weights),
        (x, gate_up, down, torch.full_like(ids, 7), weights),
        (x, gate_up, down, ids.where(ids < 10, 99).where(ids >= 4, -1), skipped),
        (x, gate_up, down, torch.full_like(ids, 12), weights),
    ):
        assert_moe(jitkern.moe(*arguments), *arguments)


def test_gpt_oss(device):
    x, gate_up, down, ids, weights = block(33, 72, 88, 4, 2, device)
    arguments = (x * 4, gate_up.contiguous(), down.contiguous(), ids.int(), weights.bfloat16())
    biases = {"gate_up_bias": randn(4, 176, device=device), "down_bias": randn(4, 72, device=device)}
    options = {"activation": "clamped_silu", "gate": "interleaved", **biases}
    assert_moe(jitkern.moe(*arguments, **options), *arguments, **options)


@pytest.mark.parametrize("fp8", [False, True])
def test_odd_sizes(device, fp8):
    x, *others = block(5, 37, 19, 3, 2, device, F16, fp8)
    x = x.T.contiguous().T
    assert_moe(jitkern.moe(x, *others, activation="gelu"), x, *others, activation="gelu")


def test_empty_work(device):
    x, gate_up, down, ids, weights = block(4, 16, 8, 3, 2, device)
    assert jitkern.moe(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 16)
    for arguments in (
        (gate_up, down, ids[:, :0], weights[:, :0]),
        (gate_up[:0], down[:0], ids, weights),
        (gate_up[..., :0], down[:, :0], ids, weights),
    ):
        assert torch.equal(jitkern.moe(x, *arguments), torch.zeros_like(x))


def test_refusals():
    x, gate_up, down, ids, weights = block(4, 16, 24, 3, 2, "cpu")
    for message, arguments in {
        r"got \[3, 48, 16\] and \[3, 16, 24\]; .* weight.mT": (x, gate_up.mT, down.mT, ids, weights),
        r"x must be \[tokens, hidden\]": (x[None], gate_up, down, ids, weights),
        "expert_ids must be torch.int32 or torch.int64": (x, gate_up, down, weights, ids),
        r"expert_weights must have shape \[4, 2\]": (x, gate_up, down, ids, weights[:, :1]),
        "down must be torch.bfloat16": (x, gate_up, down.half(), ids, weights),
        "gate_up's scales must span 128": (x, *map(jitkern.quantize, (gate_up, down)), ids, weights),
        "both be Fp8": (x, jitkern.quantize(gate_up, (128, 128)), down, ids, weights),
    }.items():
        with pytest.raises(JitkernError, match=message):
            jitkern.moe(*arguments)
    with pytest.raises(JitkernError, match="gate must be one of halves, interleaved, got None"):
        jitkern.moe(x, gate_up, down, ids, weights, gate=None)


@pytest.mark.parametrize("fp8", [False, True])
def test_machine_code(fp8, tmp_path):
    x, gate_up, down = (
        torch.empty(shape, dtype=BF16, device="meta") for shape in ((8192, 2048), (128, 1536, 2048), (128, 2048, 768))
    )
    gate_up, down = (jitkern.quantize(weight, (128, 128)).mT if fp8 else weight.mT for weight in (gate_up, down))
    plan = jitkern.plan(jitkern.moe, x, gate_up, down, x[:, :8].long(), x[:, :8])
    assert len(plan.kernels) == 6 + fp8
    assert plan.workspace_bytes < 1.02 * 8192 * 8 * (2048 + 768) * 2
    for kernel in plan.kernels:
        clean_sass(kernel, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 37, 700, 5000])
def test_a_real_block_in_a_graph(device, tokens, fp8):
    arguments = block(tokens, 2048, 768, 128, 8, device, fp8=fp8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = jitkern.moe(*arguments)
    for _ in range(2):
        graph.replay()
        assert_moe(out, *arguments)
        assert torch.equal(out, jitkern.moe(*arguments))
        arguments[3].square_().floor_divide_(128)  # skewed, with repeats for one token
