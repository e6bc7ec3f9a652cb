"""Empty work, garbage beside the data, extreme logits, odd layouts and bad offsets."""

import pytest
import torch

import jitkern
from jitkern.reference import attention as reference
from tests.attention.oracle import assert_right, batched, check, integers, packed
from tests.support import assert_guards_intact, assert_within, guarded, poisoned, randn


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [
        ([0, 40, 9], [0, 40, 9]),
        ([40, 0, 9], [3, 50, 0]),
        ([40, 9, 0], [0, 9, 70]),
        ([0, 0, 0], [5, 0, 2]),
        ([5, 0, 200], [0, 0, 0]),
        ([0, 0, 223], [0, 1, 445]),
    ],
)
def test_empty_sequences(device, q_lengths, k_lengths, causal):
    tensors, bounds = packed(device, q_lengths, k_lengths)
    check(*tensors, **bounds, causal=causal)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)])
def test_empty_tensors(device, shape):
    out, lse = check(*batched(device, *shape))
    assert not out.any() and (lse == -torch.inf).all()


def test_queries_before_the_first_key_give_zeros(device):
    out, lse = check(*batched(device, 1, 300, 20), causal=True)
    assert not out[:, :280].any() and (lse[..., :280] == -torch.inf).all() and lse[..., 280:].isfinite().all()


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_padding_may_hold_anything(device, dtype, garbage):
    q, k, v = batched(device, 3, 70, 300, heads=8, kv_heads=2, dim=32 if dtype == torch.float32 else 64, dtype=dtype)
    bounds = {"q_lengths": [70, 13, 0], "k_starts": [0, 131, 7], "k_lengths": [13, 290, 300]}
    options = {name: integers(values, device) for name, values in bounds.items()}
    clean = check(q, k, v, causal=True, **options)
    for entry, (q_length, start, k_length) in enumerate(zip(*bounds.values(), strict=True)):
        q[entry, q_length:] = garbage
        for tensor in k, v:
            tensor[entry, :start] = tensor[entry, k_length:] = garbage
    assert all(map(torch.equal, jitkern.attention(q, k, v, causal=True, return_lse=True, **options), clean))


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_neighbours_and_rows_outside_all_sequences_may_hold_anything(device, garbage):
    tensors = [x[0] for x in batched(device, 1, 400, 400, heads=8, kv_heads=2)]
    edges = integers([3, 20, 161, 200], device)
    clean, _ = check(*tensors, cu_seqlens_q=edges, cu_seqlens_k=edges)
    for tensor in tensors:
        tensor[:20] = tensor[161:] = garbage
    out = jitkern.attention(*tensors, cu_seqlens_q=edges, cu_seqlens_k=edges)
    assert torch.equal(out[20:161], clean[20:161])
    assert not out[:3].any() and not out[200:].any()


def test_nan_in_a_query_stays_in_its_row(device):
    q, k, v = batched(device, 1, 20, 300)
    q[0, 7, 0, 3] = torch.nan
    out, _ = check(q, k, v)
    assert out[0, 7].isnan().all() and out.isnan().sum() == 64


