"""Quantisation to FP8."""

import torch

from jitkern.fp8 import SCALE_BLOCK, Block, Fp8, scales_shape

# Keeps the scale of an all-zero block invertible.
SMALLEST_AMAX = 1e-4


def quantize(
    x: torch.Tensor,
    block: Block = (1, SCALE_BLOCK),
    *,
    offsets: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    power_of_two: bool = False,
    smallest_amax: float = SMALLEST_AMAX,
) -> Fp8:
    x = x.float()
    if offsets is not None:
        x, offsets = _pad_groups(x, offsets, dim=-1 if block[1] == SCALE_BLOCK else -2)
    rows, columns = x.shape[-2:]
    *batch, row_blocks, column_blocks = scales_shape(x.shape, block)
    height, width = block[0] or max(rows, 1), block[1] or max(columns, 1)
    padded = x.new_zeros(*batch, row_blocks * height, column_blocks * width)
    padded[..., :rows, :columns] = x
    blocks = padded.view(*batch, row_blocks, height, column_blocks, width)

    # A product, because torch divides by a constant that way on CUDA and another way on the CPU.
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=smallest_amax) * (1 / torch.finfo(dtype).max)
    if power_of_two:
        scales = round_up_to_power_of_two(scales)
    values = (blocks * scales.reciprocal()).view(padded.shape)[..., :rows, :columns].to(dtype)
    return Fp8(values, scales.squeeze((-3, -1)), block, offsets)


def round_up_to_power_of_two(x: torch.Tensor) -> torch.Tensor:
    """For positive float32. NaN stays NaN."""
    mantissa = (1 << 23) - 1
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32))


def padded_capacity(length: int, groups: int) -> int:
    """The most that `groups` groups, of `length` in all, take up when each is padded to whole blocks."""
    return (length + groups * (SCALE_BLOCK - 1)) // SCALE_BLOCK * SCALE_BLOCK


def _pad_groups(x: torch.Tensor, offsets: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x with zeros after each group up to a whole block, and the groups' new ends."""
    x = x.movedim(dim, -1)
    length = x.shape[-1]
    zero = offsets.new_zeros(1)
    bounds = torch.cat([zero, offsets.clamp(0, length)]).cummax(0).values
    padded_bounds = torch.cat([zero, -(-bounds.diff() // SCALE_BLOCK) * SCALE_BLOCK]).cumsum(0)

    position = torch.arange(padded_capacity(length, len(offsets)), device=x.device)
    group = torch.searchsorted(padded_bounds, position, right=True) - 1
    source = bounds[group] + position - padded_bounds[group]
    is_real = source < torch.cat([bounds[1:], zero])[group]
    with_zero = torch.nn.functional.pad(x, (0, 1))
    return with_zero[..., torch.where(is_real, source, length)].movedim(-1, dim), padded_bounds[1:].int()
