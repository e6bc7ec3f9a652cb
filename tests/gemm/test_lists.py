"""grouped_gemm on lists of independent problems."""

import random

import pytest
import torch

import jitkern
from jitkern import JitkernError
from jitkern.gemm.launch import LIST_CAPACITY
from jitkern.runtime import launch
from tests.gemm.support import BF16, E4M3, F16, F32, assert_product, operands
from tests.support import assert_guards_intact, guarded, poisoned, randn


def unzip(pairs):
    return tuple(map(list, zip(*pairs, strict=True)))


def assert_products(outs, lefts, rights):
    for out, a, b in zip(outs, lefts, rights, strict=True):
        assert_product(out, a, b)


@pytest.mark.parametrize("family", ["wide", "skinny"])
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_each_problem_has_its_own_shape(device, monkeypatch, family, dtype):
    monkeypatch.setenv("JITKERN_KERNEL", f"grouped_gemm={family}")
    shapes = [(0, 8, 16), (1, 8, 1), (300, 136, 200), (5, 0, 16), (17, 264, 0), (130, 72, 513)]
    lefts, rights = unzip(operands(*shape, device=device, dtype=dtype) for shape in shapes)
    assert_products(jitkern.grouped_gemm(lefts, rights), lefts, rights)


def test_problems_of_different_types_and_layouts(device):
    pairs = [operands(9, 16, 24, device=device, dtype=F16, layout="tn"), operands(9, 15, 24, device=device)]
    lefts, rights = unzip([*pairs, (guarded(randn(3, 7, device=device), offset=1), randn(8, 7, device=device).T)])
    assert jitkern.plan(jitkern.grouped_gemm, lefts, rights).workspace_bytes > 0
    assert_products(jitkern.grouped_gemm(lefts, rights), lefts, rights)


@pytest.mark.parametrize("count", [1, LIST_CAPACITY, LIST_CAPACITY + 1, 200, pytest.param(1024, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dealt", [0, 1])
def test_more_problems_than_fit_one_launch(device, monkeypatch, count, dealt):
    monkeypatch.setenv("JITKERN_KERNEL", f"grouped_gemm.dealt={dealt}")
    depths = [random.randint(0, 40) for _ in range(count)]
    a, b = operands(8, 8, 40 * count, device=device)
    lefts, rights = unzip((a[:, 40 * i : 40 * i + k], b[40 * i : 40 * i + k]) for i, k in enumerate(depths))
    initial = randn(count, 8, 8, dtype=F32, device=device)
    out = guarded(initial)
    assert jitkern.grouped_gemm(lefts, rights, out=out, accumulate=True) is out
    for i in range(count):
        assert_product(out[i], lefts[i], rights[i], initial=initial[i])
    assert_guards_intact(out)


def test_new_tensors_and_row_counts_encode_nothing(device):
    def run(rows):
        lefts, rights = unzip(operands(m, 24, 32, device=device) for m in rows)
        assert_products(jitkern.grouped_gemm(lefts, rights), lefts, rights)
        return launch._map_without_address.cache_info().misses

    assert run([5, 9, 12]) == run([5, 9, 12]) == run([6, 8, 13])


def test_outputs_must_not_overlap_anything(device):
    x, y, z = randn(3, 8, 8, device=device)
    with pytest.raises(JitkernError, match=r"out\[\d\] must not share memory with out\[\d\]"):
        jitkern.grouped_gemm([x, x], [x, x], out=[y, y])
    with pytest.raises(JitkernError, match=r"out\[0\] must not share memory with b\[1\]"):
        jitkern.grouped_gemm([x, x], [x, y], out=[y, z])


def test_lengths_must_agree():
    x = randn(8, 8)
    assert jitkern.grouped_gemm([], []) == []
    assert_products(jitkern.grouped_gemm([x], [x]), [x], [x])
    with pytest.raises(JitkernError, match="b must be a list of 2 like a, got 1"):
        jitkern.grouped_gemm([x, x], [x])


@pytest.mark.gpu
def test_a_graph_keeps_its_descriptors(device):
    lefts, rights = unzip(operands(1 + i, 64, 128, device=device) for i in range(300))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = jitkern.grouped_gemm(lefts, rights)
    jitkern.grouped_gemm(lefts[::-1], rights)
    for a in lefts:
        a.normal_()
    graph.replay()
    assert_products(outs, lefts, rights)


def test_problems_without_depth_give_zeros(device):
    lefts, rights = unzip(operands(m, 8, 0, device=device) for m in (3, 9))
    assert not any(out.any() for out in jitkern.grouped_gemm(lefts, rights))


def test_narrowed_tiles_respect_scale_blocks_and_column_major_outputs(device, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "grouped_gemm=skinny,grouped_gemm.block_n=128")
    a, b = operands(160, 64, 128, device=device, dtype=E4M3, blocks=((128, 128), (128, 128)))
    assert_products(jitkern.grouped_gemm([a], [b]), [a], [b])
    (a, b), out = operands(160, 16, 64, device=device), poisoned(16, 160, device=device).T
    assert_products(jitkern.grouped_gemm([a], [b], out=[out]), [a], [b])
