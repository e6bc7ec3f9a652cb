"""How scale and softcap reach the kernels' softmax."""

import math
from enum import Enum, auto
from typing import NamedTuple

from jitkern.errors import JitkernError
from jitkern.runtime.parameters import Float32

# Factors in this range, and their reciprocals, are ordinary float32 numbers.
_SMALLEST, _LARGEST = 1e-30, 1e30

# log2 of the weight that a score must reach before the softmax moves its reference.
_HEADROOM = 8


class Score(Enum):
    """What the softmax takes for a score."""

    product = auto()  # q.k, with the scale folded into the exponent
    scaled = auto()  # q.k * inner, for a scale that is zero or negative
    capped = auto()  # tanh(q.k * inner)

    __hash__ = object.__hash__  # Enum's own is written in Python, and every key that holds a variant would call it


class Scaling(NamedTuple):
    """Mirrors softmax.cuh."""

    inner: Float32
    exponent: Float32
    slack: Float32


def scaling(scale: object, softcap: object, dim: int) -> tuple[Score, Scaling]:
    if scale is None:
        scale = dim**-0.5
    if not (isinstance(scale, int | float) and abs(scale) <= _LARGEST):
        raise JitkernError(f"scale must be a number of size at most {_LARGEST:g}, or None, got {scale!r}")
    if softcap is None:
        softcap = 0
    if not (isinstance(softcap, int | float) and (softcap == 0 or _SMALLEST <= softcap <= _LARGEST)):
        raise JitkernError(f"softcap must be a positive number, or 0 or None for no cap, got {softcap!r}")
    if softcap:
        score, inner, outer = Score.capped, scale / softcap, softcap
    elif scale < _SMALLEST:
        score, inner, outer = Score.scaled, scale, 1.0
    else:
        score, inner, outer = Score.product, 1.0, scale
    exponent = outer / math.log(2)
    return score, Scaling(inner, exponent, _HEADROOM / exponent)
