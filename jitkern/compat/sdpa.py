"""torch's `scaled_dot_product_attention`, on jitkern's kernels."""

from math import prod

import torch

from jitkern.attention.api import attention
from jitkern.errors import JitkernError

Tensor = torch.Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The tensors are [..., heads, length, dim]. As in torch, `is_causal` aligns the first query with the first key.

    `attn_mask` may only be torch's `causal_lower_right` or `causal_upper_left`.
    """
    if dropout_p:
        raise JitkernError(f"dropout_p must be 0, since jitkern has no dropout, got {dropout_p}")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dim() < 2:
            got = f"shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise JitkernError(f"{name} must be a tensor [..., heads, length, dim], got {got}")
    q_offset = 0 if is_causal else None
    if attn_mask is not None:
        is_causal, q_offset = True, _offset_of(attn_mask, is_causal, query.shape[-2], key.shape[-2])

    q, k, v, leading = query, key, value, None
    if not (q.dim() == k.dim() == 4 and k.shape[:-2] == v.shape[:-2] and q.shape[0] == k.shape[0] and q.shape[1] > 1):
        q, k, v, leading = _as_batches(q, k, v)
    if not (enable_gqa or k.shape[1] == q.shape[1] or k.shape[1] == 1):
        raise JitkernError(f"without enable_gqa, key must have query's {q.shape[1]} heads or 1, got {k.shape[1]}")
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out: Tensor = attention(q, k, v, causal=is_causal, scale=scale, q_offset=q_offset).transpose(1, 2)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _offset_of(mask: object, is_causal: bool, queries: int, keys: int) -> int | None:
    from torch.nn.attention.bias import CausalBias, CausalVariant  # here, because it loads the whole compiler

    if not isinstance(mask, CausalBias):
        raise JitkernError(
            f"attn_mask must be None, causal_lower_right or causal_upper_left, got a {type(mask).__name__}; "
            "jitkern.attention takes padding as k_starts and k_lengths, and a sliding window as window"
        )
    if is_causal:
        raise JitkernError("attn_mask must be None with is_causal=True")
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise JitkernError(
            f"attn_mask must be for {queries} queries and {keys} keys, got {mask.seq_len_q} and {mask.seq_len_kv}"
        )
    return 0 if mask.variant == CausalVariant.UPPER_LEFT else None


def _as_batches(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Each as [batch, heads, length, dim], and the result's dimensions before its length."""
    tensors = (query, key, value)
    try:
        batch = torch.broadcast_shapes(*[tensor.shape[:-3] for tensor in tensors])
        kv_heads = torch.broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2])
    except RuntimeError:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise JitkernError(f"the leading dimensions of query, key and value must broadcast, got {shapes}") from None
    heads = query.shape[-3:-2] if prod(query.shape[-3:-2]) != 1 or not kv_heads else kv_heads
    q, k, v = [
        tensor.expand(*batch, *count, -1, -1).reshape(prod(batch), prod(count), *tensor.shape[-2:])
        for tensor, count in zip(tensors, (heads, kv_heads, kv_heads), strict=True)
    ]
    return q, k, v, (*batch, *heads)
