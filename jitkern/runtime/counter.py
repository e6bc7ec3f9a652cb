"""The counter in a call's workspace from which a kernel's blocks draw their tiles."""

from types import MappingProxyType

from jitkern.runtime.kernel import Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Parameters

COUNTER_REGION = MappingProxyType({"counter": 4})

_RESET = Kernel("reset", "reset.cu", {}, Parameters(0, 1, ()), 32)


def reset_launch(slot: int) -> Launch:
    """A workspace is dirty, so this goes before each launch that draws."""
    return Launch(_RESET, 1, (slot,), (), ())
