"""Gradients of jitkern.gemm, themselves computed by it."""

from collections.abc import Callable
from typing import Any

import torch

from jitkern.errors import refuse_gradients
from jitkern.reference.gemm import ACTIVATIONS

Gemm = Callable[..., torch.Tensor]


def differentiable_gemm(
    gemm: Gemm, a: Any, b: Any, bias: Any, activation: str | None, out: Any, out_dtype: Any
) -> torch.Tensor:
    if out is not None:
        raise refuse_gradients("gemm with out=")
    if not isinstance(b, torch.Tensor):
        raise refuse_gradients("gemm on Fp8 operands")
    result: torch.Tensor = _Gemm.apply(gemm, a, b, bias, activation, out_dtype)
    return result


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gemm: Gemm, a: torch.Tensor, b: torch.Tensor, bias: Any, activation: Any, out_dtype: Any
    ) -> torch.Tensor:
        ctx.gemm, ctx.activation = gemm, activation
        ctx.save_for_backward(a, b, bias)
        return gemm(a, b, bias=bias, activation=activation, out_dtype=out_dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gemm, (a, b, bias) = ctx.gemm, ctx.saved_tensors
        _, needs_a, needs_b, needs_bias, _, _ = ctx.needs_input_grad
        if ctx.activation is not None:  # its argument is recomputed, where keeping it would double the saved output
            argument = gemm(a, b, bias=bias, out_dtype=torch.float32).requires_grad_()
            with torch.enable_grad():
                (grad,) = torch.autograd.grad(ACTIVATIONS[ctx.activation](argument), argument, grad.float())
        grad_a = grad_b = grad_bias = None
        if needs_bias:
            grad_bias = grad.flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
        grad = grad.to(a.dtype).contiguous()
        if needs_a:
            grad_a = gemm(grad, b.mT).sum_to_size(a.shape)
        if needs_b:
            if b.dim() == 2:
                a, grad = a.flatten(0, -2), grad.flatten(0, -2)
            # In b's own layout, so that the gradient of w in gemm(x, w.T) is contiguous like w.
            grad_b = (gemm(grad.mT, a).mT if b.stride(-2) == 1 else gemm(a.mT, grad)).sum_to_size(b.shape)
        return None, grad_a, grad_b, grad_bias, None, None
