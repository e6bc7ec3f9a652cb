import pytest
import torch

import jitkern
from jitkern.reference import attention as reference
from tests.attention.oracle import batched
from tests.support import assert_within, guarded, randn, rounding_bound


def assert_merged(outs, lses):
    out, lse = jitkern.merge_attention(outs, lses)
    exact, exact_lse = reference.merge_attention([x.double() for x in outs], [x.double() for x in lses])
    assert out.dtype == outs[0].dtype
    assert_within(out, exact, rounding_bound(exact, out.dtype) + 1e-5)
    assert_within(lse, exact_lse, 1e-5 + 1e-6 * exact_lse.abs())


def test_parts_of_the_keys_merge_into_the_whole(device):
    q, k, v = batched(device, 2, 40, 200, heads=2)
    cuts = (0, 170), (170, 170), (170, 200)
    parts = [
        jitkern.attention(q, k[:, start:end], v[:, start:end], causal=True, q_offset=160 - start, return_lse=True)
        for start, end in cuts
    ]
    out, lse = jitkern.merge_attention(*zip(*parts, strict=True))
    exact, exact_lse = reference.attention(q.double(), k.double(), v.double(), causal=True)
    assert_within(out, exact, 2**-7 * exact.abs() + 2e-3)
    assert_within(lse, exact_lse, 1e-4)


@pytest.mark.parametrize(
    ("count", "dim", "dtype"), [(1, 64, torch.bfloat16), (3, 5, torch.float16), (20, 12, torch.float32)]
)
def test_stacked_packed_parts(device, count, dim, dtype):
    lses = randn(count, 3, 50, dtype=torch.float32, device=device, scale=4)
    assert_merged(randn(count, 50, 3, dim, dtype=dtype, device=device), lses)


def test_empty_parts_extreme_lses_and_odd_layouts(device):
    outs = [guarded(randn(2, 6, 3, 64, device=device), offset=1), randn(2, 3, 6, 64, device=device).transpose(1, 2)]
    lses = [randn(2, 6, 3, dtype=torch.float32, device=device).mT for _ in outs]
    lses[0][..., :2] = lses[1][..., 0] = -torch.inf
    outs[0][:, :2] = outs[1][:, 0] = torch.nan
    lses[0][..., 2], lses[0][..., 3], lses[1][..., 3] = 1e30, -1e30, -1e30
    assert_merged(outs, lses)
    assert not jitkern.merge_attention(outs, lses)[0][:, 0].any()


def test_no_rows(device):
    assert_merged([randn(0, 2, 8, device=device)] * 2, [randn(2, 0, dtype=torch.float32, device=device)] * 2)


def test_bad_parts_are_refused(device):
    out, lse = randn(5, 2, 64, device=device), randn(2, 5, dtype=torch.float32, device=device)
    for outs, lses, message in [
        ([], [], "equally many and not empty"),
        ([out, out], [lse], "equally many"),
        (None, [lse], "outs must be a list"),
        ([out, out[:4]], [lse, lse], r"outs\[1\] must have shape"),
        ([out], [lse.T], r"lses\[0\] must have shape \[2, 5\]"),
        ([out] * 257, [lse] * 257, "past the limit of 256"),
    ]:
        with pytest.raises(jitkern.JitkernError, match=message):
            jitkern.merge_attention(outs, lses)
