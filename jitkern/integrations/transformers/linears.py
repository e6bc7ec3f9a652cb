"""Puts a model's linear layers on jitkern's products."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from jitkern.errors import JitkernError
from jitkern.integrations.transformers.checkpoints import BlockFp8Linear, check_fp8_module
from jitkern.integrations.transformers.mlp import GatedMlp, is_gated_mlp, lay_side_by_side
from jitkern.nn import Linear

Model = TypeVar("Model", bound=nn.Module)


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
        if is_gated_mlp(module) and lay_side_by_side(module.gate_proj, module.up_proj):
            _change_class(module, GatedMlp)
    return model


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
