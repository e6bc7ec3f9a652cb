"""quantize_both_ways against the reference, bit for bit."""

import math
import sys

import pytest
import torch

from jitkern import plan
from jitkern.quantize.both_ways import TRAINING_SMALLEST_AMAX, quantize_both_ways
from jitkern.reference import quantize as reference
from tests.sass import clean_sass
from tests.support import assert_within, guarded, randn
from tests.test_quantize import GROUPS, LAYOUTS, int32, varied


def check_both_ways(x, rows=None, offsets=None):
    """Up to the end of the last group, since the rest is uninitialised."""
    gathered = x if rows is None else x[rows.clamp(0, len(x) - 1)]
    results = quantize_both_ways(x, rows=rows, offsets=offsets)
    for result, block, groups in zip(results, ((1, 128), (128, 1)), (None, offsets), strict=True):
        expected = reference.quantize(gathered, block, offsets=groups, smallest_amax=TRAINING_SMALLEST_AMAX)
        assert result.shape == expected.shape and result.block == block
        assert result.offsets is None if groups is None else torch.equal(result.offsets, expected.offsets)
        end = (
            len(result.values)
            if offsets is None
            else max([0, *(offsets if groups is None else result.offsets).tolist()])
        )
        blocks = -(-end // block[0])
        assert_within(result.values[:end], expected.values[:end].double(), 0, f"values for {block}")
        assert_within(result.scales[:blocks], expected.scales[:blocks].double(), 0, f"scales for {block}")
    return results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (129, 127), (261, 264), (0, 8), (8, 0)], ids=str)
def test_sizes_and_types(device, dtype, shape):
    check_both_ways(guarded(varied(*shape, dtype=dtype, device=device)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    x = LAYOUTS[layout](varied(2, 2, 24, 136, device=device))
    check_both_ways(x[(0,) * (x.dim() - 2)])


def test_extremes(device):
    x = varied(260, 136, device=device)
    x[:128] *= 1e-12
    x[128:256], x[256, 3], x[257, 130] = 0, math.nan, math.inf
    assert all(result.dequantize()[:128].count_nonzero() > 127 * 136 for result in check_both_ways(x))


@pytest.mark.parametrize("ends", GROUPS.values(), ids=GROUPS)
def test_gathers_groups(device, ends):
    rows = torch.randint(-2, 52, (304,), dtype=torch.int32).to(device)
    check_both_ways(guarded(varied(50, 136, device=device)), guarded(rows), int32(ends, device))


def test_gathers_in_bands_of_columns(device, monkeypatch):
    monkeypatch.setattr(sys.modules[quantize_both_ways.__module__], "_BAND_BYTES", 2 * 49 * 128 * 2)
    check_both_ways(varied(49, 5 * 128 - 8, device=device), torch.randint(49, (300,), dtype=torch.int32).to(device))


def test_can_leave_one_out(device):
    x, offsets = varied(140, 16, device=device), int32([12, 140], device)
    by_rows, by_columns = check_both_ways(x, offsets=offsets)
    alone, missing = quantize_both_ways(x, offsets=offsets, by_columns=False)
    assert missing is None and torch.equal(alone.dequantize(), by_rows.dequantize())
    missing, alone = quantize_both_ways(x, offsets=offsets, by_rows=False)
    assert missing is None and torch.equal(alone.dequantize()[:256], by_columns.dequantize()[:256])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compiles_without_spills(tmp_path, dtype):
    clean_sass(*plan(quantize_both_ways, torch.empty(8, 8, dtype=dtype, device="meta")).kernels, tmp_path)


@pytest.mark.gpu
def test_at_model_sizes_and_past_32_bits(device):
    check_both_ways(randn(4099, 7168, device=device))
    x = varied(128, 8192, device=device)
    results = quantize_both_ways(x, rows=torch.arange(128, dtype=torch.int32, device=device).repeat(2**11 + 2))
    for result, expected in zip(results, check_both_ways(x), strict=True):
        assert torch.equal(result.values[-128:].float(), expected.values.float())
        assert torch.equal(result.scales[-len(expected.scales) :], expected.scales)
