"""Workspaces, descriptors and parameters: every size is exact, or refused."""

import ctypes
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkern import JitkernError
from jitkern.runtime.parameters import Float32, Int32, Int64, Parameters
from jitkern.runtime.tensor_map import RAGGED_ROWS, ragged, tensor_map
from jitkern.runtime.workspace import ALIGNMENT, Workspace

seeded = settings(derandomize=True, deadline=None, database=None)
CPU = torch.device("cpu")


def near(*powers):
    return st.builds(lambda power, step: max(0, 2**power + step), st.sampled_from(powers), st.integers(-600, 600))


# ---- Workspaces


@seeded
@given(st.lists(near(0, 30, 31, 32, 62, 63), max_size=4))
def test_regions_are_exact_aligned_and_disjoint_or_the_total_is_refused(sizes):
    regions = {str(i): size for i, size in enumerate(sizes)}
    needed = sum(size + -size % ALIGNMENT for size in sizes[:-1]) + sum(sizes[-1:])
    if needed >= 2**63:
        with pytest.raises(JitkernError, match=f"workspace is {needed:,}"):
            Workspace(regions)
        return
    workspace = Workspace(regions)
    placed = list(workspace.regions.values())
    assert workspace.size == needed
    assert [region.stop - region.start for region in placed] == sizes
    assert all(region.start % ALIGNMENT == 0 and region.stop <= needed for region in placed)
    assert all(first.stop <= second.start for first, second in pairwise(placed))


def test_the_workspace_limit_is_int64():
    assert Workspace({"all": 2**63 - 1}).size == 2**63 - 1
    with pytest.raises(JitkernError, match="past the limit"):
        Workspace({"all": 2**63})


@pytest.mark.parametrize("size", [2**31, 2**32, 5_697_536_000])
def test_a_large_workspace_is_allocated_addressed_and_checked_in_full(size):
    workspace, meta = Workspace({"sums": size, "counters": 8}), torch.device("meta")
    memory = workspace.obtain(meta)
    assert memory.nbytes == size + 8
    assert workspace.address(memory, "counters") == workspace.view(memory, "counters", torch.int32).data_ptr() == size
    for short in (size + 7, (size + 8) % 2**31):
        with pytest.raises(JitkernError, match=f"must hold {size + 8:,} bytes, got {short:,}"):
            workspace.obtain(meta, memory[:short])


def aligned_bytes(size):
    memory = torch.zeros(size + ALIGNMENT, dtype=torch.uint8)
    return memory[-memory.data_ptr() % ALIGNMENT :][:size]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_given_workspace_of_the_exact_size_is_used_in_place(dtype):
    workspace, memory = Workspace({"first": 12, "second": 40}), aligned_bytes(1024)
    obtained = workspace.obtain(CPU, memory[256 : 256 + workspace.size].view(dtype).view(2, -1))
    workspace.view(obtained, "first", torch.int32).fill_(-1)
    workspace.view(obtained, "second", torch.int64).fill_(-1)
    assert memory.nonzero().flatten().tolist() == [*range(256, 268), *range(512, 552)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda memory: memory[:99], "must hold 100 bytes, got 99"),
        (lambda memory: memory[16:], "must be aligned to 256 bytes"),
        (lambda memory: memory[::2], "must be contiguous"),
        (lambda memory: memory.to("meta"), "must be a tensor on cpu, got one on meta"),
        (lambda memory: bytearray(1024), "must be a tensor on cpu, got bytearray"),
    ],
)
def test_an_unfit_workspace_is_refused(spoil, message):
    with pytest.raises(JitkernError, match=f"workspace {message}"):
        Workspace({"all": 100}).obtain(CPU, spoil(aligned_bytes(1024)))


# ---- Tensor maps


def matrix(rows, stride, dtype=torch.bfloat16):
    return tensor_map(dtype, (64, rows), (stride,), (64, 8), swizzle=128)


