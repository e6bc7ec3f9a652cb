"""The weights of transformers' block-FP8 modules."""

from typing import Any

import torch

from jitkern.errors import JitkernError
from jitkern.fp8 import SCALE_BLOCK, Fp8

_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)


def check_fp8_module(module: Any) -> None:
    block = module.block_size and tuple(module.block_size)
    if block != _BLOCK or module.activation_scheme != "dynamic":
        raise JitkernError(
            f"an FP8 checkpoint must have weight_block_size {list(_BLOCK)} and activation_scheme 'dynamic', got "
            f"{module.block_size} and {module.activation_scheme!r}"
        )


def transposed_fp8(weight: torch.Tensor, scales: torch.Tensor) -> Fp8:
    """[..., K, N] from a checkpoint's [..., N, K]. Its scales may be bare exponents."""
    return Fp8(weight.mT, scales.float().mT, _BLOCK)
