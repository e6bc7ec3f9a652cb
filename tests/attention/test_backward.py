"""attention_backward against float64, on every kind of input."""

import random
from importlib import import_module

import pytest
import torch

import jitkern
from jitkern.attention.backward_order import _ORDERS
from tests.attention.backward_oracle import assert_gradients, check_backward, plan_for, rounded_forward
from tests.attention.oracle import batched, check, integers, offsets, packed
from tests.support import assert_within, guarded, poisoned, randn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# Between them these reach each kernel's paths. Most tests use them, since every other shape costs a compilation.
NARROW = {"heads": 4, "kv_heads": 1, "dim": 128}
SMALL = {"heads": 1, "dim": 64}
WIDE = {"heads": 2, "kv_heads": 1, "dim": 192, "v_dim": 128}
each_kernel = pytest.mark.parametrize("shape", [NARROW, SMALL, WIDE], ids=["narrow", "small", "wide"])


@each_kernel
@pytest.mark.parametrize("deterministic", [False, True])
def test_tiles_with_one_two_and_three_blocks_of_keys(device, shape, deterministic):
    check_backward(*batched(device, 1, 270, 270, **shape), causal=True, deterministic=deterministic)


@each_kernel
def test_packed_with_empty_sequences_and_rows_outside_all(device, shape):
    tensors, bounds = packed(device, [0, 0, 70, 5, 17, 1, 0], [0, 1, 129, 0, 3, 200, 0], spare=9, **shape)
    check_backward(*tensors, **{name: edges + 4 for name, edges in bounds.items()}, causal=True, with_dlse=True)


