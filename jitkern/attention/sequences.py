"""The device tensors that say where each sequence lies."""

from typing import NamedTuple

import torch

from jitkern.errors import JitkernError
from jitkern.runtime.arguments import check_tensor


class Bounds(NamedTuple):
    """Named like the public arguments."""

    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    q_lengths: torch.Tensor | None = None
    k_lengths: torch.Tensor | None = None
    k_starts: torch.Tensor | None = None

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None or self.cu_seqlens_k is not None

    def count_sequences(self, q: torch.Tensor) -> int:
        """Check dtypes, devices and shapes, but no values."""
        if self.packed:
            offsets = check_tensor("cu_seqlens_q", self.cu_seqlens_q, (torch.int32,), q.device)
            if offsets.dim() != 1 or not offsets.numel():
                raise JitkernError(f"cu_seqlens_q must have shape [sequences + 1], got {list(offsets.shape)}")
            check_tensor("cu_seqlens_k", self.cu_seqlens_k, (torch.int32,), q.device, offsets.shape)
            count = offsets.shape[0] - 1
        else:
            count = q.shape[0]
        for index in 2, 3, 4:
            if self[index] is not None:
                check_tensor(self._fields[index], self[index], (torch.int32,), q.device, (count,))
        return count

    def check_values(self, q_rows: int, k_rows: int) -> None:
        """Read the values, which synchronises, and refuse those that a kernel would clamp."""
        _check_range("q_lengths", self.q_lengths, _room("cu_seqlens_q", self.cu_seqlens_q, q_rows))
        k_room = _room("cu_seqlens_k", self.cu_seqlens_k, k_rows)
        _check_range("k_lengths", self.k_lengths, k_room)
        _check_range("k_starts", self.k_starts, k_room if self.k_lengths is None else self.k_lengths)


def _room(name: str, offsets: torch.Tensor | None, rows: int) -> torch.Tensor | int:
    """The rows that each sequence may use."""
    if offsets is None:
        return rows
    _check_range(name, offsets, rows)
    room = offsets.diff()
    if (room < 0).any():
        index = int((room < 0).nonzero()[0])
        raise JitkernError(f"{name} must not decrease, got {offsets[index : index + 2].tolist()} at index {index}")
    return room


def _check_range(name: str, values: torch.Tensor | None, limit: torch.Tensor | int) -> None:
    if values is not None and (wrong := (values < 0) | (values > limit)).any():
        index = int(wrong.nonzero()[0])
        highest = limit if isinstance(limit, int) else int(limit[index])
        raise JitkernError(f"{name}[{index}] must be between 0 and {highest}, got {int(values[index])}")
