"""The operators of the kernels that backward passes and FP8 training are made of."""

from typing import Any

import torch

from jitkern.activate import activate, activate_backward
from jitkern.fp8 import SCALE_BLOCK
from jitkern.moe.combine import combine
from jitkern.moe.routing import routing_table, table_sizes
from jitkern.moe.spread import spread
from jitkern.operators.definitions.quantize import empty_fp8
from jitkern.operators.operation import Operation, Tensor
from jitkern.quantize.both_ways import quantize_both_ways

_BY_ROWS, _BY_COLUMNS = (1, SCALE_BLOCK), (SCALE_BLOCK, 1)


def _activate(x: Tensor, gate: str | None) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2 if gate else x.shape[1])


def _activate_backward(grad: Tensor, x: Tensor, weights: Tensor | None, dtype: torch.dtype | None) -> Any:
    result = x.new_empty(x.shape, dtype=dtype)
    return result if weights is None else (result, result.new_empty(grad.shape), weights.new_empty(weights.shape))


def _quantize_both_ways(x: Tensor, rows: Tensor | None, offsets: Tensor | None, by_rows: bool, by_columns: bool) -> Any:
    gathered = x if rows is None else x.new_empty(rows.numel(), x.shape[1])
    return [
        empty_fp8(gathered, block, groups, torch.float8_e4m3fn, None) if wanted else None
        for wanted, block, groups in ((by_rows, _BY_ROWS, None), (by_columns, _BY_COLUMNS, offsets))
    ]


def _routing_table(expert_ids: Tensor, experts: int) -> Tensor:
    return expert_ids.new_empty(sum(table_sizes(expert_ids.numel(), experts)), dtype=torch.int32)


def _combine(y: Tensor, top: int) -> Tensor:
    return y.new_empty(y.shape[0] // top, y.shape[1])


def _spread(x: Tensor, top: int) -> Tensor:
    return x.new_empty(x.shape[0] * top, x.shape[1])


Operation(activate, _activate)
Operation(activate_backward, _activate_backward, results=3)
Operation(quantize_both_ways, _quantize_both_ways, results=6, blocks=lambda _: (_BY_ROWS, _BY_COLUMNS))
Operation(routing_table, _routing_table)
Operation(combine, _combine)
Operation(spread, _spread)
