"""A kernel that compiles in milliseconds, for testing the runtime apart from any operation. See mirror.cuh."""

from typing import NamedTuple

import torch

from jitkern.runtime.kernel import Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Int32, Parameters
from jitkern.runtime.tensor_map import tensor_map

WIDTH = 32


class Scalars(NamedTuple):
    steps: Int32


def mirror_kernel(addend=1):
    parameters = Parameters(maps=1, pointers=1, records=(Scalars,))
    return Kernel("mirror", "../tests/runtime/mirror.cuh", {"ADDEND": addend}, parameters, WIDTH, shared_bytes=256)


def mirror_launch(kernel, rows, steps=1):
    """Its addresses are (x, out)."""
    rows_of_x = tensor_map(torch.float32, (WIDTH, rows), (WIDTH,), (WIDTH, 1), swizzle=0)
    return Launch(kernel, rows, (0, 1), (rows_of_x,), (Scalars(steps),))
