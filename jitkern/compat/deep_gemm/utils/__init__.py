"""DeepGEMM's layout helpers and casts."""

from jitkern.compat.deep_gemm.utils.layout import *  # noqa: F403
from jitkern.compat.deep_gemm.utils.math import *  # noqa: F403
