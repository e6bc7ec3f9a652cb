"""Puts a model's linear layers on jitkern's products."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.models.llama.modeling_llama import LlamaMLP

import jitkern
from jitkern.errors import JitkernError
from jitkern.integrations.transformers.activations import activation_name
from jitkern.integrations.transformers.checkpoints import check_fp8_module, transposed_fp8
from jitkern.nn import Linear

Tensor = torch.Tensor
Model = TypeVar("Model", bound=nn.Module)


class BlockFp8Linear(FP8Linear):  # type: ignore[misc]
    """A layer of a block-FP8 checkpoint. Its input is quantised in blocks of 1 x 128."""

    def forward(self, input: Tensor) -> Any:
        tokens = input.flatten(0, -2) if input.dim() > 1 else input[None]
        y = jitkern.gemm(tokens, transposed_fp8(self.weight, self.weight_scale_inv), bias=self.bias)
        return y.view(*input.shape[:-1], self.out_features)


class GatedMlp(nn.Module):
    """Llama's MLP. Without gradients, the gate, the up projection and the activation are one kernel."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any

    def forward(self, x: Tensor) -> Any:
        gate, up, activation = self.gate_proj, self.up_proj, self.act_fn
        fusible = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _hooked(gate, up, activation))
        if fusible and (name := activation_name(activation)) and (weight := _joined_weight(gate, up)) is not None:
            hidden = jitkern.gemm(x.flatten(0, -2) if x.dim() > 2 else x, weight, activation=name, gate="halves")
            return self.down_proj(hidden.view(*x.shape[:-1], gate.out_features))
        return self.down_proj(activation(gate(x)) * up(x))


def replace_linears(model: Model) -> Model:
    """Change the model's torch.nn.Linear and block-FP8 layers in place, and return it.

    Parameters, their names and hooks stay. FP8 weights are frozen, since they have no gradient. Call it once the model
    is on its device: it lays each gate's weight beside the up projection's, and moving the model parts them again.
    """
    for name, module in model.named_modules():  # first, so that a refusal leaves the model as it was
        if isinstance(module, FP8Linear | FP8Experts):
            check_fp8_module(module)
        if isinstance(module, nn.Linear) and "forward" in vars(module) and not hasattr(module, "_old_forward"):
            raise JitkernError(f"cannot replace {name}: its forward has been wrapped, as tp_plan does")
    main_dtype = next(model.parameters(), torch.empty(0)).dtype
    for module in model.modules():
        _replace(module, main_dtype)
    for module in model.modules():
        if is_gated_mlp(module) and _lay_side_by_side(module.gate_proj, module.up_proj):
            _change_class(module, GatedMlp)
    return model


def is_gated_mlp(module: nn.Module) -> bool:
    """Dozens of models copy Llama's forward, and a few add a clamp or a dropout, so the code itself is compared."""
    own, known = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    same = own is not None and (own.co_code, own.co_names) == (known.co_code, known.co_names)
    return same or type(module) is GatedMlp


def _replace(module: Any, main_dtype: torch.dtype) -> None:
    if isinstance(module, FP8Linear | FP8Experts):
        for name, weight in module.named_parameters():
            if weight.itemsize == 1 or name.endswith("scale_inv"):
                weight.requires_grad_(False)
    if type(module) not in (nn.Linear, FP8Linear):
        return
    if type(module) is FP8Linear and module.weight.itemsize == 1:
        _change_class(module, BlockFp8Linear)
    # A float32 layer in a 16-bit model is kept so for its precision. A float32 model is one to run under autocast.
    elif module.weight.dtype in (torch.bfloat16, torch.float16, main_dtype):
        module.fp8 = False
        _change_class(module, Linear)


def _change_class(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if hasattr(module, "_old_forward"):  # what accelerate's hooks call
        module._old_forward = kind.forward.__get__(module)


def _lay_side_by_side(gate: Any, up: Any) -> bool:
    """Whether the two layers can be one product. If so, their weights now share their memory."""
    if not _alike(gate, up) or (type(gate) is BlockFp8Linear and gate.out_features % gate.block_size[0]):
        return False
    for name, first in gate.named_parameters():
        second = getattr(up, name)
        first.data, second.data = torch.stack([first.data, second.data])
    return True


def _alike(gate: Any, up: Any) -> bool:
    if type(gate) is not type(up) or type(gate) not in (Linear, BlockFp8Linear) or getattr(gate, "fp8", False):
        return False
    first, second = gate.weight, up.weight
    plain = type(first) is type(second) is nn.Parameter and gate.bias is up.bias is None
    return plain and (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _joined_weight(gate: Any, up: Any) -> Any:
    """Both weights as one [K, 2N] view, unless the layers have been wrapped, moved or sharded since."""
    if not _alike(gate, up) or (weight := _joined(gate.weight, up.weight)) is None:
        return None
    if type(gate) is Linear:
        return weight.mT
    scales = _joined(gate.weight_scale_inv, up.weight_scale_inv)
    return None if scales is None else transposed_fp8(weight, scales)


def _joined(first: Tensor, second: Tensor) -> Tensor | None:
    rows, columns = first.shape
    # Separate allocations may be neighbours too, but then the second has no offset.
    if second.data_ptr() - first.data_ptr() != first.nbytes or second.storage_offset() != rows * columns:
        return None
    return first.as_strided((2 * rows, columns), (columns, 1))


def _hooked(*modules: Any) -> bool:
    """Whether something waits for these modules to be called."""
    return any(getattr(each, "_forward_hooks", None) or getattr(each, "_forward_pre_hooks", None) for each in modules)
