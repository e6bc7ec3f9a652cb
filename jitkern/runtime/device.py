"""All that the rest of jitkern asks of a GPU. Tests put an emulator in its place."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from jitkern.errors import JitkernError
from jitkern.runtime.driver import cuda_device
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.selection import Selection, select
from jitkern.runtime.settings import settings
from jitkern.runtime.tensor_map import TensorMap

H100_SMS = 132

# run(blocks, pack_into, values) launches on the current stream, with the parameter pack_into(buffer, 0, *values).
Runner = Callable[[int, Callable[..., None], tuple[Any, ...]], None]


class Device(Hashable, Protocol):
    sms: int

    def encode(self, map_: TensorMap) -> bytes:
        """A descriptor's 128 bytes, the first eight being its address."""

    def load(self, kernel: Kernel) -> Runner: ...


def device_for(where: torch.device) -> Device | None:
    """The device that runs kernels on tensors that live here, if there is one."""
    return cuda_device(where.index) if where.type == "cuda" else None


class Target(NamedTuple):
    """What a choice of config depends on, besides the problem."""

    sms: int
    selection: Selection


def resolve(operation: str, where: torch.device) -> tuple[Device | None, Target]:
    """The device that runs an operation, or None for the reference, and the target to plan for."""
    current = settings()
    selection = select(operation, current.kernel)
    if where.type not in ("cuda", "cpu", "meta") and not selection.reference:
        raise JitkernError(f"jitkern's kernels need CUDA, got tensors on {where}; JITKERN_KERNEL=reference runs torch")
    device = None if selection.reference else device_for(where)
    if device is None:
        return None, Target(current.sms or H100_SMS, selection)
    return device, Target(min(current.sms or device.sms, device.sms), selection)
