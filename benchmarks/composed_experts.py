"""The peer of FP8 experts: two DeepGEMM products, with torch.compile's kernels before, between and after them.

The glue is as lean as torch allows. It counts instead of sorting, quantises each token once, touches no padding row,
and writes scales in the layout that DeepGEMM reads without a conversion.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from benchmarks.operands import pair
from jitkern.fp8 import SCALE_BLOCK, Fp8
from jitkern.runtime.integers import ceil_div, round_up

_ALIGNMENT = 128

Scaled = tuple[torch.Tensor, torch.Tensor]


def run(
    library: ModuleType, masked: bool, x: torch.Tensor, gate_up: Fp8, down: Fp8, ids: torch.Tensor, shares: torch.Tensor
) -> Any:
    experts, pairs = gate_up.shape[0], ids.numel()

    def product(operand: Scaled, weights: Fp8, table: torch.Tensor) -> torch.Tensor:
        (values, scales), out = operand, x.new_empty(*layout, weights.shape[1])
        if masked:
            library.fp8_m_grouped_gemm_nt_masked(operand, pair(weights), out, table, ceil_div(pairs, experts))
        else:
            library.m_grouped_fp8_gemm_nt_contiguous((values[0], scales[0]), pair(weights), out[0], table)
        return out.flatten(0, 1)

    if masked:
        layout = (experts, round_up(len(x), _ALIGNMENT))
    else:
        layout = (1, (pairs + min(pairs, experts) * (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT)
    operand, rows, table = _compiled(_dispatch)(x, ids, experts, layout, masked)
    gated = _compiled(_gate)(product(operand, gate_up, table), rows, layout)
    return _compiled(_combine)(product(gated, down, table), rows, shares)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 64  # one for each case
    return torch.compile(function, fullgraph=True, dynamic=False)


def _dispatch(
    x: torch.Tensor, ids: torch.Tensor, experts: int, layout: tuple[int, int], masked: bool
) -> tuple[Scaled, torch.Tensor, torch.Tensor]:
    """The first product's operand, the row of each pair in it, and DeepGEMM's table."""
    every = torch.arange(experts, device=x.device)
    so_far = (ids == every[:, None, None]).any(-1).cumsum(-1, dtype=torch.int32)  # [experts, tokens]
    counts = so_far[:, -1]
    if masked:
        starts, table = every * layout[1], counts.contiguous()
    else:
        padded = (counts + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        starts = padded.cumsum(0) - padded
        row = torch.arange(layout[1], device=x.device)
        owner = torch.bucketize(row, starts, right=True) - 1
        table = torch.where(row < (starts + counts)[owner], owner, -1).int()
    rows = starts[ids] + so_far.T.gather(1, ids) - 1
    values, scales = _quantize(x)
    # Copied as words, or the compiler would cast a token again for each of its rows.
    words, scales = _scatter(values.view(torch.int32)[:, None], scales[:, None], rows, layout)
    return (words.view(values.dtype), scales), rows, table


def _gate(projected: torch.Tensor, rows: torch.Tensor, layout: tuple[int, int]) -> Scaled:
    gate, up = projected[rows].float().chunk(2, -1)
    return _scatter(*_quantize(functional.silu(gate) * up), rows, layout)


def _combine(results: torch.Tensor, rows: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    terms = [results[rows[:, i]].float() * shares[:, i, None] for i in range(rows.shape[1])]
    return sum(terms[1:], terms[0]).to(results.dtype)


def _quantize(x: torch.Tensor) -> Scaled:
    blocks = x.float().unflatten(-1, (-1, SCALE_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def _scatter(values: torch.Tensor, scales: torch.Tensor, rows: torch.Tensor, layout: tuple[int, int]) -> Scaled:
    batches, capacity = layout
    all_values = values.new_empty(batches * capacity, values.shape[-1])
    all_scales = scales.new_empty(batches, scales.shape[-1], capacity)
    all_values[rows] = values
    all_scales[rows // capacity, :, rows % capacity] = scales
    return all_values.unflatten(0, layout), all_scales.mT
