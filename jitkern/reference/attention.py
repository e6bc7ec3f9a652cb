"""Attention in plain torch: the definition that the kernels are tested against, and the path for CPU tensors."""

from collections.abc import Sequence

import torch

Tensor = torch.Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    k_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `jitkern.attention`, computed in float32, or in float64 for float64 inputs."""
    packed, wide = cu_seqlens_q is not None, torch.promote_types(q.dtype, torch.float32)
    if packed:
        q, k, v = q[None], k[None], v[None]
    batch, q_rows, heads, dim = q.shape
    out = q.new_zeros(batch, q_rows, heads, v.shape[-1])
    lse = q.new_full((batch, heads, q_rows), -torch.inf, dtype=wide)
    left, right = (None if side == -1 else side for side in window or (None, None))

    queries = [] if q.is_meta else _spans(q, cu_seqlens_q, q_lengths, None)
    keys = [] if q.is_meta else _spans(k, cu_seqlens_k, k_lengths, k_starts)
    for (entry, _, own), (_, k_begin, seen) in zip(queries, keys, strict=True):
        count, kv_heads = own.stop - own.start, k.shape[2]
        grouped = q[entry, own].to(wide).unflatten(1, (kv_heads, heads // kv_heads))
        logits = torch.einsum("qhgd,khd->hgqk", grouped, k[entry, seen].to(wide))
        logits = logits * (dim**-0.5 if scale is None else scale)
        if softcap:
            logits = torch.tanh(logits / softcap) * softcap

        origin = seen.stop - count if q_offset is None else k_begin + q_offset
        ahead = torch.arange(seen.start, seen.stop, device=q.device) - torch.arange(count, device=q.device)[:, None]
        if left is not None:
            logits = logits.masked_fill(ahead < _saturated(origin - left), -torch.inf)
        if causal or right is not None:
            logits = logits.masked_fill(ahead > _saturated(origin + (0 if causal else right or 0)), -torch.inf)

        # The sink is one more key, with no value. Without sinks it is hidden, and keeps the row from being empty.
        sink = logits.new_tensor(-torch.inf) if sinks is None else sinks.to(wide).view(*logits.shape[:2], 1, 1)
        weights, total = _softmax(torch.cat([logits, sink.expand(*logits.shape[:3], 1)], -1), -1)
        out[entry, own] = torch.einsum("hgqk,khd->qhgd", weights[..., :-1], v[entry, seen].to(wide)).flatten(1, 2)
        lse[entry, :, own] = total.flatten(0, 1)
    return (out[0], lse[0]) if packed else (out, lse)


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `jitkern.merge_attention`."""
    logits = torch.stack(list(lses))
    weights, lse = _softmax(logits, 0)
    # A part without keys may hold anything.
    parts = torch.stack(list(outs)).masked_fill((logits == -torch.inf).mT[..., None], 0)
    return (weights.mT[..., None] * parts).sum(0).to(parts.dtype), lse


def _spans(
    tensor: Tensor, offsets: Tensor | None, lengths: Tensor | None, starts: Tensor | None
) -> list[tuple[int, int, slice]]:
    """Each sequence's batch entry, its first row, and the rows that hold data, clamped as the kernels do."""
    batch, rows = tensor.shape[:2]
    spans = []
    edges = None if offsets is None else offsets.clamp(0, rows).tolist()
    for index in range(batch if edges is None else len(edges) - 1):
        begin, end = (0, rows) if edges is None else (edges[index], max(edges[index : index + 2]))
        length = end - begin if lengths is None else int(lengths[index].clamp(0, end - begin))
        start = 0 if starts is None else int(starts[index].clamp(0, length))
        spans.append((index if edges is None else 0, begin, slice(begin + start, begin + length)))
    return spans


def _softmax(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. Where every logit is -inf they are 0 and -inf, and so are not NaN in backward."""
    empty = (logits == -torch.inf).all(dim, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(dim, keepdim=True).masked_fill(empty, -torch.inf)
    return logits.softmax(dim).masked_fill(empty, 0), lse.squeeze(dim)


def _saturated(bound: int) -> int:
    return max(-(2**62), min(bound, 2**62))
