"""The order of a product's addresses, and refusing an output that overlaps another of its tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from jitkern.fp8 import Fp8, Matrix
from jitkern.runtime.arguments import check_disjoint

# These three, then the next five for each problem.
BIAS, TABLE, COUNTER = range(3)
A, B, OUT, A_SCALES, B_SCALES = range(3, 8)
SLOTS_PER_PROBLEM = 5
ROWS, OUT_SCALES = 8, 9  # follow only where a product has one of them

NO_BIAS_OR_TABLE = (0, 0)  # a list's first addresses

# A list puts the problem's position in the braces.
_NAMES = {
    BIAS: "bias",
    TABLE: "the table of groups",
    A: "a{}",
    B: "b{}",
    OUT: "out{}",
    A_SCALES: "a{}.scales",
    B_SCALES: "b{}.scales",
    ROWS: "rows",
}


def by_slot(
    a: Matrix, b: Matrix, bias: torch.Tensor | None, table: torch.Tensor | None, rows: torch.Tensor | None = None
) -> dict[int, torch.Tensor]:
    tensors: dict[int, Any] = {A: a, B: b, BIAS: bias, TABLE: table, ROWS: rows}
    if isinstance(a, Fp8) and isinstance(b, Fp8):
        tensors |= {A: a.values, B: b.values, A_SCALES: a.scales, B_SCALES: b.scales}
    return {slot: tensor for slot, tensor in tensors.items() if tensor is not None}


def refuse_overlap(out: torch.Tensor, inputs: dict[int, torch.Tensor]) -> None:
    check_disjoint("out", out, {_NAMES[slot].format(""): tensor for slot, tensor in inputs.items()})


def listed_by_slot(a: Sequence[Any], b: Sequence[Any], outs: Sequence[torch.Tensor]) -> list[Any]:
    tensors: list[Any] = [None] * A
    for x, y, out in zip(a, b, outs, strict=True):
        tensors += (x.values, y.values, out, x.scales, y.scales) if isinstance(x, Fp8) else (x, y, out, None, None)
    return tensors


def listed_name(slot: int) -> str:
    position, role = divmod(slot - A, SLOTS_PER_PROBLEM)
    return _NAMES[A + role].format(f"[{position}]")


def refuse_listed_overlap(tensors: Sequence[Any], addresses: Sequence[int], spans: Sequence[int]) -> None:
    """Sweeps over the tensors by address, so that only neighbours in memory are compared."""
    open_outputs: list[int] = []
    open_inputs: list[int] = []
    for slot in sorted((slot for slot, size in enumerate(spans) if size), key=addresses.__getitem__):
        start, is_output = addresses[slot], (slot - OUT) % SLOTS_PER_PROBLEM == 0
        for others in (open_outputs, open_inputs) if is_output else (open_outputs,):
            others[:] = [other for other in others if addresses[other] + spans[other] > start]
            for other in others:
                written, read = (slot, other) if is_output else (other, slot)
                check_disjoint(listed_name(written), tensors[written], {listed_name(read): tensors[read]})
        (open_outputs if is_output else open_inputs).append(slot)
