"""Which keys a query sees: causal, window and q_offset as one band of diagonals."""

from typing import Any, NamedTuple

from jitkern.errors import JitkernError
from jitkern.runtime.parameters import Int32, Int64

Window = tuple[int | None, int | None]

# Wider than any sequence, and far from overflowing the kernel's 64-bit sums.
UNBOUNDED = 2**40


class Band(NamedTuple):
    """Query i sees keys in [i + lower, i + upper), moved by keys less queries if `from_end`. Mirrors mask.cuh."""

    lower: Int64
    upper: Int64
    from_end: Int32

    @property
    def has_lower(self) -> bool:
        return self.lower > -UNBOUNDED

    @property
    def has_upper(self) -> bool:
        return self.upper < UNBOUNDED


def band(causal: object, window: Any, q_offset: object) -> Band:
    if causal not in (False, True):
        raise JitkernError(f"causal must be a bool, got {causal!r}")
    if not (q_offset is None or isinstance(q_offset, int)):
        raise JitkernError(f"q_offset must be an int or None, got {q_offset!r}")
    sides = (None, None) if window is None else window
    if not (isinstance(sides, tuple | list) and len(sides) == 2 and all(map(_is_side, sides))):
        raise JitkernError(
            f"window must be (left, right), each an int >= 0, or -1 or None for no bound, got {window!r}"
        )
    left, right = (None if side == -1 else side for side in sides)
    if causal:
        right = 0
    origin = q_offset or 0
    lower = -UNBOUNDED if left is None else _clamp(origin - left)
    upper = UNBOUNDED if right is None else _clamp(origin + right + 1)
    return Band(lower, upper, q_offset is None)


def _is_side(side: object) -> bool:
    return side is None or (isinstance(side, int) and side >= -1)


def _clamp(bound: int) -> int:
    return max(-UNBOUNDED, min(bound, UNBOUNDED))
