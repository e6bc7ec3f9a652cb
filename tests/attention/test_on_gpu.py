"""What only a GPU can show: sizes past 32 bits, graphs, streams and races."""

import pytest
import torch

import jitkern
from tests.attention.oracle import assert_right, batched, check, offsets, packed
from tests.support import randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_sequences(device, dim, causal):
    check(*batched(device, 3, 2500, 2700, heads=16, kv_heads=4, dim=dim), causal=causal)


@pytest.mark.parametrize("count", [65535, 65536])
@pytest.mark.parametrize("axis", ["batch", "heads", "packed"])
def test_counts_past_a_grid_dimension(device, axis, count):
    q, k, v = batched(device, count, 1, 1)
    options = {}
    if axis == "heads":
        q, k, v = (x.transpose(0, 2) for x in (q, k, v))
    elif axis == "packed":
        q, k, v = q[:, 0], k[:, 0], v[:, 0]
        options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets([1] * count, device))
    assert torch.equal(jitkern.attention(q, k, v, causal=True, **options), v)


@pytest.mark.parametrize("axis", range(3))
def test_strides_past_32_bits(device, axis):
    strides = [2**12, 2**11, 2**10, 1]
    strides[axis] = 2**31 + 2**14
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=device)
    q, k, v, out = (memory.as_strided((2, 2, 2, 64), strides, 64 * index) for index in range(4))
    for tensor in q, k, v:
        tensor.copy_(randn(2, 2, 2, 64, device=device))
    check(q, k, v, out=out)


def test_a_graph_replays_with_other_lengths(device):
    (q, k, v), bounds = packed(device, [900, 3000, 100], heads=32, kv_heads=8, dim=128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitkern.attention(q, k, v, **bounds, causal=True, return_lse=True)
    jitkern.attention(*batched(device, 2, 4000, 4000, heads=32, kv_heads=8, dim=128), causal=True)
    torch.cuda.empty_cache()
    for lengths in [1500, 0, 2500], [1, 2, 700]:
        for edges in bounds.values():
            edges.copy_(offsets(lengths, device))
        graph.replay()
        assert_right(*result, q, k, v, **bounds, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_concurrent_streams_repeat_bit_for_bit(device, dim):
    tensors, bounds = packed(device, [700, 31, 0, 1100, 260] * 2, heads=32, kv_heads=8, dim=dim)
    first, _ = check(*tensors, **bounds, causal=True)
    streams = [torch.cuda.Stream() for _ in range(2)]
    differences = torch.zeros(2, dtype=torch.int64, device=device)
    torch.cuda.synchronize()
    for repeat in range(1000):
        with torch.cuda.stream(streams[repeat % 2]):
            differences[repeat % 2] += (jitkern.attention(*tensors, **bounds, causal=True) != first).any()
    torch.cuda.synchronize()
    assert not differences.any()


def test_overlapped_launches_see_the_results_before_them(device):
    start, k, v = batched(device, 4, 1024, 1024, heads=32, dim=128)

    def chain(pause):
        q = start
        for _ in range(30):
            q = jitkern.attention(q, k, v, causal=True, scale=1.0)
            pause()
        return q

    assert torch.equal(chain(torch.cuda.synchronize), chain(lambda: None))
