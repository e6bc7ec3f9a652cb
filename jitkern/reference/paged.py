"""Attention over a paged cache in plain torch: gather each sequence's keys, then `attention`."""

from itertools import accumulate
from typing import Any

import torch

from jitkern.reference.attention import attention

Tensor = torch.Tensor


def paged_attention(
    q: Tensor,
    *tensors: Any,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `jitkern.paged_attention`, computed in float32, or in float64 for a float64 q."""
    k, v, offsets = gather(q, *tensors, **others)
    packed = q.flatten(0, -3)
    out, lse = attention(
        packed, k, v, causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks, **offsets
    )
    if q.dim() == 3:
        return out, lse
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def gather(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    page_table: Tensor | None = None,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    k_starts: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Append, and return all sequences' keys and values, packed and scaled, with the offsets for `attention`."""
    (pages, page_size, kv_heads, _), sequences = k_cache.shape, len(lengths)
    wide = torch.promote_types(q.dtype, torch.float32)
    table = torch.arange(sequences, device=q.device)[:, None] if page_table is None else page_table
    capacity = table.shape[1] * page_size if pages else 0
    scales = [(q.new_ones((), dtype=wide) if x is None else x).expand(sequences, kv_heads) for x in (k_scale, v_scale)]
    caches = k_cache, v_cache

    def locate(sequence: int, first: int, last: int) -> tuple[Tensor, Tensor]:
        keys = torch.arange(first, last, device=q.device)
        return table[sequence, keys // page_size], keys % page_size

    ends = [] if q.is_meta else lengths.clamp(0, capacity).tolist()
    offsets = cu_seqlens_q if cu_seqlens_new is None else cu_seqlens_new
    for sequence, first in enumerate(ends):
        for cache, new, scale in zip(caches, (new_k, new_v), scales, strict=True):
            if new is not None:
                rows = new[sequence] if offsets is None else new[slice(*offsets[sequence : sequence + 2].clamp(min=0))]
                rows = _stored(rows[: capacity - first], cache.dtype, scale[sequence])
                ends[sequence] = first + len(rows)
                page, row = locate(sequence, first, ends[sequence])
                exists = (page >= 0) & (page < pages)
                cache[page[exists], row[exists]] = rows[exists]

    starts = [0] * len(ends) if k_starts is None or q.is_meta else k_starts.clamp(min=0).tolist()
    places = [locate(index, min(starts[index], end), end) for index, end in enumerate(ends)]
    k, v = (
        torch.cat(
            [
                q.new_empty(0, *cache.shape[2:], dtype=wide),
                *(
                    cache[page.where((page >= 0) & (page < pages), pages - 1), row].to(wide) * scale[index, :, None]
                    for index, (page, row) in enumerate(places)
                ),
            ]
        )
        for cache, scale in zip(caches, scales, strict=True)
    )
    q_offsets = _offsets([q.shape[1]] * len(ends), q.device) if cu_seqlens_q is None else cu_seqlens_q
    return k, v, {"cu_seqlens_q": q_offsets, "cu_seqlens_k": _offsets([len(page) for page, _ in places], q.device)}


def _stored(rows: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    """Rows of another type than the cache's are divided by their scale, and saturate."""
    if rows.dtype == dtype:
        return rows
    largest = torch.finfo(dtype).max
    return (rows.float() / scale[:, None].float()).clamp(-largest, largest).to(dtype)


def _offsets(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], device=device)
