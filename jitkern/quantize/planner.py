"""From a problem to its launches. The kernels see matrices of rows x K, whose values are contiguous along K."""

from enum import Enum, auto
from functools import cache
from math import prod
from typing import NamedTuple

import torch

from jitkern.fp8 import SCALE_BLOCK
from jitkern.quantize.problem import Problem
from jitkern.runtime.integers import ceil_div, power_of_two_above
from jitkern.runtime.kernel import Constant, Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Float32, Int32, Int64, Parameters
from jitkern.runtime.plan import Plan
from jitkern.runtime.workspace import NO_WORKSPACE, Workspace

# A call's addresses.
X, VALUES, SCALES, WORKSPACE, OFFSETS, PADDED_OFFSETS = range(6)

PIECE = 8  # elements that a thread loads or stores at once
MOST_THREADS = 1024
ROW_FOLDS = 4
MEASURING_BLOCKS_PER_SM = 4
MOST_PARTS_PER_ROW = 64
PAD_GROUPS_THREADS = 128


class Pass(Enum):
    """How a thread block learns its scales. templates/quantize/cast.cu explains each."""

    tile = auto()
    measure = auto()
    measured = auto()


class Tile(NamedTuple):
    """A thread holds `thread_rows` x PIECE elements."""

    thread_rows: int
    row_threads: int
    k_threads: int
    transposed: bool = False

    @property
    def rows(self) -> int:
        return self.thread_rows * self.row_threads

    @property
    def k(self) -> int:
        return self.k_threads * PIECE


