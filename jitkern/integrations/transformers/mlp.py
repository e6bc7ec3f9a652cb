"""Llama's MLP, with its gate and up projections as one product."""

from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import jitkern
from jitkern.activate import activate, activate_backward
from jitkern.integrations.transformers.activations import activation_name
from jitkern.integrations.transformers.checkpoints import BlockFp8Linear, transposed_fp8
from jitkern.nn import Linear, linear

Tensor = torch.Tensor


class GatedMlp(nn.Module):
    """Falls back on separate layers whenever someone could tell: they are hooked, wrapped, moved or sharded."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any

    def forward(self, x: Tensor) -> Any:
        gate, up, activation = self.gate_proj, self.up_proj, self.act_fn
        name = activation_name(activation)
        if name is None or torch.compiler.is_compiling() or _hooked(gate, up, activation) or not _joined(gate, up):
            return self.down_proj(activation(gate(x)) * up(x))
        tokens = x.reshape(-1, x.shape[-1])
        if type(gate) is BlockFp8Linear:
            weight = transposed_fp8(_doubled(gate.weight), _doubled(gate.weight_scale_inv))
            hidden = jitkern.gemm(tokens, weight, activation=name, gate="halves")
        elif torch.is_grad_enabled():  # keeps the activation's argument, which gemm's backward would recompute
            hidden = _Activate.apply(linear(tokens, _Join.apply(gate.weight, up.weight)), name)
        else:
            hidden = jitkern.gemm(tokens, _doubled(gate.weight).mT, activation=name, gate="halves")
        return self.down_proj(hidden.view(*x.shape[:-1], gate.out_features))


def is_gated_mlp(module: nn.Module) -> bool:
    """Dozens of models copy Llama's forward, and a few add a clamp or a dropout, so the code itself is compared."""
    own, known = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    same = own is not None and (own.co_code, own.co_names) == (known.co_code, known.co_names)
    return same or type(module) is GatedMlp


def lay_side_by_side(gate: Any, up: Any) -> bool:
    """Whether the two layers can be one product. If so, their weights now share one allocation."""
    if not _alike(gate, up) or (type(gate) is BlockFp8Linear and gate.out_features % gate.block_size[0]):
        return False
    for name, first in gate.named_parameters():
        second = getattr(up, name)
        first.data, second.data = torch.stack([first.data, second.data])
    return True


class _Join(torch.autograd.Function):
    """`torch.cat` of two matrices that already lie side by side."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return _doubled(first.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.chunk(2)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(projected)
        ctx.activation = activation
        return activate(projected, activation=activation, gate="halves")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return activate_backward(grad, *ctx.saved_tensors, activation=ctx.activation, gate="halves"), None


def _alike(gate: Any, up: Any) -> bool:
    kind = type(gate)
    if kind is not type(up) or not (kind is BlockFp8Linear or (kind is Linear and not (gate.fp8 or up.fp8))):
        return False
    first, second = gate.weight, up.weight
    plain = type(first) is type(second) is nn.Parameter and gate.bias is up.bias is None
    return plain and (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _joined(gate: Any, up: Any) -> bool:
    if not (_alike(gate, up) and _follows(gate.weight, up.weight)):
        return False
    return type(gate) is Linear or _follows(gate.weight_scale_inv, up.weight_scale_inv)


def _follows(first: Tensor, second: Tensor) -> bool:
    # Separate allocations may be neighbours too, but then the second has no offset.
    return second.data_ptr() - first.data_ptr() == first.nbytes and second.storage_offset() == first.numel()


def _doubled(first: Tensor) -> Tensor:
    """A matrix together with the one that follows it."""
    rows, columns = first.shape
    return first.as_strided((2 * rows, columns), (columns, 1))


def _hooked(*modules: Any) -> bool:
    return any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or "forward" in vars(each)
        for each in modules
        if isinstance(each, nn.Module)
    )
