"""A model's mask as the bounds that the kernels take. It is made once for a forward pass, and all layers share it."""

from typing import Any, NamedTuple

import torch
from transformers.masking_utils import causal_mask_function, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from jitkern.errors import JitkernError
from jitkern.integrations.transformers.patterns import MaskFunction, Pattern, read_pattern

Tensor = torch.Tensor

# Up to this many queries on a cache are a step of decoding, with or without speculation.
DECODED_QUERIES = 8

_GAPS = "an attention_mask with zeros between its ones"


class Mask(NamedTuple):
    """Fields that `jitkern.attention` also has mean the same here.

    `keys` is how many keys the positions assume. `key_order` and `query_order` move padding that lies between tokens to
    the front of each row.
    """

    causal: bool
    window: tuple[int, int | None] | None = None
    keys: int | None = None
    decodes: bool = False
    q_offset: int | None = None
    k_starts: Tensor | None = None
    k_lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None
    key_order: Tensor | None = None
    query_order: Tensor | None = None

    @property
    def ndim(self) -> int:
        """`generate` hands a finished mask back to the model, which takes any of two dimensions for padding."""
        return 4


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask:
    """For transformers' AttentionMaskInterface. A static cache gives `q_offset` as a tensor."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    pattern = read_pattern(mask_function, options)
    causal, window, sequence_ids = pattern
    if sequence_ids is not None:
        return Mask(causal, window, kv_length, cu_seqlens=_sequence_offsets(sequence_ids))

    positional, decodes = causal or window is not None, q_length <= DECODED_QUERIES and q_length < kv_length
    first = q_offset - kv_offset  # the key that the first query aligns with
    starts = lengths = None
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.shape[0] != batch_size:
            raise JitkernError(f"attention_mask must have shape [{batch_size}, keys], got {list(attention_mask.shape)}")
        valid = prepare_padding_mask(attention_mask, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
        starts, lengths, gaps = _padding_bounds(valid)
        if gaps:
            return _close_gaps(valid, pattern, q_length, first, decodes)

    if causal and (decodes or isinstance(first, Tensor)):
        # The last query marks the end. Padding on the right is then seen by padding alone.
        lengths = _repeated(first + q_length, batch_size, device)
        return Mask(causal, window, kv_length, decodes, None, starts, lengths)
    if positional:
        aligned = lengths is None and first + q_length == kv_length
        return Mask(causal, window, kv_length, False, None if aligned else int(first), starts, lengths)
    decodes = decodes and lengths is not None
    return Mask(False, None, None if lengths is None else kv_length, decodes, None, starts, lengths)


def _repeated(value: int | Tensor, count: int, device: torch.device | str) -> Tensor:
    if isinstance(value, Tensor):
        return value.expand(count).to(torch.int32, memory_format=torch.contiguous_format)
    return torch.full((count,), value, dtype=torch.int32, device=device)


def _padding_bounds(valid: Tensor) -> tuple[Tensor | None, Tensor | None, bool]:
    """Where each row's tokens start and end, or None without padding, and whether any has gaps.

    The host waits for the GPU here. A trace or a capture cannot, so there the GPU checks for gaps.
    """
    tracing = is_tracing(valid)
    if not tracing and valid.all():
        return None, None, False
    seen = valid.cumsum(-1, dtype=torch.int32)
    counts = seen[:, -1]
    starts = (seen == 0).sum(-1, dtype=torch.int32)
    ends = starts + counts
    last = seen.gather(-1, (ends[:, None] - 1).long())[:, 0]
    unbroken = (last == counts).all()
    if tracing:
        torch._assert_async(unbroken, f"jitkern cannot take {_GAPS} in a compiled or captured graph")
    return starts, ends, not (tracing or unbroken)


def _close_gaps(valid: Tensor, pattern: Pattern, queries: int, first: int | Tensor, decodes: bool) -> Mask:
    """As after generating from a right-padded batch. With all padding in front, the last query meets the last key."""
    (batch, keys), device = valid.shape, valid.device
    positions = torch.arange(keys, device=device) - first
    if pattern.window is not None:
        if queries > 1 or not pattern.causal:
            raise JitkernError(f'attn_implementation="jitkern" cannot slide a window over {_GAPS}; pad on the left')
        valid = valid & (positions >= -pattern.window[0])
    query_order = None
    if pattern.causal:
        valid = valid & (positions < queries)
        if queries > 1:
            query_order = valid[:, torch.arange(queries, device=device) + first].argsort(dim=-1, stable=True)
    starts, lengths = (~valid).sum(-1, dtype=torch.int32), _repeated(keys, batch, device)
    key_order = valid.argsort(dim=-1, stable=True)
    return Mask(pattern.causal, None, keys, decodes, None, starts, lengths, None, key_order, query_order)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _sequence_offsets(sequence_ids: Tensor) -> Tensor:
    """The cu_seqlens of a batch whose rows are laid end to end."""
    begins = (sequence_ids.diff(dim=-1, prepend=sequence_ids[:, :1] - 1) != 0).flatten()
    # A capture cannot count the sequences, so it allows one for each token, and most are empty.
    count = begins.numel() if is_tracing(begins) else int(begins.sum())
    numbers = torch.arange(1, count + 2, device=begins.device)
    return torch.searchsorted(begins.cumsum(0), numbers, out_int32=True)
