"""What each of two ranks runs: `python -m tests.operators.ranks RANK FILE`."""

import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import jitkern
from tests.operators.cases import ints, outcome, tensors_in
from tests.support import randn

WHOLE = None


def check(mesh, function, arguments, dims, expected=None):
    """Like the call on whole tensors. Given the `expected` placement, the forward pass also sends nothing."""
    placements = [[Replicate() if dim is WHOLE else Shard(dim)] for dim in dims]
    split = [
        distribute_tensor(x, mesh, each, src_data_rank=None) for x, each in zip(arguments, placements, strict=True)
    ]
    for tensor in (*arguments, *split):
        tensor.requires_grad_(tensor.is_floating_point())
    if expected is not None:
        with CommDebugMode() as communication:
            assert tensors_in(function(*split))[0].placements == (expected,)
        assert communication.get_total_counts() == 0
    actual = outcome(lambda *given: [x.full_tensor() for x in tensors_in(function(*given))], split)
    wanted = outcome(function, arguments)
    pairs = zip([*actual[0], *[x.full_tensor() for x in actual[2]]], [*tensors_in(wanted[0]), *wanted[2]], strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=2**-6, atol=2**-6 * theirs.abs().max().item())


def check_gemm(check):
    def linear(a, w, bias, **options):
        return jitkern.gemm(a, w.T, bias=bias, **options)

    def operands(n=24):
        return [randn(4, 5, 32), randn(n, 32), randn(n, scale=10)]

    activated, interleaved, halves = (
        partial(linear, activation="silu", gate=x) for x in (None, "interleaved", "halves")
    )
    check(linear, operands(), (0, WHOLE, WHOLE), Shard(0))
    check(linear, operands(7), (WHOLE, 0, 0), Shard(2))
    check(linear, operands(), (2, 1, WHOLE), Partial())
    check(activated, operands(), (2, 1, WHOLE))  # just after the same call, whose sum may stay partial
    check(interleaved, operands(), (WHOLE, 0, 0), Shard(2))
    check(interleaved, operands(6), (WHOLE, 0, 0))  # an even split would part a gate from its column
    check(halves, operands(), (WHOLE, 0, 0))
    check(jitkern.gemm, [randn(2, 1, 5, 32), randn(4, 32, 8)], (WHOLE, 0), Shard(1))


def check_attention(check):
    def padded(q, k, v, sinks, lengths):
        return jitkern.attention(q, k, v, sinks=sinks, k_lengths=lengths, causal=True, return_lse=True)

    def packed(q, k, v, offsets):
        return jitkern.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)

    def operands(kv_heads):
        q, k, v = (randn(2, 6, heads, 16) for heads in (2 * kv_heads, kv_heads, kv_heads))
        return [q, k, v, randn(2 * kv_heads), ints(6, 4)]

    check(padded, operands(2), (2, 2, 2, 0, WHOLE), Shard(2))
    check(padded, operands(2), (0, 0, 0, WHOLE, 0), Shard(0))
    check(padded, operands(3), (2, 2, 2, 0, WHOLE))  # an even split would part queries from their keys
    check(padded, operands(2), (1, 1, 1, WHOLE, WHOLE))
    check(packed, [*[randn(7, 2, 16) for _ in range(3)], ints(0, 2, 7)], (1, 1, 1, WHOLE), Shard(1))


def check_compiled(check):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(x, w_in, w_out):
        q = jitkern.gemm(x, w_in.T).unflatten(-1, (2, 16))
        return jitkern.gemm(jitkern.attention(q, q, q).flatten(-2), w_out.T)

    check(layer, [randn(1, 6, 32), randn(32, 32, scale=0.2), randn(8, 32)], (WHOLE, 0, 1))


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=int(sys.argv[1]), world_size=2)
    torch.manual_seed(0)
    for checks in (check_compiled, check_gemm, check_attention):  # the compiler first, which must load the rules too
        checks(partial(check, init_device_mesh("cpu", (2,))))
    dist.destroy_process_group()
