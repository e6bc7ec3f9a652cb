"""DeepGEMM's layouts of scales and groups. jitkern reads scales through any strides, so converting them is optional."""

from collections.abc import Sequence

import torch

from jitkern.compat.deep_gemm.spans import ALIGNMENT
from jitkern.errors import JitkernError
from jitkern.fp8 import SCALE_BLOCK
from jitkern.runtime.arguments import check_tensor
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.tensor_map import TMA_ALIGNMENT

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def get_tma_aligned_size(x: int, element_size: int) -> int:
    if element_size not in (1, 2, 4, 8, 16):
        raise JitkernError(f"element_size must divide {TMA_ALIGNMENT}, got {element_size}")
    return round_up(x, TMA_ALIGNMENT // element_size)


def get_mk_alignment_for_contiguous_layout() -> int:
    return ALIGNMENT


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return ALIGNMENT


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    if new_value != ALIGNMENT:
        raise JitkernError(f"the alignment of the contiguous layout must be {ALIGNMENT}, got {new_value}")


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same scales, contiguous along the rows, in columns padded to 16 bytes. Copies only if they are not yet."""
    if check_tensor("sf", sf, (torch.float32,)).dim() not in (2, 3):
        raise JitkernError(f"sf must have two or three dimensions, got shape {list(sf.shape)}")
    pitch = get_tma_aligned_size(sf.shape[-2], sf.itemsize)
    strides = (pitch * sf.shape[-1], 1, pitch)[-sf.dim() :]
    if sf.stride() == strides:
        return sf
    return sf.new_empty(*sf.shape[:-2], sf.shape[-1], pitch).mT[..., : sf.shape[-2], :].copy_(sf)


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> torch.Tensor:
    match recipe, is_sfa:
        case ((1 | 128 as rows, _, 128), True) | ((_, 1 | 128 as rows, 128), False) | ((1 | 128 as rows, 128), None):
            shape = (ceil_div(mn, rows), ceil_div(k, SCALE_BLOCK))
            check_tensor("sf", sf, (torch.float32,), shape=shape if num_groups is None else (num_groups, *shape))
            return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
    raise JitkernError(
        "give either recipe=(m, n, 128) with is_sfa, or recipe=(m, 128) without, where m and n are 1 or 128; "
        f"got {recipe=}, {is_sfa=}"
    )
