"""The commonest call, on aligned 16-bit tensors read in place, at two thirds of the general path's host time."""

from typing import Any

import torch

from jitkern.gemm.call import Call, KernelCall
from jitkern.runtime.arguments import is_aligned, span
from jitkern.runtime.memo import guard
from jitkern.runtime.memory import mark_modified


class Shortcut:
    __slots__ = ("a_span", "b_span", "bias_span", "general", "matches", "needs_grad", "out_span", "run")

    def __init__(self, general: KernelCall, *a_b_bias_out: torch.Tensor | None) -> None:
        given = [tensor for tensor in a_b_bias_out if tensor is not None]
        self.general, self.run, self.matches = general, general.run, guard(*given)
        self.needs_grad = any(tensor.requires_grad for tensor in given)
        self.a_span, self.b_span, self.bias_span, self.out_span = (0 if x is None else span(x) for x in a_b_bias_out)

    def attempt(self, a: Any, b: Any, bias: Any, out: Any) -> torch.Tensor | None:
        """None for any call in doubt, which the general path then makes or refuses."""
        if out is None:
            matches = self.matches(a, b) if bias is None else self.matches(a, b, bias)
        else:
            matches = self.matches(a, b, out) if bias is None else self.matches(a, b, bias, out)
        if not matches or (self.needs_grad and torch.is_grad_enabled()):
            return None
        left, right, added = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (left | right) & 15:
            return None
        if out is None:
            out = self.general.new_output()
            target = out.data_ptr()
        else:
            target, out_span = out.data_ptr(), self.out_span
            if (
                target & 15
                or -self.a_span < left - target < out_span
                or -self.b_span < right - target < out_span
                or (added and -self.bias_span < added - target < out_span)
            ):
                return None
            mark_modified((out,))
        self.run((added, 0, 0, left, right, target))
        return out  # type: ignore[no-any-return]


def shortcut_for(call: Call, a: Any, b: Any, bias: Any, out: Any) -> Shortcut | None:
    if (
        not isinstance(call, KernelCall)
        or call.product
        or call.workspace.regions
        or call.scaled
        or call.output.quantized
    ):
        return None
    return Shortcut(call, a, b, bias, out) if out is None or is_aligned(out) else None