@pytest.mark.parametrize(
    "shape",
    [
        {"dim": 256},
        {"dim": 192, "dtype": F16},
        {"dim": 72, "heads": 6, "kv_heads": 2, "dtype": F16},
        {"dim": 20, "v_dim": 99, "heads": 32, "kv_heads": 1},
        {"dim": 256, "dtype": F32},
        {"dim": 30, "v_dim": 70, "heads": 2, "kv_heads": 1, "dtype": F32},
    ],
    ids=str,
)
def test_head_dims_and_types(device, shape):
    check_backward(*batched(device, 2, 70 // shape.get("heads", 1) + 1, 140, **shape))


@pytest.mark.parametrize("shape", [SMALL, {"dim": 32, "dtype": F32}], ids=str)
def test_softcap_with_sinks_and_a_gradient_for_the_lse(device, shape):
    q, k, v = batched(device, 2, 70, 60, **shape)
    options = {"sinks": randn(1, device=device), "q_lengths": integers([70, 33], device)}
    check_backward(q, k, v, with_dlse=True, causal=True, softcap=1.5, **options)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scales_that_are_not_positive(device, scale):
    check_backward(*batched(device, 1, 40, 50), causal=True, scale=scale)


@each_kernel
def test_random_masks_and_bounds(device, monkeypatch, pytestconfig, shape):
    draw = random.Random(f"{pytestconfig.option.seed}{shape}")
    for _ in range(60 if device.type == "cuda" else 6):
        q_length, k_length = draw.randint(1, 260 // shape["heads"]), draw.randint(1, 300)
        side = [None, 0, draw.randint(1, 140)]
        options = {
            "window": (draw.choice(side), draw.choice(side)),
            "q_offset": draw.choice([None, draw.randint(-40, 200)]),
            "deterministic": draw.random() < 0.5,
        }
        for name, most in ("q_lengths", q_length), ("k_lengths", k_length), ("k_starts", k_length // 3):
            if draw.random() < 0.4:
                options[name] = integers([draw.randint(0, most) for _ in range(2)], device)
        monkeypatch.setenv("JITKERN_KERNEL", f"attention_backward.splits={draw.choice([1, 2, 5])}")
        if draw.random() < 0.5:
            check_backward(*batched(device, 2, q_length, k_length, **shape), **options)
        else:
            tensors, bounds = packed(device, [q_length, q_length // 2], [k_length // 2, k_length], **shape)
            check_backward(*tensors, **bounds, **options)


@pytest.mark.parametrize("shape", [SMALL, WIDE], ids=["small", "wide"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_groups_that_go_in_reverse(device, monkeypatch, use_sms, shape, is_packed):
    for key in _ORDERS:
        monkeypatch.setitem(_ORDERS, key, (6, 1, True))
    use_sms(1)
    shape = shape | {"heads": 4 * shape["heads"], "kv_heads": 4}
    tensors, bounds = packed(device, [70], [270], **shape) if is_packed else (batched(device, 1, 70, 270, **shape), {})
    check_backward(*tensors, **bounds, causal=True, deterministic=is_packed)


def test_more_sequences_than_one_search_or_one_sort_takes(device):
    lengths = [0] * 990 + [1] * 60
    lengths[1], lengths[300], lengths[1023], lengths[1040] = 3, 130, 20, 140
    tensors, bounds = packed(device, lengths)
    check_backward(*tensors, **bounds, causal=True)


@pytest.mark.parametrize("most_shares", [5, 1])
def test_long_packed_sequences_are_split_while_the_shares_last(device, monkeypatch, use_sms, most_shares):
    monkeypatch.setattr(import_module("jitkern.attention.backward_order"), "MOST_SHARES", most_shares)
    use_sms(8)
    tensors, bounds = packed(device, [9, 261 + most_shares, 250], **NARROW)
    check_backward(*tensors, **bounds, causal=True, deterministic=True)


@pytest.mark.parametrize("shape", [NARROW, SMALL], ids=["narrow", "small"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_many_splits_are_joined_by_a_launch_of_their_own(device, monkeypatch, use_sms, shape, is_packed):
    """The first entry of the batch leaves shares unwritten, and the last packed sequence is not split."""
    monkeypatch.setenv("JITKERN_KERNEL", "attention_backward.splits=6")
    use_sms(24)
    if is_packed:
        tensors, options = packed(device, [1300 // shape["heads"], 0, 9], [203, 5, 70], **shape)
    else:
        tensors, options = batched(device, 2, 150, 203, **shape), {"k_lengths": integers([77, 203], device)}
    plan = plan_for(*tensors, **options)
    assert plan.kernels[-1].name == "attention_backward_join"
    check_backward(*tensors, **options, workspace=poisoned(plan.workspace_bytes, dtype=torch.uint8, device=device))


@pytest.mark.parametrize("shape", [NARROW, SMALL], ids=["narrow", "small"])
@pytest.mark.parametrize("q_offset", [-1, 0, 1])
def test_steps_that_see_half_a_block_or_one_key_more(device, shape, q_offset):
    tensors, bounds = packed(device, [64, 65, 128, 192, 193], **shape)
    check_backward(*tensors, **bounds, causal=True, q_offset=q_offset)
    check_backward(*tensors, **bounds, causal=True, q_offset=q_offset - 64)


@pytest.mark.parametrize("count", [70, 256, 257])
def test_classes_hold_every_block_of_many_sequences(device, use_sms, count):
    use_sms(4)
    lengths = [index % 5 // 3 for index in range(count)]
    lengths[2], lengths[40], lengths[-1] = 140, 390, 30
    tensors, bounds = packed(device, lengths)
    check_backward(*tensors, **bounds, causal=True)


@pytest.mark.parametrize("splits", [1, 2])
def test_blocks_after_the_first_wave_walk_upward(device, monkeypatch, use_sms, splits):
    monkeypatch.setenv("JITKERN_KERNEL", f"attention_backward.splits={splits}")
    use_sms(3 * splits)
    q, k, v = batched(device, 1, 300, 1030, **NARROW)
    assert plan_for(q, k, v, causal=True).launches[1].records[-3].upward
    check_backward(q, k, v, causal=True)


@each_kernel
@pytest.mark.parametrize("splits", [2, 6])
def test_only_the_last_wave_of_an_even_batch_is_split(device, monkeypatch, use_sms, shape, splits):
    monkeypatch.setenv("JITKERN_KERNEL", f"attention_backward.splits={splits}")
    use_sms(4)
    check_backward(*batched(device, 3, 160 // shape["heads"], 130, **shape))


@each_kernel
def test_nan_in_rows_without_gradients_changes_nothing(device, shape):
    """Padding, queries that see no key, and keys that no query sees."""
    q, k, v = batched(device, 2, 40, 200, **shape)
    bounds = {"q_lengths": [40, 21], "k_starts": [0, 45], "k_lengths": [30, 190]}
    options = {name: integers(values, device) for name, values in bounds.items()} | {"window": (130, 0)}
    out, lse = rounded_forward(q, k, v, **options)
    dout = randn(*out.shape, device=device)
    dirty = [guarded(tensor) for tensor in (dout, q, k, v, out)]
    for tensor in dirty[0], dirty[1], dirty[4]:
        tensor[0, :10] = tensor[1, 21:] = torch.nan
    for tensor in dirty[2:4]:
        tensor[0, 30:] = tensor[1, :45] = tensor[1, 190:] = torch.nan
    assert_gradients(jitkern.attention_backward(*dirty, lse, **options), dout, q, k, v, **options)


@pytest.mark.parametrize("size", [1e4, 1e30])
def test_huge_logits_give_all_the_weight_to_the_top_key(device, size):
    q, k, v = batched(device, 1, 50, 140)
    k[..., 0], q[..., 0] = 0, 64 * torch.tensor([1, -1], device=device).repeat(25)[:, None]
    k[0, 7, 0, 0], k[0, 133, 0, 0] = 8, -8
    out, lse = jitkern.attention(q, k, v, scale=size, return_lse=True)
    dout = randn(*out.shape, device=device)
    dq, dk, dv = jitkern.attention_backward(dout, q, k, v, out, lse, scale=size)
    expected = torch.zeros_like(v, dtype=torch.float64)
    expected[0, 7], expected[0, 133] = dout[0, ::2].double().sum(0), dout[0, 1::2].double().sum(0)
    assert_within(dv, expected, expected.abs() * 2**-8 + 1e-5 * (expected != 0))
    assert dq.isfinite().all() and dk.isfinite().all()


def test_very_negative_logits_beside_keys_past_the_end(device):
    q, k, v = batched(device, 1, 88, 130)
    q[..., 0], k[..., 0] = 32, -32
    check_backward(q, k, v, causal=True)


@pytest.mark.parametrize("layout", ["expanded", "heads first", "misaligned", "columns apart", "one value"])
def test_any_strides_for_dout(device, layout):
    q, k, v = batched(device, 2, 20, 30, **NARROW)
    dout = randn(*q.shape, device=device)
    dout = {
        "expanded": dout[:1, :1].expand_as(q),
        "heads first": dout.transpose(1, 2).contiguous().transpose(1, 2),
        "misaligned": guarded(dout, offset=1),
        "columns apart": dout.mT.contiguous().mT,
        "one value": dout[:1, :1, :1, :1].expand_as(q),
    }[layout]
    check_backward(q, k, v, dout)


def test_slices_of_one_tensor_and_a_transposed_lse(device):
    q, k, v = randn(2, 30, 6, 128, device=device).split([4, 1, 1], 2)
    out, lse = rounded_forward(q, k, v)
    dout, dlse = randn(*q.shape, device=device), randn(2, 30, 4, dtype=F32, device=device).mT
    gradients = jitkern.attention_backward(dout, q, k, v, out, lse.mT.contiguous().mT, dlse=dlse)
    assert_gradients(gradients, dout, q, k, v, dlse)


@pytest.mark.parametrize(("batch", "q_length", "k_length"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_tensors(device, batch, q_length, k_length):
    q, k, v = batched(device, batch, q_length, k_length)
    sinks = randn(1, dtype=F32, device=device)
    out, lse = rounded_forward(q, k, v, sinks=sinks)
    *gradients, dsinks = jitkern.attention_backward(q, q, k, v, out, lse, sinks=sinks, dlse=torch.ones_like(lse))
    for gradient, tensor in zip(gradients, (q, k, v), strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))
    assert dsinks.item() == batch * q_length


@pytest.mark.parametrize("edges", [[0, 140, 0, 140], [-5, 900, 20, 2**31 - 1]])
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_offsets_neither_hang_nor_stray(device, monkeypatch, edges, deterministic):
    (q, k, v), _ = packed(device, [140])
    options = {"cu_seqlens_q": integers(edges, device), "cu_seqlens_k": offsets([130, 5, 5], device)}
    arguments = (q, q, k, v, q, torch.zeros(1, 140, device=device))
    for keys in options["cu_seqlens_k"], options["cu_seqlens_q"]:
        jitkern.attention_backward(*arguments, **options | {"cu_seqlens_k": keys}, deterministic=deterministic)
    check_backward(q[None], k[None], v[None])
    monkeypatch.setenv("JITKERN_CHECK", "1")
    with pytest.raises(jitkern.JitkernError, match="cu_seqlens_q"):
        jitkern.attention_backward(*arguments, **options)


def test_the_gradients_of_disjoint_keys_add_up_given_the_merged_result(device):
    q, k, v = batched(device, 1, 30, 80)
    out, lse = rounded_forward(q, k, v)
    dout = randn(*out.shape, device=device)
    whole = jitkern.attention_backward(dout, q, k, v, out, lse)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    dq, dk, dv = zip(*[jitkern.attention_backward(dout, q, *half, out, lse) for half in halves], strict=True)
    assert torch.equal(torch.cat(dk, 1), whole[1]) and torch.equal(torch.cat(dv, 1), whole[2])
    assert_within(whole[0], dq[0].double() + dq[1].double(), (dq[0].abs() + dq[1].abs()).double() * 2**-7 + 1e-6)


def test_the_wide_kernel_also_serves_narrow_heads(device, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "attention_backward=wide,attention_backward.block_n=48")
    check_backward(*batched(device, 1, 65, 97), causal=True)


def test_the_cpu_path():
    tensors, bounds = packed("cpu", [9, 0, 14], [4, 3, 20], spare=2, heads=4, kv_heads=2, dim=8, dtype=F32)
    check_backward(*tensors, **bounds, with_dlse=True, causal=True, softcap=2.0, sinks=randn(4, dtype=F32))
    check_backward(*batched("cpu", 2, 9, 14, dim=8), window=(3, 1))


@pytest.mark.parametrize("dim", [32, pytest.param(256, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("softcap", [8, 1e4, 1e30])
def test_float32_keeps_its_precision_under_a_large_cap(device, softcap, dim):
    tensors = batched(device, 1, 70, 60, dim=dim, dtype=F32)
    check(*tensors, softcap=softcap)
    check_backward(*tensors, softcap=softcap)


@each_kernel
def test_splits_are_rounded_once(device, monkeypatch, shape):
    """Summing in another order changes a rounded result only where it lies next to a tie."""
    q, k, v = batched(device, 1, 600 // shape["heads"], 130, **shape)
    results = []
    for splits in 1, 4, 8:
        monkeypatch.setenv("JITKERN_KERNEL", f"attention_backward.splits={splits}")
        results.append(check_backward(q, k, v, q[..., : v.shape[-1]])[1:])
    for whole, *others in zip(*results, strict=True):
        assert all((whole != split).float().mean() < 0.01 for split in others)
