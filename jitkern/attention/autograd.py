"""Gradients of jitkern.attention and jitkern.merge_attention."""

from collections.abc import Callable
from typing import Any

import torch

from jitkern.attention.backward_api import attention_backward
from jitkern.attention.call import EXTRAS, Call
from jitkern.reference import attention as reference

Tensor = torch.Tensor


class Attention(torch.autograd.Function):
    """Takes a prepared call that gives the LSE, its workspace, the backward's options, q, k, v and the extras."""

    @staticmethod
    def forward(ctx: Any, call: Call, workspace: Any, options: dict[str, Any], *tensors: Any) -> tuple[Tensor, Tensor]:
        out, lse = call(tensors[0], tensors[1], tensors[2], None, workspace, tensors[3:])
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, *extras = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        named = dict(zip(EXTRAS, extras, strict=False))
        gradients = attention_backward(dout, q, k, v, out, lse, dlse=dlse, **ctx.options, **named)
        return None, None, None, *gradients, *[None] * (3 + len(extras) - len(gradients))


class Merge(torch.autograd.Function):
    """Takes a prepared call, and each part's output and LSE in turn. The backward is elementwise, and left to torch."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., tuple[Tensor, Tensor]], *parts: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*parts)
        return call(parts[::2], parts[1::2])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parts = [part.detach().requires_grad_() for part in ctx.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(reference.merge_attention(parts[::2], parts[1::2]), parts, gradients)
