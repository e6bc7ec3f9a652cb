"""Each config, forced, at its tile's edges. The GPU runs all of them, and the emulator a sample of every kind."""

import random
from dataclasses import astuple

import pytest
import torch

import jitkern
from jitkern.gemm.enumeration import legal_configs
from jitkern.gemm.problem import Form, Grouping, Load, Order, Traits
from jitkern.runtime.selection import force
from tests.gemm.support import BF16, E4M3, assert_product, operands, padded
from tests.support import assert_guards_intact, poisoned


def configs(dtype):
    a, b = (Form(dtype, False, granule if dtype == E4M3 else 0) for granule in (1, 128))
    return legal_configs(Traits(a, b, BF16, Order.row_major, Grouping.batch, 0, 0, 0), Load(1, 1, 1, 1), 132)


def kind(config):
    return config.family, config.schedule, config.cluster_m, config.cluster_n, config.split > 1, config.dealt


def cases():
    for dtype in (BF16, E4M3):
        every = configs(dtype)
        shuffled = random.Random(0).sample(every, len(every))
        sample = {kind(config): config for config in shuffled}.values()
        for config in every:
            name = "-".join(map(str, (f"{8 * dtype.itemsize}bit", *astuple(config))))
            yield pytest.param(dtype, config, id=name, marks=() if config in sample else pytest.mark.gpu)


@pytest.mark.parametrize(("dtype", "config"), list(cases()))
def test_config_at_tile_edges(device, monkeypatch, use_sms, dtype, config):
    monkeypatch.setenv("JITKERN_KERNEL", force("gemm", config))
    use_sms(132 if config.split > 1 or config.cluster > 2 else 2)
    m, n = (config.block_n, config.block_m) if config.swapped else (config.block_m, config.block_n)
    step = 128 // dtype.itemsize
    # A batch keeps every size a run-time value, so that one kernel serves all of these. N moves by 16 bytes, as
    # other widths leave TMA for the plain stores that test_dense.py covers.
    for rows, columns, depth in [
        (m - 1, n + 8, step + 1),
        (m + 1, n - 8, (config.stages + 1) * step - 1),
        (m, n, config.split * step),
        (1, 8, 1),
        (2 * m + 1, 8, 3 * step),
        *([(2 * m + 1, 4 * n + 8, 5 * step)] if config.cluster_m > 2 else []),
    ]:
        a, b = operands(rows, columns, depth, device=device, dtype=dtype, batch=(2,))
        out = padded(poisoned(2, rows, columns, device=device))
        assert jitkern.plan(jitkern.gemm, a, b, out=out).config == config
        assert_product(jitkern.gemm(a, b, out=out), a, b)
        assert_guards_intact(out)


@pytest.mark.parametrize("sms", [1, 2, 114, 131, 132])
def test_any_sm_count(device, use_sms, sms):
    use_sms(sms)
    a, b = operands(300, 520, 200, device=device)
    assert jitkern.plan(jitkern.gemm, a, b).launches[0].blocks <= sms
    assert_product(jitkern.gemm(a, b), a, b)


@pytest.mark.parametrize("selection", ["gemm=skinny,gemm.split=4", "gemm=wide,gemm.split=1"])
def test_results_repeat_bit_for_bit(device, monkeypatch, selection):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    a, b = operands(40, 64, 1024, device=device)
    first = jitkern.gemm(a, b, out_dtype=torch.float32)
    for _ in range(1000 if device.type == "cuda" else 3):
        assert torch.equal(jitkern.gemm(a, b, out_dtype=torch.float32), first)
