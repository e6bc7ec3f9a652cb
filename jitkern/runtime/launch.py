"""A launch without its addresses, and binding one to a device so that a call only fills them in."""

import struct
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from jitkern.runtime.device import Device
from jitkern.runtime.integers import INT32_MAX, check_limit
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.parameters import Parameters
from jitkern.runtime.tensor_map import MAP_BYTES, TensorMap

# Takes a call's addresses, and launches.
Bound = Callable[[tuple[int, ...]], None]


class Launch(NamedTuple):
    """`slots` says which of a call's addresses goes into each tensor map, and then into each pointer."""

    kernel: Kernel
    blocks: int
    slots: tuple[int, ...]
    maps: tuple[TensorMap, ...]
    records: tuple[Any, ...]


def bind(launch: Launch, device: Device) -> Bound:
    """Load the kernel and encode the descriptors."""
    kernel, blocks = launch.kernel, check_limit("the number of thread blocks", launch.blocks, INT32_MAX)
    fixed = (
        *[_map_without_address(device, map_) for map_ in launch.maps],
        kernel.parameters.pack_scalars(launch.records),
    )
    pack_into, interleave = _packer(kernel.parameters, launch.slots)
    run = device.load(kernel)
    return lambda addresses: run(blocks, pack_into, interleave(addresses + fixed))


@lru_cache(maxsize=16384)
def _map_without_address(device: Device, map_: TensorMap) -> bytes:
    # On Hopper the address is a descriptor's first word and affects no other. Writing it here saves a driver call
    # for each descriptor of each launch; a test holds the result against the driver's own.
    return device.encode(map_)[8:]


@lru_cache(maxsize=1024)
def _packer(parameters: Parameters, slots: tuple[int, ...]) -> tuple[Callable[..., None], Callable[..., Any]]:
    maps = parameters.maps
    layout = struct.Struct(f"Q{MAP_BYTES - 8}s" * maps + f"{parameters.pointers}Q{parameters.scalars.size}s")
    # The fixed parts are indexed from the end, so the number of addresses does not matter.
    order = [index for i in range(maps) for index in (slots[i], i - maps - 1)]
    return layout.pack_into, itemgetter(*[*order, *slots[maps:], -1])
