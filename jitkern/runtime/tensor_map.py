"""TMA descriptors as plain values, without an address, checked against the hardware's limits."""

from typing import NamedTuple

import torch

from jitkern.runtime.integers import INT32_MAX, check_limit

MAP_BYTES = 128
TMA_ALIGNMENT = 16
RAGGED_ROWS = 2**30

_RANK = 5
_MAX_STRIDE = 2**40 - TMA_ALIGNMENT
_RAGGED_WRAP = 2**64 // RAGGED_ROWS


class TensorMap(NamedTuple):
    """Five dimensions, innermost first. `strides` are the bytes of the outer four."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


def tensor_map(
    dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> TensorMap:
    """Describe up to five dimensions, innermost first. `strides` are the elements of all but the first.

    An empty dimension becomes one of size 1, which the encoder accepts and the kernel must not touch.
    """
    check_limit("a tensor dimension", max(sizes), INT32_MAX)
    # Where a dimension has one entry its stride is arbitrary, and may be one that TMA refuses.
    byte_strides = [stride * dtype.itemsize if size > 1 else 0 for size, stride in zip(sizes[1:], strides, strict=True)]
    check_limit("a stride in bytes", max(byte_strides, default=0), _MAX_STRIDE)
    unused = _RANK - len(sizes)
    return TensorMap(
        dtype,
        (*[size or 1 for size in sizes], *(1,) * unused),
        (*byte_strides, *(0,) * unused),
        (*box, *(1,) * (_RANK - len(box))),
        swizzle,
    )


def ragged(plain: TensorMap) -> TensorMap:
    """A three-dimensional map whose rows end where the kernel says, with no descriptor edit.

    `ragged()` in tile.cuh addresses row r as RAGGED_ROWS - end + r, so that the hardware clips at `end`. A fourth
    dimension adds `end` rows back, and a fifth takes RAGGED_ROWS rows off again by wrapping around 2^64.
    """
    (columns, rows, batches, _, _), (row_stride, batch_stride, _, _) = plain.sizes, plain.strides
    check_limit("the row count of a ragged tensor", rows, RAGGED_ROWS)
    check_limit("the row stride in bytes of a ragged tensor", row_stride, _RAGGED_WRAP)
    return TensorMap(
        plain.dtype,
        (columns, RAGGED_ROWS, batches, RAGGED_ROWS + 1, RAGGED_ROWS + 1),
        (row_stride, batch_stride, row_stride, _RAGGED_WRAP - row_stride),
        plain.box,
        plain.swizzle,
    )


def widest_swizzle(row_bytes: int) -> int:
    """The widest swizzle span whose panels tile a row. Under 32, there is none."""
    return min(128, row_bytes & -row_bytes)
