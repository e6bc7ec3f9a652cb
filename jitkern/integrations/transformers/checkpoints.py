"""transformers' block-FP8 modules."""

from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import FP8Linear

import jitkern
from jitkern.errors import JitkernError
from jitkern.fp8 import SCALE_BLOCK, Fp8

_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)


class BlockFp8Linear(FP8Linear):  # type: ignore[misc]
    """A layer of a block-FP8 checkpoint. Its input is quantised in blocks of 1 x 128."""

    def forward(self, input: torch.Tensor) -> Any:
        tokens = input.flatten(0, -2) if input.dim() > 1 else input[None]
        y = jitkern.gemm(tokens, transposed_fp8(self.weight, self.weight_scale_inv), bias=self.bias)
        return y.view(*input.shape[:-1], self.out_features)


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
