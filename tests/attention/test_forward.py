"""The forward kernel against float64: shapes, masks and packings."""

import random

import pytest
import torch

import jitkern
from jitkern.reference import attention as reference
from tests.attention.oracle import batched, check, integers, offsets, packed
from tests.support import assert_guards_intact, assert_within, poisoned, randn


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 300), (64, 64), (127, 129), (128, 128), (193, 255), (300, 257)])
def test_lengths_around_the_tiles(device, use_sms, lengths, causal):
    use_sms(2)
    check(*batched(device, 2, *lengths, heads=2), causal=causal)


@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (72, 72), (192, 128), (256, 256), (1, 1), (20, 141)])
def test_head_dims(device, use_sms, dim, v_dim):
    use_sms(1)
    check(*batched(device, 1, 150, 270, heads=2, dim=dim, v_dim=v_dim), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_dim(device, dim):
    dtype = torch.float16 if dim % 16 else torch.bfloat16
    check(*batched(device, 3, 700, 900, heads=4, kv_heads=2, dim=dim, dtype=dtype), causal=dim % 3 == 0)


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (7, 1), (24, 2), (128, 1)])
def test_grouped_queries(device, heads, kv_heads):
    check(*batched(device, 2, 37 if heads < 100 else 3, 140, heads, kv_heads), causal=True)


@pytest.mark.parametrize("q_offset", [None, 0, 5, -40, 1000, -(10**30), 10**30])
@pytest.mark.parametrize("window", [None, (0, 0), (17, -1), (None, 3), (150, 20), (10**20, 10**20)])
def test_windows_and_offsets(device, window, q_offset):
    q, k, v = batched(device, 1, 200, 330)
    check(q, k, v, window=window, q_offset=q_offset, causal=window is None)


def test_keys_outside_every_window_are_not_read(device):
    q, k, v = batched(device, 1, 40, 900)
    expected = check(q, k, v, window=(100, 7), q_offset=500)
    for tensor in k, v:
        tensor[:, :400] = tensor[:, 547:] = torch.nan
    assert torch.equal(jitkern.attention(q, k, v, window=(100, 7), q_offset=500), expected[0])


@pytest.mark.parametrize(("softcap", "scale"), [(50, None), (2, 1.0), (3, -0.5)])
def test_softcap(device, softcap, scale):
    check(*batched(device, 1, 100, 300), softcap=softcap, scale=scale, causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks(device, dtype):
    sinks = torch.tensor([0.5, -3, 6, -torch.inf, 200, -200, 0, 1], dtype=dtype, device=device)
    q, k, v = batched(device, 2, 50, 30, heads=8, kv_heads=2)
    check(q, k, v, sinks=sinks, causal=True, q_lengths=integers([50, 41], device))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(device, use_sms, causal):
    use_sms(3)
    tensors, bounds = packed(device, [70, 1, 200, 33, 129], [90, 300, 200, 5, 128], heads=8, kv_heads=2)
    check(*tensors, **bounds, causal=causal)


@pytest.mark.parametrize("count", [30, 31, 32, 70])
def test_many_packed_sequences(device, count):
    lengths = [random.choice([0, 0, 1, 3, 20]) for _ in range(count - 1)] + [2]
    tensors, bounds = packed(device, lengths, spare=3)
    check(*tensors, **bounds, causal=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_of_options(device, use_sms, seed):
    draw = random.Random(seed)
    use_sms(draw.choice([1, 2, 5, 114, 131]))
    count, shape = draw.randint(1, 4), {"heads": 4, "kv_heads": draw.choice([1, 4])}
    options = {"causal": draw.random() < 0.5, "q_offset": draw.choice([None, None, draw.randint(-50, 200)])}
    if shape["kv_heads"] == 4:
        options["window"] = draw.choice([None, (draw.randint(0, 200), draw.randint(-1, 50))])
    if seed % 2:
        tensors, bounds = packed(device, *[[draw.randint(0, 260) for _ in range(count)] for _ in "qk"], **shape)
    else:
        tensors, bounds = batched(device, count, draw.randint(1, 260), draw.randint(1, 400), **shape), {}
    for name in draw.sample(["q_lengths", "k_lengths", "k_starts"], draw.randint(0, 3)):
        bounds[name] = integers([draw.randint(0, 80 if name == "k_starts" else 400) for _ in range(count)], device)
    check(*tensors, **bounds, **options)


@pytest.mark.parametrize("lengths", [(64, 64), (50, 77), (130, 200)])
def test_float32_causal_at_an_offset(device, lengths):
    q, k, v = (
        randn(2, heads, length, 32, dtype=torch.float32, device=device).transpose(1, 2)
        for heads, length in ((8, lengths[0]), (2, lengths[1]), (2, lengths[1]))
    )
    out, _ = check(q, k, v, causal=True, q_offset=5)
    exact, _ = reference.attention(q.double(), k.double(), v.double(), causal=True, q_offset=5)
    assert_within(out, exact, 1e-4)


@pytest.mark.parametrize(("dim", "options"), [(256, {}), (77, {"softcap": 30.0, "window": (50, 0)})])
def test_float32_is_within_1e_4(device, dim, options):
    q, k, v = batched(device, 1, 90, 150, heads=2, dim=dim, dtype=torch.float32)
    exact, _ = reference.attention(q.double(), k.double(), v.double(), **options)
    assert_within(check(q, k, v, **options)[0], exact, 1e-4)


def test_all_192_columns_are_written(device):
    tensors, bounds = packed(device, [3], [7], heads=16, dim=192, dtype=torch.float16)
    out = poisoned(3, 16, 192, dtype=torch.float16, device=device)
    check(*tensors, **bounds, causal=True, scale=0.1147213876247406, out=out)
    assert_guards_intact(out)


@pytest.mark.parametrize("scale", [0.125, 1.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_error_is_at_most_twice_that_of_plain_torch(device, dtype, scale):
    q, k, v = batched(device, 1, 128, 400, heads=2, dtype=dtype)
    exact, _ = reference.attention(q.double(), k.double(), v.double(), scale=scale)
    plain = torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).softmax(-1), v)
    assert_within(jitkern.attention(q, k, v, scale=scale), exact, 2 * (plain - exact).abs().max())


def test_a_sequence_gives_the_same_bits_wherever_it_is_packed(device, use_sms, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "attention.block_n=64")
    (q, k, v), bounds = packed(device, [100, 150, 40], heads=8, kv_heads=2)
    together = jitkern.attention(q, k, v, **bounds, causal=True)
    use_sms(1)
    alone = offsets([150], device)
    apart = jitkern.attention(q[100:250], k[100:250], v[100:250], cu_seqlens_q=alone, cu_seqlens_k=alone, causal=True)
    assert torch.equal(together[100:250], apart)
