"""Folding any number of broadcast batch dimensions into M and the kernel's one batch dimension."""

from itertools import product
from math import prod
from typing import NamedTuple

from jitkern.errors import JitkernError
from jitkern.gemm.operands import Operand, Output
from jitkern.gemm.problem import Order
from jitkern.gemm.slots import A
from jitkern.runtime.integers import check_limit

_MOST_LAUNCHES = 2**16


class Axis(NamedTuple):
    """A dimension's size, and its strides in a, b, out, a's scales and b's scales."""

    size: int
    strides: tuple[int, ...]


_NO_AXIS = Axis(1, (0,) * 5)


def broadcast(a: Operand, b: Operand) -> tuple[int, ...]:
    if not b.batch_shape:
        return a.batch_shape
    rank = max(len(a.batch_shape), len(b.batch_shape))
    pairs = list(zip(*((1,) * (rank - len(x.batch_shape)) + x.batch_shape for x in (a, b)), strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise JitkernError(
            f"the batch dimensions of a and b must broadcast, got {list(a.batch_shape)} and {list(b.batch_shape)}"
        )
    return tuple(right if left == 1 else left for left, right in pairs)


def fold(a: Operand, b: Operand, out: Output) -> tuple[Axis, Axis, list[tuple[int, ...]]]:
    """The M axis, the batch axis, and the byte offsets of each launch's addresses if further axes remain."""
    rows = Axis(a.extent, (a.pitch, 0, out.strides[-2], a.scale_strides[0], 0))
    rank = len(out.shape) - 2
    if rank == 0 or 0 in out.shape:
        return rows, _NO_AXIS, []

    def stride(x: Operand, strides: tuple[int, ...], dim: int) -> int:
        return strides[dim] if -dim <= len(strides) and x.batch_shape[dim] > 1 else 0

    axes: list[Axis] = []
    for dim in range(-1, -rank - 1, -1):
        values = [stride(x, x.batch_strides, dim) for x in (a, b)]
        scales = [stride(x, x.scale_batch_strides, dim) for x in (a, b)]
        axis = Axis(out.shape[dim - 2], (*values, out.strides[dim - 2], *scales))
        # Rows join only where TMA strides over them, where b is shared, and where no scale block would straddle two.
        straddles = a.form.granule > 1 and (a.scale_strides[0] or scales[0])
        joins_rows = not (a.form.mn_major or out.order == Order.column_major or values[1] or scales[1] or straddles)
        if axis.size == 1:
            continue
        if joins_rows and (joined := _joined(rows, axis)):
            rows = joined
        elif axes and (joined := _joined(axes[-1], axis)):
            axes[-1] = joined
        else:
            axes.append(axis)

    batch, *others = sorted(axes, reverse=True) or [_NO_AXIS]
    if not others:
        return rows, batch, []
    check_limit(
        "the number of launches for batch dimensions that do not merge", prod(x.size for x in others), _MOST_LAUNCHES
    )
    sizes = (a.dtype.itemsize, b.dtype.itemsize, out.dtype.itemsize, 4, 4)

    def byte_offsets(index: tuple[int, ...]) -> tuple[int, ...]:
        steps = [[i * stride for stride in axis.strides] for i, axis in zip(index, others, strict=True)]
        return *(0,) * A, *(size * sum(own) for size, *own in zip(sizes, *steps, strict=True))

    return rows, batch, [byte_offsets(index) for index in product(*(range(axis.size) for axis in others))]


def _joined(inner: Axis, outer: Axis) -> Axis | None:
    if inner.size == 1:
        return outer
    if all(step * inner.size == stride for step, stride in zip(inner.strides, outer.strides, strict=True)):
        return Axis(inner.size * outer.size, inner.strides)
    return None
