"""The runtime's Device, for CPU tensors."""

import ctypes
import itertools
import math
import struct
import sys
from functools import cache

import torch

import jitkern.runtime.device
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.memo import Memo
from jitkern.runtime.settings import settings
from jitkern.runtime.tensor_map import MAP_BYTES
from tests.emulator.build import build_kernel, simulator, with_source_lines
from tests.emulator.extents import Extents

DEFAULT_SMS = 8

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)  # Type in ptx.cuh
_MAP = struct.Struct("5Q5q8i")  # Map in memory.cpp


class EmulatorError(Exception):
    """On a GPU this would fault, hang or race. Not a JitkernError, which a test may be expecting."""


class _Launch(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("run_thread", "parameters")],
        ("extents", ctypes.c_char_p),
        *[(name, ctypes.c_int) for name in ("extent_count", "blocks", "threads", "cluster")],
        *[(name, ctypes.c_int) for name in ("shared_bytes", "resident_blocks", "seed")],
    )


class Emulator:
    """Each launch has another schedule, and the same seed repeats them all. `edit` rewrites a kernel's headers."""

    def __init__(self, seed=0, edit=lambda headers: headers):
        self.extents = Extents()
        self._seeds = itertools.count(seed << 16)
        self._edit = edit
        self.load = cache(self._load)

    @property
    def sms(self):
        return settings().sms or DEFAULT_SMS

    def encode(self, map_):
        row_bytes = map_.box[0] * map_.dtype.itemsize
        limits = {
            "five dimensions": (len(map_.sizes), len(map_.strides), len(map_.box)) == (5, 4, 5),
            "sizes of 1 to 2^32": all(1 <= size <= 2**32 for size in map_.sizes),
            "strides below 2^40, in steps of 16": all(0 <= step < 2**40 and step % 16 == 0 for step in map_.strides),
            "box sides of 1 to 256": all(1 <= side <= 256 for side in map_.box),
            "a box that fits shared memory": row_bytes * math.prod(map_.box[1:]) <= MAX_SHARED_BYTES,
            "box rows in steps of 16 bytes": row_bytes % 16 == 0,
            "a swizzle of 0, 32, 64 or 128": map_.swizzle in (0, 32, 64, 128),
            "box rows as wide as the swizzle": map_.swizzle in (0, row_bytes),  # narrower is legal, but not modelled
        }
        _require(map_, limits)
        element = map_.dtype.itemsize, map_.swizzle, _TYPES.index(map_.dtype)
        return _MAP.pack(0, *map_.strides, *map_.sizes, *map_.box, *element).ljust(MAP_BYTES, b"\0")

    def _load(self, kernel):
        limits = {
            "whole warps, and at most 1024 threads": kernel.threads in range(32, 1025, 32),
            f"at most {MAX_SHARED_BYTES} bytes of shared memory": kernel.shared_bytes <= MAX_SHARED_BYTES,
            "a cluster of at most 8": kernel.cluster <= 8,
        }
        _require(kernel.name, limits)
        run_launch = simulator().run_launch
        library = build_kernel(kernel, self._edit(dict(kernel.headers)))
        run_thread = ctypes.cast(ctypes.CDLL(library).run_thread, ctypes.c_void_p)

        def run(blocks, pack_into, values):
            _require(kernel.name, {"a grid of one or more whole clusters": blocks > 0 and blocks % kernel.cluster == 0})
            memory = ctypes.create_string_buffer(kernel.parameters.size + 64)
            padding = -ctypes.addressof(memory) % 64
            pack_into(memory, padding, *values)
            extents = self.extents.for_launch(value for value in values if isinstance(value, int))
            pointers = run_thread, ctypes.addressof(memory) + padding, b"".join(extents), len(extents)
            shape = blocks, kernel.threads, kernel.cluster, kernel.shared_bytes, kernel.resident_blocks
            if failure := run_launch(ctypes.byref(_Launch(*pointers, *shape, next(self._seeds)))):
                raise EmulatorError(f"{kernel.name}: {with_source_lines(failure.decode(), library)}")

        return run


def install(emulator, monkeypatch):
    """Run CPU tensors on an emulator until the monkeypatch is undone."""
    device_for = jitkern.runtime.device.device_for
    monkeypatch.setattr(
        jitkern.runtime.device, "device_for", lambda where: emulator if where.type == "cpu" else device_for(where)
    )
    emulator.extents.watch(monkeypatch)
    forget_warm_calls()


def forget_warm_calls():
    """A memo's key says `cpu` for the emulator and for the reference alike."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "jitkern":
            for value in vars(module).values():
                if isinstance(value, Memo):
                    value.clear()


def _require(subject, limits):
    if broken := [limit for limit, holds in limits.items() if not holds]:
        raise EmulatorError(f"{subject} must have {' and '.join(broken)}")
