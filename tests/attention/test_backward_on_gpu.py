"""What only a GPU can show of the backward: blocks that take turns, sizes past 32 bits, graphs and streams."""

from itertools import accumulate, pairwise

import pytest
import torch

import jitkern
from tests.attention.backward_oracle import FOUNDING_LENGTHS, assert_gradients, check_backward
from tests.attention.oracle import batched, offsets, packed
from tests.support import assert_guards_intact, assert_within, poisoned, randn

pytestmark = pytest.mark.gpu


def with_forward(q, k, v, **options):
    """The positional arguments of attention_backward."""
    out, lse = jitkern.attention(q, k, v, return_lse=True, **options)
    return torch.randn_like(out), q, k, v, out, lse


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_sequences(device, dim, causal):
    check_backward(*batched(device, 2, 2100, 2300, heads=8, kv_heads=2, dim=dim), causal=causal)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True), (256, True)])
def test_one_kv_head_is_split_and_repeats_bit_for_bit(device, dim, causal, is_packed):
    shape = {"heads": 8, "kv_heads": 1, "dim": dim}
    lengths = [1500, 40, 0, 700]
    tensors, bounds = packed(device, lengths, **shape) if is_packed else (batched(device, 1, 2000, 2000, **shape), {})
    options = {**bounds, "causal": causal, "deterministic": True}
    arguments = with_forward(*tensors, **options)
    assert jitkern.plan(jitkern.attention_backward, *arguments, **options).config.splits > 1
    first = jitkern.attention_backward(*arguments, **options)
    assert_gradients(first, *arguments[:4], **bounds, causal=causal)
    for _ in range(100):
        assert all(map(torch.equal, jitkern.attention_backward(*arguments, **options), first))


def test_the_packed_batch_whose_padded_workspace_passed_32_bits(device):
    tensors, bounds = packed(device, FOUNDING_LENGTHS, heads=128, dim=128, dtype=torch.float16)
    arguments = with_forward(*tensors, **bounds)
    size = jitkern.plan(jitkern.attention_backward, *arguments, **bounds).workspace_bytes
    assert size <= 1.35e9
    workspace = poisoned(size, dtype=torch.uint8, device=device)
    gradients = jitkern.attention_backward(*arguments, **bounds, workspace=workspace)
    assert all(gradient.isfinite().all() for gradient in gradients)
    for begin, end in pairwise([0, *accumulate(FOUNDING_LENGTHS)]):
        sample = [tensor[None, begin:end, ::127] for tensor in (*gradients, *arguments[:4])]
        assert_gradients(sample[:3], *sample[3:])
    assert_guards_intact(workspace)


@pytest.mark.parametrize(("dim", "batch"), [(128, 4100), (256, 2050)])
def test_a_workspace_past_32_bits(device, dim, batch):
    q, k, v = (tensor.expand(batch, -1, -1, -1) for tensor in batched(device, 1, 128, 130, 16, 4, dim))
    dout, *_, out, lse = with_forward(q[:1], k[:1], v[:1])
    arguments = dout.expand_as(q), q, k, v, out.expand_as(q), lse.expand(batch, -1, -1)
    assert jitkern.plan(jitkern.attention_backward, *arguments).workspace_bytes > 2**32
    gradients = jitkern.attention_backward(*arguments, deterministic=True)
    assert_gradients([gradient[-1:] for gradient in gradients], dout, q[:1], k[:1], v[:1])
    assert all(torch.equal(gradient[1:], gradient[:-1]) for gradient in gradients)


@pytest.mark.parametrize(("count", "heads", "is_packed"), [(8300, 16, False), (65536, 1, True), (1, 65536, False)])
def test_many_sequences_or_heads_of_one_token(device, count, heads, is_packed):
    q, k, v = batched(device, count, 1, 1, heads, dim=128)
    options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets([1] * count, device)) if is_packed else {}
    arguments = with_forward(*[tensor[:, 0] if is_packed else tensor for tensor in (q, k, v)], **options)
    dq, dk, dv = jitkern.attention_backward(*arguments, **options)
    assert torch.equal(dv, arguments[0])
    for gradient in dq, dk:
        assert_within(gradient, torch.zeros_like(gradient, dtype=torch.float64), 1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_strides_past_32_bits(device, axis):
    strides = [2**12, 2**11, 2**10, 1]
    strides[axis] = 2**31 + 2**14
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=device)
    dout, q, k, v, out = (memory.as_strided((2, 2, 2, 128), strides, 128 * index) for index in range(5))
    for tensor in dout, q, k, v:
        tensor.copy_(randn(2, 2, 2, 128, device=device))
    _, lse = jitkern.attention(q, k, v, out=out, return_lse=True)
    assert_gradients(jitkern.attention_backward(dout, q, k, v, out, lse), dout, q, k, v)


@pytest.mark.parametrize(("dim", "sms"), [(64, 132), (128, 132), (128, 5), (256, 131)])
def test_deterministic_streams_that_compete_for_sms_repeat_bit_for_bit(device, use_sms, dim, sms):
    use_sms(sms)
    tensors, bounds = packed(device, [700, 31, 0, 1100, 260], heads=16, kv_heads=4, dim=dim)
    options = {**bounds, "causal": dim != 64}
    arguments = with_forward(*tensors, **options)
    first = jitkern.attention_backward(*arguments, **options, deterministic=True)
    assert_gradients(first, *arguments[:4], **options)
    streams = [torch.cuda.Stream() for _ in range(2)]
    differences = torch.zeros(2, dtype=torch.int64, device=device)
    torch.cuda.synchronize()
    for repeat in range(1000):
        with torch.cuda.stream(streams[repeat % 2]):
            again = jitkern.attention_backward(*arguments, **options, deterministic=True)
            differences[repeat % 2] += sum((x != y).any() for x, y in zip(again, first, strict=True))
    torch.cuda.synchronize()
    assert not differences.any()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_additions_in_any_order_lose_no_share_of_dq(device, dim):
    arguments = with_forward(*batched(device, 2, 1500, 1500, heads=16, kv_heads=4, dim=dim))
    dq, *others = jitkern.attention_backward(*arguments, deterministic=True)
    for _ in range(200):
        again, *same = jitkern.attention_backward(*arguments)
        assert ((again - dq).abs() <= dq.abs() * 2**-7 + 1e-6).all() and all(map(torch.equal, same, others))


def test_a_graph_of_both_passes_replays_with_other_lengths(device):
    tensors, bounds = packed(device, [900, 1500, 100], heads=8, kv_heads=2, dim=128)
    leaves, dout = [tensor.requires_grad_() for tensor in tensors], torch.randn_like(tensors[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = torch.autograd.grad(jitkern.attention(*leaves, **bounds, causal=True), leaves, dout)
    torch.cuda.empty_cache()
    for lengths in [1000, 0, 1500], [1, 2, 700]:
        for edges in bounds.values():
            edges.copy_(offsets(lengths, device))
        graph.replay()
        assert_gradients(gradients, dout, *leaves, **bounds, causal=True)
