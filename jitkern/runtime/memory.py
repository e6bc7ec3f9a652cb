"""New tensors for warm calls."""

from itertools import accumulate
from operator import mul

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


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*accumulate(shape[:0:-1], mul, initial=1),)[::-1]