def exact_logits(device, logits, queries=40):
    """Inputs whose logits at scale 1 are these, times -1, 0, 1/2 or 1 by row."""
    q, k, v = batched(device, 1, queries, len(logits))
    q.zero_()[0, :, 0, 0] = torch.tensor([1, -1, 0.5, 0]).repeat(queries // 4)
    k.zero_()[0, :, 0, 0] = logits
    return q, k, v


@pytest.mark.parametrize("size", [1, 30, 1e3, 1e6, 1e10, 1e30])
@pytest.mark.parametrize("shape", ["random", "rising", "falling", "equal", "one_sign"])
def test_logits_of_any_size(device, shape, size):
    ramp = torch.linspace(-1, 1, 448)
    shapes = {"random": torch.randn(448), "rising": ramp, "falling": -ramp, "equal": ramp * 0 + 1, "one_sign": ramp - 3}
    out, _ = check(*exact_logits(device, shapes[shape] * size, queries=88), scale=1.0, causal=True)
    assert out.isfinite().all()


def test_large_logits_that_lie_close_together(device):
    q, k, v = exact_logits(device, torch.full((500,), 2.0**14))
    q[..., 1], k[..., 1] = 1, torch.linspace(20, 0, 500).round()[:, None]
    check(q, k, v, scale=1.0)


@pytest.mark.parametrize("scale", [0, -0.3, 1e-38, 1e20])
def test_unusual_scales(device, scale):
    check(*exact_logits(device, torch.randn(300)), scale=scale, causal=True)


def test_float16_weights_do_not_overflow(device):
    q, k, v = (x.half() for x in exact_logits(device, torch.linspace(24, 0, 640)))
    exact, _ = reference.attention(q.double(), k.double(), v.double(), scale=1.0)
    assert_within(jitkern.attention(q, k, v, scale=1.0), exact, 2e-3)


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "length first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: guarded(x, (40000, 400, 80, 1)),
    "misaligned": lambda x: guarded(x, offset=1),
    "odd strides": lambda x: guarded(x, (40001, 401, 67, 1)),
    "dim outermost": lambda x: x.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_cold_and_warm(device, layout):
    for _ in range(2):
        q, k, v = map(LAYOUTS[layout], batched(device, 2, 70, 90, heads=4, kv_heads=1))
        out = LAYOUTS[layout](torch.full_like(q, torch.nan))
        assert check(q, k, v, causal=True, out=out)[0] is out
        if out.storage_offset():
            assert_guards_intact(out)


@pytest.mark.parametrize("axis", range(4))
def test_expanded_inputs(device, axis):
    check(*[x.narrow(axis, 0, 1).expand_as(x) for x in batched(device, 2, 70, 90, heads=8, kv_heads=2)], causal=True)


def test_slices_of_a_fused_projection_are_not_copied(device, monkeypatch):
    q, k, v = randn(2, 100, 12, 64, device=device).split([8, 2, 2], 2)
    for name in ("new_empty", "new_zeros"):
        monkeypatch.setattr(torch.Tensor, name, None)
    result = jitkern.attention(q, k, v, causal=True, return_lse=True)
    monkeypatch.undo()
    assert_right(*result, q, k, v, causal=True)


def test_strided_offsets_and_sinks(device):
    tensors, bounds = packed(device, [30, 50], heads=2)
    strided = {name: tensor.repeat_interleave(2)[::2] for name, tensor in bounds.items()}
    check(*tensors, **strided, sinks=randn(4, dtype=torch.float32, device=device)[::2])


@pytest.mark.parametrize("edges", [[0, 90, 40, 100], [-5, 20, 2**31 - 1, 7], [500, 600, 700, 800], [100, 0, 100, 0]])
def test_bad_offsets_stay_inside_the_tensors(device, edges):
    q, k, v = (guarded(x[0]) for x in batched(device, 1, 100, 100))
    out, bad = poisoned(100, 1, 64, device=device), integers(edges, device)
    jitkern.attention(q, k, v, cu_seqlens_q=bad, cu_seqlens_k=bad, causal=True, out=out)
    assert_guards_intact(out)
    assert out.isfinite().all()


def test_bad_lengths_are_clamped(device):
    q, k, v = map(guarded, batched(device, 3, 40, 60))
    wild = integers([-(2**31), 2**31 - 1, 61], device)
    check(q, k, v, q_lengths=wild, k_lengths=wild, k_starts=integers([5, -9, 2**31 - 1], device), causal=True)


def test_a_callers_workspace_may_be_dirty_and_is_checked(device, use_sms):
    use_sms(1)
    q, k, v = batched(device, 6, 20, 20, heads=8)
    size = jitkern.plan(jitkern.attention, q, k, v, causal=True).workspace_bytes
    workspace = poisoned(size, dtype=torch.uint8, device=device)
    for _ in range(2):
        assert_right(jitkern.attention(q, k, v, causal=True, workspace=workspace), None, q, k, v, causal=True)
    assert_guards_intact(workspace)
    with pytest.raises(jitkern.JitkernError, match=f"workspace must hold {size} bytes"):
        jitkern.attention(q, k, v, causal=True, workspace=workspace[:-1])


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_a_workspace_inside_another_argument_is_refused(device, use_sms, name):
    use_sms(1)
    q, k, v = map(guarded, batched(device, 6, 20, 20, heads=8))
    tensors = {"q": q, "k": k, "v": v, "out": guarded(q)}
    with pytest.raises(jitkern.JitkernError, match=f"workspace must not share memory with {name}"):
        jitkern.attention(**tensors, causal=True, workspace=tensors[name])
