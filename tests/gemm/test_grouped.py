"""grouped_gemm with offsets, spans and counts."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

import jitkern
from jitkern import Fp8, JitkernError
from tests.gemm.support import BF16, E4M3, F16, F32, assert_product, exact, int32, matrix, operands, padded
from tests.support import assert_guards_intact, poisoned, randn

SIZES = [0, 1, 131, 0, 0, 64, 300, 17, 0]
SELECTIONS = [
    "grouped_gemm=wide",
    "grouped_gemm=skinny,grouped_gemm.block_n=128,grouped_gemm.cluster_m=2",
    "grouped_gemm=skinny,grouped_gemm.block_n=32",
    "grouped_gemm=wide,grouped_gemm.block_m=128,grouped_gemm.cluster_n=2,grouped_gemm.dealt=1",
]


def experts(groups, n, k, device, dtype):
    return matrix(groups, n, k, device=device, dtype=dtype, block=(128, 128)).mT


def spoil(operand, index):
    for tensor in (operand.values, operand.scales) if isinstance(operand, Fp8) else (operand,):
        tensor[index] = torch.nan


def assert_along_m(out, a, b, ends):
    left, right = exact(a), exact(b)
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        assert_product(out[begin:end], left[begin:end], right[group], fp8=isinstance(b, Fp8))


def assert_along_k(out, a, b, ends, initial=None):
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        left, right = (exact(slice_k(x, begin, end)) for x in (a, b.mT))
        assert_product(
            out[group], left, right.T, initial=None if initial is None else initial[group], fp8=isinstance(b, Fp8)
        )


def slice_k(operand, begin, end):
    if isinstance(operand, Fp8):
        return Fp8(operand.values[:, begin:end], operand.scales[:, begin // 128 : -(-end // 128)], operand.block)
    return operand[:, begin:end]


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_along_m(device, monkeypatch, selection, dtype):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    ends = list(accumulate(SIZES))
    a, b = matrix(ends[-1] + 70, 200, device=device, dtype=dtype), experts(len(SIZES), 264, 200, device, dtype)
    spoil(a, slice(ends[-1], None))
    out = padded(poisoned(a.shape[0], 264, device=device))
    jitkern.grouped_gemm(a, b, int32(ends, device), out=out)
    assert_along_m(out, a, b, ends)
    assert not out[ends[-1] :].any()
    assert_guards_intact(out)


@pytest.mark.parametrize("groups", [1, 32, 33, 1024])
def test_many_groups(device, groups):
    ends = list(accumulate(random.choice([0, 0, 0, 1, 5]) + (group == 0) for group in range(groups)))
    a, b = matrix(ends[-1], 16, device=device, dtype=F16), experts(groups, 8, 16, device, F16)
    assert_along_m(jitkern.grouped_gemm(a, b, int32(ends, device)), a, b, ends)


def test_along_m_in_other_layouts(device):
    a, b = matrix(50, 40, device=device, transposed=True), matrix(3, 40, 24, device=device)
    initial = randn(50, 24, dtype=F32, device=device)
    for out in (padded(initial), padded(initial, transposed=True)):
        jitkern.grouped_gemm(a, b, int32([7, -1, 7, -1, 45], device)[::2], out=out, accumulate=True)
        for group, rows in ((0, slice(7)), (2, slice(7, 45))):
            assert_product(out[rows], a[rows], b[group], initial=initial[rows])
        assert torch.equal(out[45:], initial[45:])
        assert_guards_intact(out)


def test_activations_are_quantised_on_the_way(device):
    x, b = randn(30, 128, device=device), experts(2, 16, 128, device, E4M3)
    assert_along_m(jitkern.grouped_gemm(x, b, int32([11, 30], device)), jitkern.quantize(x), b, [11, 30])


def test_spans_leave_other_rows_untouched(device):
    a, b, out = matrix(300, 64, device=device), experts(3, 40, 64, device, BF16), poisoned(300, 40, device=device)
    jitkern.grouped_gemm(a, b, spans=int32([[130, 299, 0], [5, 5, 1], [0, 100, 2], [100, 130, 3]], device), out=out)
    assert_product(out[130:299], a[130:299], b[0])
    assert_product(out[:100], a[:100], b[2])
    assert out[100:130].isnan().all() and out[299:].isnan().all()


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_counts(device, monkeypatch, selection, dtype):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    counts = [0, 140, 1, 0, 77]
    a, b = operands(140, 136, 256, device=device, dtype=dtype, batch=(5,))
    for group, count in enumerate(counts):
        spoil(a, (group, slice(count, None)))
    out = poisoned(5, 140, 136, device=device)
    jitkern.grouped_gemm(a, b, counts=int32(counts, device), expected_rows=40, out=out)
    for group, count in enumerate(counts):
        assert_product(out[group, :count], exact(a)[group, :count], exact(b)[group], fp8=dtype == E4M3)
        assert out[group, count:].isnan().all()
    assert_guards_intact(out)


@pytest.mark.parametrize("layout", ["tn", "nt"])
@pytest.mark.parametrize("accumulate_into", [None, F32, BF16])
def test_along_k(device, layout, accumulate_into):
    ends = list(accumulate(SIZES))
    a, b = operands(72, 136, ends[-1] + 9, device=device, layout=layout)
    a[:, ends[-1] :], b[ends[-1] :] = torch.nan, torch.nan
    a[:, 0] = torch.inf  # a whole group, which must not reach its neighbour
    initial = None if accumulate_into is None else randn(len(ends), 72, 136, dtype=accumulate_into, device=device)
    options = {} if initial is None else {"out": padded(initial), "accumulate": True}
    assert_along_k(jitkern.grouped_gemm(a, b, int32(ends, device), **options), a, b, ends, initial)


@pytest.mark.parametrize("fields", ["schedule=pingpong", "consumers=3,grouped_gemm.cluster_m=2"])
def test_dealt_tiles_give_the_bits_of_a_fixed_order(device, monkeypatch, use_sms, fields):
    use_sms(4)
    ends, results = list(accumulate(SIZES)), []
    a, b = operands(200, 200, ends[-1], device=device, layout="tn")
    for dealt in (0, 1, 1):  # the last finds a used counter in its workspace
        monkeypatch.setenv("JITKERN_KERNEL", f"grouped_gemm.{fields},grouped_gemm.dealt={dealt}")
        results.append(
            jitkern.grouped_gemm(a, b, int32(ends, device), out=poisoned(len(ends), 200, 200, device=device))
        )
    assert_along_k(results[0], a, b, ends)
    assert torch.equal(results[1], results[0]) and torch.equal(results[2], results[0])


def test_deep_groups_release_their_stages_early(device, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "grouped_gemm=skinny,grouped_gemm.block_n=256,grouped_gemm.dealt=1")
    a, b, ends = matrix(70, 1536, device=device), experts(2, 136, 1536, device, BF16), [3, 70]
    assert jitkern.plan(jitkern.grouped_gemm, a, b, int32(ends, device)).kernels[-1].constants["RELEASES_EARLY"]
    assert_along_m(jitkern.grouped_gemm(a, b, int32(ends, device)), a, b, ends)


def test_along_k_in_fp8(device):
    x, dy, offsets = (
        randn(513, 72, device=device),
        randn(513, 136, device=device),
        int32(list(accumulate(SIZES)), device),
    )
    a, b = jitkern.quantize(dy, (128, 1), offsets=offsets).mT, jitkern.quantize(x, (128, 1), offsets=offsets)
    assert jitkern.plan(jitkern.grouped_gemm, a, b, a.offsets).workspace_bytes == 0
    assert_along_k(jitkern.grouped_gemm(a, b, a.offsets, out_dtype=F32), a, b, a.offsets.tolist())


BAD_TABLES = [[40, 10, 30], [-5, 20, 2**31 - 1], [-(2**31), 2**31 - 1, -(2**31)]]


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("form", ["along m", "counts", "along k"])
def test_bad_tables_stay_inside_the_tensors_and_are_explained(device, monkeypatch, form, dtype):
    blocks = ((1, 128), (1, 128))
    if form == "along m":
        a, b, shape = matrix(24, 256, device=device, dtype=dtype), experts(3, 16, 256, device, dtype), (24, 16)
    else:
        a, b = operands(24, 16, 256, device=device, dtype=dtype, batch=(3,) * (form == "counts"), blocks=blocks)
        shape = (3, 24, 16)
    name, out = "counts" if form == "counts" else "offsets", poisoned(*shape, device=device)
    for table in BAD_TABLES:
        jitkern.grouped_gemm(a, b, **{name: int32(table, device)}, out=out)
        assert_guards_intact(out)
    monkeypatch.setenv("JITKERN_CHECK", "1")
    for table in BAD_TABLES:
        with pytest.raises(JitkernError, match=rf"{name} must .*, but {name}\[\d\] is"):
            jitkern.grouped_gemm(a, b, **{name: int32(table, device)}, out=out)


def test_the_reference_agrees():
    ends = list(accumulate(SIZES))
    a, b = matrix(ends[-1] + 3, 24, device="cpu"), experts(len(ends), 8, 24, "cpu", BF16)
    out = jitkern.grouped_gemm(a, b, int32(ends, "cpu"))
    assert_along_m(out, a, b, ends)
    assert not out[ends[-1] :].any()
    assert_along_k(jitkern.grouped_gemm(a.T, a, int32(ends, "cpu")), a.T, a, ends)
    a, out = matrix(len(ends), 300, 24, device="cpu"), poisoned(len(ends), 300, 8)
    jitkern.grouped_gemm(a, b, counts=int32(SIZES, "cpu"), out=out)
    assert_product(out[2, :131], a[2, :131], b[2])
    assert out[2, 131:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dealt", [0, 1])
def test_a_graph_follows_changed_offsets(device, monkeypatch, use_sms, dealt):
    monkeypatch.setenv("JITKERN_KERNEL", f"grouped_gemm.dealt={dealt}")
    use_sms(4)
    a, b, offsets = matrix(900, 512, device=device), experts(3, 512, 512, device, BF16), int32([300, 600, 900], device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = jitkern.grouped_gemm(a, b, offsets)
    graph.replay()
    offsets.copy_(int32([1, 1, 900], device))
    graph.replay()
    assert_along_m(out, a, b, [1, 1, 900])


@pytest.mark.gpu
@pytest.mark.parametrize("listed", [False, True])
def test_128_fp8_groups_with_fewer_tiles_each_than_sms(device, listed):
    """The shape of DeepGEMM's issue 237, where a block that skipped groups used another group's descriptor."""
    groups, m, n, k = 128, 2048, 768, 4096
    a, b = (jitkern.quantize(randn(rows, groups * k, device=device)) for rows in (m, n))
    ends, out = [k * (group + 1) for group in range(groups)], poisoned(groups, m, n, dtype=F32, device=device)
    if listed:
        lefts, rights = ([slice_k(x, end - k, end) for end in ends] for x in (a, b))
        jitkern.grouped_gemm(lefts, [right.mT for right in rights], out=out)
    else:
        jitkern.grouped_gemm(a, b.mT, int32(ends, device), out=out)
    assert_along_k(out, a, b.mT, ends)


@pytest.mark.parametrize("tile", ["block_m=64", "block_m=128,grouped_gemm.cluster_m=2", "block_m=192", "block_m=256"])
def test_fp8_groups_along_k_may_meet_inside_a_block(device, monkeypatch, tile):
    monkeypatch.setenv("JITKERN_KERNEL", f"grouped_gemm=wide,grouped_gemm.{tile}")
    a, b = operands(200, 72, 1100, device=device, dtype=E4M3, blocks=((1, 128), (1, 128)))
    ends = [3, 3, 4, 128, 190, 900, 1024, 1090]
    a.values[:, 1090:], b.values[1090:], b.values[3] = torch.nan, torch.nan, torch.nan  # the last is a whole group
    out = jitkern.grouped_gemm(a, b, int32(ends, device), out_dtype=F32)
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        assert_product(out[group], exact(a)[:, begin:end], exact(b)[begin:end], fp8=True)


def test_a_batch_without_depth_leaves_the_accumulator(device):
    (a, b), initial = operands(8, 8, 0, device=device, batch=(2,)), randn(2, 8, 8, dtype=F32, device=device)
    assert torch.equal(jitkern.grouped_gemm(a, b, out=initial.clone(), accumulate=True), initial)


@pytest.mark.gpu
def test_short_dealt_tiles_keep_a_cluster_together(device, monkeypatch):
    """With the loader several tiles ahead, a deal overtook a warp's load of the one before, and the kernel hung."""
    fields = "family=wide block_m=192 block_n=128 cluster_n=2 stages=4 dealt=1"
    monkeypatch.setenv("JITKERN_KERNEL", ",".join(f"grouped_gemm.{field}" for field in fields.split()))
    ends = list(accumulate([256, 256, 384, 256, 384, 256, 256, 256]))
    a, b = operands(3072, 4096, ends[-1], device=device, dtype=E4M3, blocks=((1, 128), (1, 128)))
    initial, offsets = randn(8, 3072, 4096, dtype=F32, device=device), int32(ends, device)
    first = jitkern.grouped_gemm(a, b, offsets, out=initial.clone(), accumulate=True)
    assert_along_k(first, a, b, ends, initial)
    for _ in range(500):
        assert torch.equal(jitkern.grouped_gemm(a, b, offsets, out=initial.clone(), accumulate=True), first)
