"""FlashAttention-2's `flash_attn` functions, on jitkern's kernels.

Each returns `out`, or `(out, lse, S_dmask)` with `return_attn_probs`. As in FlashAttention-2, `S_dmask` is empty
without dropout, and a query that sees no key has an LSE of +inf. The `max_seqlen` arguments are not needed.
"""

from typing import Any

import torch

from jitkern.attention.api import attention
from jitkern.attention.paged import paged_attention
from jitkern.compat.flash_attn_common import Tensor, refuse, unpack
from jitkern.compat.flash_attn_kvcache import cache_attention
from jitkern.runtime.arguments import check_tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, length, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, length, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpack("kv", kv, 2)
    return _run(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, length, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpack("qkv", qkv, 3)
    return _run(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are [tokens, heads, dim]. With `block_table`, k and v are [pages, page_size, heads, dim]."""
    if block_table is not None:
        refuse(dropout_p=dropout_p, alibi_slopes=alibi_slopes)
        result = paged_attention(
            q,
            k,
            v,
            check_tensor("cu_seqlens_k", cu_seqlens_k, (torch.int32,)).diff(),
            block_table,
            cu_seqlens_q=cu_seqlens_q,
            scale=softmax_scale,
            causal=causal,
            window=window_size,
            softcap=softcap,
            return_lse=return_attn_probs,
        )
        return (*_with_positive_lse(*result), q.new_empty(0)) if return_attn_probs else result
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(q, k, v, *options, cu_seqlens_q, cu_seqlens_k)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpack("kv", kv, 2)
    return _run(q, k, v, *options, cu_seqlens_q, cu_seqlens_k)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpack("qkv", qkv, 3)
    return _run(q, k, v, *options, cu_seqlens, cu_seqlens)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and returns `out` or `(out, lse)`. Pages may have any size."""
    if alibi_slopes is not None:
        refuse(alibi_slopes=alibi_slopes)
    result = cache_attention(cache_seqlens, cache_batch_idx, None, rotary_cos, rotary_sin, rotary_interleaved)(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        block_table,
        new_k=k,
        new_v=v,
        k_starts=cache_leftpad,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
        return_lse=return_softmax_lse,
    )
    return _with_positive_lse(*result) if return_softmax_lse else result


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Any:
    if not (alibi_slopes is None and isinstance(dropout_p, float) and dropout_p == 0):
        refuse(dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    result = attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
    )
    return (*_with_positive_lse(*result), q.new_empty(0)) if return_attn_probs else result


def _with_positive_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)
