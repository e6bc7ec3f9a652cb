"""Matrix products in plain torch: sums in float32 or wider, rounded once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional

from jitkern.fp8 import Fp8

CLAMP_LIMIT, CLAMPED_SLOPE = 7.0, 1.702  # gpt-oss's

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "clamped_silu": lambda x: (capped := x.clamp(max=CLAMP_LIMIT)) * torch.sigmoid(CLAMPED_SLOPE * capped),
}

# Each splits a product into the gate and what it scales.
GATES: dict[str, Callable[[torch.Tensor], Sequence[torch.Tensor]]] = {
    "halves": lambda x: x.tensor_split(2, -1),
    "interleaved": lambda x: (x[..., 0::2], x[..., 1::2]),
}


def activate(x: torch.Tensor, activation: str | None, gate: str | None = None) -> torch.Tensor:
    if gate is None:
        return ACTIVATIONS[activation](x)
    x, up = GATES[gate](x)
    if activation == "clamped_silu":
        up = up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1
    return ACTIVATIONS[activation](x) * up


def gemm(
    a: torch.Tensor | Fp8,
    b: torch.Tensor | Fp8,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: str | None = None,
    accumulate: bool = False,
) -> None:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        result = _widened(a, out) @ _widened(b, out)
    if bias is not None:
        result += bias
    result = activate(result, activation, gate)
    out.copy_(result + out if accumulate else result)


def grouped_gemm(
    a: torch.Tensor | Fp8,
    b: torch.Tensor | Fp8,
    out: torch.Tensor,
    *,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: str | None = None,
    accumulate: bool = False,
) -> None:
    if out.is_meta:
        return
    left, right = _widened(a, out), _widened(b, out)
    if rows is not None:
        left = left[rows.clamp(0, len(left) - 1)]

    def product(group: int, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        own = None if bias is None else bias[group]
        gemm(a, b, out, bias=own, activation=activation, gate=gate, accumulate=accumulate)

    if spans is not None:
        for begin, end, group, *padded in spans.tolist():
            if 0 <= group < len(right) and end > max(begin, 0):
                span = slice(max(begin, 0), end)
                product(group, left[span], right[group], out[span])
                out[end : max([end, *padded])] = 0
    elif offsets is not None:
        ends = [0, *offsets.clamp(min=0).tolist()]
        for group, (begin, end) in enumerate(pairwise(ends)):
            if right.dim() == 2:
                product(group, left[:, begin:end], right[begin:end], out[group])
            else:
                product(group, left[begin:end], right[group], out[begin:end])
        if right.dim() == 3 and not accumulate:
            out[ends[-1] :] = 0
    else:
        for group, count in enumerate([None] * len(right) if counts is None else counts.clamp(min=0).tolist()):
            product(group, left[group, :count], right[group], out[group, :count])


def _widened(operand: torch.Tensor | Fp8, out: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(out.dtype, torch.float32)
    return operand.dequantize(wide) if isinstance(operand, Fp8) else operand.to(wide)