# The fastest of those timed on an H100, from 16 to 32,768 rows.
ROWS_TILE = Tile(2, 16, SCALE_BLOCK // PIECE)
SQUARE_TILE = Tile(8, 16, SCALE_BLOCK // PIECE)
TRANSPOSED_TILE = Tile(PIECE, 8, SCALE_BLOCK // PIECE, transposed=True)
TRANSPOSED_SQUARE_TILE = SQUARE_TILE._replace(transposed=True)
TENSOR_TILE = Tile(4, 8, 32)


class Matrices(NamedTuple):
    x_batch: Int64
    x_row: Int64
    x_k: Int64
    values_batch: Int64
    values_row: Int64
    scales_batch: Int64
    scales_row: Int64
    scales_k: Int64
    rows: Int32
    k: Int32
    vectors: Int32
    smallest_amax: Float32


class Grid(NamedTuple):
    row_blocks: Int32
    k_blocks: Int32
    parts: Int32 = 0


class Groups(NamedTuple):
    groups: Int32
    length: Int32
    tiles: Int32


def plan_problem(problem: Problem, sms: int) -> Plan:
    if 0 in problem.x.shape or 0 in problem.values.shape:
        return Plan("quantize", problem)
    batches, matrices, transposed = as_matrices(problem)
    square, whole = problem.block[0] == problem.block[1], None in problem.block
    if transposed:
        tile = TRANSPOSED_SQUARE_TILE if square else TRANSPOSED_TILE
    elif square:
        tile = TENSOR_TILE if whole else SQUARE_TILE
    elif not whole:
        tile = ROWS_TILE
    elif batches == 1 and _folds(matrices.k):
        batches, matrices, square = matrices.rows, _fold_rows(matrices), True
        tile = Tile(ROW_FOLDS, 1, _threads_to_span(matrices.k))
    else:
        threads = _threads_to_span(matrices.k)
        tile = Tile(2, 1 if threads > 32 else 4, threads) if threads <= MOST_THREADS else ROWS_TILE
    grid = Grid(ceil_div(matrices.rows, tile.rows), ceil_div(matrices.k, tile.k))

    def cast(pass_: Pass, grid: Grid) -> Launch:
        grouped = problem.groups is not None
        kernel = _cast_kernel(pass_, tile, square, grouped, problem.x_dtype, problem.dtype, problem.power_of_two)
        blocks = batches * grid.row_blocks * grid.k_blocks
        return Launch(kernel, blocks, (X, VALUES, SCALES, WORKSPACE), (), (matrices, grid))

    workspace = NO_WORKSPACE
    # A matrix or a column grows with the token count, so its kernels must not depend on whether it fits one tile.
    if whole and (tile == TENSOR_TILE or transposed or grid.k_blocks > 1):
        measuring = _measuring_grid(grid, square, ceil_div(MEASURING_BLOCKS_PER_SM * sms, batches))
        workspace = Workspace({"maxima": 4 * batches * measuring.parts * (1 if square else matrices.rows)})
        launches = [cast(Pass.measure, measuring), cast(Pass.measured, grid._replace(parts=measuring.parts))]
    elif problem.groups is None:
        launches = [cast(Pass.tile, grid)]
    else:
        pad, workspace = pad_groups(problem, (OFFSETS, PADDED_OFFSETS, WORKSPACE))
        launches = [pad, cast(Pass.tile, grid)]
    return Plan("quantize", problem, tile, tuple(launches), workspace)


def pad_groups(problem: Problem, slots: tuple[int, int, int]) -> tuple[Launch, Workspace]:
    """The launch that reads offsets and writes the padded ones and a workspace, whose addresses are at `slots`."""
    padded_length = problem.values.shape[-2 if problem.column_major else -1]
    groups = Groups(problem.groups or 0, problem.length, padded_length // SCALE_BLOCK)
    blocks = ceil_div(groups.tiles, PAD_GROUPS_THREADS // 32)
    return Launch(_pad_groups_kernel(), blocks, slots, (), (groups,)), Workspace({"sources": 8 * groups.tiles})


def cast_constants(x_dtype: torch.dtype, dtype: torch.dtype, power_of_two: bool) -> dict[str, Constant]:
    """What templates/quantize/piece.cuh reads."""
    return {"Input": x_dtype, "Output": dtype, "POWER_OF_TWO": power_of_two, "PIECE": PIECE}


def as_matrices(problem: Problem) -> tuple[int, Matrices, bool]:
    """How many matrices there are, their layout, and whether x is contiguous along the rows instead of K."""
    layouts = (problem.x, problem.values, problem.scales)
    x, values, scales = (layout.transposed() if problem.column_major else layout for layout in layouts)
    x_batch, values_batch, scales_batch = (layout.batch_stride() or 0 for layout in layouts)
    *batch, rows, k = values.shape
    batches, (x_row, x_k) = prod(batch), x.strides[-2:]
    transposed = x_row == 1 != x_k
    if 1 in problem.block and not transposed and (rows == 1 or x_batch == rows * x_row) and batches > 1:
        # Rows are independent, so matrices of a few rows need not leave their tiles half empty.
        batches, rows, x_row = 1, batches * rows, x_batch // rows
    outer = (x_batch, x_k if transposed else x_row)
    aligned = problem.aligned and all(stride * problem.x_dtype.itemsize % 16 == 0 for stride in outer)
    scales_row, scales_k = scales.strides[-2:]
    strides = (x_batch, x_row, x_k, values_batch, values.strides[-2], scales_batch, scales_row, scales_k)
    vectors = aligned and (transposed or x_k == 1)
    return batches, Matrices(*strides, rows, k, vectors, problem.smallest_amax), transposed


def _threads_to_span(k: int) -> int:
    return max(power_of_two_above(ceil_div(k, PIECE)), 16)


def _folds(k: int) -> bool:
    return k % (ROW_FOLDS * PIECE) == 0 and 32 <= _threads_to_span(k // ROW_FOLDS) <= MOST_THREADS


def _fold_rows(m: Matrices) -> Matrices:
    """Each row as a matrix of its own with one scale, so that a thread block holds it with few threads."""
    k = m.k // ROW_FOLDS
    strides = (m.x_row, k * m.x_k, m.x_k, m.values_row, k, m.scales_row, 0, 0)
    return Matrices(*strides, ROW_FOLDS, k, m.vectors, m.smallest_amax)


def _measuring_grid(tiles: Grid, square: bool, blocks: int) -> Grid:
    """About `blocks` thread blocks for each matrix. Each one that casts reads all the parts of its scales."""
    if square:
        k_blocks = min(tiles.k_blocks, blocks)
        row_blocks = min(tiles.row_blocks, blocks // k_blocks)
        return Grid(row_blocks, k_blocks, row_blocks * k_blocks)
    k_blocks = min(tiles.k_blocks, ceil_div(blocks, tiles.row_blocks), MOST_PARTS_PER_ROW)
    return Grid(tiles.row_blocks, k_blocks, k_blocks)


@cache
def _cast_kernel(
    pass_: Pass, tile: Tile, square: bool, grouped: bool, x_dtype: torch.dtype, dtype: torch.dtype, power_of_two: bool
) -> Kernel:
    threads = tile.row_threads * tile.k_threads
    return Kernel(
        name=f"quantize_{pass_.name}",
        template="quantize/cast.cu",
        constants={
            **cast_constants(x_dtype, dtype, power_of_two),
            "PASS": pass_,
            "ROWS_SHARE": square,
            "GROUPED": grouped,
            "TRANSPOSED": tile.transposed,
            "THREAD_ROWS": tile.thread_rows,
            "ROW_THREADS": tile.row_threads,
            "K_THREADS": tile.k_threads,
        },
        parameters=Parameters(0, 4, (Matrices, Grid)),
        threads=threads,
        shared_bytes=4 * threads * (1 if square else tile.thread_rows),
    )


@cache
def _pad_groups_kernel() -> Kernel:
    parameters = Parameters(0, 3, (Groups,))
    return Kernel(
        "quantize_pad_groups", "quantize/pad_groups.cu", {"TILE_K": SCALE_BLOCK}, parameters, PAD_GROUPS_THREADS
    )
