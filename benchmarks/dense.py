"""The suite `dense`: x @ w.T in 16 bits and in block-scaled FP8."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

import jitkern
from benchmarks.case import Case, Trial
from benchmarks.operands import ITEM_BYTES, activations, check_product, pair, poisoned, through_deep_gemm, weights


def dense(dtype: str, m: int, n: int, k: int, layout: str = "nt") -> Case:
    """The layout says how a [m, k] and b [k, n] are stored: as they are (n) or transposed (t)."""

    def inputs(device: torch.device) -> Any:
        x = activations(dtype, device, m, k) if layout[0] == "n" else activations(dtype, device, k, m).mT
        return x, weights(dtype, device, n, k) if layout[1] == "t" else weights(dtype, device, k, n).mT

    def trial(x: Any, w: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Trial:
        out = poisoned(x.device, m, n, dtype=dtype)
        return Trial(partial(function, *args, out=out, **kwargs), lambda _: check_product(out, x, w))

    def ours(operands: Any) -> Trial:
        x, w = operands
        return trial(x, w, jitkern.gemm, x, w.mT)

    def cublas(operands: Any) -> Trial:
        x, w = operands
        if dtype != "fp8":
            return trial(x, w, torch.mm, x, w.T)
        return trial(x, w, torch._scaled_mm, x.values, w.values.T, x.scales, w.scales.T, out_dtype=torch.bfloat16)

    def deep_gemm(library: ModuleType, operands: Any) -> Trial:
        x, w = operands
        function = getattr(library, f"{dtype}_gemm_nt")
        return trial(x, w, lambda out: function(pair(x), pair(w), out, compiled_dims="mn" if layout == "tn" else "nk"))

    contenders = {"jitkern": ours, **through_deep_gemm(deep_gemm), "cublas": cublas}
    if dtype == "fp16":
        del contenders["deepgemm"]
    if dtype != "fp8":
        del contenders["compat"]  # it is jitkern.gemm under another name
    elif m % 4:
        del contenders["cublas"]  # its block-scaled product needs a multiple of 4 rows
    return Case((m + n) * k * ITEM_BYTES[dtype] + m * n * 2, inputs, contenders)
