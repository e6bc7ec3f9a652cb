"""One description of a call's scratch memory gives its size, its offsets and its check."""

from collections.abc import Mapping

import torch

from jitkern.errors import JitkernError
from jitkern.runtime.integers import INT64_MAX, check_limit, round_up
from jitkern.runtime.memory import new_tensor

ALIGNMENT = 256


class Workspace:
    """Named regions, laid out in the order given, from their sizes in bytes."""

    def __init__(self, regions: Mapping[str, int]) -> None:
        self.regions: dict[str, slice] = {}
        self.size = 0
        for name, size in regions.items():
            start = round_up(self.size, ALIGNMENT)
            self.size = start + size
            self.regions[name] = slice(start, self.size)
        check_limit("the size in bytes of the workspace", self.size, INT64_MAX)

    def obtain(self, device: torch.device, given: torch.Tensor | None = None) -> torch.Tensor:
        """Uninitialised bytes for one call: the caller's once checked, else torch's, which graphs and streams track."""
        if given is None:
            return new_tensor((self.size,), (1,), torch.uint8, device)
        if not isinstance(given, torch.Tensor) or given.device != device:
            got = f"one on {given.device}" if isinstance(given, torch.Tensor) else type(given).__name__
            raise JitkernError(f"workspace must be a tensor on {device}, got {got}")
        if not given.is_contiguous():
            raise JitkernError(f"workspace must be contiguous, got strides {given.stride()}")
        if given.nbytes < self.size:
            raise JitkernError(f"workspace must hold {self.size:,} bytes, got {given.nbytes:,}")
        if given.data_ptr() % ALIGNMENT:
            raise JitkernError(f"workspace must be aligned to {ALIGNMENT} bytes, got address {given.data_ptr():#x}")
        return given.view(-1).view(torch.uint8)

    def address(self, memory: torch.Tensor, name: str) -> int:
        return memory.data_ptr() + int(self.regions[name].start)

    def view(self, memory: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        return memory[self.regions[name]].view(dtype)


NO_WORKSPACE = Workspace({})
