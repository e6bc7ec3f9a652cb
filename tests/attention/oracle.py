"""Inputs for attention, and the comparison of a call with float64."""

from itertools import accumulate

import torch

import jitkern
from jitkern.reference import attention as reference
from tests.support import assert_within, randn


def batched(device, batch, q_length, k_length, heads=1, kv_heads=None, dim=64, v_dim=None, dtype=torch.bfloat16):
    shapes = (q_length, heads, dim), (k_length, kv_heads or heads, dim), (k_length, kv_heads or heads, v_dim or dim)
    draw = torch.empty if device == "meta" else randn
    return [draw(batch, *shape, dtype=dtype, device=device) for shape in shapes]


def packed(device, q_lengths, k_lengths=None, spare=0, **shape):
    """q, k and v, with `spare` rows after the last sequence, and their offsets as keywords."""
    k_lengths = k_lengths or q_lengths
    tensors = [x[0] for x in batched(device, 1, sum(q_lengths) + spare, sum(k_lengths) + spare, **shape)]
    return tensors, {"cu_seqlens_q": offsets(q_lengths, device), "cu_seqlens_k": offsets(k_lengths, device)}


def offsets(lengths, device):
    return integers([0, *accumulate(lengths)], device)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check(q, k, v, out=None, **options):
    """Call jitkern.attention, compare its output and LSE with float64, and return them."""
    result = jitkern.attention(q, k, v, return_lse=True, out=out, **options)
    assert_right(*result, q, k, v, **options)
    return result


def assert_right(out, lse, q, k, v, **options):
    """Each weight is rounded once and so is the result, which bounds the error by a share of sum(weight * |v|)."""
    assert out.dtype == q.dtype
    both, exact_lse = reference.attention(q.double(), k.double(), torch.cat([v, v.abs()], -1).double(), **options)
    exact, reach = both.chunk(2, -1)
    if q.dtype == torch.float32:
        rounding, logit_error = 2**-17, 4e-5
    else:
        rounding, logit_error = torch.finfo(q.dtype).eps / 2, 2e-5 + (options.get("softcap") or 0) * 2**-13
    assert_within(out, exact, (rounding + logit_error) * reach + rounding * exact.abs() + 1e-7 * (reach > 0), "out")
    if lse is not None:
        assert lse.dtype == torch.float32
        assert_within(lse, exact_lse, logit_error + 2e-6 * exact_lse.abs(), "lse")
