"""Reads which keys a query sees from the mask function that transformers composes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from jitkern.errors import JitkernError

MaskFunction = Callable[..., Any]

# Every closure that one factory makes shares its code.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(torch.empty(0, device="meta")).__code__

# Newer versions count positions from each packed sequence's start. That changes no distance, so no window and no order.
_REMAPPED = "remap_positions_for_packed_sequence."


class Pattern(NamedTuple):
    """`sequence_ids` is [batch, length], and rises along a row where a packed sequence starts."""

    causal: bool = False
    window: tuple[int, int | None] | None = None
    sequence_ids: torch.Tensor | None = None


def read_pattern(function: MaskFunction, options: dict[str, Any]) -> Pattern:
    """The common cases come first, since torch.compile can trace them and cannot look into a closure."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    # This flag promises that nothing is laid over the causal mask but `local_size`, a window or a chunk.
    if options.get("allow_is_causal_skip") and not getattr(options["config"], "attention_chunk_size", None):
        return Pattern(causal=True, window=(options["local_size"] - 1, None))
    pattern: Pattern = _read_closures(function)
    return pattern


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_closures(function: MaskFunction) -> Pattern:
    pattern = Pattern()
    for term in _terms(function):
        code = getattr(term, "__code__", None)
        if term is masking_utils.causal_mask_function:
            pattern = pattern._replace(causal=True)
        elif code is _WINDOW and pattern.window is None:
            pattern = pattern._replace(window=(_captured(term) - 1, None))
        elif code is _TWO_SIDED_WINDOW and pattern.window is None:
            pattern = pattern._replace(window=(_captured(term), _captured(term)))
        elif code is _PACKED and pattern.sequence_ids is None:
            pattern = pattern._replace(sequence_ids=_captured(term))
        elif term is not masking_utils.bidirectional_mask_function:
            raise JitkernError(
                'attn_implementation="jitkern" takes causal and bidirectional masks, with padding, a sliding window '
                f'or packed sequences, but the model adds {getattr(term, "__qualname__", term)}; use "sdpa" for it'
            )
    return pattern


def _terms(function: MaskFunction) -> Iterator[MaskFunction]:
    if getattr(function, "__code__", None) is _ALL_OF:
        for part in _captured(function):
            yield from _terms(part)
    elif getattr(function, "__qualname__", "").startswith(_REMAPPED):
        yield from _terms(inspect.getclosurevars(function).nonlocals["mask_function"])
    else:
        yield function


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents
