"""Matrix products in plain torch: sums in float32 or wider, rounded once."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional

from jitkern.fp8 import Fp8

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def gemm(
    a: torch.Tensor | Fp8,
    b: torch.Tensor | Fp8,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    accumulate: bool = False,
) -> None:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        result = _widened(a, out) @ _widened(b, out)
    if bias is not None:
        result += bias
    result = ACTIVATIONS[activation](result)
    out.copy_(result + out if accumulate else result)


def grouped_gemm(
    a: torch.Tensor | Fp8,
    b: torch.Tensor | Fp8,
    out: torch.Tensor,
    *,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    accumulate: bool = False,
) -> None:
    if out.is_meta:
        return
    left, right, product = _widened(a, out), _widened(b, out), partial(gemm, accumulate=accumulate)
    if counts is not None:
        for group, count in enumerate(counts.clamp(min=0).tolist()):
            product(left[group, :count], right[group], out[group, :count])
    elif spans is not None:
        for begin, end, group in spans.tolist():
            if 0 <= group < len(right):
                rows = slice(max(begin, 0), max(end, 0))
                product(left[rows], right[group], out[rows])
    elif offsets is not None:
        ends = [0, *offsets.clamp(min=0).tolist()]
        for group, (begin, end) in enumerate(pairwise(ends)):
            if right.dim() == 2:
                product(left[:, begin:end], right[begin:end], out[group])
            else:
                product(left[begin:end], right[group], out[begin:end])
        if right.dim() == 3 and not accumulate:
            out[ends[-1] :] = 0


def _widened(operand: torch.Tensor | Fp8, out: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(out.dtype, torch.float32)
    return operand.dequantize(wide) if isinstance(operand, Fp8) else operand.to(wide)