@seeded
@given(near(1, 31, 32), near(31, 32, 38, 39, 40), st.sampled_from([torch.float8_e4m3fn, torch.bfloat16, torch.float32]))
def test_a_map_holds_exact_bytes_or_is_refused(rows, stride, dtype):
    stride -= stride % 16
    if rows >= 2**31 or (rows > 1 and stride * dtype.itemsize >= 2**40):
        with pytest.raises(JitkernError, match="past the limit"):
            matrix(rows, stride, dtype)
    else:
        map_ = matrix(rows, stride, dtype)
        assert map_.sizes == (64, max(rows, 1), 1, 1, 1) and map_.box == (64, 8, 1, 1, 1)
        assert map_.strides == (stride * dtype.itemsize * (rows > 1), 0, 0, 0)


def test_the_limits_of_a_map():
    assert matrix(2**31 - 1, 2**39 - 8).strides[0] == 2**40 - 16
    assert ragged(matrix(2**30, 2**33)).strides[0] == 2**34
    for make, what in [
        (lambda: matrix(2**31, 64), "dimension"),
        (lambda: matrix(2, 2**39), "stride"),
        (lambda: ragged(matrix(2**30 + 1, 64)), "row count"),
        (lambda: ragged(matrix(2, 2**33 + 8)), "row stride"),
    ]:
        with pytest.raises(JitkernError, match=what):
            make()


@seeded
@given(st.integers(0, 2**30), st.integers(-200, 200), st.integers(1, 2**29), st.integers(0, 2))
def test_a_ragged_map_reaches_the_rows_before_the_end_and_no_others(end, past_end, stride, batch):
    row = max(0, end + past_end)
    map_ = ragged(tensor_map(torch.bfloat16, (64, 2**30, 3), (8 * stride, 2**20), (64, 8), swizzle=128))
    outer = (RAGGED_ROWS - end + row, batch, end, RAGGED_ROWS)  # as ragged() in tile.cuh
    assert all(0 <= at < size for at, size in zip(outer, map_.sizes[1:], strict=True)) == (row < end)
    assert (
        sum(at * step for at, step in zip(outer, map_.strides, strict=True)) % 2**64
        == row * 16 * stride + batch * 2**21
    )
    assert all(0 <= step < 2**40 and step % 16 == 0 for step in map_.strides)


# ---- Parameters

C_TYPES = {Int32: ctypes.c_int32, Int64: ctypes.c_int64, Float32: ctypes.c_float}


def c_struct(types):
    return type("Struct", (ctypes.Structure,), {"_fields_": [(f"field{i}", kind) for i, kind in enumerate(types)]})


def record_of(types):
    return NamedTuple("Record", [(f"field{i}", kind) for i, kind in enumerate(types)])


@seeded
@given(st.lists(st.lists(st.sampled_from(list(C_TYPES)), min_size=1, max_size=4), min_size=1, max_size=3))
def test_records_are_laid_out_as_c_lays_them_out(layout):
    records = [record_of(types)(*range(10 * i + 1, 10 * i + 1 + len(types))) for i, types in enumerate(layout)]
    structs = [c_struct(C_TYPES[kind] for kind in types) for types in layout]
    expected = c_struct([ctypes.c_void_p, *structs])(
        0, *(kind(*record) for kind, record in zip(structs, records, strict=True))
    )
    parameters = Parameters(0, 1, tuple(map(type, records)))
    assert (bytes(8) + parameters.pack_scalars(tuple(records))).ljust(parameters.size, b"\0") == bytes(expected)


@pytest.mark.parametrize(("kind", "bits"), [(Int32, 32), (Int64, 64)])
def test_a_scalar_never_wraps(kind, bits):
    record, edge = record_of([Int32, kind]), 2 ** (bits - 1)
    parameters = Parameters(0, 0, (record,))
    for value in (edge - 1, -edge):
        assert parameters.scalars.unpack(parameters.pack_scalars((record(7, value),))) == (7, value)
    for value in (edge, -edge - 1, 2 * edge + 5):
        with pytest.raises(JitkernError, match=f"field1 is {value:,}, which does not fit {bits} bits"):
            parameters.pack_scalars((record(7, value),))


def test_255_descriptors_fit_the_parameters():
    assert Parameters(255, 1, ()).size <= 32764
    with pytest.raises(JitkernError, match="parameters is 32,768"):
        _ = Parameters(256, 0, ()).size
