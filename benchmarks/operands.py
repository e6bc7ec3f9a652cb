"""Random operands for the products, in the layouts that every contender reads without a copy, and their check."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from benchmarks.case import Trial, check_close
from jitkern.fp8 import SCALE_BLOCK, Fp8
from jitkern.runtime.integers import ceil_div, round_up

Operand = torch.Tensor | Fp8

ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1}

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SAMPLED_ROWS = 16
_DEEP_GEMM_MODULES = {"compat": "jitkern.compat.deep_gemm", "deepgemm": "deep_gemm"}


def activations(dtype: str, device: torch.device, *shape: int) -> Operand:
    """[..., rows, K]. In FP8 with 1x128 blocks, whose scales run along the rows in 16-byte aligned columns."""
    if dtype in _HALF_TYPES:
        return torch.randn(shape, dtype=_HALF_TYPES[dtype], device=device)
    values, scales = _quantized(shape, 1, device)
    *batch, rows, blocks = scales.shape
    columns = scales.new_empty(*batch, blocks, round_up(rows, 4))[..., :rows].mT
    return Fp8(values, columns.copy_(scales), (1, SCALE_BLOCK))


def weights(dtype: str, device: torch.device, *shape: int) -> Operand:
    """[..., N, K]. In FP8 with 128x128 blocks."""
    if dtype in _HALF_TYPES:
        return torch.randn(shape, dtype=_HALF_TYPES[dtype], device=device)
    return Fp8(*_quantized(shape, SCALE_BLOCK, device), (SCALE_BLOCK, SCALE_BLOCK))


def poisoned(device: torch.device, *shape: int, dtype: str = "bf16") -> torch.Tensor:
    return torch.full(shape, torch.nan, dtype=_HALF_TYPES.get(dtype, torch.bfloat16), device=device)


def part(operand: Operand, index: Any) -> Operand:
    """One group of a batched operand, or some rows of activations."""
    if isinstance(operand, Fp8):
        return Fp8(operand.values[index], operand.scales[index], operand.block)
    return operand[index]


def check_product(out: torch.Tensor, a: Operand, b: Operand, initial: torch.Tensor | None = None) -> float:
    """Hold `out` against `initial + a @ b.T` in float64, on evenly spaced rows that include the last."""
    if out.isnan().any():
        raise AssertionError("the output holds NaN")
    step = ceil_div(len(out), _SAMPLED_ROWS)
    rows = slice((len(out) - 1) % step, None, step)
    product = exact(part(a, rows)) @ exact(b).T
    return check_close(out[rows], product if initial is None else product + initial[rows])


def pair(operand: Operand) -> Any:
    """An operand as DeepGEMM takes it."""
    return (operand.values, operand.scales) if isinstance(operand, Fp8) else operand


def through_deep_gemm(trial: Callable[[ModuleType, Any], Trial]) -> dict[str, Callable[[Any], Trial]]:
    """DeepGEMM and jitkern's adapter share their signatures, so one trial serves both."""
    return {name: partial(_with_library, trial, module) for name, module in _DEEP_GEMM_MODULES.items()}


def _with_library(trial: Callable[[ModuleType, Any], Trial], module: str, inputs: Any) -> Trial:
    return trial(library(module), inputs)


@cache
def library(module: str) -> ModuleType:
    imported = importlib.import_module(module)
    imported.set_pdl(True)
    return imported


def _quantized(shape: tuple[int, ...], block_rows: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, rows, depth = shape
    blocked = (*batch, ceil_div(rows, block_rows), block_rows, depth // SCALE_BLOCK, SCALE_BLOCK)
    data = torch.randn(blocked, dtype=torch.bfloat16, device=device)
    scales = data.abs().amax((-3, -1), keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    values = data.div_(scales).to(torch.float8_e4m3fn).view(*batch, -1, depth)[..., :rows, :]
    return values.contiguous(), scales.squeeze((-3, -1))


def exact(operand: Operand) -> torch.Tensor:
    return operand.dequantize(torch.float64) if isinstance(operand, Fp8) else operand.double()
