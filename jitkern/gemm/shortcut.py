"""The commonest call, on aligned 16-bit tensors read in place, at two thirds of the general path's host time."""

from collections.abc import Callable
from typing import Any

import torch

from jitkern.gemm.call import Product, mark_modified
from jitkern.runtime.arguments import is_aligned, span
from jitkern.runtime.launch import Bound
from jitkern.runtime.memo import guard

# shortcut(a, b, bias, out) -> out, or None for any call in doubt, which the general path then makes or refuses.
Shortcut = Callable[[Any, Any, Any, Any], torch.Tensor | None]


def shortcut_for(product: Product, run: Bound, a: Any, b: Any, bias: Any, out: Any) -> Shortcut | None:
    given = [tensor for tensor in (a, b, bias, out) if tensor is not None]
    if product.problem.traits.scaled or product.copies or product.repeats or not all(map(is_aligned, given)):
        return None
    matches, needs_grad = guard(*given), any(tensor.requires_grad for tensor in given)
    (shape, strides, dtype, _), where = product.out, product.a.device
    a_span, b_span, bias_span, out_span = (0 if tensor is None else span(tensor) for tensor in (a, b, bias, out))

    def returning(a: Any, b: Any, bias: Any, _: None) -> torch.Tensor | None:
        if not (matches(a, b) if bias is None else matches(a, b, bias)) or (needs_grad and torch.is_grad_enabled()):
            return None
        left, right, offset = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (left | right) & 15:
            return None
        out = torch.empty_strided(shape, strides, dtype=dtype, device=where)
        run((offset, 0, left, right, out.data_ptr(), 0, 0))
        return out

    def filling(a: Any, b: Any, bias: Any, out: torch.Tensor) -> torch.Tensor | None:
        if not (matches(a, b, out) if bias is None else matches(a, b, bias, out)):
            return None
        left, right, target, offset = a.data_ptr(), b.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (
            (left | right | target) & 15
            or -a_span < left - target < out_span
            or -b_span < right - target < out_span
            or (offset and -bias_span < offset - target < out_span)
            or (needs_grad and torch.is_grad_enabled())
        ):
            return None
        mark_modified((out,))
        run((offset, 0, left, right, target, 0, 0))
        return out

    return returning if out is None else filling
