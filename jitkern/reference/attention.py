"""Attention in plain torch: the definition that the kernels are tested against, and the path for CPU tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

Tensor = torch.Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, *, sinks: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `jitkern.attention`, computed in float32, or in float64 for float64 inputs."""
    packed, wide = q.dim() == 3, torch.promote_types(q.dtype, torch.float32)
    if packed:
        q, k, v = q[None], k[None], v[None]
    batch, q_rows, heads, _ = q.shape
    out = q.new_zeros(batch, q_rows, heads, v.shape[-1])
    lse = q.new_full((batch, heads, q_rows), -torch.inf, dtype=wide)
    for entry, own, seen, logits, _ in sequence_logits(q, k, **options):
        # The sink is one more key, with no value. Without sinks it is hidden, and keeps the row from being empty.
        sink = logits.new_tensor(-torch.inf) if sinks is None else sinks.to(wide).view(*logits.shape[:2], 1, 1)
        weights, total = _softmax(torch.cat([logits, sink.expand(*logits.shape[:3], 1)], -1), -1)
        out[entry, own] = torch.einsum("hgqk,khd->qhgd", weights[..., :-1], v[entry, seen].to(wide)).flatten(1, 2)
        lse[entry, :, own] = total.flatten(0, 1)
    return (out[0], lse[0]) if packed else (out, lse)


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The gradients of `jitkern.attention_backward`, in the precision of `attention` above."""
    packed, wide = q.dim() == 3, torch.promote_types(q.dtype, torch.float32)
    delta = (dout.to(wide) * out.to(wide)).sum(-1).mT - (0 if dlse is None else dlse)
    dsinks = () if sinks is None else (sink_gradient(sinks, lse, delta),)
    if packed:
        dout, q, k, v, lse, delta = (tensor[None] for tensor in (dout, q, k, v, lse, delta))
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    groups = (k.shape[2], q.shape[2] // k.shape[2])
    for entry, own, seen, logits, slope in sequence_logits(q, k, **options):
        queries, douts = (tensor[entry, own].to(wide).unflatten(1, groups) for tensor in (q, dout))
        keys, values = (tensor[entry, seen].to(wide) for tensor in (k, v))
        total, centre = (tensor[entry, :, own, None].unflatten(0, groups) for tensor in (lse, delta))
        weights = (logits - total).exp().masked_fill(logits == -torch.inf, 0)
        dscores = weights * (torch.einsum("qhgd,khd->hgqk", douts, values) - centre) * slope
        dq[entry, own] = torch.einsum("hgqk,khd->qhgd", dscores, keys).flatten(1, 2)
        dk[entry, seen] = torch.einsum("hgqk,qhgd->khd", dscores, queries)
        dv[entry, seen] = torch.einsum("hgqk,qhgd->khd", weights, douts)
    return (*[gradient[0] if packed else gradient for gradient in (dq, dk, dv)], *dsinks)


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """`delta` is out . dout - dlse, laid out like the LSE. Rows of padding have an LSE of -inf."""
    rows = ((sinks[:, None] - lse).exp() * delta).masked_fill(lse == -torch.inf, 0)
    return -rows.sum((0, 2) if rows.dim() == 3 else 1).to(sinks.dtype)


def sequence_logits(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    q_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    k_starts: Tensor | None = None,
) -> Iterator[tuple[int, slice, slice, Tensor, Tensor | float]]:
    """Each sequence's batch entry, its rows of q and of k, its masked logits, and their slope in q.k.

    q and k have a batch dimension, and the logits are [kv_heads, group, queries, keys].
    """
    if q.is_meta:
        return
    wide, (heads, dim), kv_heads = torch.promote_types(q.dtype, torch.float32), q.shape[2:], k.shape[2]
    scale = dim**-0.5 if scale is None else scale
    left, right = (None if side == -1 else side for side in window or (None, None))
    queries, keys = _spans(q, cu_seqlens_q, q_lengths, None), _spans(k, cu_seqlens_k, k_lengths, k_starts)
    for (entry, _, own), (_, k_begin, seen) in zip(queries, keys, strict=True):
        count = own.stop - own.start
        grouped = q[entry, own].to(wide).unflatten(1, (kv_heads, heads // kv_heads))
        logits = torch.einsum("qhgd,khd->hgqk", grouped, k[entry, seen].to(wide)) * scale
        slope: Tensor | float = scale
        if softcap:
            bent = torch.tanh(logits / softcap)
            logits, slope = bent * softcap, scale * (1 - bent.square())

        origin = seen.stop - count if q_offset is None else k_begin + q_offset
        ahead = torch.arange(seen.start, seen.stop, device=q.device) - torch.arange(count, device=q.device)[:, None]
        if left is not None:
            logits = logits.masked_fill(ahead < _saturated(origin - left), -torch.inf)
        if causal or right is not None:
            logits = logits.masked_fill(ahead > _saturated(origin + (0 if causal else right or 0)), -torch.inf)
        yield entry, own, seen, logits, slope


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
