"""FlashAttention-3's `flash_attn_interface` functions, on jitkern's kernels.

Attention returns `out`, or `(out, lse)` with `return_attn_probs`. `num_splits`, `pack_gqa`, `sm_margin` and the
`max_seqlen` arguments only tune FlashAttention-3, and change nothing here; JITKERN_SMS leaves SMs free.
"""

from typing import Any

import torch

from jitkern.attention.merge import merge_attention
from jitkern.compat.flash_attn_common import Tensor, attend, refuse, unpack
from jitkern.errors import JitkernError
from jitkern.runtime.arguments import check_tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, length, heads, dim]."""
    refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk)
    return attend(q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [tokens, heads, dim]."""
    refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk)
    return attend(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        deterministic,
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        q_lengths=seqused_q,
        k_lengths=seqused_k,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, length, 3, heads, dim], or [batch, length, num_heads_q + 2 * kv_heads, dim]."""
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk)
    if num_heads_q is None or qkv.dim() != 4:
        q, k, v = unpack("qkv", qkv, 3)
    else:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or min(kv_heads, num_heads_q) < 1:
            raise JitkernError(f"num_heads_q must leave an even number of the {qkv.shape[2]} heads, got {num_heads_q}")
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    return attend(q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins [splits, batch, length, heads, dim] by [splits, batch, length, heads], and returns LSE in that order."""
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.mT
    return check_tensor("out", out, (out_dtype or out.dtype,), merged.device, merged.shape).copy_(merged), lse.mT
