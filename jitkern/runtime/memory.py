"""New tensors for warm calls."""

import torch
from torch._C._dynamo import guards


def new_tensor(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, where: torch.device
) -> torch.Tensor:
    """`torch.empty_strided`. On the current GPU it goes past the dispatcher, as torch.compile's own code does."""
    index = where.index
    if index is not None and index == torch._C._cuda_getDevice():
        return guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined, no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=where)
