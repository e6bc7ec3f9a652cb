"""Linear layers for training, in 16 bits or in block-scaled FP8."""

from jitkern.nn.functional import grouped_linear, linear
from jitkern.nn.modules import Linear

__all__ = ["Linear", "grouped_linear", "linear"]
