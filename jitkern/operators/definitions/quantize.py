"""The operator of quantize."""

import torch

from jitkern.fp8 import Block, Fp8, normal_block
from jitkern.operators.operation import Operation, Tensor
from jitkern.quantize import quantize
from jitkern.quantize.problem import lay_out


def empty_fp8(x: Tensor, block: Block, offsets: Tensor | None, dtype: torch.dtype, column_major: bool | None) -> Fp8:
    block = normal_block(block, x.shape)
    _, values, scales = lay_out(x, block, None if offsets is None else offsets.numel(), column_major)
    return Fp8(
        x.new_empty_strided(*values, dtype=dtype),
        x.new_empty_strided(*scales, dtype=torch.float32),
        block,
        None if offsets is None else offsets.new_empty(offsets.shape),
    )


Operation(quantize, empty_fp8, results=3, blocks=lambda given: [normal_block(given["block"], given["x"].shape)])
