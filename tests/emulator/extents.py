"""Which memory a launch may touch. A device sees only addresses, so this watches whose data_ptr() was taken."""

import struct
import weakref
from collections import deque
from typing import NamedTuple

import torch

_MAX_RANK = 8
_EXTENT = struct.Struct(f"{3 + 2 * _MAX_RANK}Q")


class _Seen(NamedTuple):
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int
    storage: weakref.ref

    def holds(self, address):
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 <= address - self.start <= last * self.element_bytes

    def pack(self):
        """As an Extent of machine.h. The gaps between the rows of a slice are not part of it."""
        run = reach = self.element_bytes
        outer = []
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            step = stride * self.element_bytes
            if size == 1 or step == 0:
                continue
            if step < reach or step == run:  # contiguous or overlapping
                run, outer = reach + (size - 1) * step, []
            else:
                outer = [step, size, *outer]
            reach += (size - 1) * step
        return _EXTENT.pack(self.start, run, len(outer) // 2, *outer, *[0] * (2 * _MAX_RANK - len(outer)))


class Extents:
    def __init__(self):
        self._batches = deque([[]], maxlen=64)  # newest first: what was seen between one launch and the next

    def watch(self, monkeypatch):
        def data_ptr(tensor):
            address = torch._C.TensorBase.data_ptr(tensor)
            if tensor.is_cpu and address and tensor.numel():
                storage = weakref.ref(tensor.untyped_storage())
                self._batches[0].append(_Seen(address, tensor.shape, tensor.stride(), tensor.element_size(), storage))
            return address

        monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)

    def for_launch(self, addresses):
        """The live tensors that the addresses point into, each as last seen, packed for the simulator."""
        tensors = {}
        for address in addresses:
            for batch in self._batches:
                if holders := [seen for seen in batch if seen.holds(address) and seen.storage() is not None]:
                    tensors |= {seen[:4]: seen for seen in holders}
                    break
        if self._batches[0]:
            self._batches.appendleft([])
        return [seen.pack() for seen in tensors.values()]
