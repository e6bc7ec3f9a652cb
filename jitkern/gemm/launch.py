"""From problems and a config to a kernel, its descriptors and its arguments."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from jitkern.gemm.config import Config
from jitkern.gemm.division import divide
from jitkern.gemm.problem import ALONG_M, Form, Grouping, Order, Problem, Strides, Traits
from jitkern.gemm.resources import STEP_BYTES, Resources, reads_old, resources
from jitkern.gemm.slots import A_SCALES, B_SCALES, BIAS, COUNTER, OUT, OUT_SCALES, ROWS, SLOTS_PER_PROBLEM, TABLE, A, B
from jitkern.runtime.counter import reset_launch
from jitkern.runtime.integers import INT32_MAX, ceil_div, check_limit, round_up
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.launch import NULL_SLOT, Launch
from jitkern.runtime.parameters import Int32, Int64, Parameters
from jitkern.runtime.tensor_map import RAGGED_ROWS, TensorMap, ragged, tensor_map
from jitkern.runtime.wgmma import Wgmma

LIST_CAPACITY = 43  # problems whose descriptors fit one kernel's parameters

_PREFETCH_BYTES = 96 * 1024  # for each block: about what memory delivers in the gap between two kernels
_LEAD_STEPS = 4
_SWIZZLED_ROWS = 8  # a block's share of a tile starts on a multiple of this
_FLUSH_PERIOD, _FLUSH_NANOSECONDS = 2**17, 22_000  # in the second, weights replace all that L2 holds
_DEEP = 1536  # from this K on, the loads of uneven groups gain more from a stage than the wgmmas do
_BAND_ROWS = 2048  # makes a wave of large tiles square
_BAND_BYTES = 6 * 2**20  # a taller band pays while it stays in L2


class Shape(NamedTuple):
    out_row_stride: Int64
    out_column_stride: Int64
    out_batch_stride: Int64
    a_scales_across: Int64
    a_scales_along_k: Int64
    a_scales_batch: Int64
    b_scales_across: Int64
    b_scales_along_k: Int64
    b_scales_batch: Int64
    rows: Int32
    columns: Int32
    depth: Int32


class Common(NamedTuple):
    bias_stride: Int64
    bias_group_stride: Int64
    out_scales_stride: Int64
    source_pitch: Int64
    source_rows: Int32
    span_width: Int32
    groups: Int32
    a_batches: Int32
    b_batches: Int32
    across: Int32
    loaded_width: Int32
    flush_nanoseconds: Int32
    band: Int32
    prefetch_steps: Int32
    lead_steps: Int32


@lru_cache(maxsize=4096)
def specialise(traits: Traits, config: Config) -> tuple[Kernel, Resources]:
    needs = resources(traits, config)
    capacity = LIST_CAPACITY if traits.grouping == Grouping.list else 1
    rows, columns = (traits.n, traits.m) if config.swapped else (traits.m, traits.n)
    parts_at_once = 1 if config.swapped or traits.scaled else traits.parts
    kernel = Kernel(
        name=f"gemm_{config.family}_{config.block_m}x{config.block_n}",
        template="gemm/kernel.cu",
        constants={
            "A": needs.a.dtype,
            "B": needs.b.dtype,
            "Out": traits.out_dtype,
            "Bias": traits.bias_dtype or torch.float32,
            "HAS_BIAS": traits.bias_dtype is not None,
            "ACTIVATION": traits.activation,
            "GATE": traits.gate,
            "GATHERED": traits.gathered,
            "ACCUMULATE": traits.accumulate,
            "READS_OLD": reads_old(traits, config),
            "GROUPING": traits.grouping,
            "PROBLEMS": capacity,
            "ROWS": rows,
            "COLUMNS": columns,
            "DEPTH": traits.k,
            "SWAPPED": config.swapped,
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": STEP_BYTES // needs.a.dtype.itemsize,
            "NARROWEST": needs.widths.start,
            "WIDTH_STEP": needs.widths.step,
            "CONSUMERS": config.consumers,
            "PINGPONG": config.schedule == "pingpong",
            "DEFERRED": config.schedule == "deferred",
            "OVERLAPPED": config.schedule == "overlapped",
            "CLUSTER_M": config.cluster_m,
            "CLUSTER_N": config.cluster_n,
            "SPLIT": config.split,
            "DEALT": config.dealt,
            "RELEASES_EARLY": traits.uneven and not traits.scaled and config.team > 1 and traits.k >= _DEEP,
            "FLUSH_PERIOD": _FLUSH_PERIOD,
            "STAGES": config.stages,
            "A_MN_MAJOR": needs.a.mn_major,
            "B_MN_MAJOR": needs.b.mn_major,
            "EDGES_KNOWN": traits.edges_known,
            "A_STRIP": needs.a_strip,
            "B_STRIP": needs.b_strip,
            "A_SCALE_GRANULE": needs.a.granule or 1,
            "B_SCALE_GRANULE": needs.b.granule or 1,
            "A_SCALE_SEGMENT": needs.a_segment,
            "B_SCALE_SEGMENT": needs.b_segment,
            "OUT_DENSE": traits.order != Order.strided,
            "OUT_TRANSPOSED": needs.out_transposed,
            "PIECE_N": needs.piece_n,
            "STAGED_PIECES": needs.staged_pieces,
            "EAGER_ROUNDS": needs.eager_rounds,
            "EPILOGUE_BYTES": needs.epilogue_bytes,
            "PRODUCER_REGISTERS": needs.registers[0],
            "CONSUMER_REGISTERS": needs.registers[1],
            "SPARE_REGISTERS": needs.spare_registers,
        },
        parameters=Parameters(5 * capacity, 3 * capacity + 6, (Shape,) * capacity + (Common,)),
        threads=needs.threads,
        shared_bytes=needs.shared_bytes,
        cluster=config.cluster,
        resident_blocks=needs.resident_blocks,
        wgmmas=tuple(Wgmma(width * parts_at_once, needs.a.dtype, needs.b.dtype, fours=True) for width in needs.widths),
    )
    return kernel, needs


def describe_launches(
    problems: Sequence[Problem], positions: Sequence[int], config: Config, sms: int
) -> tuple[Launch, ...]:
    """For problems of the same traits. `positions` are their places among the call's addresses."""
    first = problems[0]
    kernel, needs = specialise(first.traits, config)
    listed = first.traits.grouping == Grouping.list
    spare = LIST_CAPACITY - len(problems) if listed else 0
    across = loaded_width = 0
    if first.traits.edges_known and len(needs.widths) > 1:
        down = config.patches(1, first.n) * first.groups
        across, widest = divide(first.m, needs.widths, config.cluster_n, down, config.resident_clusters(sms))
        loaded_width = round_up(widest, _SWIZZLED_ROWS * shares) if (shares := _shares(config)[1]) > 1 else widest
        patches = down * across
    else:
        patches = sum([_most_patches(each, config) for each in problems])
    check_limit("the number of tiles", patches, INT32_MAX)
    entries = [_entry(problem, config, needs, loaded_width or config.block_n) for problem in problems]
    *maps, shapes = zip(*entries, *entries[:1] * spare, strict=True)

    offsets = [SLOTS_PER_PROBLEM * position for position in (*positions, *(positions[0],) * spare)]
    roles = (B, A, B, A, OUT, OUT, B_SCALES, A_SCALES) if config.swapped else (A, B, A, B, OUT, OUT, A_SCALES, B_SCALES)
    rare = (ROWS, A, OUT_SCALES) if first.traits.gathered or first.traits.quantized else (NULL_SLOT,) * 3
    slots = (*[role + offset for role in roles for offset in offsets], BIAS, TABLE, COUNTER, *rare)

    a, b = (first.b, first.a) if config.swapped else (first.a, first.b)
    blocks = min(patches, sms // config.cluster) * config.cluster
    one_wave = patches * config.cluster <= sms
    common = Common(
        *first.bias,
        first.out_scales_stride,
        first.a.pitch * first.traits.a.dtype.itemsize,
        first.source_rows,
        first.span_width,
        len(problems) if listed else first.groups,
        a.batches,
        b.batches,
        across,
        loaded_width,
        _flush_nanoseconds(first),
        *_pacing(first, config, one_wave),
    )
    launch = Launch(kernel, blocks, slots, sum(maps, ()), (*shapes, common))
    return (reset_launch(COUNTER), launch) if config.dealt else (launch,)


def _pacing(problem: Problem, config: Config, one_wave: bool) -> tuple[int, int, int]:
    """The order of tiles, and how the kernel overlaps its neighbours in the stream: Common's last three fields."""
    depth_bytes = max(problem.load.k, 1) * problem.traits.a.dtype.itemsize
    band = max(_BAND_ROWS, min(_BAND_BYTES // depth_bytes, 4 * _BAND_ROWS)) // (config.block_m * config.cluster_m)
    weights, tokens = (config.block_m, config.block_n) if config.swapped else (config.block_n, config.block_m)
    # The next kernel comes early only where all blocks end together, or it would crowd onto the SMs that end first.
    lead = _LEAD_STEPS if one_wave else 0
    if problem.m <= tokens * (config.cluster_n if config.swapped else config.cluster_m):
        # Weights that are read once set the time, so they keep flowing across the gap between two kernels.
        return band, max(8 if problem.m <= 64 else 4, _PREFETCH_BYTES // STEP_BYTES // max(weights, tokens)), lead
    if one_wave and config.cluster == 1 and depth_bytes >= 32 * STEP_BYTES:
        # L2 sets the time, and it merges equal requests from one group of SMs. On an empty GPU, blocks go to those
        # groups in turn, so along the shorter side each gets blocks that share a tile. Early blocks land anywhere.
        few_columns = (ceil_div(problem.m, tokens) < ceil_div(problem.n, weights)) == config.swapped
        return 1 if few_columns else band, 0, -1
    return band, 0, lead


def _flush_nanoseconds(problem: Problem) -> int:
    """For how much of each period weights that are read once go through L2 like any other data."""
    traits, load = problem.traits, problem.load
    tokens = problem.m if traits.grouping in ALONG_M else load.m * load.groups
    stored = tokens * load.n * traits.out_dtype.itemsize
    if stored < 10e6:  # these stay in L2
        return 0
    read = load.groups * load.n * load.k * traits.parts * traits.b.dtype.itemsize
    return _FLUSH_PERIOD if stored > max(25e6, read / 12) else _FLUSH_NANOSECONDS


def _shares(config: Config) -> tuple[int, int]:
    """The parts in which a tile of A, and one of B, are loaded."""
    return (1, 1) if config.by_turns else (config.cluster_n, config.cluster_m)


def _most_patches(problem: Problem, config: Config) -> int:
    if problem.traits.grouping in ALONG_M:
        return config.patches(problem.m, problem.n) + config.patches(1, problem.n) * problem.groups
    return config.patches(problem.m, problem.n) * problem.groups


def _entry(problem: Problem, config: Config, needs: Resources, loaded_width: int) -> tuple[Any, ...]:
    """A problem's five tensor maps and its Shape."""
    traits, _, rows, columns, depth, groups, a, b, (row_stride, column_stride, batch_stride), *_ = problem
    a_extent, b_extent = rows, columns * traits.parts
    check_limit("the largest of M, N and K", max(a_extent, b_extent, depth), RAGGED_ROWS // traits.parts)
    if config.swapped:
        a, b, rows, columns, row_stride, column_stride = b, a, columns, rows, column_stride, row_stride
        a_extent, b_extent = b_extent, a_extent
    a_strip, b_strip = needs.a_strip, needs.b_strip
    if traits.edges_known:
        a_strip = a_strip if needs.a.mn_major else rows % config.block_m or a_strip
        b_strip = b_strip if needs.b.mn_major or len(needs.widths) > 1 else columns % config.block_n or b_strip
    a_shares, b_shares = _shares(config)
    a_map, a_strips = _operand_maps(needs.a, a, a_extent, depth, config.block_m, a_strip, a_shares)
    b_map, b_strips = _operand_maps(needs.b, b, b_extent, depth, loaded_width, b_strip, b_shares)
    batches, size = groups if batch_stride else 1, traits.out_dtype.itemsize
    # The stride of a dimension of size 1 is arbitrary, and may be one that TMA refuses.
    row_stride, column_stride = row_stride if rows > 1 else 0, column_stride if columns > 1 else 0
    if not needs.staged_pieces:
        out_map = a_map  # never used
    elif needs.out_transposed:
        out_map = _map(traits.out_dtype, rows, column_stride, batches, batch_stride, 128, needs.piece_n)
    else:
        out_map = _map(traits.out_dtype, columns, row_stride, batches, batch_stride, needs.piece_n * size, 64)
    shape = Shape(row_stride, column_stride, batch_stride, *a.scales, *b.scales, rows, columns, depth)
    return a_map, b_map, a_strips, b_strips, out_map, shape


def _operand_maps(
    form: Form, strides: Strides, extent: int, depth: int, block: int, strip: int, shares: int
) -> tuple[TensorMap, TensorMap]:
    """For a block's share of a whole tile, and for a strip of one."""
    layout, size = (strides.pitch, strides.batches, strides.batch), form.dtype.itemsize
    if form.mn_major:
        panels = _map(form.dtype, extent, *layout, strip * size, STEP_BYTES // size // shares)
        return panels, panels
    return _map(form.dtype, depth, *layout, STEP_BYTES, block // shares), _map(
        form.dtype, depth, *layout, STEP_BYTES, strip
    )


@lru_cache(maxsize=16384)
def _map(
    dtype: torch.dtype, inner: int, pitch: int, batches: int, batch_stride: int, swizzle: int, box_rows: int
) -> TensorMap:
    # Every map is ragged: the kernel supplies the row count, so a new token count encodes nothing.
    sizes, box = (inner, RAGGED_ROWS, batches), (swizzle // dtype.itemsize, box_rows)
    return ragged(tensor_map(dtype, sizes, (pitch, batch_stride), box, swizzle))
